"""Tile orders: which tiles a block computes, and in what order."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from ..lang import Size, Value, as_value, block_count, block_index, ceil_div, loop, when
from ..lang.dtypes import i32, i64
from ..lang.formula import Formula
from .counting import unravel
from .schedule import Schedule

MAX_SQUARE = 16  # the side of a square in Z-order


@attrs.frozen(eq=False)
class Share:
    """Which part of a tile's K a block has, where that is shared."""

    tile: Any  # its number
    slot: Any  # where the first part is kept; the others follow
    part: Any
    parts: Any
    is_part: Any  # if not, those three mean nothing. It spares them registers until the sums are done
    is_late: Any  # the block has come to it from another tile, and so has its first part


@attrs.frozen(eq=False)
class Work:
    """One tile of one product. Everything here may be a run-time value."""

    problem: tuple[Any, ...]  # the product's index in the batch
    origin: tuple[Any, Any]  # the tile's first row and column. In a cluster, a tile may lie wholly outside the result
    extents: tuple[Any, Any]  # the rows and columns of the product
    k_range: tuple[Any, Any]  # it may be empty; unless it ends at K, its length is a multiple of the tile's
    round: Any = None  # see `Operator.rounds`
    share: Any = None  # a `Share`, if the order shares K
    is_slice: bool = False  # known when tracing: the range starts and ends anywhere, and the routes must stop there

    @property
    def operands(self) -> tuple[Any, ...]:
        """Which matrices to load. Rounds lie along a further axis of the batch."""
        return self.problem if self.round is None else (self.round, *self.problem)

    def steps(self, depth: int) -> Iterator[Value]:
        return loop(*self.k_range, depth, name="k")


class TileOrder(Protocol):
    """An attrs class, whose `Size` fields are kernel arguments."""

    def works(self) -> Iterator[Work]:
        """A kernel loop over this block's tiles. A cluster's blocks get equal numbers, with equal K ranges."""


def band_axis(cluster: Sequence[int]) -> int:
    """The axis that consecutive clusters lie along: the one that a cluster's own blocks do not.

    Neighbouring SMs' reads of the same lines are merged on their way to L2, so both operands are then shared.
    """
    return int(cluster[0] > cluster[1])


