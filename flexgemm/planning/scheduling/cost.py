"""A model of time, in microseconds, for a whole space of schedules at once.

A block takes steps along K, each bound by its arithmetic or by its loads, and then runs its epilogue. The GPU's rates
set the scale.
"""

import math
from typing import Any

import attrs
import numpy as np

from ...backends import Target
from ...kernels.boxes import vector_bytes
from ...kernels.streaming import Cuts
from ...lang import Tensor, ceil_div
from ...lang.fragment import STRIP
from ..problem import Matrix, Problem, Source
from ..routing import has_whole_rows, tile_axis
from ..runs import lowest_mode
from . import constants as c
from .budgets import LEAST_SPARE, comfortable_registers, needed_registers
from .roofline import stored_size, term_times
from .space import MAX_STAGES, Space

LINE = 128
PATCH_BYTES = 4096  # about what each warp takes of shared memory


def _soft_max(*times: Any) -> Any:
    """Limits that are close to each other interfere."""
    return np.sqrt(np.sqrt(sum(np.square(time * time) for time in times)))


def _alignment(view: Tensor | None, inner: int) -> int:
    """What the operand's rows start on, in bytes, up to a line. 0 if it has no rows that can be copied."""
    size = 0 if view is None else vector_bytes(view, inner)
    return math.gcd(LINE, view.strides[-1 - inner] * view.dtype.itemsize) if view is not None and size == 16 else size


def _size(matrix: Matrix) -> int:
    return sum(dtype.itemsize for dtype in matrix.dtypes)


def _making(matrix: Matrix, source: Source) -> float:
    """The time to make one element in registers. What `ldmatrix` cannot load takes instructions of its own."""
    if source.formula is None:
        return c.UNPACK_ELEMENT * source.bits / 4
    size, made = source.view.dtype.itemsize, matrix.dtypes[0].itemsize
    loading = 0 if size == made and (matrix.inner or size == 2) else {1: 14, 2: 5, 4: 3}.get(made, 3)
    placed = source.formula.instructions - source.formula.weight  # those on the coordinates, which are 64-bit
    return c.INLINE_ELEMENT * (loading + source.formula.weight + 4 * placed)


def _straddles(result: Matrix) -> bool:
    """Whether its rows start in the middle of sectors. A transposed patch's rows are then two halves of one."""
    return _alignment(result.views[0], result.inner) == 16


def _cut_runs(result: Matrix, space: Space) -> Any:
    """Where it lies in short runs that end inside sectors, tiles that cut a run share those sectors."""
    run = lowest_mode(result.formula, result.inner - 2) if result.runs[0] else 1
    if run * _size(result) % 32 == 0 or not 1 < run <= LINE:
        return 1
    return np.where(space.operands[result.inner][0] % run, c.CUT_RUNS, 1)


def _storing(result: Matrix, swap: bool) -> float:
    if result.inner ^ swap:
        return c.STRADDLING if _straddles(result) else 1
    return c.TRANSPOSED_STRADDLING if _straddles(result) else c.TRANSPOSED


@attrs.define
class Loads:
    """What it takes to get the operands to the core."""

    packing: Any = 0  # once
    memory: Any = 0
    lines: Any = 0  # the rest are for each step
    room: Any = 0
    port: Any = 0
    shared: Any = 0  # if every SM is busy
    gathering: Any = 0
    making: Any = 0


