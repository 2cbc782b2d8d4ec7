"""From counts to pointers, in two launches. Each block has a stretch of the counts."""

from typing import Any

import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, stack, variable, when
from ...lang.dtypes import i64, u64
from ...lang.monoids import along
from .analysis import DEMAND, LEAST, THREADS, Lists, size_for
from .team import Size, Team

RUN = 4  # counts for a thread at a time
STEP = RUN * THREADS


def _stretch(count: Value, stretch: Value) -> tuple[Any, Any]:
    first = lang.block_index() * stretch
    return first, first + np.minimum(stretch, count - first)


def tally(counts: Pointer, count: Value, stretch: Value, sums: Pointer, total: Pointer) -> None:
    """Each stretch's sum. `total` must start at zero."""
    lang.configure(threads=THREADS)
    team, mine, (first, stop) = Team(THREADS), variable(0, i64, name="mine"), _stretch(count, stretch)
    for base in lang.loop(first, stop, STEP, name="base"):
        at = base + team.rank + arange(0, STEP, THREADS)
        mine += along(0)(np.add, counts.get(at, at < stop).astype(i64))[0]
    whole = team.scan(mine.copy())[1]
    with when(team.rank == 0):
        sums[lang.block_index()] = whole
        total.view(u64).atomic("add", 0, whole)


def scan(counts: Pointer, count: Value, stretch: Value, sums: Pointer, pointers: Pointer) -> None:
    """There is one more pointer than there are counts."""
    lang.configure(threads=THREADS)
    team, dtype, (first, stop) = Team(THREADS), pointers.dtype, _stretch(count, stretch)
    mine = variable(0, dtype, name="mine")
    for block in team.each(lang.block_index()):
        mine += sums[block].astype(dtype)
    before = variable(team.scan(mine.copy())[1], name="before")
    pointers.put(0, 0, (first == 0) & (team.rank == 0))
    for base in lang.loop(first, stop, STEP, name="base"):
        at = base + team.rank * RUN + arange(RUN)
        ends = list(counts.get(at, at < stop).astype(dtype))
        for place in range(1, RUN):
            ends[place] = ends[place] + ends[place - 1]
        earlier, whole = team.scan(ends[-1])
        pointers.put(at + 1, before + earlier + stack(ends), at < stop)
        before += whole
        team.sync()


def relist(outlines: Pointer, rows: Value, lists: Lists, sizes: tuple[Size, ...]) -> None:
    """Once the rows are counted, each goes to the smallest team that has room for it."""
    lang.configure(threads=THREADS)
    row = lang.block_index() * THREADS + lang.thread_index()
    outline = outlines.read(row, 4, row < rows)
    size = np.maximum(outline[LEAST], size_for(sizes, lambda size: outline[DEMAND] > size.cells))
    lists.enlist(row, np.where((row < rows) & (outline[LEAST] >= 0), size, -1), len(sizes))
