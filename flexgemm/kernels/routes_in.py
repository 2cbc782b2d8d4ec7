"""Routes in: the ways that a plane of an operand reaches shared memory.

A route fills a tile from `(problem, row, k)` on, with zeros past the end of K. Rows past the operand's last may hold
anything, since they reach only sums that are dropped. B is seen as N x K, like A.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from ..lang import Size, Swizzled, Tensor, Tile, TileLayout, Value, arange, block_index, round_up
from ..lang.formula import Formula
from ..lang.isa.copies import async_copy, tma_load, tma_prefetch, tma_warm
from .boxes import Boxes, vector_bytes
from .group import Group, grid


class Source(NamedTuple):
    """Which part of an operand a tile of the result needs."""

    problem: tuple[Any, ...]
    row: Any
    end: Any = None  # of its K, if that is not the operand's. Its tiles then run along their rows


class RouteIn:
    """The specialised loop calls `prefetch` and `aimed`; the multistage loop, the rest."""

    __slots__ = ()
    layout: TileLayout

    @property
    def layouts(self) -> tuple[TileLayout, ...]:
        """Of the tiles that it fills."""
        return (self.layout,)

    def prefetch(self) -> None:
        raise NotImplementedError

    def aimed(self, source: Source, cluster: int) -> "Aimed":
        """All that is the same for each of a tile's stages, so that the loop over them is short."""
        raise NotImplementedError

    def load(self, tiles: Sequence[Tile], source: Source, k: Any, group: Group) -> None:
        raise NotImplementedError

    def unstaged(self, source: Source, k: Any) -> Tile:
        """A tile that is never stored: whoever reads it computes the elements."""
        raise NotImplementedError


class Aimed(NamedTuple):
    """TMA's loads for one tile of the result."""

    bytes: Any  # that each stage gets
    load: Callable[[Any, Any, Value | None], None]  # to an address, from a k; with no barrier, only as far as L2


@attrs.frozen
class Through(RouteIn):
    """A route that is another route, seen differently."""

    route: RouteIn

    @property
    def layout(self) -> TileLayout:  # type: ignore[override]
        return self.route.layout

    def prefetch(self) -> None:
        self.route.prefetch()

    def aimed(self, source: Source, cluster: int) -> Aimed:
        size, load = self.route.aimed(source, cluster)
        return Aimed(size, lambda address, k, barrier: load(address, k // self.run, barrier))

    def load(self, tiles: Sequence[Tile], source: Source, k: Any, group: Group) -> None:
        self.route.load(tiles, source, k // self.run, group)

    def unstaged(self, source: Source, k: Any) -> Tile:
        return self.route.unstaged(source, k // self.run)

    @property
    def run(self) -> int:
        """The values of k that one element of the tile stands for."""
        return 1


@attrs.frozen
class TmaIn(RouteIn):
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
    def of(cls, tensor: Tensor, layout: TileLayout, sharers: int, spacing: int, **options: bool) -> "TmaIn | None":
        inner, outer = layout.panel_shape
        swizzle = layout.width if isinstance(layout.form, Swizzled) else 16
        if not (boxes := Boxes.of(tensor, layout.inner, (inner, outer // sharers), swizzle=swizzle, **options)):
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

    def aimed(self, source: Source, cluster: int) -> Aimed:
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
            count, height = np.clip(self.rows - source.row, 0, layout.shape[0]), layout.ordered(width, lines)[0]
            size = count * (layout.panels * layout.width if layout.inner else layout.shape[1] * layout.dtype.itemsize)
            end = np.where(count < layout.shape[0], *self.ends) if len(self.ends) > 1 else self.ends[0]
            handles, wanted = np.where(count - i < height, end, handles), count > i
        offsets, rows = place * lines * layout.width + panels * layout.panel_bytes, source.row + i

        def load(address: Any, k: Any, barrier: Value | None) -> None:
            box = handles, *self.boxes.at(source.problem, *layout.ordered(rows, k + j), source.end)
            if barrier is None:
                tma_warm(self.boxes.rank)(wanted, *box)
            else:
                tma_load(self.boxes.rank, bool(blocks))(wanted, address + offsets, barrier, *box, *blocks)

        return Aimed(size, load)


@attrs.frozen
class AsyncIn(RouteIn):
    """A group of threads copies it with `cp.async`, as widely as its alignment allows."""

    layout: TileLayout
    place: Tensor | Formula  # a strided array, or a read that says where each vector is
    shape: tuple[Any, ...]  # its rows and its K
    vector_bytes: int
    whole: bool  # no vector straddles the end of a row
    cached: bool = False  # every block reads the same few lines, and would else queue for them in L2

    @classmethod
    def of(cls, tensor: Tensor, layout: TileLayout, most: int) -> "AsyncIn | None":
        size = min(vector_bytes(tensor, layout.inner), max(most, tensor.dtype.itemsize)) if most > 1 else 0
        length, place = tensor.shape[layout.inner - 2] * tensor.dtype.itemsize, tensor.generalised(layout.inner)
        return cls(layout, place, tensor.shape[-2:], size, length % size == 0) if size >= 4 else None

    def load(self, tiles: Sequence[Tile], source: Source, k: Any, group: Group) -> None:
        layout, size, (problem, row, end) = self.layout, self.layout.dtype.itemsize, source
        count, copy = self.vector_bytes // size, async_copy(self.vector_bytes, self.whole, self.cached)
        width, height = layout.ordered(self.shape[0], self.shape[1] if end is None else end)
        for i, j in group.cover(layout, count):
            index, (inner, outer) = (*problem, row + i, k + j), layout.ordered(row + i, k + j)
            if self.whole:
                valid = (outer < height) & (inner < width)
            else:
                valid = np.where(outer < height, np.clip(width - inner, 0, count) * size, 0)
            places, lines = layout.ordered(i, j)
            first = lines if grid(group.size, layout, count)[1] % 8 else lines[0]  # lines 8 apart are swizzled alike
            target = tiles[0].shifted(*layout.ordered(0, lines - first)).at(*layout.ordered(places, first))
            copy(target, *located(self.place, index, valid))


def located(place: Tensor | Formula, index: Sequence[Any], inside: Any) -> tuple[Value, Any]:
    """The addresses of a tile's elements, and which of those that are `inside` the matrix are in its array too."""
    if isinstance(place, Tensor):
        return place.nearby_addresses(index), inside
    tensor, position = place.location(index)
    return tensor.address(position), inside & tensor.contains(position)
