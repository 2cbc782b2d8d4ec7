"""Lowering: a job's steps become schedules, a workspace and a list of launches."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from ..backends import Target
from ..kernels.counting import MAX_COUNT
from ..kernels.folding import Folding, fold
from ..kernels.gathering import Gathered
from ..kernels.merging import Merging
from ..kernels.multistage import multistage
from ..kernels.order import Banded, Clipped, Conditional, Panel, Rounds, Skipping
from ..kernels.packing import Packing, pack
from ..kernels.ragged import LISTERS, Listing, Ragged, Sliced, list_tiles
from ..kernels.register_routes import Inlined, Unpacked
from ..kernels.routes_in import AsyncIn, TmaIn
from ..kernels.routes_out import Partials, PredicatedOut, TmaOut
from ..kernels.row_sums import RowSums, row_sums
from ..kernels.scattering import THREADS, WAYS, Combining, combine, merge
from ..kernels.schedule import Schedule
from ..kernels.specialised import specialised
from ..kernels.stages import Factor, Recipe
from ..kernels.stash import Stash
from ..kernels.streaming import Cuts, Streamed
from ..kernels.writer import Output
from ..lang import Launch, Size, Tensor, ceil_div, launch
from ..lang.dtypes import FP8, i32, u32, u64
from ..lang.formula import Formula
from ..lang.fragment import STRIP
from ..lang.graph import Graph
from ..lang.isa.threads import WARP
from ..memo import memoised
from .feeds import Feed, sides
from .panels import Window
from .problem import Fold, Job, Problem, Reduction, Sort
from .rooms import Arena, NoRoom, Shelves
from .routing import output, staged
from .scheduling.budgets import merging_registers, register_limit, spare_registers
from .scheduling.choosing import choose
from .scheduling.crowding import is_one_step, resident_blocks
from .scheduling.store import Findings

RESIDENT = 2  # blocks on an SM, where the multistage loop is made persistent
RESIDENT_WARPS = 64  # the same, if each is one warp
_ROUTE_NAMES = {
    TmaIn: "TMA",
    AsyncIn: "cp.async",
    Gathered: "gathered",
    Inlined: "loaded directly, then computed in registers",
    Unpacked: "loaded directly, then unpacked in registers",
    TmaOut: "TMA",
    PredicatedOut: "predicated stores",
}


@attrs.frozen
class Pass:
    problem: Problem
    schedule: Schedule
    routes: dict[str, str]  # in words, for `explain`
    launch: int  # its place in the list
    panels: int


@attrs.frozen(eq=False)
class Lowered:
    target: Target
    wanted: Schedule
    launches: tuple[Launch, ...]
    workspace_bytes: int
    passes: tuple[Pass, ...]
    overflowing: str | None  # a kernel that would have too many items, unless panels cut them down


@memoised
def lower(job: Job, target: Target, wanted: Schedule, bound: int, findings: Findings) -> Lowered:
    """In panels, if that brings the workspace within `bound` bytes."""
    nodes = (node for step in job.steps for formula in step.formulas for node in formula.nodes)
    if target.capability < 89 and any(node.dtype in FP8 and node.op not in ("read", "constant") for node in nodes):
        raise ValueError(f"rounding to fp8, as out_dtype or with astype, needs sm_89 or later, not {target.arch}")
    shelves = Shelves(Graph(job.workspace_bytes))
    lowered = _Lowering(target, shelves.graph, shelves).run(job, wanted, findings)
    if lowered.workspace_bytes > bound:
        with contextlib.suppress(NoRoom):
            arena = Arena(lowered.workspace_bytes - shelves.bytes, bound)  # it comes after everything else
            lowered = _Lowering(target, Graph(job.workspace_bytes), arena).run(job, wanted, findings)
            lowered = attrs.evolve(lowered, workspace_bytes=arena.start + arena.bytes)
    if lowered.overflowing:
        raise ValueError(f"the {lowered.overflowing} kernel would have over {MAX_COUNT:,} items; split the batch")
    return lowered


class _Lowering:
    def __init__(self, target: Target, graph: Graph, room: Shelves | Arena) -> None:
        self.target, self.graph, self.room = target, graph, room
        self.launches: list[Launch] = []
        self.passes: list[Pass] = []
        self.overflowing: str | None = None
        self.may_spread = True  # a fold's parts take workspace, as packing does

    def run(self, job: Job, wanted: Schedule, findings: Findings) -> Lowered:
        self.may_spread = wanted.pack is not False
        for step in job.steps:
            if isinstance(step, Fold):
                self.fold(step)
            elif isinstance(step, Sort):
                self.sort(step)
            elif isinstance(step, Combining):
                self.launch(combine, blocks := ceil_div(step.items, THREADS), blocks, step, self.target.has_tma)
            elif isinstance(step, RowSums):
                self.launch(row_sums, step.blocks, step.blocks, step, self.target.has_tma)
            elif step.is_retry:  # that is rare: it is not held to the schedule, and takes no workspace for packing
                self.product(step, choose(step, self.target, Schedule(pack=False), None))
            else:
                self.product(step, choose(step, self.target, wanted, findings.winner(step, wanted)))
        return Lowered(
            self.target, wanted, tuple(self.launches), self.graph.workspace_bytes, tuple(self.passes), self.overflowing
        )

    def launch(self, function: Callable[..., None], blocks: int, count: int, *arguments: Any) -> None:
        if count > MAX_COUNT:
            self.overflowing = function.__name__
        elif blocks:
            self.launches.append(launch(function, int(blocks), *arguments))

    def fold(self, step: Fold, condition: Formula | None = None) -> None:
        if (view := step.transposed_place) is not None:
            return self.pack([Packing.permuting(step.terms, [view])], condition)
        job, parts = Folding.of(step.terms, step.monoid, step.place, step.shape, step.into), 1
        if (monoid := step.monoid) and step.is_long and self.may_spread:
            step = step.along_memory()
            job, parts = Folding.streaming(step.terms, monoid, step.place, step.shape, step.into)
        if parts > 1:
            states = [self.graph.symbol(self.graph.scratch(dtype, (parts, *step.into))) for dtype in step.terms.dtypes]
            job = job.in_parts(parts, list(map(self.graph.formula, states)))
        self.launch(fold, job.blocks, job.blocks, job, condition, self.target.has_tma)
        if parts > 1:
            rest = Fold(self.graph.formula(*states), step.monoid, step.place, (parts, *step.into), (1, *step.into))
            self.fold(rest, condition)

    def pack(self, packings: Sequence[Packing], condition: Formula | None) -> None:
        blocks = sum(job.blocks for job in packings)
        self.launch(pack, blocks, blocks, tuple(packings), condition, self.target.has_tma)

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
            whole = Window(
                (0,) * len(problem.shape), (*problem.batch, *problem.shape[-2:][:: -1 if schedule.swap else 1])
            )
            results = attrs.evolve(
                results,
                partials=tuple(x for x, _ in partials),
                stash=self._stash(problem, schedule, whole, results),
                merging=self._merging(problem, schedule, whole),
                staged=staged(problem, schedule, results.width),
                spare_registers=spare_registers(problem, schedule, results),
            )
            self._panels(Feed.all(problem, schedule), whole, results)
        for _, folding in partials:
            self.fold(folding, problem.condition)

    def _panels(self, feeds: Sequence[Feed], whole: Window, results: Output) -> None:
        """For each panel, a launch that packs what it needs and clears what must start at zero, and its main loop."""
        problem, schedule, panels = feeds[0].problem, feeds[0].schedule, self.room.panels(whole, feeds)
        for number, panel in enumerate(panels):
            packings = [] if number or problem.alarm is None else [self._clearing(problem.alarm)]
            routes = [x.routes(self.room.planes(x, panel, packings) if x.is_packed else None) for x in feeds]
            self.pack(packings, problem.condition)
            self._main_loop(feeds[:2], panel, whole, sides(feeds, routes), results)
            if number == 0:
                words = _described(feeds, routes, results)
                self.passes.append(Pass(problem, schedule, words, len(self.launches) - 1, len(panels)))

    def _clearing(self, tensor: Tensor) -> Packing:
        return Packing.of(self.graph.formula(self.graph.symbol(np.zeros((), tensor.dtype))), (tensor,))

    def _resident(self, schedule: Schedule) -> int:
        """The blocks, or the clusters, of a persistent kernel."""
        if schedule.loop == "specialised":
            return self.target.clusters[schedule.cluster_blocks - 1]
        return (RESIDENT if schedule.team_warps > 1 else RESIDENT_WARPS) * self.target.sms

    def _cuts(self, problem: Problem, schedule: Schedule, tiles: int) -> Cuts:
        steps = ceil_div(problem.k, schedule.tile[2])
        return Cuts(*map(int, Cuts.of(tiles, steps, self._resident(schedule), schedule.split, schedule.stream)))

    def _merging(self, problem: Problem, schedule: Schedule, whole: Window) -> Merging | None:
        if not schedule.shares_k:
            return None
        cuts = self._cuts(problem, schedule, _banded(problem, schedule, whole).total)
        team, dtype = (schedule.cluster_blocks, schedule.team_warps), problem.types.accumulator
        count, held = 16 // dtype.itemsize, problem.sums * math.prod(schedule.tile[:2]) // (schedule.team_warps * WARP)
        sums = self.graph.scratch(dtype, (cuts.workers + cuts.tiles, *team, held // count, WARP, count))
        registers = int(merging_registers(problem, schedule, register_limit(schedule)))
        return Merging(sums, self.graph.scratch(u64, (cuts.tiles, *team)), *team, registers)

    def _blocks(self, problem: Problem, schedule: Schedule, tiles: int) -> int:
        """A retry has few, so that they soon find that there is no work. So have rounds, for each needs a stash.

        A block of one warp takes several tiles too, since it would be done with one sooner than the next could start.
        """
        persistent = schedule.loop == "specialised" or problem.is_retry or problem.operator.rounds > 1
        persistent |= schedule.team_warps == 1
        return min(tiles, self._resident(schedule)) * schedule.cluster_blocks if persistent else tiles

    def _stash(self, problem: Problem, schedule: Schedule, whole: Window, results: Output) -> Stash | None:
        if (rounds := problem.operator.rounds) == 1:
            return None
        blocks = self._blocks(problem, schedule, _banded(problem, schedule, whole).total)
        patches = math.prod(schedule.tile[:2]) // (schedule.team_warps * STRIP * results.width)
        size, sums = STRIP * results.width // WARP * problem.types.factor.itemsize, problem.sums
        shape = Stash.shape(blocks, sums, rounds, patches, WARP * schedule.team_warps, size)
        return Stash(self.graph.scratch(u32, shape), problem.types.factor, rounds)

    def _main_loop(
        self, feeds: Sequence[Feed], panel: Window, whole: Window, factors: Sequence[Factor], results: Output
    ) -> None:
        problem, schedule = feeds[0].problem, feeds[0].schedule
        order: Any = _banded(problem, schedule, whole if schedule.stream else panel)
        rounds, items = problem.operator.rounds, order.total
        if schedule.shares_k:
            cuts = self._cuts(problem, schedule, order.total)
            order = Streamed.over(order, schedule.tile[2], cuts)
            items = max(order.total, cuts.tiles * cuts.pitch)
        blocks = self._blocks(problem, schedule, order.total)
        if problem.groups:
            order = Ragged(order, self._listing(problem, problem.groups, feeds[schedule.swap].span), int(schedule.swap))
        elif panel != whole and schedule.stream:  # where K is cut depends on all the tiles, and the bits depend on that
            stops = map(sum, zip(panel.first, panel.shape, strict=True))
            order = Clipped(order, tuple(map(Size, panel.first)), tuple(map(Size, stops)))
        elif panel != whole:
            order = Panel(order, tuple(map(Size, panel.first)), (Size(whole.shape[-2]), Size(whole.shape[-1])))
        order = Sliced(order, problem.slices) if problem.slices else order
        order = Skipping(order, tuple(feed.reach for feed in feeds)) if any(problem.k_ranges) else order
        order = order if rounds == 1 else Rounds(order, rounds)
        order = order if problem.condition is None else Conditional(order, problem.condition)
        # Whatever reaches the kernel by other ways is left out of its identity.
        bare = attrs.evolve(schedule, band=1, zorder=False, split=1, stream=0, pack=True)
        crowding = resident_blocks(problem, schedule), is_one_step(problem, schedule)
        recipe = Recipe(bare, problem.operator, problem.accumulator, problem.identity, *crowding)
        function = specialised if schedule.loop == "specialised" else multistage
        self.launch(function, blocks, items, recipe, order, *factors, results)

    def _listing(self, problem: Problem, sizes: Formula, span: int) -> Listing:
        groups, rows, _ = problem.shape
        listing = Listing(self.graph.scratch(i32, Listing.shape(span, groups, rows)), span, Size(groups), Size(rows))
        count = len(listing.entries)
        self.launch(list_tiles, ceil_div(count, LISTERS), count * span, listing, sizes, self.target.has_tma)
        return listing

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
        batch = () if problem.groups else problem.batch
        tensors = tuple(
            self.graph.scratch(dtype, (*batch, columns, rows)).mT  # the axis that is kept is contiguous
            if over[1]
            else self.graph.scratch(dtype, (*batch, rows, columns))
            for dtype in reduction.dtypes
        )
        cells = [self.graph.symbol(tensor.mT if schedule.swap else tensor) for tensor in tensors]
        shapes = cells[0].shape, reduction.shape[-cells[0].ndim :]
        folding = Fold(self.graph.formula(*cells), reduction.monoid, reduction.place, *shapes)
        return Partials(reduction.monoid, tensors, over, bool(problem.groups)), folding


def _banded(problem: Problem, schedule: Schedule, window: Window) -> Banded:
    """With groups, it is over one matrix that has room for all of their tiles."""
    shape, axis = list(window.shape), int(schedule.swap)
    if problem.groups:
        span, shape = schedule.tile[axis] * schedule.cluster[axis], shape[1:]
        shape[axis] = Listing.shape(span, *problem.shape[:2])[0] * span
    return Banded.over(tuple(shape), problem.k, schedule)


def _described(feeds: Sequence[Feed], routes: Sequence[Sequence[Any]], results: Output) -> dict[str, str]:
    words = ["packed, then " * feed.is_packed + _names(x) for feed, x in zip(feeds[:2], routes, strict=False)]
    out = ", ".join(filter(None, [_names(results.routes), "partial reductions" * bool(results.partials)]))
    return dict(zip("ABD", (*words[:: -1 if feeds[0].schedule.swap else 1], out), strict=True))


def _names(routes: Sequence[Any]) -> str:
    return ", ".join(dict.fromkeys(_ROUTE_NAMES[type(route)] for route in routes))
