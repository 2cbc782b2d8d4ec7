"""The epilogue contract."""

from typing import Any

from ..component import Component


class Epilogue(Component):
    """`f(acc, *operands)` on the product, before it is stored. A plain function stands for one that has no fields.

    `acc` has the result's shape and the accumulator's type; `fg.indices(acc)` gives its coordinates. Operands and array
    fields broadcast against it, and can be indexed. The result is an array, or a tuple of them.
    """

    __slots__ = ()

    def __call__(self, acc: Any, /, *operands: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__`")
