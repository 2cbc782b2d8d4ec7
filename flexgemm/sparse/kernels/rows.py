"""Rows that take a team. Their pattern is a trie, made once to count them and again to fill them."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from ... import lang
from ...lang import Pointer, Value, lane_index, loop_while, variable, when
from ...lang.dtypes import i32, i64, part, u32, unsigned
from ...lang.isa.bits import count_bits, one_bit
from ...operators.termwise import Parts, Termwise
from .analysis import DEMAND
from .matrices import Csr, finished, parts, whole
from .survey import Words
from .team import Size, Team
from .trie import Trie
from .walk import ROUNDS, Rounds, Walk


@attrs.define(eq=False)
class Job:
    a: Csr
    b: Csr
    words: Words | None  # of B. With none, the result's pattern is already known: it is the guide's
    guide: Csr | None  # a pattern that has all of the result's
    is_masked: bool  # some terms fall outside the guide
    outlines: Any


class _Row:
    def __init__(self, job: Job, team: Team, row: Value, nodes: int) -> None:
        self.job, self.team, self.row = job, team, row
        low, high = job.outlines.read(row, 2 * 2)[:2]
        self.trie, self.walk = Trie(team, nodes, (low, high)), Walk(team, job.a, row)
        if job.guide:  # the result's may be past 2^31
            start, stop = job.guide.pointers[row + lang.arange(2)]
            self.guide, self.guided = job.guide.columns + start, (stop - start).astype(i32)

    def windows(self) -> Iterator[None]:
        low, high = self.trie.reach
        if self.job.guide and self.job.is_masked:
            first, last = self.guide.get(lang.arange(2) * (self.guided - 1), self.guided > 0).astype(i32) >> 5
            low, high = np.maximum(low, first), np.where(self.guided > 0, np.minimum(high, last + 1), 0)
        for _ in self.trie.windows(low, high):
            self.walk.forget()
            yield

    def product_words(self) -> Iterator[tuple[Value, Value]]:
        words: Any = self.job.words

        def span(k: Value, wanted: Any) -> tuple[Value, Value]:
            start, stop = words.rows.read(2 * k.astype(i64), 2, wanted)
            return self.trie.within(words.pairs, start, stop, 1, 2)

        for rounds in self.walk.rounds(span, alone=False, values=False):
            pairs = words.pairs.read(rounds.items, 2)
            yield pairs[:, 0], pairs[:, 1].view(u32)

    def guide_words(self) -> Iterator[tuple[Value, Value]]:
        start, stop = self.trie.within(self.guide, 0 * self.guided, self.guided, 32, sure=not self.job.is_masked)
        for at in self.team.each(stop, start):
            column = self.guide[at].astype(i32)
            yield column >> 5, one_bit(column & 31)

    def grow(self) -> None:
        """Under a mask, the terms clear the bits that they reach, and the mask's own then flip them all."""
        job, trie = self.job, self.trie
        trie.grow(self.guide_words if job.guide else self.product_words, self.walk.forget)
        if job.guide and job.words:
            for word, bits in self.product_words():
                leaf, found = trie.node(word - trie.low, sure=False)
                for at in range(ROUNDS):
                    with when(found[at]):
                        trie.mark("and", leaf[at], ~bits[at])
            self.team.sync()
            for word, bits in self.guide_words():
                trie.mark("xor", trie.node(word - trie.low)[0], bits)
            self.team.sync()


