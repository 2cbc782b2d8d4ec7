"""Tensor cores a warp at a time (sm_80): `ldmatrix`, then `mma.sync`."""

from collections.abc import Callable, Iterator

from ...lang import Tile, Value, arange
from ...lang.isa.matrix import mma
from ..base import Terms
from .base import WarpGrid, blocks

KEPT_REGISTERS = 96


class MmaCore(WarpGrid):
    kept: dict[tuple[Tile, int], Value] | None = None  # fragments that later products need again

    def pieces(self, terms: Terms, release: Callable[[], None]) -> Iterator[tuple[slice, Value]]:
        planes = len({a for a, _ in terms})
        self.kept = (
            {} if planes * sum(self.shape) * self.depth * self.right.dtype.itemsize // 128 <= KEPT_REGISTERS else None
        )
        yield from super().pieces(terms, release)
        self.kept = None

    def multiply(self, total: Value, left: Tile, right: Tile) -> None:
        rows, columns = (extent // 16 for extent in self.shape)
        sums = total.reshape(rows, 2, columns, 2, 2).transpose(0, 2, 3, 1, 4).reshape(rows, columns, 2, 4)
        multiply = mma(left.made or left.dtype, right.dtype)
        for k in range(0, self.depth, 32 // right.dtype.itemsize):
            a, b = (self._blocks(tile, side, k) for side, tile in enumerate((left, right)))
            multiply(sums, a[:, None, None], b.reshape(columns, 2, 2))  # a block of b is two instructions'

    def _blocks(self, tile: Tile, side: int, k: int) -> Value:
        kept, rows = {} if self.kept is None else self.kept, self.origin[side] + arange(0, self.shape[side], 16)
        if (tile, k) not in kept:
            kept[tile, k] = blocks(tile, rows, k, down=side == 0).named("ab"[side])
        return kept[tile, k]