@attrs.frozen
class Banded:
    """Clusters take turns on a path that snakes through bands, so that the tiles in flight share their operands.

    0 2 4 6                                 0 2 8 a
    1 3 5 7     bands of two, on axis 0     1 3 9 b     in Z-order, a band's whole squares are quartered,
    e c a 8                                 4 6 c e     again and again
    f d b 9                                 5 7 d f
    """

    tile: tuple[int, int]
    cluster: tuple[int, int]
    axis: int
    zorder: bool
    batch: tuple[Any, ...]
    m: Any
    n: Any
    k: Any
    height: Any  # these count clusters: along the axis that is cut into bands, along the other, in a band, and in all
    length: Any
    band: Any
    total: Any

    @classmethod
    def over(cls, shape: tuple[int, ...], k: int, schedule: Schedule) -> "Banded":
        *batch, m, n = shape
        tile, cluster, axis = schedule.tile[:2], schedule.cluster, band_axis(schedule.cluster)
        counts = ceil_div(m, tile[0] * cluster[0]), ceil_div(n, tile[1] * cluster[1])
        band = min(counts[axis], ceil_div(schedule.band, cluster[axis]))
        band = 1 << min(band, MAX_SQUARE).bit_length() - 1 if schedule.zorder else band
        sizes = m, n, k, counts[axis], counts[1 - axis], band, math.prod((*batch, *counts))
        return cls(tile, cluster, axis, schedule.zorder, tuple(map(Size, batch)), *map(Size, sizes))

    @property
    def blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    def shortened(self, axis: int, count: Value) -> "Banded":
        """With only so many clusters along an axis of its one matrix."""
        height, length = (count, self.length) if axis == self.axis else (self.height, count)
        return attrs.evolve(self, height=height, length=length, total=height * length)

    def works(self) -> Iterator[Work]:
        rank = block_index() % self.blocks
        for turn in loop(block_index() // self.blocks, self.total, block_count() // self.blocks, name="tile"):
            yield self.at(turn, rank)

    def at(self, turn: Value, rank: Value) -> Work:
        """The tile for block `rank` of the cluster that has this turn."""
        *problem, place = unravel(turn, (*self.batch, self.height * self.length))
        band, place = unravel(place, (None, self.band * self.length))
        first = band * self.band
        along, down = unravel(place, (None, height := np.minimum(self.band, self.height - first)))
        along, down = self._quartered(along, down, height) if self.zorder else (along, down)
        position = first + down, np.where(band % 2 == 0, along, self.length - 1 - along)
        row = (position[self.axis] * self.cluster[0] + rank % self.cluster[0]) * self.tile[0]
        column = (position[1 - self.axis] * self.cluster[1] + rank // self.cluster[0]) * self.tile[1]
        return Work(tuple(problem), (row.named("row"), column.named("column")), (self.m, self.n), (0, self.k))

    def _quartered(self, along: Any, down: Any, height: Any) -> tuple[Any, Any]:
        corner = along & -self.band
        code, is_whole = (along - corner) * self.band + down, (height == self.band) & (corner + height <= self.length)
        low, high = (sum(x >> bit & 1 << bit for bit in range(MAX_SQUARE.bit_length() - 1)) for x in (code, code >> 1))
        return np.where(is_whole, corner + high, along), np.where(is_whole, low, down)


@attrs.frozen
class Panel:
    """An order over part of a product, moved to where that part starts: in the batch, and its row and column."""

    order: TileOrder
    first: tuple[Any, ...]
    extents: tuple[Any, Any]  # of the whole

    def works(self) -> Iterator[Work]:
        for work in self.order.works():
            *problem, row, column = (x + y for x, y in zip((*work.problem, *work.origin), self.first, strict=True))
            yield attrs.evolve(work, problem=tuple(problem), origin=(row, column), extents=self.extents)


@attrs.frozen
class Clipped:
    """The tiles of another order that lie in one panel. Slower than `Panel`, but it leaves that order's cuts alone."""

    order: TileOrder
    first: tuple[Any, ...]
    stop: tuple[Any, ...]

    def works(self) -> Iterator[Work]:
        for work in self.order.works():
            bounds = zip((*work.problem, *work.origin), self.first, self.stop, strict=True)
            with when(functools.reduce(np.logical_and, ((x >= low) & (x < high) for x, low, high in bounds))):
                yield work


@attrs.frozen
class Rounds:
    """Another order, with each of its tiles several times in a row."""

    order: TileOrder
    count: int

    def works(self) -> Iterator[Work]:
        for work in self.order.works():
            for number in loop(0, self.count, name="round"):
                yield attrs.evolve(work, round=number)


@attrs.frozen
class Reach:
    """Where along K an operand has elements, for each `span` of its rows, which is what a cluster takes at a time."""

    formula: Formula  # the first and last such k, from the product's index, and the first and last row
    rows: Any
    span: int
    depth: int

    def k_range(self, row: Value, problem: Sequence[Any] = ()) -> tuple[Value, Value]:
        """In whole stages. It may overhang K, or be empty."""
        first = row // self.span * self.span
        low, high = self.formula((*problem, first, np.minimum(first + self.span, self.rows) - 1))
        return low // self.depth * self.depth, (high // self.depth + 1) * self.depth


@attrs.frozen
class Skipping:
    """Another order, with each tile's K range cut to the reach of its operands."""

    order: TileOrder
    reaches: tuple[Reach | None, ...]

    def works(self) -> Iterator[Work]:
        for work in self.order.works():
            start: Any = as_value(work.k_range[0], i64)
            stop: Any = as_value(work.k_range[1], i64)
            for reach, row in zip(self.reaches, work.origin, strict=True):
                if reach is not None:
                    low, high = reach.k_range(row, work.problem)
                    start, stop = np.maximum(start, low), np.minimum(stop, high)
            has_steps = start < stop  # if not, `start` must still be aligned, for the first tile is warmed there
            start, stop = np.where(has_steps, start, 0), np.where(has_steps, stop, 0)
            yield attrs.evolve(work, k_range=(start.astype(i32).named("start"), stop.astype(i32).named("stop")))


@attrs.frozen
class Conditional:
    """Another order if a value in device memory is true, and otherwise no tiles at all."""

    order: TileOrder
    condition: Formula

    def works(self) -> Iterator[Work]:
        with when(self.condition(())[0]):
            yield from self.order.works()
