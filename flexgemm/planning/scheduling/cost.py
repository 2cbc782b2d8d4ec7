"""A model of time, in microseconds, for a whole space of schedules at once.

A block takes steps along K, each bound by its arithmetic or by its loads, and then runs its epilogue. The GPU's rates
set the scale. The constants say how near to those a kernel comes; docs/schedules.md has how they were found.
"""

import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from ...backends import Target
from ...kernels.routes_in import vector_bytes
from ...kernels.streaming import LEAST_STEPS, MAX_PARTS, Cuts
from ...kernels.writer import HEAVY
from ...lang import Tensor, ceil_div
from ...lang.dtypes import f32, f64
from ...operators import Product
from ..problem import Matrix, Problem, Source
from .budgets import LEAST_SPARE, accumulator_registers, merging_registers, needed_registers
from .space import Space

LINE = 128  # bytes; loads are counted in lines
WGMMA, MMA, DMMA, SCALAR = range(4)  # the arrays have a constant for each core
SLOWDOWN = np.array([1.296, 1.42, 1.167, 1.396])  # of a large tile from the peak, with the whole GPU under load
SMALL = np.array([16.0, 64, 5, 48])  # 128 x n is slower by this times (1 / n - 1 / 192)
OWN_LOADS = np.array([1, 1, 1.28, 1.08])  # in the multistage loop, where the threads that multiply also load
INLINE, INLINE_ELEMENT, UNPACK_ELEMENT = 0.01, 4.5e-6, 2.1e-5  # a share of a step; for each instruction, and each code
IDLE_SPEEDUP = 0.41  # the clock is that much faster when the other SMs are idle
STEP_FLOOR = 0.143
SM_LINE, L2_SLOWDOWN = 1.08e-3, 0.6  # a line through one SM's port
MISALIGNED_SM, MISALIGNED_L2 = 1.59, (1.59, 1.24)  # rows that straddle lines; in L2, those aligned to 16, and to more
MULTICAST = 0.6  # of the cost of loading a tile alone
EPILOGUE, TRANSPOSED_EPILOGUE = 3.7e-5, 1.37  # for each element of a tile
INSTRUCTION, OPERAND, FOLD, FOLD_DOWN = 6e-6, 6e-5, 4e-5, 1.5e-4  # further, for each of these that an element has
SPILLS = 2
PAUSES = 1.5  # in ping-pong, if a team stops between its products, for no other multiplies meanwhile
ACROSS = 1.05  # the scalar core's loop is scheduled worse if only its left operand runs along K
UNEVEN = 1.1  # neighbours with different K ranges drift apart, and no longer share their loads
LAUNCH, CLUSTER_LAUNCH, FILL_LINE = 1.0, 0.03, 4e-3
PACK_LAUNCH, GATHER_STEP, GATHER_ELEMENT = 6.0, 0.6, 1e-4  # a second launch costs the host more than the GPU
MERGE, MERGE_TRIP = 1.5, 0.6  # for a shared K: once, and for each batch of loads
UNUSED = 0.25  # what packing's unwritten parts count for: their blocks still start, and they still take up memory
MEMORY_SLOWDOWN = 1.155
LONGEST_SHARED = 2**22  # steps, so that those of all the shared tiles can be counted


def _soft_max(*times: Any, power: int) -> Any:
    """Limits that are close to each other interfere."""
    return sum(time**power for time in times) ** (1 / power)


def _alignment(view: Tensor | None, inner: int) -> int:
    """What the operand's rows start on, in bytes, up to a line. 0 if it has no rows that can be copied."""
    size = 0 if view is None else vector_bytes(view, inner)
    return math.gcd(LINE, view.strides[-1 - inner] * view.dtype.itemsize) if view is not None and size == 16 else size


def _size(matrix: Matrix) -> int:
    return sum(dtype.itemsize for dtype in matrix.dtypes)


def _stored_size(matrix: Matrix) -> float:
    """The bytes that are read for an element of an operand."""
    reads = (node.dtype.itemsize for node in matrix.formula.nodes if node.op == "read")
    return matrix.codes.bits / 8 if matrix.codes else max(reads, default=0)


def _making(matrix: Matrix, source: Source) -> float:
    """The time to make one element in registers. What `ldmatrix` cannot load takes instructions of its own."""
    if source.formula is None:
        return UNPACK_ELEMENT * source.bits / 4
    size, made = source.view.dtype.itemsize, matrix.dtypes[0].itemsize
    loading = 0 if size == made and (matrix.inner or size == 2) else {1: 14, 2: 5, 4: 3}.get(made, 3)
    placed = source.formula.instructions - source.formula.weight  # those on the coordinates, which are 64-bit
    return INLINE_ELEMENT * (loading + source.formula.weight + 4 * placed)