def _rows(job: Job, listed: Pointer, count: Value, size: Size, nodes: int) -> Iterator[_Row]:
    lang.configure(threads=size.threads * size.teams, resident=max(1, 1280 // (size.threads * size.teams)))
    team = Team(size.threads, size.teams)
    with when((number := lang.block_index() * size.teams + team.place) < count):
        yield _Row(job, team, listed[number].named("row"), nodes)


def count_rows(job: Job, listed: Pointer, count: Value, size: Size, counts: Pointer) -> None:
    """It has no sums to keep, so their room goes to the trie."""
    for row in _rows(job, listed, count, size, size.nodes + size.cells // 2):
        entries, nodes, trie = variable(0, name="entries"), variable(0, name="nodes"), row.trie
        for _ in row.windows():
            row.grow()
            entries += trie.columns()
            nodes += np.where(trie.top > 0, trie.first + trie.count, 0)
        with when(row.team.rank == 0):
            counts[row.row] = entries
            job.outlines[4 * row.row.astype(i64) + DEMAND] = np.maximum(entries, nodes)


def fill_rows(
    job: Job, listed: Pointer, count: Value, size: Size, c: Csr, arithmetic: Termwise | None, deterministic: bool
) -> None:
    room = size.cells // (2 if arithmetic and arithmetic.dtype.itemsize > 8 else 1)
    for row in _rows(job, listed, count, size, size.nodes):
        team, trie, place = row.team, row.trie, variable(c.pointers[row.row], name="place")
        cells = team.shared(room, arithmetic.dtype if arithmetic else i32, "cells")
        for _ in row.windows():
            row.grow()
            made = trie.branch(0, 0, room, cells.view(i32).put)
            for at in team.each(made):
                c.columns[place + at] = cells.view(i32)[at] + trie.low * 32
            team.sync()
            if arithmetic:
                for at in team.each(made):
                    cells[at] = whole(arithmetic.zero, cells.dtype)
                team.sync()
                _add_terms(row, cells, arithmetic, alone=deterministic or team.warps == 1)
                team.sync()
                for at in team.each(made):
                    c.values[place + at] = finished(arithmetic, parts(cells[at]), c.values.dtype)
            place += made


def _add_terms(row: _Row, cells: Pointer, arithmetic: Termwise, *, alone: bool) -> None:
    """A warp that works alone needs no atomics, and adds in the order of k."""
    b = row.job.b

    def span(k: Value, wanted: Any) -> tuple[Value, Value]:
        return row.trie.within(b.columns, *b.span(k, wanted), 32)

    row.walk.forget()
    with when(not alone or row.team.warp == 0):
        for rounds in row.walk.rounds(span, alone=alone, values=row.job.a.values is not None):
            columns, right = b.column(rounds.items), b.values[rounds.items]
            slots, found = row.trie.slot(columns, sure=not row.job.is_masked)
            wanted = rounds.is_new & found
            factors = [arithmetic.widened(parts(x)) for x in (rounds.left, right)]
            for at in range(ROUNDS):
                x, y = ([value[at] for value in factor] for factor in factors)
                for turn in _turns(rounds, at) if alone else [True]:
                    with when(wanted[at] & turn):
                        if alone:
                            total = arithmetic.added(parts(cells[slots[at]]), x, y)
                            cells[slots[at]] = whole(total, cells.dtype)
                        else:
                            _add_atomically(cells + slots[at], arithmetic.term(x, y), arithmetic)


def _turns(rounds: Rounds, at: int) -> Iterator[Any]:
    """A kernel loop over the rows of B in a round: whether this lane's is the one. Within one, no columns are equal."""
    heads = rounds.heads[at] | 1
    mine = count_bits(heads & one_bit(lane_index() + 1) - 1) - 1
    for turn in lang.loop(0, count_bits(heads), name="turn"):
        yield mine == turn
        lang.sync_warp()


def _add_atomically(cell: Pointer, term: Parts, arithmetic: Termwise) -> None:
    dtype, bits = part(cell.dtype), unsigned(part(cell.dtype).itemsize)
    if arithmetic.is_sum:
        for at, x in enumerate(term):
            cell.view(dtype if dtype.kind == "f" else bits).atomic("add", at, x if dtype.kind == "f" else x.view(bits))
        return
    seen, pending = variable(arithmetic.zero[0].view(bits), name="seen"), variable(True, name="pending")
    for _ in loop_while(lambda: pending):
        expected = seen.copy()
        seen[...] = cell.view(bits).atomic(
            "cas", 0, expected, arithmetic.merged([expected.view(dtype)], term)[0].view(bits)
        )
        pending[...] = seen != expected
