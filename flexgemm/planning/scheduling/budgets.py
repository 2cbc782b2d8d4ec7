"""What a schedule takes of an SM's shared memory and registers. The counts of registers also serve a `Space`."""

from typing import Any

import numpy as np

from ...backends import Target
from ...kernels.routes_out import PredicatedOut
from ...kernels.schedule import CORES, Schedule
from ...kernels.specialised import REGISTER_FILE, registers, registers_at_launch
from ...kernels.stages import stage_bytes
from ...kernels.writer import HEAVY, Output
from ...lang import Tensor, round_up
from ...lang.dtypes import f32
from ...lang.fragment import STRIP
from ...lang.isa.threads import WARP
from ...memo import memoised
from ...operators import Product, Promoted
from ...operators.interleaved import InterleavedProduct
from ..problem import Problem
from ..routing import has_whole_rows, inlined, output, stage_layouts

MAX_WARPS = 16  # that multiply
LEAST_SPARE = 32  # registers that a thread needs beside its accumulators
LIGHT = 8  # an epilogue with fewer instructions for an element needs no registers to speak of


@memoised
def most_stages(problem: Problem, schedule: Schedule, target: Target) -> int:
    """How many stages fit in shared memory, beside the patches and the barriers."""
    fixed = schedule.teams * schedule.team_warps * output(problem, schedule, target).bytes_per_warp + 16
    each = stage_bytes(stage_layouts(problem, schedule)) + 16
    return (target.shared_bytes - fixed) // each


def accumulator_registers(problem: Problem, schedule: Any) -> Any:
    """For one accumulator."""
    return schedule.tile[0] * schedule.tile[1] * problem.accumulator.itemsize // (4 * WARP * schedule.team_warps)


def scratch_registers(problem: Problem, schedule: Any) -> Any:
    """For `Core.pieces`, which on wgmma takes one strip of rows at a time."""
    if not problem.operator.scratch:
        return 0
    strips = np.where(schedule.core == "wgmma", np.maximum(1, schedule.tile[0] // schedule.warps[0] // STRIP), 1)
    return problem.operator.scratch * accumulator_registers(problem, schedule) // strips


def needed_registers(problem: Problem, schedule: Any) -> Any:
    held = problem.operator.accumulators * accumulator_registers(problem, schedule)
    return held + scratch_registers(problem, schedule)


def register_limit(schedule: Schedule, resident: int = 1) -> int:
    """Warps are dealt to an SM's four quarters, each with its own registers."""
    if schedule.loop == "specialised":
        return registers(schedule)[1]
    return min(255, REGISTER_FILE // (WARP * round_up(resident * schedule.team_warps, 4)) // 8 * 8)


def comfortable_registers(problem: Problem, space: Any) -> Any:
    """What a thread must have beside `needed_registers`, if it is not to spill. These are found by compiling."""
    operator, weight, sizes = problem.operator, problem.epilogue.weight, [x.dtypes[0].itemsize for x in problem.results]
    several = operator.accumulators + operator.scratch > 1
    reads = any(isinstance(x, Tensor) for x in problem.epilogue.arguments)
    is_plain = weight < LIGHT and sizes in ([], [1], [2]) and not reads
    ragged = not all(map(has_whole_rows, problem.results))
    fiddly = space.swap & (space.tile[1] % 64 > 0) & ragged  # narrow patches
    usual = np.where(~space.inline & ~fiddly & is_plain, 40, 80) + 32 * (
        space.pingpong & (reads and (ragged or several))
    )
    if space.kind[0] != CORES.index("scalar"):  # but for wgmma, fragments are loaded beside the scratch
        loading = np.where(several, 140, usual + 48 * space.inline)
        summing = operator.operator if isinstance(operator, InterleavedProduct) else operator
        if type(summing) is Promoted and not summing.compensated:  # it has just one real product's fragments
            loading = np.where(space.specialised & (space.kind == CORES.index("dmma")), usual + 32, loading)
        return np.where(space.kind == CORES.index("wgmma"), usual - scratch_registers(problem, space), loading)
    is_lean = type(operator) is Product and weight < LIGHT and not problem.reductions
    is_lean &= {*problem.a.dtypes, *problem.b.dtypes} == {f32}
    is_light = problem.accumulator.itemsize == 4 and several and weight <= HEAVY
    return np.where(
        space.specialised & is_lean | space.pack & is_light, 80, 140 if problem.accumulator.itemsize == 4 else 160
    )


def widest_wgmma(schedule: Schedule) -> int:
    """In columns. The assembler must fit one instruction in the registers that a thread has at launch."""
    return 2 * (registers_at_launch(schedule) - LEAST_SPARE)


def merging_registers(problem: Problem, schedule: Any, limit: Any) -> Any:
    """For the parts of a shared K that are loaded at once."""
    return np.clip((limit - problem.sums * accumulator_registers(problem, schedule) - 40) // 16 * 16, 16, 128)


def waiting_registers(problem: Problem, schedule: Schedule) -> int:
    """Those that gathered elements can wait in."""
    return (
        register_limit(schedule) - int(needed_registers(problem, schedule)) - (160 if schedule.core == "scalar" else 96)
    )


def spare_registers(problem: Problem, schedule: Schedule, results: Output) -> int:
    """Those that the epilogue's operands can wait in. Cores that load fragments leave none."""
    if schedule.core != "wgmma" or problem.epilogue.weight > HEAVY or problem.operator.rounds > 1:
        return 0
    predicated = any(isinstance(route, PredicatedOut) for route in results.routes)
    working = 80 if predicated else 24 if schedule.pingpong else 48
    working += 48 if inlined(problem, schedule, 0) else 0
    left = register_limit(schedule) - int(needed_registers(problem, schedule))
    return max(left - working, 8 * (left >= 40 and working <= 48))
