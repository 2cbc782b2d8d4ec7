"""What the cores share: a grid of warps over the block's tile."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from ...lang import Tile, TileLayout, Value, arange, lane_index, variable
from ...lang.dtypes import DType, f32, u32
from ...lang.fragment import TENSOR_CORE, Placement
from ...lang.isa.convert import round_tf32
from ...lang.isa.matrix import load_matrices
from ..base import Accumulator, Terms

ALL = slice(None)
SIGNS = {1: 0x80808080, 2: 0x80008000, 4: 0x80000000}  # in a register of floats, by their size


class WarpGrid:
    """A core. `left` and `right` are laid out as the tiles whose rows become the block tile's rows, and its columns.

    Those are tiles of B and of A if the operands are swapped. Operators need not know: `sides` puts them in order.
    """

    busy = False

    def __init__(
        self,
        warp: Value,
        warps: tuple[int, int],
        left: TileLayout,
        right: TileLayout,
        dtype: DType,
        swap: bool,
        hopper: bool,
    ) -> None:
        self.warp, self.warps, self.left, self.right, self.dtype, self.swap = warp, warps, left, right, dtype, swap
        self.shape = left.shape[0] // warps[0], right.shape[0] // warps[1]
        self.origin = warp % warps[0] * self.shape[0], warp // warps[0] * self.shape[1]
        self.depth, self.hopper = right.shape[1], hopper

    @property
    def placement(self) -> Placement:
        return Placement(TENSOR_CORE, self.origin, self.shape)

    def sides(self, a: Any, b: Any) -> tuple[Any, Any]:
        return (b, a) if self.swap else (a, b)

    def accumulator(self) -> Accumulator:
        return Registers(self)

    def pieces(self, terms: Terms, release: Callable[[], None]) -> Iterator[tuple[slice, Value]]:
        part = self.accumulator()
        for a, b in terms:
            part.add_product(a, b)
        release()
        yield ALL, part.read()

    def multiply(self, total: Value, left: Tile, right: Tile) -> None:
        """Add this thread's share of `left @ right.T` to `total`."""
        raise NotImplementedError

    def terms(self, a: Any, b: Any, depth: Any, *, compact: bool = False) -> Iterator[tuple[Any, Any, Any]]:
        raise TypeError("only the scalar core has `terms`: give the operator `tensor_cores = False`")

    def settle(self, pending: int = 0) -> None:
        pass


def blocks(tile: Tile, rows: Value, k: int, *, down: bool = True, strips: slice = ALL) -> Value:
    """The blocks of 16 rows x 32 bytes at (rows[strips], k), as the tensor cores take them: four registers each."""
    words: Value
    rows = rows[strips]
    if tile.fragments is not None:
        words = tile.fragments(rows, k, strips)
    elif tile.function is not None:
        words = _computed_blocks(tile, rows, k)
    else:
        words = load_matrices(4, transpose=not tile.layout.inner)(tile.matrix_rows(rows, k, down=down))
    dtype = tile.made or tile.dtype
    words = round_tf32(words.view(f32)) if dtype == f32 else words
    return words ^ SIGNS[dtype.itemsize] if tile.negated else words


def _computed_blocks(tile: Tile, rows: Value, k: int) -> Value:
    assert tile.function is not None and tile.made is not None
    lane, word, count = lane_index(), arange(4)[:, None], 4 // tile.made.itemsize
    i = rows[..., None, None] + (lane // 4 + word % 2 * 8)
    j = lane % 4 * count + (k + word // 2 * 4 * count + arange(count))
    if tile.dtype.itemsize == tile.made.itemsize and (tile.layout.inner or count == 2):
        stored = load_matrices(4, transpose=not tile.layout.inner)(tile.matrix_rows(rows, k))
        values = tile.function(stored[..., None].view(tile.dtype), i, j)
    else:
        tile, run = attrs.evolve(tile, negated=False), math.gcd(count, 16 // tile.dtype.itemsize)
        values = tile.read(i, j[..., ::run], run).reshape(-1, 4, count) if tile.layout.inner else tile[i, j]
    return values.view(u32)[..., 0]


class Registers:
    """The accumulator of a core whose products are done as soon as they are issued."""

    def __init__(self, core: WarpGrid) -> None:
        self.core = core
        self.total = variable(0, core.dtype, shape=core.placement.held, name="acc")

    def add_product(self, a: Tile, b: Tile) -> None:
        self.core.multiply(self.total, *self.core.sides(a, b))

    def read(self) -> Value:
        return self.total

    def clear(self) -> None:
        self.total[...] = 0
