"""Whether CSR is sound and canonical. It says no more than that, and so can be dealt by entries as well as by rows.

The columns may fail to rise only where a row starts. So it counts those that fail, less those at the starts of rows.
"""

from collections.abc import Iterator

import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, lane_index, variable, when
from ...lang.dtypes import i32
from ...lang.isa.threads import WARP, block_count, warp_reduction
from .matrices import Csr

FAULT, DESCENTS = range(2)
THREADS = 256
STEP = 4 * THREADS  # rows or entries that a block loads at once


def screen(x: Csr, verdict: Pointer) -> None:
    """`verdict` must be zeros. It ends as zeros just if the matrix is canonical, and has no unused entries."""
    lang.configure(threads=THREADS)
    descents = variable(0, i32, name="descents")
    for entries, inside in _shares(x.entries):
        follows = inside & (entries > 0)
        columns, earlier = x.columns.get(entries, inside), x.columns.get(entries - 1, follows)
        verdict.put(FAULT, 1, inside & ((columns < 0) | (columns >= x.width)))
        descents += sum((follows & (columns <= earlier)).astype(i32))
    for rows, inside in _shares(x.rows + 1):
        start, stop = x.pointers.get(rows, inside), x.pointers.get(np.minimum(rows + 1, x.rows), inside)
        broken = (stop < start) | (rows == 0) & (start != 0) | (rows == x.rows) & (start != x.entries)
        verdict.put(FAULT, 1, inside & broken)
        follows, entries = (start > 0) & (start < stop) & (start < x.entries), start.astype(i32)
        columns, earlier = x.columns.get(entries, follows), x.columns.get(entries - 1, follows)
        descents -= sum((follows & (columns <= earlier)).astype(i32))
    _add_up(descents, verdict)


def _shares(count: Value) -> Iterator[tuple[Value, Value]]:
    """A thread's next few items, and which of them exist."""
    for step in lang.loop(lang.block_index(), lang.ceil_div(count, STEP), block_count(), name="step"):
        items = step * STEP + lang.thread_index() + arange(0, STEP, THREADS)
        yield items, items < count


def _add_up(descents: Value, verdict: Pointer) -> None:
    """With one atomic operation for the block, since all of them go to the same word."""
    sums = Pointer.shared(THREADS // WARP, i32, "sums")
    sums.put(lang.warp_index(), warp_reduction("add")(descents), lane_index() == 0)
    lang.sync_block()
    with when(lang.thread_index() == 0):
        verdict.atomic("add", DESCENTS, sum(sums[arange(THREADS // WARP)]))
