"""Threads that share a job."""

import math
from collections.abc import Iterator
from typing import Any

import attrs

from ..lang import Long, Size, TileLayout, Value, allocate, arange, loop, sync_block, thread_index, variable, when
from ..lang.dtypes import i32, unsigned
from ..lang.isa import memory

MAX_COUNT = 2**30  # of the items that a kernel counts through in 32 bits, with room for its last block's overhang


def counted(items: int) -> Size | Long:
    """A number of items, in the type of their indices."""
    return Size(items) if items <= MAX_COUNT else Long(items)


def grid(threads: int, layout: TileLayout, vector: int) -> tuple[int, int]:
    """How many of a group's threads lie along a tile's inner axis, and along its outer."""
    inner, outer = layout.ordered(*layout.shape)
    across = math.gcd(threads, inner // vector)
    return across, math.gcd(threads // across, outer)


@attrs.frozen(eq=False)
class Group:
    size: int
    rank: Value  # this thread's place in the group

    def cover(self, layout: TileLayout, vector: int, at_once: int = 256) -> Iterator[tuple[Value, Value]]:
        """Deal out a tile in vectors along its inner axis, neighbours to neighbours.

        Use it as a `for`, on the coordinates of this thread's vectors. It is a kernel loop if there are more than
        `at_once`, which saves registers and time in the compiler.
        """
        inner, outer = layout.ordered(*layout.shape)
        across, down = grid(self.size, layout, vector)
        inners = self.rank % across * vector + arange(0, inner, across * vector)
        rows = math.gcd(outer // down, max(1, at_once // inners.shape[0])) * down
        rows = outer if outer // down * inners.shape[0] <= at_once else rows
        with when(across * down == self.size or self.rank < across * down):
            for first in loop(0, outer, rows, name="first") if rows < outer else [0]:
                yield layout.ordered(inners, self.rank // across + first + arange(0, rows, down)[:, None])


def any_in_block(condition: Any) -> Any:
    """Every thread must come here, and the block must synchronise before it comes again."""
    flag = allocate(4, 4, name="flag")
    memory.store("shared", flag, variable(0, shape=(1,)), thread_index() == 0)
    sync_block()
    with when(condition):
        memory.atomic("or", "shared", i32)(flag, 1)
    sync_block()
    return memory.load("shared", flag, i32)[0] != 0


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
