"""Light rows. One thread merges the few rows of B that make up each, and so meets its columns in order."""

from typing import Any

import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, lane_index, loop_while, shuffle, variable
from ...lang.dtypes import i32
from ...lang.isa.threads import WARP, ballot
from ...lang.monoids import along
from ...operators.termwise import Termwise
from .analysis import LEAST, Light
from .matrices import END, Csr, finished, parts
from .team import BLOCK, Team, item

RUN = 16  # results that each thread puts aside, before the warp stores them side by side


class _Merge:
    def __init__(self, a: Csr, b: Csr, mask: Csr | None, outlines: Pointer, light: Light) -> None:
        self.b, self.mask, self.row = b, mask, item()
        self.is_light = outlines.get(4 * self.row.astype("i8") + LEAST, self.row < a.rows) < 0
        start, stop = a.span(self.row, self.is_light)
        self.entries = start + arange(light.ways)
        self.inside = self.entries < stop
        starts, self.stops = b.span(a.columns.get(self.entries, self.inside), self.inside)
        self.cursors = variable(starts, name="cursors")
        self.heads = variable(b.column(starts, starts < self.stops), name="heads")
        self.column = variable(along(0)(np.minimum, self.heads)[0], name="column")
        self.allowed: Any = mask.span(self.row, self.is_light) if mask else ()

    @property
    def is_kept(self) -> Any:
        return self.mask.find(self.allowed[0], self.allowed[1], self.column)[1] if self.mask else True

    def advance(self, taken: Value) -> None:
        self.cursors += taken
        following = self.b.column(self.cursors, taken & (self.cursors < self.stops))
        self.heads[...] = np.where(taken, following, self.heads)
        self.column[...] = along(0)(np.minimum, self.heads)[0]


def count_light_rows(a: Csr, b: Csr, mask: Csr | None, outlines: Pointer, light: Light, counts: Pointer) -> None:
    merge, count = _Merge(a, b, mask, outlines, light), variable(0, name="count")
    for _ in loop_while(lambda: merge.column < END):
        count += merge.is_kept
        merge.advance(merge.heads == merge.column)
    counts.put(merge.row, count, merge.is_light)


def fill_light_rows(
    a: Csr, b: Csr, mask: Csr | None, outlines: Pointer, light: Light, c: Csr, arithmetic: Termwise | None
) -> None:
    merge, warp, lane = _Merge(a, b, mask, outlines, light), Team(WARP, BLOCK // WARP), lane_index()
    place, columns = (
        variable(c.pointers.get(merge.row, merge.is_light), name="place"),
        warp.shared(WARP * (RUN + 1), i32, "columns"),
    )
    if arithmetic:
        left = arithmetic.widened(parts(a.values and a.values.get(merge.entries, merge.inside)))
        values = warp.shared(WARP * (RUN + 1), c.values.dtype, "values")
    for _ in loop_while(lambda: ballot(merge.column < END) != 0):
        made = variable(0, name="made")
        for _ in loop_while(lambda: (merge.column < END) & (made < RUN)):
            taken, cell = merge.heads == merge.column, lane * (RUN + 1) + made
            right = b.values.get(merge.cursors, taken) if arithmetic else None
            columns[cell] = merge.column
            made += merge.is_kept
            merge.advance(taken)
            if arithmetic and right is not None:
                values[cell] = finished(arithmetic, _sum(arithmetic, left, right, taken), c.values.dtype)
        warp.sync()
        for first in lang.loop(0, WARP, WARP // RUN, name="first", unroll=4):
            owner, at = first + lane // RUN, lane % RUN
            wanted, target, cell = at < shuffle(made, owner), shuffle(place, owner) + at, owner * (RUN + 1) + at
            c.columns.put(target, columns.get(cell, wanted), wanted)
            if arithmetic:
                c.values.put(target, values.get(cell, wanted), wanted)
        place += made
        warp.sync()


def _sum(arithmetic: Termwise, left: Any, right: Value, taken: Value) -> Any:
    total: list[Any] = arithmetic.zero
    factors = arithmetic.widened(parts(right))
    for way in range(taken.shape[0]):
        added = arithmetic.added(total, [x[way] for x in left], [x[way] for x in factors])
        total = [np.where(taken[way], x, y) for x, y in zip(added, total, strict=True)]
    return total