def term_times(problem: Problem, target: Target) -> Any:
    """For each core, one term of the product at the whole GPU's peak."""
    rates, total = target.rates, problem.accumulator
    products = max(problem.operator.products, len(problem.a.dtypes), len(problem.b.dtypes))
    scalar = rates.double if total == f64 else rates.single * 4 / total.itemsize
    tensor = 2 / problem.b.dtypes[0].itemsize
    return 2e-6 * products / np.array([rates.wgmma * tensor, rates.mma * tensor, rates.dmma, scalar])


def roofline(problem: Problem, target: Target) -> tuple[float, float]:
    """The times that the fastest core's arithmetic, and the least traffic to memory, would take at their peaks."""
    cores = [core for core in problem.tensor_cores if core != "wgmma" or target.has_wgmma]
    term = term_times(problem, target)[{"wgmma": WGMMA, "mma": MMA, "dmma": DMMA}[cores[0]] if cores else SCALAR]
    moved = sum(math.prod(x.distinct_shape) * _stored_size(x) for x in (problem.a, problem.b, *problem.results))
    return math.prod(problem.shape) * problem.k * problem.operator.rounds * term, moved / target.rates.memory / 1e6


@attrs.define
class Loads:
    """What it takes to get the operands to the core."""

    packing: Any = 0  # once
    memory: Any = 0
    lines: Any = 0  # the rest are for each step
    port: Any = 0
    shared: Any = 0  # if every SM is busy
    gathering: Any = 0
    making: Any = 0


