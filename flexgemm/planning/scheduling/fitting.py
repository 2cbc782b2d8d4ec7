"""Tiles that are fitted to a problem's sizes, where the cost model has no such tile or cannot see its worth.

For a batch of small matrices, that is a tile of just their size, with a warp to each 16 rows. Such blocks are small, so
many share an SM and hide each other's waits.
"""

from collections.abc import Sequence

import attrs

from ...backends import Target
from ...kernels.boxes import vector_bytes
from ...kernels.schedule import Schedule
from ...lang import Swizzled, ceil_div, round_up
from ...lang.dtypes import DType, bf16, f16, f32, f64
from ...operators import Product, Split
from ...operators.combination import Combination
from ..problem import Problem
from .derivations import NAIVE
from .rules import UNIT

MAX_SIDE, MAX_BYTES = 64, 40 * 1024
# Larger cubes that TMA cannot load. By type and rounded side, where these win on an H200: tile, and stages.
_ODD = {
    **dict.fromkeys([(f16, 128), (bf16, 128)], ((64, 128, 32), 2)),
    (f32, 80): ((80, 80, 32), 3),
    (f32, 96): ((96, 96, 32), 3),
    (f64, 80): ((80, 80, 16), 3),
}
SPLIT_SIDES = 112, 128  # of such cubes of float32, which are split as they are gathered
BRIEF_SIDE, BRIEF_PART, BRIEF_DEPTH = 32, 96, 320  # a tile's; the most K of a part, and of the whole
SNUG_DEPTH = 1536  # the K from which fewer columns repay their narrower stores


def odd_side(sizes: Sequence[int], count: int, dtype: DType, target: Target) -> int:
    """For a large batch whose M, N and K are all unaligned, and are the same when rounded up: that side. Or else 0."""
    side = round_up(sizes[0], UNIT)
    is_odd = all(round_up(x, UNIT) == side and x * dtype.itemsize % 16 for x in sizes)
    return int(side) if is_odd and count > target.sms else 0


def fitted(problem: Problem, target: Target) -> Schedule | None:
    if problem.slices or problem.operator.rounds > 1:
        return None
    if problem.count <= target.sms:
        return _brief(problem, target)
    core = (*problem.tensor_cores[-1:], "scalar")[0]
    if (found := _small(problem) or _odd(problem, target)) is None:
        return None
    tile, stages = found
    warps = tile[0] // UNIT, 1
    return attrs.evolve(NAIVE, core=core, tile=tile, warps=warps, stages=stages, vector=16, shared=Swizzled())


def snug(problem: Problem, schedule: Schedule) -> Schedule | None:
    """The model's tiles have columns in steps of 32. This has 16 fewer, if as many tiles then still cover them."""
    (rows, columns, depth), right = schedule.tile, problem.sides(schedule.swap)[1]
    is_plain = problem.operator == Product() and not (schedule.inline or problem.groups or problem.reductions)
    if not (is_plain and schedule.core == "wgmma" and right.inner and problem.k >= SNUG_DEPTH and columns > 4 * UNIT):
        return None
    before, after = (ceil_div(right.shape[-2], schedule.cluster[1] * x) for x in (columns, columns - UNIT))
    return attrs.evolve(schedule, tile=(rows, columns - UNIT, depth)) if before == after else None


def _brief(problem: Problem, target: Target) -> Schedule | None:
    """A small complex product that is split: packing its twelve planes would take as long as multiplying them."""
    operator, (m, n) = problem.operator, problem.shape[-2:]
    if not (isinstance(operator, Combination) and operator.operator == Split() and problem.is_divisible):
        return None
    tile, tiles = (BRIEF_SIDE,) * 3, problem.count * ceil_div(m, BRIEF_SIDE) * ceil_div(n, BRIEF_SIDE)
    parts = min(ceil_div(problem.k, 2 * BRIEF_SIDE), 2 * target.sms // (tiles or 1))
    if problem.k > min(BRIEF_PART * parts, BRIEF_DEPTH) or tiles * parts <= target.sms:
        return None
    return attrs.evolve(NAIVE, core="mma", tile=tile, warps=(2, 2), stages=3, split=parts, vector=16, shared=Swizzled())


def _small(problem: Problem) -> tuple[tuple[int, int, int], int] | None:
    (m, n), sizes = problem.shape[-2:], [[dtype.itemsize for dtype in x.dtypes] for x in (problem.a, problem.b)]
    tile = round_up(m, UNIT), round_up(n, UNIT), round_up(problem.k, 2 * UNIT if 1 in sizes[1] else UNIT)
    small = (
        0 < min(tile) <= max(tile) <= MAX_SIDE
        and (tile[0] * sum(sizes[0]) + tile[1] * sum(sizes[1])) * tile[2] <= MAX_BYTES
    )
    return (tile, 1) if small else None


def _odd(problem: Problem, target: Target) -> tuple[tuple[int, int, int], int] | None:
    dtype, operands = problem.types.factor, (problem.a, problem.b)
    side = odd_side((*problem.shape[-2:], problem.k), problem.count, dtype, target)
    if problem.operator == Split():
        return ((64, side, UNIT), 2) if side in SPLIT_SIDES else None
    if problem.operator != Product() or problem.is_retry or any(x.dtypes != (dtype,) for x in operands):
        return None
    enough = 4 if dtype.itemsize == 2 else 16  # bytes in a vector, with which the model's choice is good
    is_narrow = all(x.views[0] is not None and vector_bytes(x.views[0], x.inner) < enough for x in operands)
    return _ODD.get((dtype, side)) if is_narrow else None
