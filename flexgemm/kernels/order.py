"""Tile orders: which tiles a block computes, and in what order."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import attrs
import numpy as np

from ..lang import Size, Value, block_count, block_index, ceil_div, loop
from .group import unravel
from .schedule import Schedule


@attrs.frozen(eq=False)
class Work:
    """One tile of one product. Everything here may be a run-time value."""

    problem: tuple[Any, ...]  # the product's index in the batch
    origin: tuple[Any, Any]  # the tile's first row and column. In a cluster, a tile may lie wholly outside the result
    extents: tuple[Any, Any]  # the rows and columns of the product
    k_range: tuple[Any, Any]  # it may be empty; unless it ends at K, its length is a multiple of the tile's

    def steps(self, depth: int) -> Iterator[Value]:
        return loop(*self.k_range, depth, name="k")


class TileOrder(Protocol):
    """An attrs class, whose `Size` fields are kernel arguments."""

    def works(self) -> Iterator[Work]:
        """A kernel loop over this block's tiles. The blocks of a cluster get as many as each other, of equal K ranges."""


@attrs.frozen
class Banded:
    """Clusters take turns along a path that snakes through bands of rows, so that tiles in flight share their operands.

    0 2 4 6
    1 3 5 7
    e c a 8
    f d b 9
    """

    tile: tuple[int, int]
    cluster: tuple[int, int]
    batch: tuple[Any, ...]
    m: Any
    n: Any
    k: Any
    rows: Any  # these count clusters
    columns: Any
    band: Any
    total: Any

    @classmethod
    def over(cls, batch: tuple[int, ...], m: int, n: int, k: int, schedule: Schedule) -> "Banded":
        tile, cluster = schedule.tile[:2], schedule.cluster
        rows, columns = ceil_div(m, tile[0] * cluster[0]), ceil_div(n, tile[1] * cluster[1])
        band = min(rows, ceil_div(schedule.band, cluster[0]))
        sizes = m, n, k, rows, columns, band, math.prod(batch) * rows * columns
        return cls(tile, cluster, tuple(map(Size, batch)), *map(Size, sizes))

    def works(self) -> Iterator[Work]:
        blocks = self.cluster[0] * self.cluster[1]
        rank = block_index() % blocks
        for turn in loop(block_index() // blocks, self.total, block_count() // blocks, name="tile"):
            *problem, place = unravel(turn, (*self.batch, self.rows * self.columns))
            band, place = unravel(place, (None, self.band * self.columns))
            first = band * self.band
            column, row = unravel(place, (None, np.minimum(self.band, self.rows - first)))
            column = np.where(band % 2 == 0, column, self.columns - 1 - column)
            row = ((first + row) * self.cluster[0] + rank % self.cluster[0]) * self.tile[0]
            column = (column * self.cluster[1] + rank // self.cluster[0]) * self.tile[1]
            yield Work(tuple(problem), (row.named("row"), column.named("column")), (self.m, self.n), (0, self.k))
