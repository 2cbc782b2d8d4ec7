"""What the cores share: a grid of warps over the block's tile."""

import functools
from collections.abc import Iterator
from typing import Any

from ...lang import Tile, TileLayout, Value, arange, as_value, lane_index, variable
from ...lang.dtypes import DType, i32, u32
from ...lang.fragment import TENSOR_CORE, Placement
from ...lang.isa.matrix import load_matrices
from ..base import Accumulator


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
        self.depth, self.hopper = left.shape[1], hopper

    @property
    def placement(self) -> Placement:
        return Placement(TENSOR_CORE, self.origin, self.shape)

    def sides(self, a: Any, b: Any) -> tuple[Any, Any]:
        return (b, a) if self.swap else (a, b)

    def accumulator(self) -> Accumulator:
        return Registers(self)

    @functools.cached_property
    def scratch(self) -> Accumulator:
        return self.accumulator()

    def multiply(self, total: Value, left: Tile, right: Tile) -> None:
        """Add this thread's share of `left @ right.T` to `total`."""
        raise NotImplementedError

    def terms(self, a: Any, b: Any, depth: Any, *, compact: bool = False) -> Iterator[tuple[Any, Any, Any]]:
        raise TypeError("only the scalar core has `terms`: give the operator `tensor_cores = False`")

    def settle(self, pending: int = 0) -> None:
        pass


def blocks(tile: Tile, rows: Any, k: Any, *, down: bool = True) -> Value:
    """The 16 x 16 blocks at (rows, k), as the tensor cores take them: four registers each. See `isa.matrix`."""
    if tile.function is not None:
        return _computed_blocks(tile, rows, k)
    words: Value = load_matrices(4, transpose=not tile.layout.inner)(tile.matrix_rows(rows, k, down=down))
    return words ^ 0x80008000 if tile.negated else words


def _computed_blocks(tile: Tile, rows: Any, k: Any) -> Value:
    assert tile.function is not None
    lane, word = lane_index(), arange(4)[:, None]
    i = as_value(rows, i32)[..., None, None] + (lane // 4 + word % 2 * 8)
    j = as_value(k, i32)[..., None, None] + (lane % 4 * 2 + (word // 2 * 8 + arange(2)))
    if tile.dtype.itemsize == 2:
        values = tile.function(blocks(Tile(tile.layout, tile.address), rows, k)[..., None].view(tile.dtype), i, j)
        values = -values if tile.negated else values
    else:
        values = tile.read(i[..., 0], j[..., 0], 2) if tile.layout.inner else tile[i, j]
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
