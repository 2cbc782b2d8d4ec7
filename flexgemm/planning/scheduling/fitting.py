"""For a batch of small matrices: a tile that is just their size, with a warp to each 16 rows.

Such blocks are small, so many share an SM and hide each other's waits. The cost model does not see that.
"""

from collections.abc import Sequence

import attrs

from ...backends import Target
from ...kernels.boxes import vector_bytes
from ...kernels.schedule import Schedule
from ...lang import Swizzled, round_up
from ...lang.dtypes import DType, bf16, f16, f32, f64
from ...operators import Product, Split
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


def odd_side(sizes: Sequence[int], count: int, dtype: DType, target: Target) -> int:
    """For a large batch whose M, N and K are all unaligned, and are the same when rounded up: that side. Or else 0."""
    side = round_up(sizes[0], UNIT)
    is_odd = all(round_up(x, UNIT) == side and x * dtype.itemsize % 16 for x in sizes)
    return int(side) if is_odd and count > target.sms else 0


def fitted(problem: Problem, target: Target) -> Schedule | None:
    if problem.count <= target.sms or problem.slices or problem.operator.rounds > 1:
        return None
    core = (*problem.tensor_cores[-1:], "scalar")[0]
    if (found := _small(problem) or _odd(problem, target)) is None:
        return None
    tile, stages = found
    warps = tile[0] // UNIT, 1
    return attrs.evolve(NAIVE, core=core, tile=tile, warps=warps, stages=stages, vector=16, shared=Swizzled())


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
        return ((side, side, UNIT), 2) if side in SPLIT_SIDES else None
    if problem.operator != Product() or problem.is_retry or any(x.dtypes != (dtype,) for x in operands):
        return None
    enough = 4 if dtype.itemsize == 2 else 16  # bytes in a vector, with which the model's choice is good
    is_narrow = all(x.views[0] is not None and vector_bytes(x.views[0], x.inner) < enough for x in operands)
    return _ODD.get((dtype, side)) if is_narrow else None
