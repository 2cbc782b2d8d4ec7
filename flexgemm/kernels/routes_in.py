"""Routes in: the ways that a plane of an operand reaches shared memory.

A route fills a tile from `(problem, row, k)` on, with zeros past the end of K. Rows past the operand's last may hold
anything, since they reach only sums that are dropped. B is seen as N x K, like A.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import numpy as np

from ..lang import Size, Swizzled, Tensor, Tile, TileLayout, Value, arange, block_index, round_up
from ..lang.formula import Formula
from ..lang.isa.copies import async_copy, tma_load, tma_prefetch, tma_warm
from .boxes import Boxes, vector_bytes
from .group import Group


class Aimed(NamedTuple):
    """TMA's loads for one tile of the result."""

    bytes: Any  # that each stage gets
    load: Callable[[Any, Any, Value | None], None]  # to an address, from a k; with no barrier, only as far as L2


@attrs.frozen
class TmaIn:
    """One thread has the copy engine do it. Each of the blocks that share the tile loads a slice, for all of them.

    The engine takes over twice as long to fill a line with zeros as to load it. So the box that holds a tile's last
    rows is cut to fit, and those beyond it are left out.
    """

    layout: TileLayout
    boxes: Boxes
    sharers: int
    spacing: int  # between the sharers' ranks in the cluster
    rows: Any  # the operand's, or None if boxes are not cut
    ends: tuple[Any, ...]  # the maps of such boxes: for the last tile and, if they end inside a panel, for the others

    @classmethod
    def of(cls, tensor: Tensor, layout: TileLayout, sharers: int, spacing: int, tf32: bool) -> "TmaIn | None":
        inner, outer = layout.panel_shape
        swizzle = layout.width if isinstance(layout.form, Swizzled) else 16
        if not (boxes := Boxes.of(tensor, layout.inner, (inner, outer // sharers), swizzle=swizzle, tf32=tf32)):
            return None
        if not layout.inner and swizzle == 16:  # with no swizzle, narrower lines would lie closer together
            return cls(layout, boxes, sharers, spacing, None, ())
        (height, depth), tile = layout.ordered(inner, outer // sharers), layout.shape[0]
        rows = round_up(tensor.shape[-2], 1 if layout.inner else 16 // layout.dtype.itemsize)
        lasts = [rows % tile, *[tile] * (tile % height > 0)]
        ends = tuple(boxes.cut(*layout.ordered(last % height or height, depth)) for last in lasts)
        return cls(layout, boxes, sharers, spacing, Size(rows), ends)

    def prefetch(self) -> None:
        for handle in (self.boxes.map, *self.ends):
            tma_prefetch(handle)

    def aimed(self, problem: tuple[Any, ...], row: Any, cluster: int) -> Aimed:
        """All that is the same for each of a tile's stages, so that the loop over them is short."""
        layout, (width, lines), blocks = self.layout, self.layout.panel_shape, []
        place: Any = 0
        if self.sharers > 1:
            rank = block_index() % cluster
            place = rank // self.spacing % self.sharers
            blocks = [sum(1 << n * self.spacing for n in range(self.sharers)) << rank - place * self.spacing]
        lines, panels = lines // self.sharers, arange(layout.panels)
        i, j = layout.ordered(panels * width, place * lines)
        size, handles, wanted = layout.bytes, self.boxes.map, True
        if self.rows is not None:
            count, height = np.clip(self.rows - row, 0, layout.shape[0]), layout.ordered(width, lines)[0]
            size = count * (layout.panels * layout.width if layout.inner else layout.shape[1] * layout.dtype.itemsize)
            end = np.where(count < layout.shape[0], *self.ends) if len(self.ends) > 1 else self.ends[0]
            handles, wanted = np.where(count - i < height, end, handles), count > i
        offsets, rows = place * lines * layout.width + panels * layout.panel_bytes, row + i

        def load(address: Any, k: Any, barrier: Value | None) -> None:
            box = handles, *self.boxes.at(problem, *layout.ordered(rows, k + j))
            if barrier is None:
                tma_warm(self.boxes.rank)(wanted, *box)
            else:
                tma_load(self.boxes.rank, bool(blocks))(wanted, address + offsets, barrier, *box, *blocks)

        return Aimed(size, load)


@attrs.frozen
class AsyncIn:
    """A group of threads copies it with `cp.async`, as widely as its alignment allows."""

    layout: TileLayout
    tensor: Tensor
    vector_bytes: int
    whole: bool  # no vector straddles the end of a row

    @classmethod
    def of(cls, tensor: Tensor, layout: TileLayout, most: int) -> "AsyncIn | None":
        size = min(vector_bytes(tensor, layout.inner), max(most, tensor.dtype.itemsize)) if most > 1 else 0
        length = tensor.shape[layout.inner - 2] * tensor.dtype.itemsize
        return cls(layout, tensor.generalised(layout.inner), size, length % size == 0) if size >= 4 else None

    def load(self, tile: Tile, problem: tuple[Any, ...], row: Any, k: Any, group: Group) -> None:
        layout, size = self.layout, self.layout.dtype.itemsize
        count, copy = self.vector_bytes // size, async_copy(self.vector_bytes, self.whole)
        for i, j in group.cover(layout, count):
            (inner, outer), (width, height) = layout.ordered(row + i, k + j), layout.ordered(*self.tensor.shape[-2:])
            if self.whole:
                valid = (outer < height) & (inner < width)
            else:
                valid = np.where(outer < height, np.clip(width - inner, 0, count) * size, 0)
            places, lines = layout.ordered(i, j)
            first = lines if group.grid(layout, count)[1] % 8 else lines[0]  # lines 8 apart are swizzled alike
            target = tile.shifted(*layout.ordered(0, lines - first)).at(*layout.ordered(places, first))
            copy(target, self.tensor.nearby_addresses((*problem, row + i, k + j)), valid)


@attrs.frozen
class Gathered:
    """A group of threads computes each element from the operand's formula. It takes any layout and any transform."""

    layout: TileLayout
    formula: Formula  # with an output for each round
    rows: Any
    depth: Any

    def load(self, tile: Tile, problem: tuple[Any, ...], row: Any, k: Any, group: Group) -> None:
        for i, j in group.cover(self.layout, 1, at_once=16):
            tile[i, j] = self._elements(problem, row, k, i, j)

    def unstaged(self, problem: tuple[Any, ...], row: Any, k: Any) -> Tile:
        """A tile that is never stored: whoever reads it computes the elements."""
        return _Unstaged(self.layout, k, function=functools.partial(self._elements, problem, row, k))

    def _elements(self, problem: tuple[Any, ...], row: Any, k: Any, i: Any, j: Any) -> Any:
        index = row + i, k + j
        values, *later = self.formula((*problem[len(self.formula.outputs) > 1 :], *index))
        for number, others in enumerate(later, 1):
            values = np.where(problem[0] == number, others, values)  # type: ignore[assignment]
        inside = (index[0] < self.rows) & (index[1] < self.depth)
        return np.where(inside, values, np.zeros((), values.dtype))


@attrs.frozen(eq=False)
class _Unstaged(Tile):
    function: Any = None  # of a row and a column

    def read(self, i: Any, j: Any, count: int = 1) -> Value:
        values: Value = self.function(*self.run_from(i, j, count))
        return -values if self.negated else values


RouteIn = TmaIn | AsyncIn | Gathered
