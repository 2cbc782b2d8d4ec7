"""Threads that share a job."""

import math
from collections.abc import Iterator
from typing import Any

import attrs

from ..lang import TileLayout, Value, allocate, arange, loop, sync_block, thread_index, variable, when
from ..lang.dtypes import i32
from ..lang.isa import memory


def _divisors(n: int, most: int) -> list[int]:
    return [x for x in range(1, min(n, most) + 1) if n % x == 0]


def grid(threads: int, layout: TileLayout, vector: int) -> tuple[int, int]:
    """How many of a group's threads lie along a tile's inner axis, and along its outer: the most that divide them."""
    inner, outer = layout.ordered(*layout.shape)
    grids = ((x, _divisors(outer, threads // x)[-1]) for x in reversed(_divisors(inner // vector, threads)))
    return max(grids, key=math.prod)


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
        rows = _divisors(outer // down, max(1, at_once // inners.shape[0]))[-1] * down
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
