"""Lowering: a problem and a complete schedule become routes, a workspace and a list of launches."""

import math
from typing import Any

import attrs

from ..backends import Target
from ..kernels.multistage import multistage
from ..kernels.order import Banded
from ..kernels.packing import Packing, pack
from ..kernels.routes_in import AsyncIn, Gathered, RouteIn, TmaIn, vector_bytes
from ..kernels.routes_out import Output, PredicatedOut, TmaOut
from ..kernels.schedule import Schedule
from ..kernels.specialised import specialised
from ..kernels.stages import Factor, Recipe
from ..lang import Launch, Size, Slot, Tensor, TileLayout, launch, round_up
from ..lang.fragment import STRIP
from ..lang.tensor import row_major
from .problem import Matrix, Problem

MAX_COUNT = 2**31 - 2**16  # of tiles, and of packed vectors


@attrs.frozen
class Lowered:
    launches: tuple[Launch, ...]
    workspace_bytes: int
    routes: dict[str, str]  # for `explain`


def tile_layouts(problem: Problem, schedule: Schedule, side: int) -> list[TileLayout]:
    """Tiles keep their operand's contiguous axis, so nothing is ever transposed on its way in."""
    matrix = problem.sides(schedule.swap)[side]
    return [TileLayout(dtype, (schedule.tile[side], schedule.tile[2]), matrix.inner) for dtype in matrix.dtypes]


def direct_route(view: Tensor | None, layout: TileLayout, schedule: Schedule, side: int) -> RouteIn | None:
    if view is None or 0 in view.shape:
        return None
    if schedule.loop == "multistage":
        return AsyncIn.of(view, layout)
    return TmaIn.of(view, layout, schedule.cluster[1 - side], schedule.cluster[0] if side == 0 else 1)


def _route_out(result: Matrix, shape: tuple[int, int], schedule: Schedule) -> TmaOut | PredicatedOut:
    (view,), (dtype,) = result.views, result.dtypes
    layout = TileLayout(dtype, shape, result.inner ^ schedule.swap)
    if view is None:
        return PredicatedOut(layout, result.formula, 1, schedule.swap)
    whole = vector_bytes(view, result.inner) == 16 and result.shape[result.inner - 2] * dtype.itemsize % 16 == 0
    tma = whole and schedule.loop == "specialised" and TmaOut.of(view.mT if schedule.swap else view, layout)
    return tma or PredicatedOut(
        layout, view.generalised(result.inner), 16 // dtype.itemsize if whole else 1, schedule.swap
    )


def output(problem: Problem, schedule: Schedule, target: Target) -> Output:
    """Patches are 128 bytes wide, where that divides a warp's columns."""
    size = max(result.dtypes[0].itemsize for result in problem.results)
    width = math.gcd(schedule.tile[1] // schedule.warps[1], max(128 // size, 32 * (schedule.core == "scalar")))
    routes = tuple(_route_out(result, (STRIP, width), schedule) for result in problem.results)
    return Output(problem.epilogue, routes, schedule.swap, target.has_tma)


class _Workspace:
    def __init__(self, slot: int) -> None:
        self.slot, self.bytes = Slot(slot), 0
        self.packings: list[Packing] = []

    def pack(self, matrix: Matrix) -> list[Tensor]:
        """Make room for a matrix's planes, and give the arrays that they will be."""
        *batch, rows, depth = (max(extent, 1) for extent in matrix.distinct_shape)
        inner, outer = (depth, rows) if matrix.inner else (rows, depth)
        line = 128 // min(dtype.itemsize for dtype in matrix.dtypes)  # rows that start on cache lines load fastest
        stored = (*batch, outer, round_up(inner, line if inner > 4 * line else line // 8))
        planes, views = [], []
        for dtype in matrix.dtypes:
            plane = Tensor.of(self.slot + self.bytes, dtype, stored)
            planes.append(plane if matrix.inner else plane.mT)
            strides = [0 if extent == 1 else stride for extent, stride in zip(batch, row_major(stored), strict=False)]
            views.append(
                Tensor.of(plane.pointer, dtype, [max(n, 1) for n in matrix.shape], (*strides, *planes[-1].strides[-2:]))
            )
            self.bytes += round_up(math.prod(stored) * dtype.itemsize, 256)
        if 0 not in matrix.shape:
            self.packings.append(Packing.of(matrix.formula, tuple(planes), matrix.inner))
        return views


def lower(problem: Problem, schedule: Schedule, target: Target) -> Lowered:
    if problem.is_empty:
        return Lowered((), 0, {})
    workspace, factors, told = _Workspace(problem.workspace_slot), [], {}
    for side, matrix in enumerate(problem.sides(schedule.swap)):
        layouts = tile_layouts(problem, schedule, side)
        routes = [
            direct_route(view, layout, schedule, side) for view, layout in zip(matrix.views, layouts, strict=True)
        ]
        packed = not all(routes) and schedule.pack
        if packed:
            views = workspace.pack(matrix)
            routes = [direct_route(view, layout, schedule, side) for view, layout in zip(views, layouts, strict=True)]
        routes = [
            route or Gathered(layout, matrix.formula.only(plane), *map(Size, matrix.shape[-2:]))
            for plane, (route, layout) in enumerate(zip(routes, layouts, strict=True))
        ]
        factors.append(Factor(problem.planes[side ^ schedule.swap], tuple(routes)))
        told["AB"[side ^ schedule.swap]] = "packed, then " * packed + _names(routes)
    results = output(problem, schedule, target)
    told["D"] = _names(results.routes)

    m, n = (matrix.shape[-2] for matrix in problem.sides(schedule.swap))
    order = Banded.over(problem.batch, m, n, problem.k, schedule)
    if max([order.total, *(math.prod(packing.grid) for packing in workspace.packings)]) > MAX_COUNT:
        raise ValueError(f"this product has more than {MAX_COUNT} tiles, or 16-byte vectors to pack; split its batch")
    if schedule.loop == "specialised":
        loop, blocks = specialised, min(order.total, target.sms // schedule.cluster_blocks) * schedule.cluster_blocks
    else:
        loop, blocks = multistage, order.total
    # Whatever reaches the kernel by other ways is left out of its identity.
    recipe = Recipe(attrs.evolve(schedule, band=1, pack=True), problem.operator, problem.accumulator, problem.identity)
    launches = [launch(loop, int(blocks), recipe, order, *factors, results)]
    if packings := tuple(workspace.packings):
        launches.insert(0, launch(pack, sum(packing.blocks for packing in packings), packings, target.has_tma))
    return Lowered(tuple(launches), workspace.bytes, dict(sorted(told.items())))


_ROUTE_NAMES = {
    TmaIn: "TMA",
    AsyncIn: "cp.async",
    Gathered: "gathered",
    TmaOut: "TMA",
    PredicatedOut: "predicated stores",
}


def _names(routes: Any) -> str:
    return ", ".join(dict.fromkeys(_ROUTE_NAMES[type(route)] for route in routes))
