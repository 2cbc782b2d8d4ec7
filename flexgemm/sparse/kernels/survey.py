"""The first pass over a matrix. It checks every pointer and index, and may also pack the rows' columns into words.

A word has a bit for each of 32 neighbouring columns, so the pattern of a product takes one step for each word.
"""

from typing import Any

import attrs
import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, lane_index, shuffle, stack, variable, when
from ...lang.dtypes import i32
from ...lang.isa.bits import count_bits, highest_bit, one_bit
from ...lang.isa.threads import WARP, ballot, warp_reduction
from .matrices import END, Csr
from .team import BLOCK

BROKEN, STRAY, UNSORTED, FINDINGS = range(
    4
)  # the first two are `END` less the first such row, and the first such entry
ROUNDS = 4  # that are loaded at once


@attrs.define(eq=False)
class Words:
    rows: Any  # for each: where its words start and stop; its first word's number, and one past its last's
    pairs: Any  # a word's number, and its bits. A row's are in order, but a word may come in several pieces


def report(findings: Pointer, fault: int, where: Any, condition: Any) -> None:
    with when(condition):
        findings.atomic("max", fault, END - where)


def is_outside(index: Value, extent: Value) -> Any:
    return (index < 0) | (index >= extent)


def survey(x: Csr, run: Value, findings: Pointer, words: Words | None) -> None:
    """A warp takes `run` rows, a lane to each, and goes through all their entries."""
    lang.configure(threads=BLOCK)
    lane, first = lane_index(), (lang.block_index() * (BLOCK // WARP) + lang.warp_index()) * run
    rows = np.minimum(first + np.minimum(lane + arange(2), run), x.rows)
    ends = x.pointers[rows]
    broken = (ends[0] < 0) | (ends[1] < ends[0]) | (ends[1] > x.entries) | (rows[0] == 0) & (ends[0] != 0)
    report(findings, BROKEN, rows[0], broken)
    with when(ballot(broken) == 0):
        ends = ends.astype(i32)
        low, high = shuffle(ends[0], 0), shuffle(ends[1], WARP - 1)
        packing = words and _Packing(words, low)
        for base in lang.loop(low, high, ROUNDS * WARP, name="base"):
            entries = base + lane + arange(0, ROUNDS * WARP, WARP)
            inside, starts = entries < high, ends[0] - (entries - lane)
            columns, earlier = x.columns.get(entries, inside), x.columns.get(entries - 1, inside & (entries > low))
            for at in range(ROUNDS):
                with when(base + at * WARP < high):
                    follows = inside[at] & (warp_reduction("or")(one_bit(starts[at])) & one_bit(lane) == 0)
                    report(findings, STRAY, entries[at], inside[at] & is_outside(columns[at], x.width))
                    findings.put(UNSORTED, 1, follows & (columns[at] <= earlier[at]))
                    if packing:
                        joins = follows & (lane > 0) & (columns[at] >> 5 == earlier[at] >> 5)
                        packing.add(columns[at].astype(i32), inside[at], joins, ends - (base + at * WARP))
        if packing:
            with when(rows[1] > rows[0]):
                filled = ends[1] > ends[0]
                least, most = x.column(ends - arange(2), filled) >> 5
                packing.words.rows.write(rows[0], stack([*packing.ends, least, np.where(filled, most + 1, 0)]))


class _Packing:
    """A warp's words lie together, from the number of its first entry on."""

    def __init__(self, words: Words, low: Value) -> None:
        self.words, self.next = words, variable(low, name="next")
        self.ends = variable(low, shape=(2,), name="ends")  # of this lane's row

    def add(self, column: Value, inside: Any, joins: Any, ends: Value) -> None:
        """An entry in each lane, which may join the word of the one before. The row's `ends` count from lane 0."""
        lane, bits = lane_index(), one_bit(column & 31)
        heads = ballot(inside & ~joins)
        so_far = heads & one_bit(lane + 1) - 1
        depth = lane - highest_bit(so_far)
        for step in (1, 2, 4, 8, 16):
            bits = bits | np.where(depth >= step, shuffle(bits, lane - step), 0)
        is_last = inside & (ballot(joins) & one_bit(lane + 1) == 0)
        self.words.pairs.write(self.next + count_bits(so_far) - 1, stack([column >> 5, bits.view(i32)]), is_last)
        self.ends[...] = np.where(ends >= 0, self.next + count_bits(heads & one_bit(ends) - 1), self.ends)
        self.next += count_bits(heads)


def compare(x: Pointer, y: Pointer, count: Value, differs: Pointer) -> None:
    """Whether two arrays of indices differ anywhere."""
    lang.configure(threads=BLOCK)
    at = lang.block_index() * (ROUNDS * BLOCK) + lang.thread_index() + arange(0, ROUNDS * BLOCK, BLOCK)
    differs.put(0, 1, x.get(at, at < count) != y.get(at, at < count))
