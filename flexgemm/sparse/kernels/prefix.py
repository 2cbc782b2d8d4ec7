"""From counts to pointers, in one launch. Each block has a stretch of the counts."""

import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, loop_while, stack, variable
from ...lang.dtypes import i64, u64
from ...lang.monoids import along
from .analysis import THREADS, Relisting
from .team import Team

RUN = 4  # counts for a thread at a time
STEP = RUN * THREADS


def scan(
    counts: Pointer, count: Value, stretch: Value, sums: Pointer, total: Pointer, pointers: Pointer,
    relisting: Relisting | None,
) -> None:  # fmt: skip
    """There is one more pointer than there are counts. `sums` must start at zero, or be from the same counts."""
    lang.configure(threads=THREADS)
    team, block, dtype = Team(THREADS), lang.block_index(), pointers.dtype
    first = block * stretch
    stop = first + np.minimum(stretch, count - first)
    mine = variable(0, i64, name="mine")
    for base in lang.loop(first, stop, STEP, name="base"):
        at = base + team.rank + arange(0, STEP, THREADS)
        mine += along(0)(np.add, counts.get(at, at < stop).astype(i64))[0]
    own = team.scan(mine.copy())[1]
    with lang.when(team.rank == 0):
        sums.atomic("max", block, (own + 1).view(u64))
    if relisting:
        relisting.relist(first, stop)
    earlier_stretches = team.scan(_awaited(team, sums, block))[1]
    total.put(0, earlier_stretches + own, (stop == count) & (team.rank == 0))
    pointers.put(0, 0, (first == 0) & (team.rank == 0))
    before = variable(earlier_stretches.astype(dtype), name="before")
    for base in lang.loop(first, stop, STEP, name="base"):
        at = base + team.rank * RUN + arange(RUN)
        ends = list(counts.get(at, at < stop).astype(dtype))
        for place in range(1, RUN):
            ends[place] = ends[place] + ends[place - 1]
        earlier, whole = team.scan(ends[-1])
        pointers.put(at + 1, before + earlier + stack(ends), at < stop)
        before += whole
        team.sync()


def _awaited(team: Team, sums: Pointer, blocks: Value) -> Value:
    """This thread's share of the earlier blocks' sums, each posted plus one. None waits for a later block."""
    share = variable(0, i64, name="share")
    for block in team.each(blocks):
        posted = variable(0, u64, name="posted")
        for _ in loop_while(lambda: posted == 0):
            posted[...] = sums.atomic("max", block, 0)
        share += posted.view(i64) - 1
    return share.copy()
