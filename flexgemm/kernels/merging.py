"""Adding up a tile whose K is shared among blocks. Whichever warp finishes last adds all the parts, in their order."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import Tensor, Value, arange, lane_index, loop, shuffle, stack, sync_warp, variable, when
from ..lang.dtypes import i32
from ..lang.isa import memory
from .order import Work

IN_FLIGHT = 96  # registers of parts that are loaded before any is added


@attrs.frozen
class Merging:
    sums: Tensor  # by tile, warp, part, vector, lane, and element of a vector
    arrivals: Tensor  # a row with a count for each tile and warp. It starts at zero
    warps: int
    parts: Any

    def totals(self, warp: Value, work: Work, sums: Sequence[Value]) -> Iterator[list[Value]]:
        """Use it as a `for`, whose body runs with the whole sums in the warp that finishes last, and in no other."""
        (tile, part), warp, lane = work.share, warp % self.warps, lane_index()
        count = 16 // sums[0].dtype.itemsize
        mine = stack(sums).reshape(-1, count)

        def addresses(parts: Any) -> Value:
            return self.sums.address((tile, warp, parts, arange(mine.shape[0]), lane, 0))

        memory.store("global", addresses(part), mine)
        memory.fence()
        sync_warp()
        earlier = variable(0, name="earlier")
        with when(lane == 0):
            earlier[...] = memory.atomic("add", "global", i32)(self.arrivals.address((0, tile * self.warps + warp)), 1)
            memory.fence()
        sync_warp()
        with when(shuffle(earlier, 0) == self.parts - 1):
            total = variable(0, mine.dtype, shape=mine.shape, name="total")
            at_once = int(np.clip(IN_FLIGHT // (4 * mine.shape[0]), 1, 8))
            for first in loop(0, self.parts, at_once, name="part"):
                parts = first + arange(at_once)[:, None]
                for values in memory.load("global", addresses(parts), mine.dtype, count, parts < self.parts):
                    total += values
            yield list(total.reshape(len(sums), *sums[0].shape))
