"""A model of a schedule's time, in microseconds: waves of tiles, each step bound by its arithmetic or by its loads.

The specialised loop's constants are a least-squares fit to timings of its stock tiles on 81 shapes on an H100. There,
the schedule that the model ranks first has on average 96% of the best one's speed. The rest are estimates.
"""

import functools
import math

import numpy as np

from ..backends import Target
from ..kernels.routes_in import vector_bytes
from ..kernels.schedule import Schedule
from ..kernels.writer import HEAVY
from ..lang import Tensor, ceil_div, round_up
from .legality import accumulator_registers, register_limit
from .problem import Matrix, Problem
from .routing import inlined

LINE = 128  # bytes; loads are counted in lines
# One multiply-add on one SM, with the whole GPU under load.
TERM = {"wgmma": 3.46e-7, "mma": 6e-7, "dmma": 2.3e-6, "scalar": 5.5e-6}
IDLE_SPEEDUP = 0.41  # the clock is that much faster when the other SMs are idle
SMALL = {"wgmma": 16, "mma": 64, "dmma": 32, "scalar": 48}  # 128 x n is slower by this times (1 / n - 1 / 192)
STEP_FLOOR = 0.143
SM_LINE, L2_LINE = 1.08e-3, 1.77e-3  # a line through one SM's port, and through L2 when every SM is asking
MISALIGNED_SM, MISALIGNED_L2 = 1.59, {16: 1.59, 32: 1.24, 64: 1.24}  # rows that straddle lines, by their alignment
MULTICAST = 0.6  # of the cost of loading a tile alone
EPILOGUE, TRANSPOSED_EPILOGUE = 3.7e-5, 1.37  # for each element of a tile
INSTRUCTION, OPERAND, FOLD, FOLD_DOWN = 6e-6, 6e-5, 4e-5, 1.5e-4  # further, for each of these that an element has
SPILLS = 2
LAUNCH, CLUSTER_LAUNCH, FILL_LINE = 1.0, 0.03, 4e-3
PACK_LAUNCH, GATHER_STEP, GATHER_ELEMENT = 6.0, 0.6, 1e-4  # a second launch costs the host more than the GPU
UNUSED = 0.25  # what packing's unwritten parts count for: their blocks still start, and they still take up memory
MEMORY_BYTE = 1 / 2.9e6


def _soft_max(*times: float, power: int) -> float:
    """Limits that are close to each other interfere."""
    return float(sum(time**power for time in times) ** (1 / power))


def _alignment(view: Tensor | None, inner: int) -> int:
    """What the operand's rows start on, in bytes, up to a line. 0 if it has no rows that can be copied."""
    size = 0 if view is None else vector_bytes(view, inner)
    return math.gcd(LINE, view.strides[-1 - inner] * view.dtype.itemsize) if view is not None and size == 16 else size


class Model:
    def __init__(self, problem: Problem, target: Target) -> None:
        self.problem, self.target = problem, target
        self.alignment = {x: min(_alignment(view, x.inner) for view in x.views) for x in (problem.a, problem.b)}
        self.sizes = {x: sum(dtype.itemsize for dtype in x.dtypes) for x in (problem.a, problem.b, *problem.results)}
        self.memory = {x: math.prod(x.distinct_shape) * size * MEMORY_BYTE for x, size in self.sizes.items()}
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
        stores = sum(EPILOGUE * (1 if result.inner ^ swap else TRANSPOSED_EPILOGUE) for result in problem.results)
        folds = sum(FOLD if x.shape[-1 - swap] != problem.shape[-1 - swap] else FOLD_DOWN for x in problem.reductions)
        return stores + folds + max(0, problem.epilogue.weight - 1) * INSTRUCTION + self.full_operands * OPERAND

    def _spare_registers(self, schedule: Schedule) -> int:
        """What a thread needs beside its accumulators, if it is not to spill."""
        problem, several = self.problem, self.problem.operator.accumulators > 1
        busy = problem.epilogue.weight > HEAVY or not schedule.pack
        crowded = {"scalar": problem.accumulator.itemsize == 8 or (several and busy), "dmma": several}
        return 140 if crowded.get(schedule.core) else 40 if self.is_plain and not schedule.inline else 80

    def time(self, schedule: Schedule) -> float:
        problem, (rows, columns, depth), (down, across) = self.problem, schedule.tile, schedule.cluster
        sides = problem.sides(schedule.swap)
        clusters = ceil_div(sides[0].shape[-2], rows * down) * ceil_div(sides[1].shape[-2], columns * across)
        tiles = max(1, math.prod(problem.batch) * clusters * down * across)
        waves = ceil_div(tiles, self.target.sms)

        densities = self.density(schedule.swap, rows * down), self.density(1 - schedule.swap, columns * across)
        lines = port = shared = before = gather = skipped = 0.0
        for side, matrix in enumerate(sides):
            extent, density = schedule.tile[side], densities[side]
            alignment = LINE if inlined(problem, schedule, side) else self.alignment[matrix]
            skipped += (1 - density) * self.memory[matrix]
            if alignment < (16 if schedule.loop == "specialised" else 4) and schedule.pack:
                written = density + (1 - density) * UNUSED
                before, alignment = (before or PACK_LAUNCH) + 2 * written * self.memory[matrix], LINE
            elif alignment < 4:
                gather += GATHER_STEP + extent * depth * GATHER_ELEMENT
            count, alignment = self._lines(matrix, extent, depth, max(alignment, 16))
            lines += count
            count *= MULTICAST if schedule.cluster[1 - side] > 1 else 1
            port += count * SM_LINE * (MISALIGNED_SM if alignment < LINE else 1)
            shared += count * L2_LINE * MISALIGNED_L2.get(alignment, 1) * tiles / waves / self.target.sms

        size = rows * columns / 128 if schedule.core == "wgmma" else 2 / (1 / rows + 1 / columns)
        products = max(problem.operator.products, *(len(x.dtypes) for x in sides))
        terms = rows * columns * depth * products * problem.accumulator.itemsize / 4
        arithmetic = terms * TERM[schedule.core] * (1 + SMALL[schedule.core] * max(0, 1 / size - 1 / 192))
        step = _soft_max(arithmetic, port, shared, STEP_FLOOR, power=12)
        step *= 1 - IDLE_SPEEDUP * max(0, 1 - tiles / self.target.sms)
        main = math.ceil(problem.k * min(densities) / depth) * (step + gather)
        epilogue = rows * columns * problem.operator.accumulators * self.epilogue[schedule.swap]
        if schedule.pingpong and schedule.inline:  # no other warpgroup multiplies while one fills its registers
            main *= 1.5
        if schedule.pingpong:  # half as many warps run each epilogue, but under the other team's products
            running = main + 1.5 * epilogue + (waves - 1) * max(main, epilogue)
        else:
            running = waves * (main + epilogue)
        if register_limit(schedule) - accumulator_registers(problem, schedule) < self._spare_registers(schedule):
            running *= SPILLS
        start = LAUNCH + lines * FILL_LINE + CLUSTER_LAUNCH * (down * across > 1)
        return before + _soft_max(start + running, 2 + sum(self.memory.values()) - skipped, power=4)

    def _lines(self, matrix: Matrix, extent: int, depth: int, alignment: int) -> tuple[float, int]:
        """The lines in one tile of an operand, and what its rows start on."""
        size = self.sizes[matrix]
        if matrix.inner or extent * size <= LINE // 2:
            return extent * depth * size / LINE, alignment
        return round_up(extent * size, LINE) * depth / LINE, math.gcd(alignment, extent * size)
