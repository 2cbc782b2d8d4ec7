"""For a batch of small matrices: a tile that is just their size, in one stage, with a warp to each 16 rows.

Such blocks are small, so many share an SM and hide each other's waits. The cost model does not see that.
"""

import attrs

from ...backends import Target
from ...kernels.schedule import Schedule
from ...lang import Swizzled, round_up
from ..problem import Problem
from .derivations import NAIVE
from .rules import UNIT

MAX_SIDE, MAX_BYTES = 64, 40 * 1024


def fitted(problem: Problem, target: Target) -> Schedule | None:
    (m, n), sizes = problem.shape[-2:], [[dtype.itemsize for dtype in x.dtypes] for x in (problem.a, problem.b)]
    core = (*problem.tensor_cores[-1:], "scalar")[0]
    tile = round_up(m, UNIT), round_up(n, UNIT), round_up(problem.k, 2 * UNIT if 1 in sizes[1] else UNIT)
    small = (
        0 < min(tile) <= max(tile) <= MAX_SIDE
        and (tile[0] * sum(sizes[0]) + tile[1] * sum(sizes[1])) * tile[2] <= MAX_BYTES
    )
    if not small or problem.count <= target.sms or problem.slices or problem.operator.rounds > 1:
        return None
    return attrs.evolve(NAIVE, core=core, tile=tile, warps=(tile[0] // UNIT, 1), stages=1, vector=16, shared=Swizzled())
