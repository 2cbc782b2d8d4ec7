"""Which route each plane and each result takes, under a schedule."""

import math

from ..backends import Target
from ..kernels.boxes import is_whole
from ..kernels.routes_in import AsyncIn, TmaIn
from ..kernels.routes_out import PredicatedOut, TmaOut
from ..kernels.schedule import Schedule
from ..kernels.staged import Staged
from ..kernels.stages import stage_bytes
from ..kernels.writer import HEAVY, Output
from ..lang import Padded, Swizzled, Tensor, TileLayout, ceil_div, round_up
from ..lang.dtypes import HALVES, f32
from ..lang.fragment import STRIP
from .problem import Matrix, Problem, Source


def tile_axis(problem: Problem, operand: int) -> int:
    """Tiles keep their operand's contiguous axis, unless groups would have them start anywhere along it."""
    return 0 if problem.slices else 1 if problem.groups and not operand else problem.sides(False)[operand].inner


def tile_inner(problem: Problem, schedule: Schedule, side: int) -> int:
    """The tensor cores can transpose only 16-bit elements."""
    if schedule.core in ("wgmma", "mma") and problem.sides(schedule.swap)[side].dtypes[0].itemsize != 2:
        return 1
    return tile_axis(problem, side ^ schedule.swap)


def inlined(problem: Problem, schedule: Schedule, side: int) -> Source | None:
    """What a side is made from in registers; None if it takes another route."""
    matrix = problem.sides(schedule.swap)[0]
    if side or not schedule.inline or problem.slices or tile_axis(problem, schedule.swap) != matrix.inner:
        return None
    if matrix.views[0] is not None and tile_inner(problem, schedule, side) == matrix.inner:
        return None
    source = matrix.source
    unpacks = schedule.core in ("wgmma", "mma") and matrix.dtypes[0] in HALVES and schedule.tile[2] % 32 == 0
    return None if source and source.bits and not unpacks else source


