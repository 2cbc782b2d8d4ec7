"""Tiles that are fitted to a problem's sizes, where the cost model has no such tile or cannot see its worth.

In a large batch, the fewest equal tiles cover each matrix, with a warp to each 16 rows. Such blocks are small, so
several share an SM and hide each other's waits; see `crowding`. The limits here were found on an H100.
"""

import math
from collections.abc import Sequence

import attrs

from ...backends import Target
from ...kernels.schedule import Schedule
from ...lang import Swizzled, ceil_div, round_up
from ...lang.dtypes import HALVES, f32, f64
from ...operators import Split
from ...operators.combination import Combination
from ..problem import Problem
from .derivations import NAIVE
from .rules import UNIT

Fit = tuple[tuple[int, int, int], int]  # a tile, and stages

MAX_SIDE, MAX_BYTES = 64, 40 * 1024  # of a matrix that one tile takes whole, and of that tile
MAX_GATHERED = 160  # that side, for 16-bit floats, if either operand is loaded an element at a time
MAX_COVERED, LEAST_RESULTS = 320, 10_000  # of a matrix that several tiles cover; and a batch's results for each SM
FULL = 0.85  # the share of the model's 128 x 64 tiles from which an aligned float32 matrix is left to them
SPLIT_SIDES = 64, 80  # float32 is split as it is gathered if its shorter side is over the one, and its longer the other
THIN, PACKED_DEPTH = 130, 64  # from this M N / (M + N) in a batch, and this K, its pieces are better packed


def fitted(problem: Problem, target: Target) -> Schedule | None:
    if problem.slices or problem.operator.rounds > 1:
        return None
    if (found := (_whole(problem) if problem.count > target.sms else None) or _covering(problem, target)) is None:
        return None
    (tile, stages), core = found, (*problem.tensor_cores[-1:], "scalar")[0]
    warps = tile[0] // UNIT, 1
    return attrs.evolve(NAIVE, core=core, tile=tile, warps=warps, stages=stages, vector=16, shared=Swizzled())


def is_split_in_loop(sizes: Sequence[int], count: int, target: Target) -> bool:
    """For a batch of float32 with this M, N and K: whether its numbers are best split as they are gathered."""
    m, n, k = sizes
    is_broad = min(m, n) > SPLIT_SIDES[0] and max(m, n) > SPLIT_SIDES[1] and k > UNIT
    is_thin = m * n < (m + n) * THIN or k < PACKED_DEPTH
    return is_broad and is_thin and _is_middling(sizes, count, target) and not _fills_tiles(sizes)


def _is_middling(sizes: Sequence[int], count: int, target: Target) -> bool:
    m, n, k = sizes
    return UNIT < min(m, n) <= max(m, n) <= MAX_COVERED and k > 0 and count * m * n >= LEAST_RESULTS * target.sms


def _fills_tiles(sizes: Sequence[int]) -> bool:
    m, n, _ = sizes
    return math.gcd(*sizes) % 4 == 0 and m * n >= FULL * round_up(max(m, n), 128) * round_up(min(m, n), 64)


def _cover(size: int, *limits: int) -> int:
    """The side of the fewest equal tiles within a limit: the first of those that overhangs least."""
    sides = (round_up(ceil_div(size, ceil_div(size, most)), UNIT) for most in limits)
    return int(min(sides, key=lambda side: round_up(size, side)))


def _whole(problem: Problem) -> Fit | None:
    (m, n), sizes = problem.shape[-2:], [[dtype.itemsize for dtype in x.dtypes] for x in (problem.a, problem.b)]
    tile = round_up(m, UNIT), round_up(n, UNIT), round_up(problem.k, 2 * UNIT if 1 in sizes[1] else UNIT)
    is_small = max(tile) <= MAX_SIDE and (tile[0] * sum(sizes[0]) + tile[1] * sum(sizes[1])) * tile[2] <= MAX_BYTES
    is_gathered = problem.a.dtypes[0] in HALVES and problem.is_plain and problem.alignment < 4
    return (tile, 1) if min(tile) > 0 and (is_small or (is_gathered and max(tile) <= MAX_GATHERED)) else None


def _covering(problem: Problem, target: Target) -> Fit | None:
    m, n, _ = sizes = *problem.shape[-2:], problem.k
    operator, ways = problem.operator, 1
    if isinstance(operator, Combination) and len(problem.a.dtypes) < len(problem.b.dtypes):
        ways, operator = len(operator.sums), operator.operator  # so many of B's columns make one of the result's
    if operator == Split() and is_split_in_loop((m, ways * n, problem.k), problem.count, target):
        # Five warps load an SM's four quarters as six do, so tiles of 80 rows are counted as 96.
        rows = 96 if round_up(m, 96) <= round_up(m, 64) else 64
        return (_cover(m, rows), _cover(n, *(ceil_div(x, ways) for x in (128, 96, 144))), UNIT), 2
    if problem.is_retry or not (problem.is_plain and _is_middling(sizes, problem.count, target)):
        return None
    if problem.types.factor == f32 and not _fills_tiles(sizes):
        return (_cover(m, 96), _cover(n, 96), UNIT), 3
    if problem.types.factor == f64 and problem.alignment < 16:
        return (_cover(m, 64), _cover(n, 80), UNIT), 3
    return None
