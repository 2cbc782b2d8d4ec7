"""Lowering: a job's steps become schedules, a workspace and a list of launches."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ..backends import Target
from ..kernels.folding import Folding, fold
from ..kernels.multistage import multistage
from ..kernels.order import Banded, Conditional, Reach, Skipping
from ..kernels.packing import Packing, pack
from ..kernels.routes_in import AsyncIn, Gathered, Inlined, TmaIn
from ..kernels.routes_out import Partials, PredicatedOut, TmaOut
from ..kernels.scattering import THREADS, WAYS, Combining, combine, merge
from ..kernels.schedule import Schedule
from ..kernels.specialised import specialised
from ..kernels.stages import Factor, Recipe
from ..lang import Launch, Size, Tensor, ceil_div, launch, round_up
from ..lang.dtypes import FP8
from ..lang.formula import Formula
from ..lang.fragment import STRIP
from ..lang.graph import Graph
from ..lang.tensor import row_major
from ..memo import memoised
from .choosing import choose
from .legality import spare_registers
from .problem import Fold, Job, Matrix, Problem, Reduction, Sort
from .routing import direct_route, inlined, output, tile_layouts

MAX_COUNT = 2**30  # of the tiles, vectors or terms that one kernel counts through
_ROUTE_NAMES = {
    TmaIn: "TMA",
    AsyncIn: "cp.async",
    Gathered: "gathered",
    Inlined: "loaded directly, then computed in registers",
    TmaOut: "TMA",
    PredicatedOut: "predicated stores",
}


@attrs.frozen
class Pass:
    problem: Problem
    schedule: Schedule
    routes: dict[str, str]  # in words, for `explain`
    launch: int  # its place in the list


@attrs.frozen
class Lowered:
    launches: tuple[Launch, ...]
    workspace_bytes: int
    passes: tuple[Pass, ...]


@memoised
def lower(job: Job, target: Target, wanted: Schedule) -> Lowered:
    nodes = (node for step in job.steps for formula in step.formulas for node in formula.nodes)
    if target.capability < 89 and any(node.dtype in FP8 and node.op not in ("read", "constant") for node in nodes):
        raise ValueError(f"rounding to fp8, as out_dtype or with astype, needs sm_89 or later, not {target.arch}")
    lowering = _Lowering(target, job.workspace_bytes)
    for step in job.steps:
        if isinstance(step, Fold):
            lowering.fold(step)
        elif isinstance(step, Sort):
            lowering.sort(step)
        elif isinstance(step, Combining):
            lowering.launch(combine, ceil_div(step.items, THREADS), step.items, step, target.has_tma)
        else:
            # A retry is rare: it is not held to the schedule, and it takes no workspace for packing.
            lowering.product(step, choose(step, target, Schedule(pack=False) if step.is_retry else wanted))
    return Lowered(tuple(lowering.launches), lowering.graph.workspace_bytes, tuple(lowering.passes))


class _Lowering:
    def __init__(self, target: Target, workspace_bytes: int) -> None:
        self.target, self.graph = target, Graph()
        self.graph.workspace_bytes = workspace_bytes
        self.launches: list[Launch] = []
        self.passes: list[Pass] = []
        self.packed: dict[object, list[Tensor]] = {}

    def launch(self, function: Callable[..., None], blocks: int, count: int, *arguments: Any) -> None:
        if count > MAX_COUNT:
            raise ValueError(f"the {function.__name__} kernel would have over {MAX_COUNT:,} items; split the batch")
        if blocks:
            self.launches.append(launch(function, int(blocks), *arguments))

    def fold(self, step: Fold, condition: Formula | None = None) -> None:
        job = Folding.of(step.terms, step.monoid, step.place, step.shape, step.into)
        self.launch(fold, job.blocks, max(job.results, job.count), job, condition, self.target.has_tma)

    def sort(self, step: Sort) -> None:
        keys, count, length = step.keys, len(step.into), 1
        while length < max(count, 2):
            merged = step.into if length * WAYS >= count else self.graph.scratch(step.into.dtype, (count,))
            self.launch(merge, ceil_div(count, THREADS), count, keys, merged, Size(length), self.target.has_tma)
            keys, length = self.graph.formula(self.graph.symbol(merged)), length * WAYS

    def product(self, problem: Problem, schedule: Schedule) -> None:
        results = output(problem, schedule, self.target)
        partials = [self._partials(reduction, problem, schedule, results.width) for reduction in problem.reductions]
        if 0 not in problem.shape:
            packings: list[Packing] = []
            factors, routes = zip(*(self._factor(problem, schedule, side, packings) for side in (0, 1)), strict=True)
            vectors, blocks = (sum(math.prod(job.grid) for job in packings), sum(job.blocks for job in packings))
            self.launch(pack, blocks, vectors, tuple(packings), problem.condition, self.target.has_tma)
            names = dict(zip("AB", routes[:: -1 if schedule.swap else 1], strict=True))
            names["D"] = ", ".join(filter(None, [_names(results.routes), "partial reductions" * bool(partials)]))
            self.passes.append(Pass(problem, schedule, names, len(self.launches)))
            spare = spare_registers(problem, schedule, results)
            results = attrs.evolve(results, partials=tuple(x for x, _ in partials), spare_registers=spare)
            self._main_loop(problem, schedule, factors, results)
        for _, folding in partials:
            self.fold(folding, problem.condition)

    def _main_loop(self, problem: Problem, schedule: Schedule, factors: Sequence[Factor], results: Any) -> None:
        m, n = (matrix.shape[-2] for matrix in problem.sides(schedule.swap))
        order: Any = Banded.over(problem.batch, m, n, problem.k, schedule)
        tiles, cluster, persistent = order.total, schedule.cluster_blocks, schedule.loop == "specialised"
        if any(problem.k_ranges):
            order = Skipping(order, tuple(_reach(problem, schedule, side) for side in (0, 1)))
        order = order if problem.condition is None else Conditional(order, problem.condition)
        blocks = min(tiles, self.target.sms // cluster) * cluster if persistent else tiles
        # Whatever reaches the kernel by other ways is left out of its identity.
        recipe = Recipe(
            attrs.evolve(schedule, band=1, pack=True), problem.operator, problem.accumulator, problem.identity
        )
        self.launch(specialised if persistent else multistage, blocks, tiles, recipe, order, *factors, results)

    def _factor(self, problem: Problem, schedule: Schedule, side: int, packings: list[Packing]) -> tuple[Factor, str]:
        matrix, layouts = problem.sides(schedule.swap)[side], tile_layouts(problem, schedule, side)

        def direct(views: Sequence[Tensor | None]) -> list[Any]:
            return [direct_route(view, layout, schedule, side) for view, layout in zip(views, layouts, strict=True)]

        routes = direct(matrix.views)
        if source := inlined(problem, schedule, side):
            (route,), depth = direct(source[:1]), Size(problem.k) if problem.k % schedule.tile[2] else None
            routes = [Inlined(route, source[1], depth)]
        if packed := not all(routes) and schedule.pack:
            reach = _reach(problem, schedule, side)
            if (key := (matrix, reach, problem.condition)) not in self.packed:
                self.packed[key] = self._pack(matrix, reach, packings)
            routes = direct(self.packed[key])
        routes = [
            route or Gathered(layout, matrix.formula.only(plane), *map(Size, matrix.shape[-2:]))
            for plane, (route, layout) in enumerate(zip(routes, layouts, strict=True))
        ]
        factor = Factor(problem.planes[side ^ schedule.swap], tuple(routes), problem.scalars[side ^ schedule.swap])
        return factor, "packed, then " * packed + _names(routes)

    def _pack(self, matrix: Matrix, reach: Reach | None, packings: list[Packing]) -> list[Tensor]:
        """Make room for a matrix's planes, and give the arrays that they will be."""
        *batch, rows, depth = (max(extent, 1) for extent in matrix.distinct_shape)
        inner, outer = (depth, rows) if matrix.inner else (rows, depth)
        line = 128 // min(dtype.itemsize for dtype in matrix.dtypes)  # rows that start on cache lines load fastest
        stored = (*batch, outer, round_up(inner, line if inner > 4 * line else line // 8))
        planes = [self.graph.scratch(dtype, stored) for dtype in matrix.dtypes]
        planes = planes if matrix.inner else [plane.mT for plane in planes]
        if 0 not in matrix.shape:
            packings.append(Packing.of(matrix.formula, tuple(planes), matrix.inner, reach))
        steps = [0 if extent == 1 else stride for extent, stride in zip(batch, row_major(stored), strict=False)]
        shape = [max(extent, 1) for extent in matrix.shape]
        return [Tensor.of(x.pointer, x.dtype, shape, (*steps, *x.strides[-2:])) for x in planes]

    def _partials(
        self, reduction: Reduction, problem: Problem, schedule: Schedule, width: int
    ) -> tuple[Partials, Fold]:
        """A cell for each patch, along the axes that are reduced, and the step that folds the cells."""
        flip = -1 if schedule.swap else 1
        extents, kept = problem.shape[-2:][::flip], reduction.shape[-2:][::flip]
        over = extents[0] != kept[0], extents[1] != kept[1]
        rows, columns = (
            ceil_div(n, size) if on else n for n, size, on in zip(extents, (STRIP, width), over, strict=True)
        )
        tensors = tuple(
            self.graph.scratch(dtype, (*problem.batch, columns, rows)).mT  # the axis that is kept is contiguous
            if over[1]
            else self.graph.scratch(dtype, (*problem.batch, rows, columns))
            for dtype in reduction.dtypes
        )
        cells = [self.graph.symbol(tensor.mT if schedule.swap else tensor) for tensor in tensors]
        folding = Fold(self.graph.formula(*cells), reduction.monoid, reduction.place, cells[0].shape, reduction.shape)
        return Partials(reduction.monoid, tensors, over), folding


def _reach(problem: Problem, schedule: Schedule, side: int) -> Reach | None:
    formula, rows = problem.k_ranges[side ^ schedule.swap], problem.sides(schedule.swap)[side].shape[-2]
    span = schedule.tile[side] * schedule.cluster[side]
    return None if formula is None else Reach(formula, Size(rows), span, schedule.tile[2])


def _names(routes: Sequence[Any]) -> str:
    return ", ".join(dict.fromkeys(_ROUTE_NAMES[type(route)] for route in routes))
