"""The tensor cores for float64 (sm_80). Their fragments are plain loads, and they round as multiply-add does."""

import numpy as np

from ...lang import Tile, Value, arange, lane_index
from ...lang.isa.matrix import double_mma
from .base import WarpGrid

STEPS = np.array([[0, 1], [4, 5]], np.int32)  # for each of the two instructions in 16 of K, and each of a lane's two k


class DmmaCore(WarpGrid):
    def multiply(self, total: Value, left: Tile, right: Tile) -> None:
        rows, columns = self.shape[0] // 16, self.shape[1] // 8
        sums = total.reshape(rows, 2, columns, 2).transpose(0, 2, 1, 3).reshape(rows, columns, 4)
        for k in range(0, right.layout.shape[1], 16):
            for steps in STEPS:
                a, b = (self._elements(tile, side, k, steps) for side, tile in enumerate((left, right)))
                double_mma(self.hopper)(sums, a.transpose(0, 2, 1).reshape(rows, 1, 4), b.reshape(columns, 2))

    def _elements(self, tile: Tile, side: int, k: int, steps: np.ndarray) -> Value:
        """For each strip of 16, two rows at two values of k.

        A sum does not mind which k a lane takes, if A and B agree. A row's four lanes take 0, 3, 12 and 15, each XOR
        a step. That avoids bank conflicts in a swizzled tile, whichever axis is contiguous. Loads of 128 bits would
        need as many passes, and then moves to put their halves in the instruction's order.
        """
        lane = lane_index()
        rows, ks = lane // 4 + arange(0, 16, 8), (lane % 2 * 3 + (lane & 2) * 6) ^ steps
        strips = tile.shifted(self.origin[side]).shifted(arange(0, self.shape[side], 16)[:, None, None], k)
        return strips[rows[:, None], ks].named("ab"[side])
