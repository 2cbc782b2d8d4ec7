"""The transform contract."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from ..component import Component
from ..lang.dtypes import FLOATS, DType, like, part

MAX_BLOCK = 128


class Transform(Component):
    """`f(x)` on an operand, before the product. A plain function stands for one that has no fields.

    `x` has the operand's shape and the accumulator's type; `fg.indices(x)` gives its coordinates. Array fields
    broadcast against it, and can be indexed.

    A transform that defines `block` works on runs of that many elements along `axis`. It gets a tuple of that many
    arrays (the first element of every run, the second, and so on), and returns as many.
    """

    __slots__ = ()

    def __call__(self, x: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define `__call__`")


def blocks_of(x: Any, transform: Any, name: str) -> tuple[int, tuple[Any, ...]]:
    """The axis that a transform's blocks lie along, and an array for each place in a block."""
    size, axis = transform.block, normalize_axis_index(getattr(transform, "axis", -1), x.ndim, name)
    if not 1 <= size <= MAX_BLOCK or x.shape[axis] % size:
        raise ValueError(
            f"{name} has blocks of {size}, which must be at most {MAX_BLOCK} and divide its axis of {x.shape[axis]}"
        )
    return axis, tuple(x[(*[slice(None)] * axis, slice(at, None, size))].copy() for at in range(size))


def transformed_type(operand: DType, result: DType) -> DType:
    """A float result is rounded to the operand's type, if that is a float of 16 bits or more."""
    parts = part(operand)
    return like(result, parts) if part(result) in FLOATS and parts in FLOATS and parts.itemsize >= 2 else result
