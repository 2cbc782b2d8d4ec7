"""From counts to pointers, in one launch. Each block has a stretch of the counts."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, loop_while, stack, variable
from ...lang.dtypes import i32, i64, u64
from ...lang.monoids import along
from .analysis import THREADS, Relisting
from .team import Team

MAX_STRETCHES = 512
RUN = 4  # counts for a thread at a time
STEP = RUN * THREADS
Counts = Callable[[Value, Any], Value]  # some of them, where they are wanted


@attrs.define(eq=False)
class Tally:
    sums: Any  # for each stretch; they must start at zero
    total: Any


def stretches(count: int, unit: int = THREADS) -> int:
    return min(lang.ceil_div(count or 1, unit), MAX_STRETCHES)


class Stretch:
    """This block's share of so many counts. It starts at a multiple of the `unit`, and may be empty."""

    def __init__(self, count: Value, unit: int = THREADS) -> None:
        lang.configure(threads=THREADS)
        self.team, self.count = Team(THREADS), count
        length = lang.round_up(lang.ceil_div(count, lang.block_count()), unit)
        self.first, self.stop = np.minimum((lang.block_index() + arange(2)).astype(i64) * length, count).astype(i32)

    def add_up(self, counts: Counts, tally: Tally, pointers: Pointer, meanwhile: Any = None) -> Any:
        """There is one more pointer than there are counts. It gives this stretch's last, in 64 bits.

        `meanwhile` gets the stretch's ends, and runs while the earlier blocks catch up.
        """
        team, block, first, stop, dtype = self.team, lang.block_index(), self.first, self.stop, pointers.dtype
        mine = variable(0, i64, name="mine")
        for base in lang.loop(first, stop, STEP, name="base"):
            at = base + team.rank + arange(0, STEP, THREADS)
            mine += along(0)(np.add, counts(at, at < stop).astype(i64))[0]
        own = team.scan(mine.copy())[1]
        with lang.when(team.rank == 0):
            tally.sums.atomic("max", block, (own + 1).view(u64))
        if meanwhile:
            meanwhile(first, stop)
        earlier_stretches = team.scan(_awaited(team, tally.sums, block))[1]
        tally.total.put(0, end := earlier_stretches + own, (stop == self.count) & (team.rank == 0))
        pointers.put(0, 0, (first == 0) & (team.rank == 0))
        before = variable(earlier_stretches.astype(dtype), name="before")
        for base in lang.loop(first, stop, STEP, name="base"):
            at = base + team.rank * RUN + arange(RUN)
            ends = list(counts(at, at < stop).astype(dtype))
            for place in range(1, RUN):
                ends[place] = ends[place] + ends[place - 1]
            earlier, whole = team.scan(ends[-1])
            pointers.put(at + 1, before + earlier + stack(ends), at < stop)
            before += whole
            team.sync()
        return end


def scan(counts: Pointer, count: Value, tally: Tally, pointers: Pointer, relisting: Relisting | None) -> None:
    stretch = Stretch(count)
    stretch.add_up(counts.get, tally, pointers, relisting.relist if relisting else None)


def _awaited(team: Team, sums: Pointer, blocks: Value) -> Value:
    """This thread's share of the earlier blocks' sums, each posted plus one. None waits for a later block."""
    share = variable(0, i64, name="share")
    for block in team.each(blocks):
        posted = variable(0, u64, name="posted")
        for _ in loop_while(lambda: posted == 0):
            posted[...] = sums.atomic("max", block, 0)
        share += posted.view(i64) - 1
    return share.copy()