class Model:
    """Its arrays have an entry for each schedule of the space."""

    def __init__(self, problem: Problem, target: Target, space: Space) -> None:
        self.problem, self.target, self.space = problem, target, space
        self.byte = MEMORY_SLOWDOWN / target.rates.memory / 1e6
        self.loads, self.density, self.uneven, tiles = Loads(), 1.0, False, math.prod(problem.batch)
        for operand, matrix in enumerate((problem.a, problem.b)):
            pairs: Any = space.tile[:2], space.cluster, space.cluster[::-1]
            extent, blocks, sharers = (np.where(space.swap == operand, x, y) for x, y in pairs)
            self._load(operand, matrix, extent, sharers, density := self._density(operand, extent * blocks))
            tiles = tiles * ceil_div(matrix.shape[-2], extent * blocks)
            if problem.k_ranges[operand] is not None:
                along = (space.cluster[0] > space.cluster[1]) ^ space.swap == operand
                self.density, self.uneven = np.minimum(self.density, density), self.uneven | along & (density < 1)
        self.tiles, self.workers = np.maximum(tiles, 1), np.maximum(target.sms // space.cluster_blocks, 1)
        self.steps = np.ceil(problem.k * self.density / space.tile[2]).astype(int)
        self.arithmetic = self._arithmetic()
        self.epilogue = space.tile[0] * space.tile[1] * np.where(space.swap, *map(self._epilogue, (True, False)))
        spare = space.register_limit - needed_registers(problem, space)
        self.handicap = np.where(spare < LEAST_SPARE, np.inf, np.where(spare < self._spare_registers(), SPILLS, 1))

    def ranking(self) -> Iterator[tuple[int, int, int, float]]:
        """Places in the space, each with a `split`, a `stream` and a time, from the fastest on."""
        wanted, everything = self.space.wanted, np.arange(len(self.tiles))
        choices = [
            everything,
            np.full_like(everything, wanted.split or 1),
            np.full_like(everything, wanted.stream or 0),
        ]
        times = self.times(slice(None), wanted.split or 1, wanted.stream or 0)
        if self.problem.is_divisible and not self.problem.is_retry and wanted.split is None and not wanted.stream:
            sharing = self._sharing(times)
            choices = [np.concatenate(pair) for pair in zip(choices, sharing, strict=True)]
            times = np.concatenate([times, self.times(*sharing)])
        yield self._chosen(choices, times, first := int(times.argmin()))  # as a rule, no other is asked for
        yield from (self._chosen(choices, times, at) for at in times.argsort(kind="stable") if at != first)

    @staticmethod
    def _chosen(choices: list[Any], times: Any, at: int) -> tuple[int, int, int, float]:
        place, split, stream = (int(column[at]) for column in choices)
        return place, split, stream, float(times[at])

    def _sharing(self, times: Any) -> list[Any]:
        """The ways to share K, for schedules that leave SMs idle and might win if they did not."""
        space, filled = self.space, self.tiles / (ceil_div(self.tiles, self.workers) * self.workers)
        hopeful = (times * filled < 1.2 * times.min()) & (filled < 0.97) & space.pack & ~space.pingpong
        hopeful &= (space.kind != MMA) | (needed_registers(self.problem, space) <= 96)  # or it would spill
        at = np.flatnonzero(hopeful & (self.steps >= 2 * LEAST_STEPS) & (self.steps < LONGEST_SHARED))
        tiles, workers = self.tiles[at], self.workers[at]
        most = np.minimum(np.minimum(workers // tiles, self.steps[at] // LEAST_STEPS), MAX_PARTS)
        streams = space.specialised[at] & (2 * tiles > workers) & (space.wanted.stream is None)
        streams &= not any(self.problem.k_ranges)  # tiles are dealt out as though each had all of K
        ways = [(most // x > 1, most // x, 0) for x in (1, 2, 4)] + [
            (streams, 1, 1),
            (streams & (tiles > workers), 1, 2),
        ]
        return list(np.concatenate([np.stack(np.broadcast_arrays(at, *way))[:, kept] for kept, *way in ways], axis=1))

    def times(self, at: Any, split: Any, stream: Any) -> Any:
        """For these places in the space."""
        problem, space, loads, sms = self.problem, self.space, self.loads, self.target.sms

        def of(x: Any) -> Any:
            return x[at] if np.ndim(x) else x

        tiles, workers, steps, blocks = map(of, (self.tiles, self.workers, self.steps, space.cluster_blocks))
        waves = np.where(of(self.density) < 1, np.maximum(1, tiles / workers + 0.5), ceil_div(tiles, workers))
        span, merging = waves * steps, 0
        if np.any(split > 1) or np.any(stream):
            cuts = Cuts.of(tiles, steps, workers, split, stream)
            turns, whole = ceil_div(cuts.workers, workers), ceil_div(tiles - cuts.tiles, workers)
            span, waves = turns * cuts.length + whole * steps, ceil_div(cuts.tiles, workers) + whole
            held = problem.sums * accumulator_registers(problem, space)
            trips = np.maximum(of(held / merging_registers(problem, space, space.register_limit)), 1 / 8)
            merging = turns * (MERGE + ceil_div(cuts.pitch, cuts.length) * trips * MERGE_TRIP)
        busy = tiles * steps * blocks / np.maximum(span * sms, 1)

        step = _soft_max(of(self.arithmetic), of(loads.port), of(loads.shared) * busy, STEP_FLOOR, power=12)
        step = step * (1 - IDLE_SPEEDUP * np.maximum(0, 1 - busy * waves))
        main = problem.operator.rounds * span * (step + of(loads.gathering)) * np.where(of(self.uneven), UNEVEN, 1)
        epilogue = of(self.epilogue)
        # In ping-pong, half as many warps run each epilogue, but under the other team's products.
        turn = main / waves * np.where((of(loads.making) > 0) | bool(problem.operator.scratch), PAUSES, 1)
        running = np.where(
            of(space.pingpong),
            turn + 1.5 * epilogue + (waves - 1) * np.maximum(turn, epilogue),
            main + waves * epilogue,
        )
        start = LAUNCH + of(loads.lines) * FILL_LINE + CLUSTER_LAUNCH * (blocks > 1)
        results = sum(math.prod(x.distinct_shape) * _size(x) for x in set(problem.results)) * self.byte
        total = _soft_max(start + running * of(self.handicap) + merging, 2 + of(loads.memory) + results, power=4)
        return of(loads.packing) + total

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

    def _load(self, operand: int, matrix: Matrix, extent: Any, sharers: Any, density: Any) -> None:
        """Add an operand's part to the loads."""
        space, loads, depth = self.space, self.loads, self.space.tile[2]
        size, stored, elements = _size(matrix), _stored_size(matrix), math.prod(matrix.distinct_shape)
        inner = np.where((space.kind <= MMA) & (matrix.dtypes[0].itemsize != 2), 1, matrix.inner)
        alignment = np.where(inner == matrix.inner, min(_alignment(view, matrix.inner) for view in matrix.views), 0)
        loaded: Any = size
        if space.traits.sources[operand] and matrix.source:
            made = space.inline & (space.swap == operand)
            loaded, inner, alignment = (
                np.where(made, x, y) for x, y in ((stored, size), (matrix.inner, inner), (LINE, alignment))
            )
            loads.making = loads.making + made * extent * depth * _making(matrix, matrix.source)
        if alignment.min() < 16:
            packed = (alignment < np.where(space.specialised, 16, 4)) & space.pack
            moved = (density + (1 - density) * UNUSED) * (matrix.rounds + max(stored / size, 0.5)) * elements * size
            loads.packing = loads.packing + packed * (PACK_LAUNCH * (loads.packing == 0) + moved * self.byte)
            alignment = np.where(packed, LINE, alignment)
            gathering = GATHER_STEP + extent * depth * GATHER_ELEMENT * matrix.rounds
            loads.gathering = loads.gathering + (alignment < 4) * gathering
        loads.memory = loads.memory + density * elements * loaded * self.byte

        row = np.ceil(extent * loaded).astype(int)
        padded = (inner == 0) & (row > LINE // 2)  # its rows run across K, in panels that are loaded whole
        lines = np.where(padded, ceil_div(row, LINE), row / LINE) * depth
        alignment = np.where(padded, np.minimum(alignment, row & -row), alignment)
        loads.lines, lines = loads.lines + lines, lines * np.where(sharers > 1, MULTICAST, 1)
        loads.port = loads.port + lines * SM_LINE * np.where(alignment < LINE, MISALIGNED_SM, 1)
        line = L2_SLOWDOWN * LINE * self.target.sms / self.target.rates.cache / 1e6
        loads.shared = loads.shared + lines * line * np.where(
            alignment < LINE, np.where(alignment < 32, *MISALIGNED_L2), 1
        )

    def _arithmetic(self) -> Any:
        """The time of one step's products."""
        problem, space, making = self.problem, self.space, self.loads.making
        (rows, columns, depth), kind = space.tile, space.kind
        size = np.where(kind == WGMMA, rows * columns / 128, 2 / (1 / rows + 1 / columns))
        time = rows * columns * depth * (term_times(problem, self.target) * SLOWDOWN * self.target.sms)[kind]
        time *= (1 + SMALL[kind] * np.maximum(0, 1 / size - 1 / 192)) * np.where(space.specialised, 1, OWN_LOADS[kind])
        if problem.a.inner != problem.b.inner:
            time *= np.where((kind == SCALAR) & (space.swap == problem.b.inner), ACROSS, 1)
        return np.where(making > 0, np.hypot(time * (1 + INLINE), making), time) if np.ndim(making) else time

    def _arrays(self) -> list[Tensor]:
        return [x for x in self.problem.epilogue.arguments if isinstance(x, Tensor)]

    def _epilogue(self, swap: bool) -> float:
        """The time for one element of a tile."""
        problem = self.problem
        stores = sum(
            EPILOGUE * max(1, _size(result) / 2) ** 0.75 * (1 if result.inner ^ swap else TRANSPOSED_EPILOGUE)
            for result in problem.results
        )
        folds = sum(FOLD if x.shape[-1 - swap] != problem.shape[-1 - swap] else FOLD_DOWN for x in problem.reductions)
        operands = sum(x.ndim > 1 and min(x.shape[-2:]) > 1 for x in self._arrays()) * OPERAND
        each = stores + folds + max(0, problem.epilogue.weight - 1) * INSTRUCTION + operands
        return float(each * (problem.operator.accumulators + problem.operator.scratch))

    def _spare_registers(self) -> Any:
        """What a thread needs beside its accumulators and its scratch, if it is not to spill."""
        problem, space, operator, weight = self.problem, self.space, self.problem.operator, self.problem.epilogue.weight
        several = operator.accumulators + operator.scratch > 1
        is_plain = not self._arrays() and weight < 8 and [_size(x) for x in problem.results] in ([], [1], [2])
        usual = np.where(~space.inline & is_plain, 40, 80)
        is_lean = type(operator) is Product and weight < 8 and not problem.reductions
        is_lean &= {*problem.a.dtypes, *problem.b.dtypes} == {f32}
        is_light = problem.accumulator.itemsize == 4 and several and weight <= HEAVY
        scalar = np.where(space.specialised & is_lean | space.pack & is_light, 80, 140)
        scratch = needed_registers(problem, space) - operator.accumulators * accumulator_registers(problem, space)
        # But for wgmma, fragments are loaded beside the scratch.
        return np.choose(space.kind, [usual - scratch, *((80, 140) if several else (usual, usual)), scalar])
