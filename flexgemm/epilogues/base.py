"""The epilogue contract."""

from collections.abc import Callable
from typing import Any

import attrs

from ..component import Component


class Epilogue(Component):
    """`f(acc, *operands)` on the product, before it is stored. A plain function stands for one that has no fields.

    `acc` has the result's shape and the accumulator's type; `fg.indices(acc)` gives its coordinates. Operands and array
    fields broadcast against it, and can be indexed. The result is an array, or a tuple of them. `|` chains them.
    """

    __slots__ = ()

    __call__: Callable[..., Any]

    def __or__(self, then: Callable[..., Any]) -> "Chain":
        return Chain(self, then)

    def __ror__(self, first: Callable[..., Any]) -> "Chain":
        return Chain(first, self)


@attrs.frozen
class Chain(Epilogue):
    """`first | then`: the first gets the product and the operands, and the second gets its result."""

    first: Callable[..., Any]
    then: Callable[..., Any]

    def __call__(self, acc: Any, /, *operands: Any) -> Any:
        return self.then(self.first(acc, *operands))
