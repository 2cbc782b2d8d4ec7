"""A model of a schedule's time, in microseconds: waves of tiles, each step bound by its arithmetic or by its loads.

The specialised loop's constants are a least-squares fit to timings of its stock tiles on 81 shapes on an H100. There,
the schedule that the model ranks first has on average 96% of the best one's speed. The rest are estimates.
"""

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from ..backends import Target
from ..kernels.merging import IN_FLIGHT
from ..kernels.order import band_axis
from ..kernels.routes_in import vector_bytes
from ..kernels.schedule import Schedule
from ..kernels.writer import HEAVY
from ..lang import Tensor, ceil_div, round_up
from ..lang.dtypes import f32
from ..operators import Product
from .legality import accumulator_registers, register_limit, scratch_registers
from .problem import Matrix, Problem, Source
from .routing import inlined, tile_inner

LINE = 128  # bytes; loads are counted in lines
# One multiply-add on one SM, with the whole GPU under load.
TERM = {"wgmma": 3.46e-7, "mma": 6e-7, "dmma": 2.3e-6, "scalar": 5.5e-6}
OWN_LOADS = {"dmma": 1.28, "scalar": 1.08}  # in the multistage loop, where the threads that multiply also load
INLINE, INLINE_ELEMENT, UNPACK_ELEMENT = 0.01, 4.5e-6, 2.1e-5  # a share of a step; for each instruction, and each code
IDLE_SPEEDUP = 0.41  # the clock is that much faster when the other SMs are idle
SMALL = {"wgmma": 16, "mma": 64, "dmma": 5, "scalar": 48}  # 128 x n is slower by this times (1 / n - 1 / 192)
STEP_FLOOR = 0.143
SM_LINE, L2_LINE = 1.08e-3, 1.77e-3  # a line through one SM's port, and through L2 when every SM is asking
MISALIGNED_SM, MISALIGNED_L2 = 1.59, {16: 1.59, 32: 1.24, 64: 1.24}  # rows that straddle lines, by their alignment
MULTICAST = 0.6  # of the cost of loading a tile alone
EPILOGUE, TRANSPOSED_EPILOGUE = 3.7e-5, 1.37  # for each element of a tile
INSTRUCTION, OPERAND, FOLD, FOLD_DOWN = 6e-6, 6e-5, 4e-5, 1.5e-4  # further, for each of these that an element has
SPILLS = 2
PAUSES = 1.5  # in ping-pong, if a team stops between its products, for no other multiplies meanwhile
ACROSS = 1.05  # the scalar core's loop is scheduled worse if only its left operand runs along K
UNEVEN = 1.1  # neighbours with different K ranges drift apart, and no longer share their loads
LAUNCH, CLUSTER_LAUNCH, FILL_LINE = 1.0, 0.03, 4e-3
PACK_LAUNCH, GATHER_STEP, GATHER_ELEMENT = 6.0, 0.6, 1e-4  # a second launch costs the host more than the GPU
MERGE, MERGE_TRIP, CLEARING = 1.0, 0.6, 2.0  # for a split K: once; for each batch of loads; to zero its counts
UNUSED = 0.25  # what packing's unwritten parts count for: their blocks still start, and they still take up memory
MEMORY_BYTE = 1 / 2.9e6


def _soft_max(*times: float, power: int) -> float:
    """Limits that are close to each other interfere."""
    return float(sum(time**power for time in times) ** (1 / power))


def _alignment(view: Tensor | None, inner: int) -> int:
    """What the operand's rows start on, in bytes, up to a line. 0 if it has no rows that can be copied."""
    size = 0 if view is None else vector_bytes(view, inner)
    return math.gcd(LINE, view.strides[-1 - inner] * view.dtype.itemsize) if view is not None and size == 16 else size


def _stored_size(matrix: Matrix) -> float:
    """The bytes that are read for an element of an operand."""
    reads = (node.dtype.itemsize for node in matrix.formula.nodes if node.op == "read")
    return matrix.codes.bits / 8 if matrix.codes else max(reads, default=0)


@attrs.define
class Loads:
    """What it takes to get the operands to the core."""

    packing: float = 0  # once
    memory: float = 0
    lines: float = 0  # the rest are for each step
    port: float = 0
    shared: float = 0  # if every SM is busy
    gathering: float = 0
    making: float = 0


