"""The tensor cores for float64 (sm_80). Their fragments are plain loads, and they round as multiply-add does."""

from ...lang import Tile, Value, arange, lane_index
from ...lang.isa.matrix import double_mma
from .base import WarpGrid


class DmmaCore(WarpGrid):
    def multiply(self, total: Value, left: Tile, right: Tile) -> None:
        rows, columns = self.shape[0] // 16, self.shape[1] // 8
        sums = total.reshape(rows, 2, columns, 2).transpose(0, 2, 1, 3).reshape(rows, columns, 4)
        for k in range(0, self.depth, 16):
            for half in (0, 1):
                a, b = (self._pairs(tile, side, k, half) for side, tile in enumerate((left, right)))
                double_mma(self.hopper)(sums, a.transpose(0, 2, 1).reshape(rows, 1, 4), b.reshape(columns, 2))

    def _pairs(self, tile: Tile, side: int, k: int, half: int) -> Value:
        """For two rows of each strip of 16, two neighbours along K.

        A sum does not mind which k a lane takes, if A and B agree. Of the eight pairs in 16, a row's four lanes take
        0, 3, 5 and 6, and then the others. That avoids bank conflicts in a swizzled tile, whichever axis is contiguous.
        """
        lane = lane_index()
        rows, first = lane // 4 + arange(0, 16, 8), k + 2 * (lane % 4 * 2 + (lane ^ lane >> 1 ^ half) % 2)
        strips, tile = arange(0, self.shape[side], 16)[:, None], tile.from_row(self.origin[side])
        if tile.layout.inner:
            return tile.from_row(strips).read(rows, first, 2).named("ab"[side])
        return tile.from_row(strips[..., None])[rows[:, None], first + arange(2)].named("ab"[side])
