"""Choosing a schedule without running anything: list the candidates, and take the cheapest legal one."""

import functools
import itertools
import math

import attrs

from ..backends import Target
from ..kernels.order import band_axis
from ..kernels.schedule import Schedule
from ..lang import Swizzled
from . import cost
from .legality import most_stages, objections
from .problem import Problem

# For each core: (tile rows, tile columns, warps along M, warps along N, pingpong).
SHAPES = {
    "wgmma": [
        *((128, n, 8, 1, False) for n in (256, 224, 192, 160, 128, 96, 64, 32)),
        *((256, n, 8, 1, False) for n in (160, 128)),
        (192, 192, 12, 1, False),
        *((64, n, 4, 1, False) for n in (128, 64, 32, 16)),
        *((128, n, 4, 1, True) for n in (192, 160, 128)),
    ],
    "mma": [
        (128, 128, 2, 2, False),
        (128, 64, 2, 2, False),
        (64, 64, 2, 2, False),
        (32, 32, 2, 2, False),
        (64, 16, 4, 1, False),
    ],
    "dmma": [
        (128, 128, 2, 4, False),
        (128, 64, 4, 2, False),
        (96, 64, 2, 4, False),
        (64, 64, 4, 2, False),
        (32, 32, 2, 2, False),
        (64, 16, 4, 1, False),
    ],
    "scalar": [
        (128, 128, 4, 2, False),
        (128, 64, 4, 2, False),
        (64, 64, 4, 2, False),
        (32, 32, 2, 2, False),
        (64, 16, 4, 1, False),
    ],
}
BAND_ELEMENTS = 2048  # about the side of the square that one wave of large tiles covers
MAX_STAGES = {"specialised": 8, "multistage": 3}


@functools.lru_cache(maxsize=256)
def candidates(cores: tuple[str, ...], itemsize: int, planes: int, wanted: Schedule) -> tuple[Schedule, ...]:
    """Schedules with all but their stages filled in, and the `wanted` fields as given."""
    given = {key: value for key, value in attrs.asdict(wanted, recurse=False).items() if value is not None}
    found = []
    for core in cores:
        loop = wanted.loop or ("specialised" if core == "wgmma" else "multistage")
        depth = {
            "wgmma": 64 if planes <= 6 else 32,
            "mma": 32 if planes <= 6 else 16,
            "dmma": 16,
            "scalar": min(64, 128 // itemsize),
        }[core]
        clusters = [(1, 1), (2, 1), (1, 2)] if loop == "specialised" else [(1, 1)]
        packs = [True] if loop == "specialised" else [True, False]
        for shape, cluster, swap, pack in itertools.product(SHAPES[core], clusters, (False, True), packs):
            m, n, down, across, pingpong = shape
            schedule = Schedule(
                loop=loop, core=core, tile=(m, n, depth), warps=(down, across), cluster=cluster, pingpong=pingpong,
                swap=swap, pack=pack, inline=False, shared=Swizzled(),
            )  # fmt: skip
            schedule = attrs.evolve(schedule, **given)
            if wanted.tile and not wanted.warps:
                shares = zip(schedule.warps, wanted.tile, strict=False)
                schedule = attrs.evolve(schedule, warps=[math.gcd(warps, size // 16) for warps, size in shares])
            band = wanted.band or max(1, BAND_ELEMENTS // schedule.tile[band_axis(schedule)])
            found.append(attrs.evolve(schedule, band=band))
    return tuple(dict.fromkeys(found))


def _default_cores(problem: Problem, target: Target) -> tuple[str, ...]:
    """A single product of float64 gets its tensor cores only if the schedule asks for them."""
    usable = {"wgmma": target.has_wgmma, "mma": True, "dmma": problem.operator.products > 1}
    return tuple(core for core in problem.tensor_cores if usable[core]) or ("scalar",)


def choose(problem: Problem, target: Target, wanted: Schedule) -> Schedule:
    cores = (wanted.core,) if wanted.core else _default_cores(problem, target)
    sizes = [dtype.itemsize for dtype in (*problem.a.dtypes, *problem.b.dtypes)]
    model, refusals = cost.Model(problem, target), []
    for schedule in sorted(candidates(cores, max(sizes), len(sizes), wanted), key=model.time):
        refusal = next(objections(problem, schedule, target), None)
        if refusal is None:
            room = most_stages(problem, schedule, target)
            stages = schedule.stages or max(2, min(room, MAX_STAGES[schedule.loop]))
            if 2 <= stages <= room:
                return attrs.evolve(schedule, stages=stages)
            refusal = f"there must be at least 2 stages, and shared memory has room for {room}; {stages} were asked for"
        refusals.append(refusal)
    raise ValueError(f"schedule cannot be used: {max(refusals, key=refusals.count)}")
