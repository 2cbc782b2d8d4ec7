"""Plain arithmetic, for any type: each lane sums the outer products of its rows and its columns."""

import math

from ...lang import Tile, TileLayout, Value, arange, fma, loop
from ...lang.fragment import Arrangement, Placement, Spread
from .base import WarpGrid

LANES = (4, 8)
STEP = 4  # values of K that are loaded at a time


class ScalarCore(WarpGrid):
    @property
    def arrangement(self) -> Arrangement:
        """Runs of neighbouring rows where a tile's rows are contiguous, so that either way a load is a vector."""

        def spread(layout: TileLayout, lanes: int, extent: int) -> Spread:
            return Spread(lanes, 1 if layout.inner else math.gcd(4, 16 // layout.dtype.itemsize, extent // lanes))

        return Arrangement(*map(spread, (self.left, self.right), LANES, self.shape))

    @property
    def placement(self) -> Placement:
        return Placement(self.arrangement, self.origin, self.shape)

    def multiply(self, total: Value, left: Tile, right: Tile) -> None:
        i, j = self.arrangement.coordinates(self.shape)
        rows, columns = (self.origin[0] + i[:, 0]).named("rows"), (self.origin[1] + j).named("columns")
        for k in loop(0, self.depth, STEP, name="k", unroll=2):
            a = self._load(left, rows, self.arrangement.rows.run, k).named("a")
            b = self._load(right, columns, self.arrangement.columns.run, k).named("b")
            for step in range(STEP):
                total[...] = fma(a[:, step, None], b[:, step], total)

    def _load(self, tile: Tile, rows: Value, run: int, k: Value) -> Value:
        """These rows of a tile, from `k` on, as (rows, STEP)."""
        count = math.gcd(STEP if tile.layout.inner else run, 16 // tile.dtype.itemsize)
        if tile.layout.inner:
            values = tile.read(rows[:, None], k + arange(0, STEP, count), count).reshape(-1, STEP)
        else:
            values = tile.read(rows[::count], k + arange(STEP)[:, None], count).reshape(STEP, -1).T
        return values.astype(self.dtype)
