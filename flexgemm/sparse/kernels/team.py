"""Threads that work on one row together: a warp, or a whole block."""

from typing import Any

import attrs
import numpy as np

from ... import lang
from ...lang import Pointer, Value, lane_index, shuffle
from ...lang.dtypes import DType, i32, u32
from ...lang.isa.bits import highest_bit, one_bit
from ...lang.isa.threads import WARP, ballot

BLOCK = 128  # threads, unless a team has more


@attrs.frozen(cache_hash=True)
class Size:
    """A class of rows: the threads that each gets, and their shared memory."""

    threads: int
    nodes: int  # of its trie
    cells: int  # for the sums of one window

    @property
    def teams(self) -> int:
        """In a block."""
        return BLOCK // WARP if self.threads == WARP else 1


def running_sum(x: Value, lanes: int = WARP) -> Value:
    """Over this lane and the earlier ones, within each group of so many."""
    lane = lane_index()
    for step in range(lanes.bit_length() - 1):
        x = x + np.where(lane % lanes >= 1 << step, shuffle(x, lane - (1 << step)), 0)
    return x


def each_lane(condition: Any) -> Any:
    """A kernel loop, for the whole warp, over the lanes in which this holds."""
    waiting = lang.variable(ballot(condition), u32, name="waiting")
    for _ in lang.loop_while(lambda: waiting != 0):
        lane = highest_bit(waiting)
        waiting[...] = waiting ^ one_bit(lane)
        yield lane


class Team:
    def __init__(self, threads: int, teams: int = 1) -> None:
        self.threads, self.teams, self.warps = threads, teams, threads // WARP
        self.rank = (lang.thread_index() % threads).named("rank")
        self.warp: Any = lang.warp_index() if self.warps > 1 else 0
        self.place: Any = lang.warp_index() if teams > 1 else 0  # in its block

    def shared(self, count: int, dtype: DType, name: str) -> Pointer:
        """Memory of its own."""
        count = lang.round_up(count * dtype.itemsize, 16) // dtype.itemsize
        own: Pointer = Pointer.shared(self.teams * count, dtype, name) + self.place * count
        return own

    def sync(self) -> None:
        lang.sync_block() if self.warps > 1 else lang.sync_warp()

    def each(self, count: Any, start: Any = 0) -> Any:
        """A kernel loop over this thread's share of a range."""
        return lang.loop(start + self.rank, count, self.threads)

    def scan(self, x: Value) -> tuple[Value, Value]:
        """The sum over the earlier threads, and over all. The team must synchronise before it comes here again."""
        running = running_sum(x)
        if self.warps == 1:
            return running - x, shuffle(running, WARP - 1)
        totals, lane = self.shared(self.warps, x.dtype, "totals"), lane_index()
        totals.put(self.warp, running, lane == WARP - 1)
        self.sync()
        ends = running_sum(totals[lane % self.warps], self.warps)
        earlier = np.where(self.warp > 0, shuffle(ends, self.warp - 1), 0)
        return earlier + running - x, shuffle(ends, self.warps - 1)


def item(threads: int = BLOCK) -> Value:
    """For a kernel with a thread to each item: this one's."""
    lang.configure(threads=threads)
    number: Value = lang.block_index() * threads + lang.thread_index()
    return number.astype(i32)