class Model:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.alignment = {x: min(_alignment(view, x.inner) for view in x.views) for x in (problem.a, problem.b)}
        self.sizes = {x: sum(dtype.itemsize for dtype in x.dtypes) for x in (problem.a, problem.b, *problem.results)}
        self.memory = {x: math.prod(x.distinct_shape) * size * MEMORY_BYTE for x, size in self.sizes.items()}
        self.stored = {x: _stored_size(x) for x in (problem.a, problem.b)}
        self.is_single = {*problem.a.dtypes, *problem.b.dtypes} == {f32} and not problem.reductions
        self.density = functools.cache(self._density)
        arrays = [x for x in problem.epilogue.arguments if isinstance(x, Tensor)]
        self.full_operands = sum(x.ndim > 1 and min(x.shape[-2:]) > 1 for x in arrays)
        self.epilogue = [self._epilogue(swap) for swap in (False, True)]
        self.is_plain = (
            not arrays and problem.epilogue.weight < 8 and [self.sizes[x] for x in problem.results] in ([], [1], [2])
        )

    def _density(self, operand: int, span: int) -> float:
        """The share of K that is not skipped, for `span` rows of A or of B. It is a mean over a sample."""
        formula, rows = self.problem.k_ranges[operand], self.problem.sides(False)[operand].shape[-2]
        if formula is None:
            return 1
        first = np.linspace(0, max(rows - span, 0), 32).astype(int)
        with np.errstate(all="ignore"):
            ends = formula.on_host((first, np.minimum(first + span, rows) - 1))
        if ends is None or not self.problem.k:
            return 1
        start, stop = (np.clip(end, 0, self.problem.k) for end in (ends[0], ends[1] + 1))
        return float(np.maximum(stop - start, 0).mean()) / self.problem.k

    def _epilogue(self, swap: bool) -> float:
        """The time for one element of a tile."""
        problem = self.problem
        stores = sum(
            EPILOGUE * max(1, self.sizes[result] / 2) ** 0.75 * (1 if result.inner ^ swap else TRANSPOSED_EPILOGUE)
            for result in problem.results
        )
        folds = sum(FOLD if x.shape[-1 - swap] != problem.shape[-1 - swap] else FOLD_DOWN for x in problem.reductions)
        return stores + folds + max(0, problem.epilogue.weight - 1) * INSTRUCTION + self.full_operands * OPERAND

    def _spare_registers(self, schedule: Schedule) -> int:
        """What a thread needs beside its accumulators, if it is not to spill."""
        problem, operator = self.problem, self.problem.operator
        several = operator.accumulators + operator.scratch > 1
        if schedule.core == "scalar":
            lean = type(operator) is Product and schedule.loop == "specialised" and problem.epilogue.weight < 8
            busy = problem.epilogue.weight > HEAVY or not schedule.pack
            roomy = (lean and self.is_single) or (problem.accumulator.itemsize == 4 and several and not busy)
            return (80 if roomy else 140) + scratch_registers(problem, schedule)
        if schedule.core != "wgmma" and several:  # its fragments are loaded beside the scratch
            return (140 if schedule.core == "dmma" else 80) + scratch_registers(problem, schedule)
        return 40 if self.is_plain and not schedule.inline else 80

    def _loads(self, schedule: Schedule, densities: Sequence[float]) -> Loads:
        loads, depth = Loads(), schedule.tile[2]
        for side, matrix in enumerate(self.problem.sides(schedule.swap)):
            extent, density, size = schedule.tile[side], densities[side], float(self.sizes[matrix])
            inner, source = tile_inner(matrix, schedule), inlined(self.problem, schedule, side)
            alignment = self.alignment[matrix] if inner == matrix.inner else 0
            if source:
                size, inner, alignment = self.stored[matrix], matrix.inner, LINE
                loads.making = extent * depth * _making(matrix, source)
            elif alignment < (16 if schedule.loop == "specialised" else 4) and schedule.pack:
                moved = (density + (1 - density) * UNUSED) * (matrix.rounds + max(self.stored[matrix] / size, 0.5))
                loads.packing, alignment = (loads.packing or PACK_LAUNCH) + moved * self.memory[matrix], LINE
            elif alignment < 4:
                loads.gathering += GATHER_STEP + extent * depth * GATHER_ELEMENT * matrix.rounds
            loads.memory += density * self.memory[matrix] * size / self.sizes[matrix]
            count, alignment = _lines(size, inner, extent, depth, max(alignment, 16))
            loads.lines += count
            count *= MULTICAST if schedule.cluster[1 - side] > 1 else 1
            loads.port += count * SM_LINE * (MISALIGNED_SM if alignment < LINE else 1)
            loads.shared += count * L2_LINE * MISALIGNED_L2.get(alignment, 1)
        return loads

    def _arithmetic(self, schedule: Schedule, making: float) -> float:
        """The time of one step's products."""
        problem, (rows, columns, _), core = self.problem, schedule.tile, schedule.core
        size = rows * columns / 128 if core == "wgmma" else 2 / (1 / rows + 1 / columns)
        products = max(problem.operator.products, len(problem.a.dtypes), len(problem.b.dtypes))
        width = problem.b.dtypes[0].itemsize / 2 if core in ("wgmma", "mma") else problem.accumulator.itemsize / 4
        time = math.prod(schedule.tile) * products * width * TERM[core] * (1 + SMALL[core] * max(0, 1 / size - 1 / 192))
        time *= OWN_LOADS.get(core, 1) if schedule.loop == "multistage" else 1
        time *= ACROSS if core == "scalar" and [x.inner for x in problem.sides(schedule.swap)] == [1, 0] else 1
        return _soft_max(time * (1 + INLINE), making, power=2) if making else time

    def time(self, schedule: Schedule) -> float:
        problem, (rows, columns, depth), (down, across) = self.problem, schedule.tile, schedule.cluster
        operator, sms, tiles = problem.operator, self.target.sms, max(1, problem.tiles(schedule)) * schedule.split
        densities = self.density(schedule.swap, rows * down), self.density(1 - schedule.swap, columns * across)
        waves = ceil_div(tiles, sms) if min(densities) == 1 else max(1, tiles / sms + 0.5)  # or tiles end at odd times
        loads = self._loads(schedule, densities)

        limits = self._arithmetic(schedule, loads.making), loads.port, loads.shared * tiles / waves / sms, STEP_FLOOR
        step = _soft_max(*limits, power=12) * (1 - IDLE_SPEEDUP * max(0, 1 - tiles / sms))
        main = (
            operator.rounds * math.ceil(problem.k * min(densities) / depth / schedule.split) * (step + loads.gathering)
        )
        main *= UNEVEN if densities[band_axis(schedule)] < 1 else 1
        epilogue = rows * columns * (operator.accumulators + operator.scratch) * self.epilogue[schedule.swap]
        if schedule.pingpong:  # half as many warps run each epilogue, but under the other team's products
            main *= PAUSES if loads.making or operator.scratch else 1
            running = main + 1.5 * epilogue + (waves - 1) * max(main, epilogue)
        else:
            running = waves * (main + epilogue)
        if register_limit(schedule) - accumulator_registers(problem, schedule) < self._spare_registers(schedule):
            running *= SPILLS
        if schedule.split > 1:
            trips = schedule.split * max(
                accumulator_registers(problem, schedule) / operator.accumulators / IN_FLIGHT, 1 / 8
            )
            running, loads.packing = running + MERGE + trips * MERGE_TRIP, loads.packing or CLEARING
        start = LAUNCH + loads.lines * FILL_LINE + CLUSTER_LAUNCH * (down * across > 1)
        memory = 2 + loads.memory + sum(self.memory[result] for result in set(problem.results))
        return loads.packing + _soft_max(start + running, memory, power=4)


def _making(matrix: Matrix, source: Source) -> float:
    """The time to make one element in registers. What `ldmatrix` cannot load takes instructions of its own."""
    if source.formula is None:
        return UNPACK_ELEMENT * source.bits / 4
    size, made = source.view.dtype.itemsize, matrix.dtypes[0].itemsize
    loading = 0 if size == made and (matrix.inner or size == 2) else {1: 14, 2: 5, 4: 3}.get(made, 3)
    placed = source.formula.instructions - source.formula.weight  # those on the coordinates, which are 64-bit
    return INLINE_ELEMENT * (loading + source.formula.weight + 4 * placed)


def _lines(size: float, inner: int, extent: int, depth: int, alignment: int) -> tuple[float, int]:
    """The lines in one tile of an operand of `size` bytes an element, and what its rows start on."""
    if inner or extent * size <= LINE // 2:
        return extent * depth * size / LINE, alignment
    return round_up(int(extent * size), LINE) * depth / LINE, math.gcd(alignment, int(extent * size))
