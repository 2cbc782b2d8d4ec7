"""The first step of TileSpGEMM: which tiles the result may have. It is a product of patterns, with a warp to a row.

The room for them is a guess, so that the host need not wait. If it is too little, the last pointer is -1.
"""

from collections.abc import Iterator

import numpy as np

from ... import lang
from ...lang import Pointer, Value, lane_index, variable, when
from ...lang.isa.bits import one_bit
from ...lang.isa.threads import WARP
from .analysis import THREADS
from .matrices import END, Csr
from .prefix import Stretch, Tally
from .team import Team
from .trie import Trie
from .walk import Walk

NODES, ROWS = 512, THREADS // WARP  # for each warp; and for a block at a time


def find_tiles(a: Csr, b: Csr, c: Csr, counts: Pointer, tally: Tally) -> None:
    stretch, warp = Stretch(a.rows, ROWS), Team(WARP, ROWS)
    trie = Trie(warp, NODES, (variable(0, name="low"), lang.ceil_div(b.width, 32)))

    def windows(row: Value) -> Iterator[None]:
        walk = Walk(warp, a, row)

        def words() -> Iterator[tuple[Value, Value]]:
            spans = walk.rounds(lambda *k: trie.within(b.columns, *b.span(*k), 32), alone=True, values=False)
            for rounds in spans:
                column = b.column(rounds.items)
                yield column >> 5, one_bit(column & 31)

        for _ in trie.windows(*trie.reach):
            walk.forget()
            trie.grow(words, walk.forget)
            yield

    for row in lang.loop(stretch.first + warp.place, stretch.stop, ROWS, name="row"):
        count = variable(0, name="count")
        for _ in windows(row):
            count += trie.columns()
        counts.put(row, count, lane_index() == 0)
    lang.sync_block()
    fits = stretch.add_up(counts.get, tally, c.pointers) <= c.entries
    is_last = (stretch.first < a.rows) & (stretch.stop == a.rows)
    c.pointers.put(a.rows, -1, is_last & ~fits & (lang.thread_index() == 0))
    with when(fits):
        for row in lang.loop(stretch.first + warp.place, stretch.stop, ROWS, name="row"):
            place = variable(c.pointers[row + 1] - counts[row], name="place")
            for _ in windows(row):
                place += trie.branch(0, place, END, lambda at, key: c.columns.put(at, key + trie.low * 32))


def number_tiles(
    grid: Csr, counts: Pointer, entries: Tally, offsets: Pointer, filled: Tally, numbers: Pointer | None
) -> None:
    """Once their entries are counted: where each one's start, and its number among those that have any."""
    stretch = Stretch(np.maximum(grid.pointers[grid.rows], 0))
    stretch.add_up(counts.get, entries, offsets)
    if numbers:
        stretch.add_up(lambda *at: counts.get(*at) > 0, filled, numbers)