def tile_layouts(problem: Problem, schedule: Schedule, side: int) -> list[TileLayout]:
    matrix, (rows, depth) = problem.sides(schedule.swap)[side], (schedule.tile[side], schedule.tile[2])
    if (source := inlined(problem, schedule, side)) is None:
        inner = tile_inner(problem, schedule, side)
        # A warp of the scalar core reads within one row of such a tile, so a swizzle would only cost it instructions.
        plain = schedule.core == "scalar" and not inner and schedule.shared == Swizzled()
        return [TileLayout(x, (rows, depth), inner, Padded(0) if plain else schedule.shared) for x in matrix.dtypes]
    depth, inner = (depth * source.bits // 32, 1) if source.bits else (depth, matrix.inner)
    return [TileLayout(source.view.dtype, (rows, depth), inner, schedule.shared)]


def coarse_layouts(problem: Problem, schedule: Schedule, side: int) -> list[TileLayout]:
    """For a side's scales, or for those of its codes if they are unpacked in the loop."""
    matrix = problem.sides(schedule.swap)[side]
    if matrix.coarse is None or (matrix.codes and not inlined(problem, schedule, side)):
        return []
    shape = schedule.tile[side], max(1, schedule.tile[2] // matrix.coarse.block)
    return [TileLayout(x, shape, 0, Padded(0)) for x in matrix.coarse.dtypes]


def stage_layouts(problem: Problem, schedule: Schedule) -> list[TileLayout]:
    return [x for side in (0, 1) for kind in (tile_layouts, coarse_layouts) for x in kind(problem, schedule, side)]


def direct_route(
    view: Tensor | None,
    layout: TileLayout,
    schedule: Schedule,
    side: int,
    *,
    rounding: bool = True,
    shared: bool = True,
    sliding: bool = False,
) -> TmaIn | AsyncIn | None:
    """wgmma would truncate float32, so TMA rounds it, unless that is left to whatever takes it through registers."""
    if view is None or 0 in view.shape:
        return None
    if schedule.loop == "multistage":
        return AsyncIn.of(view, layout, schedule.vector)
    tf32 = rounding and schedule.core == "wgmma" and layout.dtype == f32
    sharers, spacing = schedule.cluster[1 - side] if shared else 1, schedule.cluster[0] if side == 0 else 1
    return TmaIn.of(view, layout, sharers, spacing, tf32=tf32, sliding=sliding)


def cuts_boxes(problem: Problem, schedule: Schedule, side: int) -> bool:
    """See `TmaIn`. The producer has too few registers to do it for many planes, and a group's tiles end anywhere."""
    few = len(problem.sides(schedule.swap)[side].views) <= 2
    return schedule.loop == "specialised" and few and not (problem.groups and side == schedule.swap)


def has_whole_rows(result: Matrix) -> bool:
    """Whether they are made of aligned 16-byte vectors."""
    (view,) = result.views
    return view is not None and is_whole(view, result.inner)


def _route_out(result: Matrix, shape: tuple[int, int], schedule: Schedule, ragged: bool) -> TmaOut | PredicatedOut:
    (view,), (dtype,) = result.views, result.dtypes
    layout = TileLayout(dtype, shape, result.inner ^ schedule.swap)
    if view is None:
        vector = max(result.runs[0] // dtype.itemsize, 1) if result.inner or not ragged else 1
        return PredicatedOut(layout, result.formula, min(vector, shape[layout.inner]), schedule.swap)
    whole = has_whole_rows(result) and bool(result.inner or not ragged)
    tma = whole and schedule.loop == "specialised" and TmaOut.of(view.mT if schedule.swap else view, layout, ragged)
    return tma or PredicatedOut(
        layout, view.generalised(result.inner), 16 // dtype.itemsize if whole else 1, schedule.swap
    )


def output(problem: Problem, schedule: Schedule, target: Target) -> Output:
    """The way out, less its reductions, its stash and its registers.

    Patches are 128 bytes wide, if a warp's columns allow. A heavy epilogue has registers for only half that if it
    also has several results, or needs an address for each element. With rounds, it has registers for 16 columns.
    """
    crowded = problem.epilogue.weight > HEAVY and list(map(has_whole_rows, problem.results)) not in ([], [True])
    size = max((result.dtypes[0].itemsize for result in problem.results), default=2)
    wanted = max(
        16 if problem.operator.rounds > 1 else (64 if crowded else 128) // size, 32 if schedule.core == "scalar" else 8
    )
    width = math.gcd(schedule.tile[1] // schedule.warps[1], wanted)
    ragged = problem.groups is not None
    routes = tuple(_route_out(result, (STRIP, width), schedule, ragged) for result in problem.results)
    return Output(
        problem.epilogue,
        routes,
        problem.alarm,
        width,
        swap=schedule.swap,
        hopper=target.has_tma,
        ragged=ragged,
        littered=ragged or any(cuts_boxes(problem, schedule, side) for side in (0, 1)),
    )


def staged(problem: Problem, schedule: Schedule, width: int) -> Staged | None:
    """The first of the epilogue's full operands that the ring can bring. In ping-pong, the other team needs it."""
    formula, (rows, columns, _) = problem.epilogue, schedule.tile
    if schedule.core != "wgmma" or schedule.pingpong or problem.operator.rounds > 1 or problem.groups:
        return None
    for node in formula.free_reads:
        view = formula.giving(node).view(problem.shape)
        if view is None or min(view.shape[-2:]) == 1 or 0 in view.strides[-2:]:
            continue
        view = view.mT if schedule.swap else view
        unit, inner = max(width, 128 // view.dtype.itemsize), int(view.strides[-1] == 1)
        one = TileLayout(view.dtype, (rows, unit), inner).bytes
        if (most := stage_bytes(stage_layouts(problem, schedule)) // one * unit) == 0:
            continue
        slots = ceil_div(columns, most)
        layout = TileLayout(view.dtype, (rows, round_up(ceil_div(columns, slots), unit)), inner)
        if slots < schedule.stages and layout.shape[1] <= 256 and (route := TmaIn.of(view, layout, 1, 1)):
            return Staged(node, route, slots)
    return None
