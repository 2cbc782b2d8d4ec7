"""The transform contract."""

from typing import Any

from ..component import Component
from ..lang.dtypes import FLOATS, DType


class Transform(Component):
    """`f(x)` on an operand, before the product. A plain function stands for one that has no fields.

    `x` has the operand's shape and the accumulator's type; `fg.indices(x)` gives its coordinates. Array fields
    broadcast against it, and can be indexed.
    """

    __slots__ = ()

    def __call__(self, x: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__`")


def transformed_type(operand: DType, result: DType) -> DType:
    """A float result is rounded to the operand's type, if that is a float of 16 bits or more."""
    return operand if result in FLOATS and operand in FLOATS and operand.itemsize >= 2 else result
