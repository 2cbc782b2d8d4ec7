"""Threads that share a job."""

import math
from collections.abc import Iterator
from typing import Any

import attrs

from ..lang import TileLayout, Value, arange, when
from ..lang.dtypes import u32


@attrs.frozen(eq=False)
class Group:
    size: int
    rank: Value  # this thread's place in the group

    def cover(self, layout: TileLayout, vector: int) -> Iterator[tuple[Value, Value]]:
        """Deal out a tile in vectors along its inner axis, neighbours to neighbours.

        Use it as a `for`, which runs once: in the threads that get any, on the coordinates of their vectors.
        """
        inner, outer = layout.ordered(*layout.shape)
        across = math.gcd(self.size, inner // vector)
        down = math.gcd(self.size // across, outer)
        with when(across * down == self.size or self.rank < across * down):
            inners = self.rank % across * vector + arange(0, inner, across * vector)
            outers = self.rank // across + arange(0, outer, down)[:, None]
            yield layout.ordered(inners, outers)


def unravel(index: Value, shape: tuple[Any, ...]) -> list[Value]:
    """`np.unravel_index` for an index that is in range. Unsigned division is the cheaper kind."""
    coordinates: list[Value] = []
    rest = index.view(u32)
    for extent in shape[:0:-1]:
        divisor = extent.view(u32)
        quotient = rest // divisor
        coordinates.append(rest - quotient * divisor)
        rest = quotient
    return [coordinate.view("i4") for coordinate in (rest, *coordinates[::-1])]