class Model:
    """Its arrays have an entry for each schedule of the space."""

    def __init__(self, problem: Problem, target: Target, space: Space) -> None:
        self.problem, self.target, self.space = problem, target, space
        self.byte = c.MEMORY_SLOWDOWN / target.rates.memory / 1e6
        self.loads, tiles = Loads(), problem.count
        self.density: Any = 1.0
        self.unevenness: Any = 1.0
        self.rereading: Any = 1.0
        self.working: Any = 1.0  # the share of the warps that have rows
        for operand, matrix in enumerate((problem.a, problem.b)):
            extent, blocks, sharers = space.operands[operand]
            count, density = ceil_div(matrix.shape[-2], span := extent * blocks), self._density(operand, span)
            if problem.groups and operand == 0:
                count = self._ragged(span)
            self._load(operand, matrix, extent, sharers, density, matrix.shape[-2] / np.maximum(count * span, 1))
            tiles = tiles * count
            if problem.k_ranges[operand] is not None:
                along = (space.cluster[0] > space.cluster[1]) ^ space.swap == operand
                self.density = np.minimum(self.density, density)
                self.unevenness = np.maximum(self.unevenness, np.where(along & (density < 1), c.UNEVEN, 1))
        self.tiles, self.workers = np.maximum(tiles, 1), np.take(target.clusters, space.cluster_blocks - 1, mode="clip")
        depth = problem.k / max(problem.count, 1) if problem.slices else problem.k * self.density
        self.steps = np.ceil(depth / space.tile[2]).astype(int)
        self.latency, shallowness = self._pipeline()
        self.arithmetic, (work, stores) = self._arithmetic() * shallowness * self.working, self._epilogue()
        self.epilogue, self.hidden = work + stores, np.maximum(work + stores, c.HALF_TEAM * stores)
        self.start = np.where(space.specialised, c.TMA_LAUNCH, c.ASYNC_LAUNCH) + self.loads.lines * c.FILL_LINE
        self.start += c.CLUSTER_LAUNCH * space.hops
        results = sum(
            math.prod(x.distinct_shape)
            * _size(x)
            * np.where(_straddles(x) & (space.swap == x.inner), c.HALF_SECTORS, 1)
            * _cut_runs(x, space)
            for x in set(problem.results)
        )
        self.memory = c.MEMORY_LAUNCH + self.loads.memory * self.rereading + results * self.byte
        spare = space.register_limit - needed_registers(problem, space)
        self.surplus = spare - comfortable_registers(problem, space)  # of registers
        self.handicap = np.where(spare < LEAST_SPARE, np.inf, np.where(self.surplus < 0, c.SPILLS, 1))

    def times(self, at: Any, split: Any, stream: Any) -> Any:
        """For these places in the space."""
        problem, space, loads, sms = self.problem, self.space, self.loads, self.target.sms

        def of(x: Any) -> Any:
            return x[at] if isinstance(x, np.ndarray) else x

        tiles, workers, steps, blocks = map(of, (self.tiles, self.workers, self.steps, space.cluster_blocks))
        waves, used, merging = ceil_div(tiles, workers), tiles * blocks, 0
        if any(problem.k_ranges):  # tiles end at odd times
            waves = np.where(of(self.density) < 1, np.maximum(1, tiles / workers + 0.5), waves)
        span = waves * steps
        if np.any(split > 1) or np.any(stream):
            cuts = Cuts.of(tiles, steps, workers, split, stream)
            turns, whole = ceil_div(sharers := cuts.workers, workers), ceil_div(tiles - cuts.tiles, workers)
            span, waves = turns * cuts.length + whole * steps, ceil_div(cuts.tiles, workers) + whole
            used, parts = (sharers + tiles - cuts.tiles) * blocks, ceil_div(cuts.pitch, cuts.length)
            size = of(space.area) * (problem.sums * problem.types.accumulator.itemsize)
            stores = size * c.MERGE_STORE * np.minimum(1, sharers * blocks / sms)
            merging = (parts > 1) * turns * (c.MERGE + stores + parts * (c.MERGE_PART + size * c.MERGE_LOAD))
            span = span * np.where(stream, c.STREAMING, 1)
        busy = np.minimum(tiles * steps / np.maximum(span * workers, 1), 1)
        idle = 1 - busy * workers * blocks / sms

        alone, kind = ~of(space.specialised) & (used <= sms), of(space.kind)
        sustained = np.where(blocks > 2, c.DRIFT, 1) - c.IDLE_SPEEDUP[kind] * (1 - busy)
        arithmetic = of(self.arithmetic) * np.where(waves > 2, sustained, 1)
        # Further planes are spared `LONE_GROUP`, or the model would have them gathered, which is slower still.
        is_lone = of(space.is_one_group) & (alone | (of(space.specialised) & (space.traits.planes == 2)))
        arithmetic *= np.maximum(np.where(alone, c.ALONE[kind], 1), np.where(is_lone, c.LONE_GROUP[kind], 1))
        shared = of(loads.shared) * (1 - idle * np.where(2 * used > sms, 1 - c.CROWDING, 1))
        step = _soft_max(
            arithmetic + c.POWER * shared, of(loads.port), shared, of(self.latency) * (1 + alone), c.STEP_FLOOR
        )
        main = span * (step + of(loads.gathering)) * (problem.operator.rounds * of(self.unevenness))
        epilogue = of(self.epilogue)
        turn = main / waves * np.where((of(loads.making) > 0) | bool(problem.operator.scratch), c.PAUSES, 1)
        unbroken = np.where(of(space.area) > 128 * 128, c.TAKING_TURNS, 1)
        in_turns = turn + epilogue + (waves - 1) * np.maximum(turn * unbroken, of(self.hidden))
        running = np.where(of(space.pingpong), in_turns, main + waves * epilogue) * of(self.handicap)
        running = np.maximum(running, of(space.specialised) * (waves - 1) * c.TILE_FLOOR)
        return of(loads.packing) + np.cbrt((of(self.start) + running) ** 3 + of(self.memory) ** 3) + merging

    def _ragged(self, spans: Any) -> Any:
        """How many tiles lie along the groups, if their sizes go inversely with their ranks."""
        space, (groups, rows, _) = self.space, self.problem.shape
        sizes = 1 / np.linspace(1, groups, min(groups, 64))
        sizes, (units, places) = sizes * (rows / groups / sizes.mean()), np.unique(spans, return_inverse=True)

        def each(unit: Any) -> Any:
            return np.where(sizes < 1, sizes, np.ceil(sizes / unit)).mean(-1)

        tiles = each(units[:, None])[places]
        self.rereading = 1 + c.REREAD * np.minimum(tiles / max(each(rows + 1), 1e-9) - 1, 1)
        skips = (space.kind == c.WGMMA) & (space.team_warps > 4) & ~space.swap & (space.cluster[0] == 1)
        halves = each(units[:, None] / 2)[places] / 2
        self.working = np.where(skips, 1 - c.SKIPPED * (1 - halves / np.maximum(tiles, halves + 1e-9)), 1)
        return np.ceil(groups * tiles).astype(int)

    def _density(self, operand: int, spans: Any) -> Any:
        """The share of K that is not skipped, for so many rows of A or of B. It is a mean over a sample."""
        problem = self.problem
        formula, rows = problem.k_ranges[operand], problem.sides(False)[operand].shape[-2]
        if formula is None or not problem.k:
            return 1.0
        spans, places = np.unique(spans, return_inverse=True)
        first = np.linspace(0, np.maximum(rows - spans, 0), 32).astype(int)
        with np.errstate(all="ignore"):
            ends = formula.on_host((first, np.minimum(first + spans, rows) - 1))
        if ends is None:
            return 1.0
        start, stop = (np.clip(end, 0, problem.k) for end in (ends[0], ends[1] + 1))
        return np.broadcast_to(np.maximum(stop - start, 0), first.shape).mean(0)[places] / problem.k

    def _load(self, operand: int, matrix: Matrix, extent: Any, sharers: Any, density: Any, filled: Any) -> None:
        """Add an operand's part to the loads."""
        space, loads, depth = self.space, self.loads, self.space.tile[2]
        size, stored, elements = _size(matrix), stored_size(matrix), math.prod(matrix.distinct_shape)
        inner: Any = tile_axis(self.problem, operand)
        alignment: Any = min(_alignment(view, inner) for view in matrix.views)
        if inner == matrix.inner and min(matrix.runs):  # only `cp.async` can follow it
            alignment = np.where(space.specialised, 0, min(matrix.runs))
        loaded: Any = size
        if matrix.dtypes[0].itemsize != 2 and not inner:  # see `tile_inner`
            inner, alignment = space.kind <= c.MMA, np.where(space.kind <= c.MMA, 0, alignment)
        if space.traits.sources[operand] and matrix.source:
            made = space.inline & (space.swap == operand)
            loaded, inner = np.where(made, stored, size), np.where(made, matrix.inner, inner)
            alignment = np.where(made, LINE, alignment)
            loads.making = loads.making + made * extent * depth * _making(matrix, matrix.source)
        if np.min(alignment) < 16:
            packed = (alignment < np.where(space.specialised, 16, 4)) & space.pack
            moved = (density + (1 - density) * c.UNUSED) * (matrix.rounds + max(stored / size, 0.5)) * elements * size
            loads.packing = loads.packing + packed * (c.PACK_LAUNCH * (loads.packing == 0) + moved * self.byte)
            alignment = np.where(packed, LINE, alignment)
            gathering = c.GATHER_STEP + extent * depth * c.GATHER_ELEMENT * matrix.rounds
            gathering = gathering * (1 if None in matrix.views else c.STRIDED_GATHER)
            loads.gathering = loads.gathering + (alignment < 4) * gathering
        run = np.minimum(np.where(inner, depth, extent), matrix.shape[matrix.inner - 2])
        brief = run * loaded < 2 * LINE  # memory is faster in runs of two lines
        loads.memory = loads.memory + density * elements * loaded * self.byte * np.where(brief, c.BRIEF, 1)

        rows = np.minimum(extent, max(matrix.shape[-2], 1))
        lines = np.where(inner, rows * depth * (loaded / LINE), np.ceil(rows * (loaded / LINE)) * depth)
        if not np.all(inner):  # its tiles start wherever the last ones ended
            row = np.ceil(extent * loaded).astype(int)
            alignment = np.where((inner == 0) & (rows == extent), np.minimum(alignment, row & -row), alignment)
        tma = np.where(alignment < 32, c.BARELY_ALIGNED_TMA, np.where(alignment < LINE, c.MISALIGNED_TMA, 1))
        tma = c.TMA_LINE * (tma / sharers + c.RECEIVED * (1 - 1 / sharers))
        cache = np.where(alignment < 32, c.BARELY_ALIGNED_L2, np.where(alignment < LINE, c.MISALIGNED_L2, 1))
        cache = cache * (c.L2_SLOWDOWN * LINE * self.target.sms / self.target.rates.cache / 1e6)
        loads.lines, loads.room = loads.lines + lines, loads.room + extent * depth * loaded
        loads.port = loads.port + lines * np.where(space.specialised, tma, c.ASYNC_LINE)
        loads.shared = loads.shared + lines * cache / sharers * np.minimum(1, filled * extent / rows)

    def _arithmetic(self) -> Any:
        """The time of one step's products."""
        problem, space, making = self.problem, self.space, self.loads.making
        (rows, columns, depth), (down, across), kind = space.tile, space.warps, space.kind
        fragments = np.where(
            kind == c.WGMMA, np.maximum(0, 128 / space.area - 1 / 192), (down / rows + across / columns) / 2
        )
        time = space.area * depth * (term_times(problem, self.target) * c.SLOWDOWN * self.target.sms)[kind]
        time *= (1 + c.SMALL[kind] * fragments) * np.where(space.specialised, 1, c.OWN_LOADS[kind])
        time *= np.where(space.is_fine, c.FINE, 1)
        if problem.operator.scratch:
            time *= np.where((kind == c.WGMMA) & (rows > STRIP * down), c.PIECES, 1)
        if problem.a.inner != problem.b.inner and kind[0] == c.SCALAR:
            time *= np.where(space.swap == problem.b.inner, c.ACROSS, 1)
        return np.where(making > 0, np.hypot(time * (1 + c.INLINE), making), time) if np.ndim(making) else time

    def _pipeline(self) -> tuple[Any, Any]:
        """The least time for a step, given the stages in flight; and how much too few slow it anyway."""
        space = self.space
        lagging = (space.kind == c.WGMMA) & (not self.problem.operator.scratch and space.traits.planes == 2)
        room = (self.target.shared_bytes - (space.team_warps << space.pingpong) * PATCH_BYTES) // self.loads.room
        most = np.where(space.specialised, MAX_STAGES["specialised"], MAX_STAGES["multistage"])
        stages = np.maximum(space.wanted.stages or np.minimum(room, most), 2)
        blocks = np.where(space.specialised, 1, np.where(space.team_warps > 1, 2, c.LONE_WARPS))  # on an SM
        return c.LATENCY / (stages - 1) / blocks, np.where(lagging & (stages < 4), c.SHALLOW, 1)

    def _epilogue(self) -> tuple[Any, Any]:
        """For one tile, the time of its arithmetic, and that of its stores."""
        problem, space, operator = self.problem, self.space, self.problem.operator
        arrays = sum(isinstance(x, Tensor) and x.ndim > 1 and min(x.shape[-2:]) > 1 for x in problem.epilogue.arguments)
        each = max(0, problem.epilogue.weight - 1) * c.INSTRUCTION + arrays * c.OPERAND

        results = [
            (x, (1 + c.WIDE * max(0, _size(x) - 2)) * (1 if has_whole_rows(x) or x.runs == (16,) else c.PREDICATED))
            for x in problem.results
        ]

        def element(swap: bool) -> list[list[float]]:
            stores = (cost * _storing(x, swap) for x, cost in results)
            folds = (
                c.FOLD if x.shape[-1 - swap] != problem.shape[-1 - swap] else c.FOLD_DOWN for x in problem.reductions
            )
            return [[(each + sum(folds)) * (operator.accumulators + operator.scratch)], [c.EPILOGUE * sum(stores)]]

        elements = space.area * np.where(space.specialised, 1, c.OWN_STORES)
        work, stores = elements * np.where(space.swap, element(True), element(False))
        widest = max((x.dtypes[0].itemsize for x in problem.results), default=1)
        return work, c.EPILOGUE_START + stores * np.where(space.tile[1] // space.warps[1] * widest % LINE, c.NARROW, 1)
