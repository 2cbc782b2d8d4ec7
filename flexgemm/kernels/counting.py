"""The items that a kernel counts through, and their coordinates."""

from typing import Any

from ..lang import Long, Size, Value
from ..lang.dtypes import i32, unsigned

MAX_COUNT = 2**30  # of the items that a kernel counts through in 32 bits, with room for its last block's overhang


def counted(items: int) -> Size | Long:
    """A number of items, in the type of their indices."""
    return Size(items) if items <= MAX_COUNT else Long(items)


def unravel(index: Value, shape: tuple[Any, ...]) -> list[Value]:
    """`np.unravel_index` for an index that is in range, to int32 coordinates. Unsigned division is cheaper."""
    coordinates: list[Value] = []
    rest = index.view(bits := unsigned(index.dtype.itemsize))
    for extent in shape[:0:-1]:
        divisor = extent.astype(index.dtype).view(bits)
        quotient = rest // divisor
        coordinates.append(rest - quotient * divisor)
        rest = quotient
    return [x.view(index.dtype).astype(i32) for x in (rest, *coordinates[::-1])][: len(shape)]
