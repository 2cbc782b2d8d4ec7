"""Adding up a tile whose K is shared among blocks. Whichever warp finishes last adds all the parts, in their order.

No block waits for another. Arrivals are counted in the workspace, which no launch clears: a count is valid only under
a tag of 54 random bits, which is drawn in each process. The first to come puts it there, and the last removes it.
"""

import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import (
    Long,
    Tensor,
    Value,
    arange,
    block_index,
    ceil_div,
    lane_index,
    loop,
    shuffle,
    stack,
    sync_warp,
    variable,
    when,
)
from ..lang.dtypes import i32, u64
from ..lang.isa import memory
from ..lang.isa.threads import WARP
from .order import Share

COUNT_BITS = 8
TAG = Long((secrets.randbits(55) | 1) << COUNT_BITS)  # odd, since 0 stands for none


@attrs.frozen
class Merging:
    sums: Tensor  # by `Share.slot`, block of a cluster, warp, vector, lane, and element of a vector
    arrivals: Tensor  # by tile, block of a cluster, and warp
    blocks: int
    warps: int
    registers: int  # for parts that are loaded before any is added
    tag: Any = TAG

    def _whose(self, warp: Value) -> tuple[Any, Any]:
        return block_index() % self.blocks, warp % self.warps

    def _counter(self, warp: Value, share: Share) -> Value:
        return self.arrivals.address((share.tile, *self._whose(warp)))

    def prepare(self, warp: Value, share: Share) -> None:
        """Before the products. No one removes a tag until all have come, so a late swap cannot reset a count."""
        with when(share.is_part & (lane_index() == 0)):
            counter, tag = self._counter(warp, share), self.tag.view(u64)
            found = memory.atomic("add", "global", u64)(counter, 0)
            with when((found ^ tag) >> COUNT_BITS != 0):
                memory.atomic("cas", "global", u64)(counter, found, tag)

    def _is_last(self, warp: Value, share: Share, arriving: int) -> Any:
        earlier = variable(0, name="earlier")
        sync_warp()
        with when(lane_index() == 0):
            found = memory.atomic("add", "global", u64, ordered=True)(self._counter(warp, share), arriving)
            earlier[...] = (found & 2**COUNT_BITS - 1).astype(i32)
        sync_warp()
        return shuffle(earlier, 0) == share.parts - 1

    def totals(self, warp: Value, share: Share, sums: Sequence[Value]) -> Iterator[list[Value]]:
        """Use it as a `for`, whose body runs with the whole sums in the warp that finishes last, and in no other."""
        total = variable(stack(sums).reshape(-1, 16 // sums[0].dtype.itemsize), name="total")
        last = variable(~share.is_part, name="last")
        with when(share.is_late & ~last):  # the others have probably finished, and then this part need not be stored
            last[...] = self._is_last(warp, share, 0)
        with when(~last):
            memory.store("global", self._addresses(warp, share, share.part, range(total.shape[0])), total)
            last[...] = self._is_last(warp, share, 1)
        with when(last):
            with when(share.is_part):
                memory.store("global", self._counter(warp, share), variable(0, u64, shape=(1,)), lane_index() == 0)
                self._add_up(warp, share, total)
            yield list(total.reshape(len(sums), *sums[0].shape))

    def _addresses(self, warp: Value, share: Share, parts: Any, vectors: range) -> Any:
        first = self.sums.address((share.slot + parts, *self._whose(warp), 0, lane_index(), 0))
        return first + np.array(vectors, u64) * 16 * WARP

    def _add_up(self, warp: Value, share: Share, total: Value) -> None:
        """`total` has this warp's own part, which is of use only if it is one of the first two, for those commute."""
        length, count = total.shape
        batch = ceil_div(length, ceil_div(4 * length, self.registers))  # vectors of one part
        at_once = int(np.clip(self.registers // (4 * length), 1, 8))
        for first in loop((share.part < 2).astype(i32), share.parts, at_once, name="part"):
            parts = first + arange(at_once)[:, None]
            stored = np.where((parts == 1) & (share.part == 1), 0, parts)
            for at in range(0, length, batch):
                addresses = self._addresses(warp, share, stored, range(length)[at : at + batch])
                loaded = memory.load("global", addresses, total.dtype, count, parts < share.parts)
                total[at : at + batch] = sum(loaded, np.where(first == 0, 0, total[at : at + batch]))
        total += 0  # so that a sum of zeros has one sign, whoever is last
