"""Groups whose sizes are known only on the device. A kernel lists the tiles of groups of rows."""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from .. import lang
from ..lang import Tensor, ceil_div, loop, stack, variable
from ..lang.dtypes import i32
from ..lang.formula import Formula
from .order import Banded, TileOrder, Work

LISTERS = 128  # in a block


@attrs.frozen
class Listing:
    """An entry for each span of rows: its group, its first row, that group's end, and how many entries are in use."""

    entries: Tensor
    span: int  # the rows that a cluster takes at a time
    groups: Any  # rows past the last of them are a further group, of this number
    rows: Any

    @staticmethod
    def shape(span: int, groups: int, rows: int) -> tuple[int, int]:
        return rows // span + min(groups + 1, rows), 4


def list_tiles(listing: Listing, sizes: Formula, hopper: bool) -> None:
    """Each thread walks through the groups to find its own entry. Sizes are clamped to the rows that are left."""
    lang.configure(threads=LISTERS)
    if hopper:
        lang.start_early()
    number = lang.block_index() * LISTERS + lang.thread_index()
    later, start, entry = variable(number, name="later"), variable(0, name="start"), variable(0, shape=(3,))
    for group in loop(0, listing.groups + 1, name="group", unroll=8):
        left = listing.rows - start
        size: Any = np.where(group < listing.groups, np.clip(sizes((group,))[0], 0, left).astype(i32), left)
        spans = ceil_div(size, listing.span)
        found = stack([group, start + later * listing.span, start + size])
        entry[...] = np.where((later >= 0) & (later < spans), found, entry)
        later -= spans
        start += size
    listing.entries.write((number, 0), stack([*entry, number - later]))


@attrs.frozen
class Ragged:
    """An order over a matrix with a span of rows for each entry, moved to where those entries say."""

    order: Banded
    listing: Listing
    axis: int  # the tiles' axis that has the groups

    def works(self) -> Iterator[Work]:
        listing, axis = self.listing, self.axis
        for work in self.order.shortened(axis, listing.entries[0, 3]).works():
            origin, extents = list(work.origin), list(work.extents)
            group, first, extents[axis], _ = listing.entries.read_runs((origin[axis] // listing.span, 0), 1, 4)
            origin[axis] = (first + origin[axis] % listing.span).named("first")
            k_range = 0, np.where(group < listing.groups, work.k_range[1], 0)
            yield Work((group,), (origin[0], origin[1]), (extents[0], extents[1]), k_range)


@attrs.frozen
class Sliced:
    """Another order, in which each product of the batch has its own slice of K."""

    order: TileOrder
    ends: Formula

    def works(self) -> Iterator[Work]:
        for work in self.order.works():
            start, stop = self.ends(work.problem)
            yield attrs.evolve(work, k_range=(start.named("start"), stop.named("stop")), is_slice=True)
