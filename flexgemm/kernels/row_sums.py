"""Sparse times dense: each row of the result is a sum of the rows of B that its entries pick.

A few lanes take a row, some columns at a time. A long row is left to the first blocks: it gets a whole one for
each tile of columns, before that block goes on to its short rows.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from .. import lang
from ..lang import Pointer, Value, arange, lane_index, loop, shuffle, variable, when
from ..lang.dtypes import i32
from ..lang.formula import Formula
from ..lang.isa import memory
from ..operators.termwise import Parts, Termwise
from .counting import unravel

THREADS = 256
AT_ONCE = 4  # entries whose rows of B a thread has in flight


@attrs.frozen
class RowSums:
    epilogue: Formula  # with an output for each place
    places: tuple[Formula, ...]
    pointers: Formula
    entries: Formula  # an entry's index, and the parts of its value
    left: Formula  # of those parts, as its accumulators
    right: Formula
    present: Formula | None  # which of B's elements are
    arithmetic: Termwise
    sizes: tuple[Any, Any, Any, Any]  # M, N, K, and the entries
    lanes: int  # along a row
    sharers: int  # groups of those, which take its entries in turn
    run: int  # neighbouring columns, of which a lane has `runs`
    runs: int
    stored_runs: tuple[int, ...]  # for each place, the neighbours that it takes as a vector
    longest: Any  # entries in a short row
    seekers: Any  # blocks that look for long rows, in each tile of columns

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (
            self.epilogue,
            *self.places,
            self.pointers,
            self.entries,
            self.left,
            self.right,
            *filter(None, [self.present]),
        )

    @property
    def shape(self) -> tuple[Any, Any]:
        return self.sizes[:2]

    @property
    def tile(self) -> tuple[int, int]:
        """Of a block that takes short rows."""
        return THREADS // (self.lanes * self.sharers), self.lanes * self.runs * self.run

    @property
    def blocks(self) -> int:
        down, along = map(lang.ceil_div, self.shape, self.tile)
        return int(max(down, self.seekers) * along)

    def span(self, row: Value) -> tuple[Any, Any, Any]:
        """Its entries, and whether it is long. Past the last row there are none."""
        (ends,) = self.pointers((row + arange(2),))
        start, stop = np.clip(ends, 0, self.sizes[3]).astype(i32)
        stop = np.where(row < self.sizes[0], stop, start)
        return start, stop, stop - start > self.longest

    def columns(self, first: Any) -> Value:
        starts = first + (lang.thread_index() % self.lanes + arange(self.runs) * self.lanes) * self.run
        columns: Value = starts[:, None] + arange(self.run)
        return columns.reshape(-1)

    def sums(self, row: Value, columns: Value, start: Any, stop: Any, step: int) -> list[Value]:
        arithmetic = self.arithmetic
        total = [variable(x, shape=columns.shape, name="acc") for x in arithmetic.zero]
        for first in loop(start, stop, AT_ONCE * step, name="first"):
            entries = first + step * arange(AT_ONCE)[:, None]
            k, *values = self.entries((np.minimum(entries, stop - 1),))
            is_inside = (k >= 0) & (k < self.sizes[2])
            k, wanted = (k * is_inside).astype(i32), is_inside & (entries < stop)
            x = arithmetic.widened(self.left((row, k), values))
            y = arithmetic.widened(self.right((k, columns), run=(-1, self.run)))
            wanted = wanted & self.present((k, columns))[0] if self.present else wanted
            for at in range(AT_ONCE):
                with when(True if self.present else wanted[at, 0]):
                    added = arithmetic.added(total, [part[at] for part in x], [part[at] for part in y])
                    for old, new in zip(total, added, strict=True):
                        old[...] = np.where(wanted[at], new, old) if self.present else new
        return total

    def across(self, total: Parts, lanes: int) -> Parts:
        """Over the groups among so many lanes."""
        for bit in range(self.lanes.bit_length() - 1, lanes.bit_length() - 1):
            total = self.arithmetic.merged(total, [shuffle(x, lane_index() ^ 1 << bit) for x in total])
        return total

    def store(self, row: Value, columns: Value, total: Parts) -> None:
        results = self.epilogue((row, columns), total, (-1, self.run))
        for place, run, values in zip(self.places, self.stored_runs, results, strict=True):
            tensor, position = place.location((row, columns[::run]))
            inside = tensor.contains(position) & (columns[::run] < self.sizes[1])
            addresses = tensor.address(position).broadcast_to(inside.shape)
            memory.store("global", addresses, values.astype(tensor.dtype).reshape(-1, run), inside)


def row_sums(job: RowSums, hopper: bool) -> None:
    lang.configure(threads=THREADS, resident=3)
    if hopper:
        lang.start_early()
    thread, team = lang.thread_index(), job.lanes * job.sharers
    down, along = unravel(lang.block_index(), (None, lang.ceil_div(job.sizes[1], job.tile[1])))
    row, rank = down * job.tile[0] + thread // team, thread % team // job.lanes
    columns, (start, stop, is_long) = job.columns(along * job.tile[1]), job.span(row)
    with when(down < job.seekers):
        for long_row in _long_rows(job, down):
            _sum_long_row(job, long_row, columns)
    total = job.across(job.sums(row, columns, start + rank, np.where(is_long, start, stop), job.sharers), team)
    with when((row < job.sizes[0]) & ~is_long & (rank == 0)):
        job.store(row, columns, total)


def _long_rows(job: RowSums, seeker: Value) -> Iterator[Value]:
    """Each thread looks at one row. They lie far apart, since long rows tend to be neighbours."""
    thread, found = lang.thread_index(), Pointer.shared(THREADS + 1, i32, "found")
    row = thread * job.seekers + seeker
    found.put(THREADS, 0, thread == 0)
    lang.sync_block()
    with when(job.span(row)[2]):
        found[found.atomic("add", THREADS, 1)] = row
    lang.sync_block()
    for at in loop(0, found[THREADS], name="at"):
        yield found[at]


def _sum_long_row(job: RowSums, row: Value, columns: Value) -> None:
    """The warps' sums are added in order."""
    thread, warps, (start, stop, _) = lang.thread_index(), THREADS // 32, job.span(row)
    total = job.across(job.sums(row, columns, start + thread // job.lanes, stop, THREADS // job.lanes), 32)
    cells = [Pointer.shared(warps * job.tile[1], x.dtype, "cells") + job.columns(0) for x in total]
    for place, x in zip(cells, total, strict=True):
        place.put(thread // 32 * job.tile[1], x, lane_index() < job.lanes)
    lang.sync_block()
    with when(thread < job.lanes):
        for warp in range(1, warps):
            total = job.arithmetic.merged(total, [place[warp * job.tile[1]] for place in cells])
        job.store(row, columns, total)
    lang.sync_block()
