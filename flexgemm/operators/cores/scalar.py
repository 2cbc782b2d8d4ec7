"""Plain arithmetic, for any type: each lane sums the outer products of its rows and its columns."""

import math
from collections.abc import Callable, Iterator
from operator import getitem
from typing import Any

import numpy as np

from ...lang import Tile, TileLayout, Value, arange, fma, loop, otherwise, when
from ...lang.dtypes import DType
from ...lang.fragment import Arrangement, Placement, Spread
from .base import WarpGrid

LANES = (4, 8)
STEP, COMPLEX_STEP = 4, 2  # values of K that are loaded at a time
UNROLLED = 1024  # terms in one turn of the loop over K. Twice as many overflow the instruction cache


def _each(function: Callable[..., Any], planes: Any, *arguments: Any) -> Any:
    return [function(x, *arguments) for x in planes] if isinstance(planes, list) else function(planes, *arguments)


def _parts(numbers: Value, dtype: DType) -> tuple[Value, Value]:
    pairs = numbers[..., None].view(dtype)
    return pairs[..., 0], pairs[..., 1]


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
        unroll = min(max(UNROLLED // (STEP * total.size), 1), 4)
        unroll = 1 if total.size > 64 and left.layout.inner and right.layout.inner else unroll  # its registers are full
        for x, y, _ in self._terms(left, right, self.depth, STEP, unroll):
            total[...] = fma(x, y, total)

    def multiply_complex(self, real: Value, imaginary: Value, left: Tile, right: Tile) -> None:
        """`multiply`, for tiles of complex numbers. Each element is loaded once for its four products."""
        unroll = min(max(UNROLLED // (4 * COMPLEX_STEP * real.size), 1), 4)
        for x, y, _ in self._terms(left, right, self.depth, COMPLEX_STEP, unroll):
            (x_real, x_imaginary), (y_real, y_imaginary) = (_parts(z, self.dtype) for z in (x, y))
            real[...] = fma(-x_imaginary, y_imaginary, fma(x_real, y_real, real))
            imaginary[...] = fma(x_imaginary, y_real, fma(x_real, y_imaginary, imaginary))

    def terms(self, a: Any, b: Any, depth: Any, *, compact: bool = False) -> Iterator[tuple[Any, Any, Any]]:
        """It never touches the padding, which only the ordinary product can ignore."""

        def oriented(extent: Any, step: int) -> Iterator[tuple[Any, Any, Any]]:
            return ((*self.sides(x, y), k) for x, y, k in self._terms(*self.sides(a, b), extent, step, min(step, 2)))

        if not compact:
            with when(depth == self.depth):
                yield from oriented(self.depth, STEP)
        with when(True) if compact else otherwise():
            yield from oriented(depth, 1)

    def _terms(self, left: Any, right: Any, depth: Any, step: int, unroll: int) -> Iterator[tuple[Any, Any, Any]]:
        i, j = self.arrangement.coordinates(self.shape)
        rows, columns = (self.origin[0] + i[:, 0]).named("rows"), (self.origin[1] + j).named("columns")
        for k in loop(0, depth, step, name="k", unroll=unroll):
            a = _each(self._load, left, rows, self.arrangement.rows.run, k, step)
            b = _each(self._load, right, columns, self.arrangement.columns.run, k, step)
            for offset in range(step):
                yield _each(getitem, a, np.s_[:, offset, None]), _each(getitem, b, np.s_[:, offset]), k + offset

    def _load(self, tile: Tile, rows: Value, run: int, k: Value, step: int) -> Value:
        """These rows of a tile, from `k` on, as (rows, step)."""
        count = math.gcd(step if tile.layout.inner else run, 16 // tile.dtype.itemsize)
        if tile.layout.inner:
            values = tile.read(rows[:, None], k + arange(0, step, count), count).reshape(-1, step)
        else:
            values = tile.read(rows[::count], k + arange(step)[:, None], count).reshape(step, -1).T
        return values if tile.dtype.kind == "c" else values.astype(self.dtype)
