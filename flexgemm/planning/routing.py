"""Which route each plane and each result takes, under a schedule."""

import math

from ..backends import Target
from ..kernels.routes_in import AsyncIn, RouteIn, TmaIn, vector_bytes
from ..kernels.routes_out import PredicatedOut, TmaOut
from ..kernels.schedule import Schedule
from ..kernels.writer import HEAVY, Output
from ..lang import Tensor, TileLayout
from ..lang.formula import Formula
from ..lang.fragment import STRIP
from .problem import Matrix, Problem


def inlined(problem: Problem, schedule: Schedule, side: int) -> tuple[Tensor, Formula] | None:
    """The array that a side is computed from in registers, and how; None if it takes another route."""
    return problem.sides(schedule.swap)[0].source if schedule.inline and side == 0 else None


def tile_layouts(problem: Problem, schedule: Schedule, side: int) -> list[TileLayout]:
    """Tiles keep their operand's contiguous axis, so nothing is ever transposed on its way in."""
    matrix = problem.sides(schedule.swap)[side]
    source = inlined(problem, schedule, side)
    dtypes = matrix.dtypes if source is None else (source[0].dtype,)
    return [TileLayout(x, (schedule.tile[side], schedule.tile[2]), matrix.inner, schedule.shared) for x in dtypes]


def direct_route(view: Tensor | None, layout: TileLayout, schedule: Schedule, side: int) -> RouteIn | None:
    if view is None or 0 in view.shape:
        return None
    if schedule.loop == "multistage":
        return AsyncIn.of(view, layout)
    return TmaIn.of(view, layout, schedule.cluster[1 - side], schedule.cluster[0] if side == 0 else 1)


def _has_whole_rows(result: Matrix) -> bool:
    """Whether they are made of aligned 16-byte vectors."""
    (view,), length = result.views, result.shape[result.inner - 2]
    return view is not None and vector_bytes(view, result.inner) == 16 and length * view.dtype.itemsize % 16 == 0


def _route_out(result: Matrix, shape: tuple[int, int], schedule: Schedule) -> TmaOut | PredicatedOut:
    (view,), (dtype,) = result.views, result.dtypes
    layout = TileLayout(dtype, shape, result.inner ^ schedule.swap)
    if view is None:
        return PredicatedOut(layout, result.formula, 1, schedule.swap)
    whole = _has_whole_rows(result)
    tma = whole and schedule.loop == "specialised" and TmaOut.of(view.mT if schedule.swap else view, layout)
    return tma or PredicatedOut(
        layout, view.generalised(result.inner), 16 // dtype.itemsize if whole else 1, schedule.swap
    )


def output(problem: Problem, schedule: Schedule, target: Target) -> Output:
    """The way out, less its reductions and registers.

    Patches are 128 bytes wide, if a warp's columns allow. A heavy epilogue has registers for only half that if it
    also has several results, or needs an address for each element.
    """
    crowded = problem.epilogue.weight > HEAVY and list(map(_has_whole_rows, problem.results)) not in ([], [True])
    size = max((result.dtypes[0].itemsize for result in problem.results), default=2)
    wanted = max((64 if crowded else 128) // size, 32 if schedule.core == "scalar" else 8)
    width = math.gcd(schedule.tile[1] // schedule.warps[1], wanted)
    routes = tuple(_route_out(result, (STRIP, width), schedule) for result in problem.results)
    return Output(problem.epilogue, routes, (), width, 0, schedule.swap, target.has_tma)
