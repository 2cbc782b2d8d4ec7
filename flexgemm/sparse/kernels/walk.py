"""Going through the rows of B that a row of A picks out, with every lane busy whatever their lengths.

A warp takes up to 32 of A's entries, a chunk, and lays their rows of B end to end. Each round is 32 items of that.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, lane_index, shuffle, stack, variable, when
from ...lang.dtypes import i32
from ...lang.isa.bits import count_bits, highest_bit, one_bit
from ...lang.isa.threads import WARP, ballot, warp_reduction
from .matrices import END, Csr
from .team import Team, running_sum

ROUNDS = 2  # that are in flight together


class Rounds(NamedTuple):
    """Each has an element for each round. Lanes past the last item repeat it."""

    items: Value  # their numbers among B's words, or its entries
    left: Value | None  # A's value
    is_new: Value  # false for a repeat
    heads: Value  # the lanes at which a row of B starts


class Walk:
    def __init__(self, team: Team, a: Csr, row: Value) -> None:
        self.team, self.a, (self.start, self.stop) = team, a, a.span(row)
        warps = team.teams * team.warps
        self.shifts = Pointer.shared(warps * WARP, i32, "shifts") + lang.warp_index() * WARP
        self.lefts = a.values and Pointer.shared(warps * WARP, a.values.dtype, "lefts") + lang.warp_index() * WARP
        self.held, self.head, self.length = (variable(x, name="walk") for x in (-1, END, 0))

    def forget(self) -> None:
        """The next walk has other spans than the last."""
        self.held[...] = -1

    def rounds(self, span: Callable[..., tuple[Value, Value]], *, alone: bool, values: bool) -> Iterator[Rounds]:
        """`span` says where a row of B's items start and stop. A warp that is `alone` takes them all, in order."""
        chunks, warps = lang.ceil_div(self.stop - self.start, WARP), 1 if alone else self.team.warps
        first, share, sharers = 0, 0, 1
        if warps > 1:  # a chunk's entries lie far apart, which evens out the lengths; if chunks are few, warps share
            shift = highest_bit(np.minimum(2 * chunks - 1, warps))
            first, share, sharers = self.team.warp & (1 << shift) - 1, self.team.warp >> shift, warps >> shift
            chunks = np.where(chunks > warps, lang.round_up(chunks, warps), 1 << shift)
        for chunk in lang.loop(first, chunks, warps, name="chunk"):
            with when(chunk != self.held):
                self._hold(chunk + lane_index() * chunks if warps > 1 else chunk * WARP + lane_index(), span, values)
                self.held[...] = chunk
            for base in lang.loop(share * (ROUNDS * WARP), self.length, sharers * (ROUNDS * WARP), name="base"):
                yield self._rounds(base + arange(0, ROUNDS * WARP, WARP), values)

    def _hold(self, place: Value, span: Callable[..., tuple[Value, Value]], values: bool) -> None:
        wanted = place < self.stop - self.start
        left = self.a.values.get(self.start + place, wanted) if values else None
        start, stop = span(self.a.columns.get(self.start + place, wanted), wanted)
        end, filled = running_sum(stop - start), stop > start
        number = count_bits(ballot(filled) & one_bit(lane_index()) - 1)
        lang.sync_warp()
        self.shifts.put(number, stop - end, filled)
        if left is not None:
            self.lefts.put(number, left, filled)
        self.head[...], self.length[...] = np.where(filled, end - (stop - start), END), shuffle(end, WARP - 1)
        lang.sync_warp()

    def _rounds(self, bases: Any, values: bool) -> Rounds:
        lane, heads = lane_index(), warp_reduction("or")(one_bit(self.head - bases))
        earlier = [count_bits(ballot(self.head < bases[0])) - 1]
        for at in range(ROUNDS - 1):
            earlier.append(earlier[-1] + count_bits(heads[at]))
        number, places = stack(earlier) + count_bits(heads & one_bit(lane + 1) - 1), bases + lane
        items = self.shifts[number] + np.minimum(places, self.length - 1)
        return Rounds(items, self.lefts[number] if values else None, places < self.length, heads)
