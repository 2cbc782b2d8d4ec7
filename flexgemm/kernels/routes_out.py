"""Routes out, and the epilogue before them.

Results leave a patch at a time, each warp on its own: registers, epilogue, a small tile in shared memory, the route.
"""

import itertools
from typing import Any

import attrs

from ..lang import Tensor, Tile, TileLayout, Value, allocate, arange, comment, lane_index, sync_warp, when
from ..lang.formula import Formula
from ..lang.fragment import Placement
from ..lang.isa import memory
from ..lang.isa.copies import fence_proxy, tma_store, tma_stores
from ..lang.isa.threads import WARP, elect
from .group import Group
from .order import Work
from .routes_in import Boxes
from .stages import stage_bytes


@attrs.frozen
class TmaOut:
    """The copy engine stores the patch, and clips it to the result."""

    layout: TileLayout
    boxes: Boxes

    @classmethod
    def of(cls, tensor: Tensor, layout: TileLayout) -> "TmaOut | None":
        boxes = Boxes.of(tensor, layout.inner, layout.panel_shape)
        return cls(layout, boxes) if boxes else None

    def store(self, tile: Tile, work: Work, row: Value, column: Value) -> None:
        layout = self.layout
        inner, outer = layout.ordered(row, column)
        panels = arange(layout.panels) if layout.panels > 1 else 0
        fence_proxy()
        sync_warp()
        with when(elect()):
            box = self.boxes.at(work.problem, inner + panels * layout.panel_shape[0], outer)
            tma_store(self.boxes.rank)(tile.address + panels * layout.panel_bytes, *box)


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
            if isinstance(self.place, Tensor):
                address = self.place.nearby_addresses(index)
            else:
                tensor, position = self.place.location(index)
                address, inside = tensor.address(position), inside & tensor.contains(position)
            memory.store("global", address, tile.read(i, j, self.vector), inside)


@attrs.frozen
class Output:
    """The epilogue, and a route for each of its results."""

    epilogue: Formula
    routes: tuple[TmaOut | PredicatedOut, ...]
    swap: bool
    hopper: bool  # `stmatrix` exists

    @property
    def asynchronous(self) -> bool:
        return any(isinstance(route, TmaOut) for route in self.routes)

    @property
    def buffer_bytes(self) -> int:
        return max(stage_bytes([route.layout]) for route in self.routes)

    @property
    def bytes_per_warp(self) -> int:
        """Two buffers where TMA reads one while the warp fills the other."""
        return self.buffer_bytes * (1 + self.asynchronous)


class Writer:
    def __init__(self, output: Output, warps: int) -> None:
        self.output = output
        self.address = allocate(warps * output.bytes_per_warp, name="patches")

    def write(self, warp: Value, work: Work, placement: Placement, acc: Value) -> None:
        """Run the epilogue on this warp's share of a tile, and store the results."""
        output, turns = self.output, itertools.count()
        buffers = (self.address + warp * output.bytes_per_warp).named("buffers")
        run = -2 if output.swap else -1, placement.arrangement.columns.run
        for patch in placement.patches(output.routes[0].layout.shape[1]):
            comment("Epilogue, one patch")
            row, column = (work.origin[axis] + patch.origin[axis] for axis in (0, 1))
            i, j = patch.arrangement.coordinates(patch.shape)
            index: tuple[Any, Any] = (column + j, row + i) if output.swap else (row + i, column + j)
            results = output.epilogue((*work.problem, *index), acc[patch.part], run)
            for route, values, turn in zip(output.routes, results, turns, strict=False):
                tile = Tile(route.layout, buffers + turn % (1 + output.asynchronous) * output.buffer_bytes)
                if output.asynchronous:  # the buffer's last store must have been read
                    tma_stores.wait(pending=min(turn, 1))
                sync_warp()
                patch.store(tile, values, stmatrix=output.hopper)
                route.store(tile, work, row, column)
                if output.asynchronous:
                    tma_stores.commit()

    def close(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if self.output.asynchronous:
            tma_stores.wait()
