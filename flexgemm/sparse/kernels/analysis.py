"""The work in each row of a product, and the lists of the rows that each size of team will take."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, lane_index, shuffle, stack, variable, when
from ...lang.dtypes import f32, i32
from ...lang.isa.threads import WARP, ballot
from ...lang.monoids import across, along
from .matrices import END, Csr
from .survey import FINDINGS, Words
from .team import Size, each_lane

THREADS = 256
PATIENT_TERMS, PATIENT_WORDS = 512, 64  # for each thread of a team, past which a larger team takes the row
SHARE = 16  # of a row's entries for each lane, past which the whole warp goes through them

# A row's outline has its first word, one past its last, and these. Light rows have a LEAST of -1.
LEAST, DEMAND = 2, 3  # the smallest size that its terms allow, by number; and the room that it was found to need


@attrs.frozen(cache_hash=True)
class Light:
    """A row with no more entries and terms than these is light, and one thread merges it."""

    ways: int
    terms: int


@attrs.define(eq=False)
class Lists:
    """A list of rows for each size."""

    rows: Any
    pitch: Any
    lengths: Any

    def enlist(self, row: Value, size: Any, count: int) -> None:
        """Every thread of the block must come here. A size of -1 puts its row in no list."""
        thread, places = lang.thread_index(), Pointer.shared(count, i32, "places")
        places.put(thread, 0, thread < count)
        lang.sync_block()
        place = variable(0, name="place")
        with when(size >= 0):
            place[...] = places.atomic("add", size, 1)
        lang.sync_block()
        with when((added := places.get(thread, thread < count)) > 0):
            places[thread] = self.lengths.atomic("add", thread, added)
        lang.sync_block()
        with when(size >= 0):
            (self.rows + size.astype("i8") * self.pitch)[places[size] + place] = row
        lang.sync_block()


def size_for(sizes: Sequence[Size], exceeds: Any) -> Any:
    """The number of the first that is not exceeded, or else the last."""
    return functools.reduce(np.add, (exceeds(size).astype(i32) for size in sizes[:-1]))


@attrs.define(eq=False)
class Relisting:
    """Once the rows are counted, each goes to the smallest team that has room for it."""

    outlines: Any
    lists: Lists
    sizes: tuple[Size, ...]

    def relist(self, first: Value, stop: Value) -> None:
        for base in lang.loop(first, stop, THREADS, name="base"):
            row = base + lang.thread_index()
            outline = self.outlines.read(row, 4, row < stop)
            size = np.maximum(outline[LEAST], size_for(self.sizes, lambda x, needs=outline[DEMAND]: needs > x.cells))
            self.lists.enlist(row, np.where((row < stop) & (outline[LEAST] >= 0), size, -1), len(self.sizes))


def _summary(a: Csr, b: Csr, words: Words, start: Any, stop: Any, step: Any) -> tuple[Value, Value]:
    """For some of A's entries: their terms and words; and where those start, and the complement of where they stop."""
    work, reach = variable(0, f32, shape=(2,), name="work"), variable([END, -1], i32, name="reach")
    for first in lang.loop(start, stop, 4 * step, name="first"):
        inside = (entries := first + step * arange(4)) < stop
        k = a.columns.get(entries, inside)
        (begin, end), rows = b.span(k, inside), words.rows.read(k, 4, inside)
        work += along(1)(np.add, stack([end - begin, rows[:, 1] - rows[:, 0]]).astype(f32))[:, 0]
        reach[...] = np.minimum(
            reach, along(1)(np.minimum, stack([np.where(inside, rows[:, 2], END), ~rows[:, 3]]))[:, 0]
        )
    return work, reach


def _combine(work: Value, reach: Value, lanes: Any) -> None:
    for step in (1, 2, 4, 8, 16):
        with when(step < lanes):
            work += shuffle(work, lane_index() ^ step)
            reach[...] = np.minimum(reach, shuffle(reach, lane_index() ^ step))


def analyse(
    a: Csr, b: Csr, words: Words, shift: Value, faults: Pointer, outlines: Pointer, lists: Lists, totals: Pointer,
    light: Light, sizes: tuple[Size, ...],
) -> None:  # fmt: skip
    """2 ** `shift` lanes take each row. `totals` gets the terms and the words of the rows that are not light.

    It does nothing if the surveys of A, B and a mask have found any `faults`.
    """
    lang.configure(threads=THREADS)
    thread, lanes, lane = lang.thread_index(), 1 << shift, lane_index()
    row, rank = lang.block_index() * (THREADS >> shift) + (thread >> shift), thread & lanes - 1
    wanted = (row < a.rows) & (ballot(faults.get(lane, lane < 3 * FINDINGS) != 0) == 0)
    start, stop = a.span(row, wanted)
    is_long = stop - start > SHARE * lanes
    work, reach = _summary(a, b, words, start + rank, np.where(is_long, start, stop), lanes)
    _combine(work, reach, lanes)
    for owner in each_lane(is_long & (rank == 0)):
        found = _summary(a, b, words, shuffle(start, owner) + lane, shuffle(stop, owner), WARP)
        _combine(*found, WARP)
        for mine, x in zip((work, reach), found, strict=True):
            mine[...] = np.where(lane == owner, x, mine)

    (terms, count), low, high = work, reach[0], ~reach[1]
    is_light = (terms == 0) | (stop - start <= light.ways) & (terms <= light.terms)
    least = np.where(is_light, -1, size_for(sizes, lambda size: terms > PATIENT_TERMS * size.threads))
    outlines.write(row, stack([low, high, least, 0 * low]), wanted & (rank == 0))
    # Rows whose words are full tend to share them, as those of a mesh do.
    leaves = np.minimum(count * count / terms, (high - low).astype(f32))
    size = size_for(sizes, lambda size: (leaves > size.nodes) | (count > PATIENT_WORDS * size.threads))
    is_listed = (rank == 0) & ~is_light
    shares = Pointer.shared(2 * THREADS // WARP, f32, "shares")
    shares.write(thread // WARP, across(WARP - 1)(np.add, np.where(is_listed, work, 0)), lane == 0)
    lists.enlist(row, np.where(is_listed, size, -1), len(sizes))
    total = along(0)(np.add, shares.get(thread + arange(0, 2 * THREADS // WARP, 2), thread < 2))[0]
    with when(total > 0):
        totals.atomic("add", thread, total)
