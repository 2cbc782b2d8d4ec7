"""Routes out: the ways that a warp's patch of results reaches global memory."""

import attrs
import numpy as np

from ..lang import Tensor, Tile, TileLayout, Value, arange, lane_index, sync_warp, variable, when
from ..lang.formula import Formula
from ..lang.fragment import Patch
from ..lang.isa import memory
from ..lang.isa.copies import fence_proxy, tma_prefetch, tma_store
from ..lang.isa.threads import WARP, elect
from ..lang.monoids import Monoid, State, across, along, chained
from .boxes import Boxes
from .group import Group
from .order import Work
from .routes_in import located


@attrs.frozen
class TmaOut:
    """The copy engine stores the patch, and clips it to the result; or if it is `ragged`, to the work's last line."""

    layout: TileLayout
    boxes: Boxes

    @classmethod
    def of(cls, tensor: Tensor, layout: TileLayout, ragged: bool) -> "TmaOut | None":
        boxes = Boxes.of(tensor, layout.inner, layout.panel_shape, ragged, swizzle=layout.width)
        return cls(layout, boxes) if boxes else None

    def prefetch(self) -> None:
        tma_prefetch(self.boxes.map)

    def store(self, tile: Tile, work: Work, row: Value, column: Value) -> None:
        layout = self.layout
        inner, outer = layout.ordered(row, column)
        panels = arange(layout.panels) if layout.panels > 1 else 0
        fence_proxy()
        sync_warp()
        with when((row < work.extents[0]) & (column < work.extents[1])), when(elect()):
            box = self.boxes.at(
                work.problem, inner + panels * layout.panel_shape[0], outer, layout.ordered(*work.extents)[1]
            )
            tma_store(self.boxes.rank)(tile.address + panels * layout.panel_bytes, self.boxes.map, *box)


@attrs.frozen
class PredicatedOut:
    """The lanes store the patch along the result's contiguous axis: to a strided array, or where a formula says."""

    layout: TileLayout
    place: Tensor | Formula
    vector: int
    swap: bool

    def store(self, tile: Tile, work: Work, row: Value, column: Value) -> None:
        sync_warp()
        for i, j in Group(WARP, lane_index()).cover(self.layout, self.vector, at_once=16):
            rows, columns = row + i, column + j
            inside = (rows < work.extents[0]) & (columns < work.extents[1])
            index = (*work.problem, *((columns, rows) if self.swap else (rows, columns)))
            address, inside = located(self.place, index, inside)
            memory.store("global", address, tile.read(i, j, self.vector), inside)


@attrs.frozen
class Partials:
    """A patch of a reduction's terms is folded in registers, into a cell of its own. A later kernel folds those.

    `over` and the tensors' last two axes are the kernel's rows and columns, even if the operands are swapped.
    """

    monoid: Monoid
    tensors: tuple[Tensor, ...]  # one for each part of the monoid's state
    over: tuple[bool, bool]
    ragged: bool  # the products of the batch share the cells, and each has only those of its own rows

    def store(self, patch: Patch, work: Work, index: tuple[Value, Value], state: State) -> None:
        axes = [axis for axis in (0, 1) if self.over[axis]]
        across_columns = patch.arrangement.columns.lanes - 1
        lanes = sum((WARP - 1 - across_columns, across_columns)[axis] for axis in axes)
        corner = [work.origin[axis] + patch.origin[axis] for axis in (0, 1)]
        state = variable(state[0], name="terms"), *state[1:]
        for axis in axes:
            with when(corner[axis] + patch.shape[axis] > work.extents[axis]):
                neutral = self.monoid.neutral(state[0].dtype)
                state[0][...] = np.where(index[axis] < work.extents[axis], state[0], neutral)
        state = self.monoid.fold(state, chained(along(*axes), across(lanes)))
        cell = [corner[axis] // patch.shape[axis] if self.over[axis] else index[axis] for axis in (0, 1)]
        if self.ragged:
            cell = [x if self.over[axis] else np.where(x < work.extents[axis], x, -1) for axis, x in enumerate(cell)]
        with when(lane_index() & lanes == 0):
            for tensor, values in zip(self.tensors, state, strict=True):
                tensor[(*(() if self.ragged else work.problem), *cell)] = values
