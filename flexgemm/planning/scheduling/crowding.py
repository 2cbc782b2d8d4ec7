"""Crowding an SM with the small blocks of a batch, so that they hide each other's waits.

Left alone, the compiler takes as many registers as one block could have, mostly for the addresses of loads.
"""

from ...kernels.gathering import AT_ONCE
from ...kernels.schedule import Schedule
from ...lang.fragment import STRIP
from ...operators import Split
from ..problem import Problem
from .budgets import LIGHT, accumulator_registers, register_limit

# The warps that are worth having on an SM, and the registers that a thread needs beside its accumulators.
CROWDS = {"mma": (16, 64), "dmma": (12, 88), "scalar": (16, 80)}
SPLIT_CROWDS = {4: (12, 112), 5: (10, 96), 6: (12, 96)}  # by a block's warps: with fewer, each gathers more


def _is_small(problem: Problem, schedule: Schedule) -> bool:
    """Whether a block of a batch has a warp to each 16 rows, a light epilogue, and all of K to itself."""
    is_stacked = schedule.loop == "multistage" and schedule.warps == (schedule.tile[0] // STRIP, 1)
    is_light = problem.epilogue.weight < LIGHT and len(problem.results) == 1 and not problem.reductions
    return is_stacked and is_light and problem.count > 1 and not (schedule.shares_k or any(problem.k_ranges))


def is_one_step(problem: Problem, schedule: Schedule) -> bool:
    """Whether such a block's one stage holds all of K. It then loads while no accumulator is in use."""
    fits = schedule.stages == 1 and 0 < problem.k <= schedule.tile[2]
    return fits and problem.is_plain and _is_small(problem, schedule)


def resident_blocks(problem: Problem, schedule: Schedule) -> int:
    """How many must fit on an SM, which caps their registers."""
    if not _is_small(problem, schedule):
        return 1
    if problem.operator == Split() and schedule.team_warps in SPLIT_CROWDS:
        warps, spare = SPLIT_CROWDS[schedule.team_warps]
    elif is_one_step(problem, schedule) or (problem.is_plain and schedule.core in ("dmma", "scalar")):
        warps, spare = CROWDS[schedule.core]
    else:
        return 1
    counts = range(warps // schedule.team_warps, 1, -1)
    least = accumulator_registers(problem, schedule) + spare
    is_narrow = schedule.stages > 1 and problem.alignment < 16
    if schedule.core == "scalar" and is_narrow and problem.sides(schedule.swap)[1].inner:
        # Each column is then read four deep, beside the addresses of many narrow copies.
        least = min(least + 2 * schedule.tile[1] // schedule.team_warps, max(least, register_limit(schedule, 2)))
    return next((count for count in counts if register_limit(schedule, count) >= least), 1)


def gathered_at_once(problem: Problem, schedule: Schedule) -> int:
    """The elements that a thread loads before it stores any. With its address, each takes about three registers."""
    if not is_one_step(problem, schedule):
        return AT_ONCE
    return register_limit(schedule, resident_blocks(problem, schedule)) * 5 // 16
