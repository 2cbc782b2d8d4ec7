"""Choosing a schedule without running anything: list the candidates, and take the cheapest legal one."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from ..backends import Target
from ..kernels.schedule import Schedule
from . import cost
from .legality import most_stages, objections
from .problem import Problem

# For each core: (tile rows, tile columns, warps along M, warps along N, pingpong).
SHAPES = {
    "wgmma": [
        *((128, n, 8, 1, False) for n in (256, 224, 192, 160, 128, 96, 64, 32, 16)),
        *((256, n, 8, 1, False) for n in (192, 160, 128)),
        *((64, n, 4, 1, False) for n in (128, 64, 32, 16)),
        *((128, n, 4, 1, True) for n in (192, 160, 128, 64)),
    ],
    "mma": [
        (128, 128, 2, 2, False),
        (128, 64, 2, 2, False),
        (64, 64, 2, 2, False),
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
MAX_STAGES = {"specialised": 8, "multistage": 3}


def candidates(problem: Problem, target: Target, wanted: Schedule) -> Iterator[Schedule]:
    """Schedules with all but their stages filled in, and the `wanted` fields as given."""
    given = {key: value for key, value in attrs.asdict(wanted, recurse=False).items() if value is not None}
    cores = ["wgmma", "mma"] if problem.suits_tensor_cores else ["scalar"]
    size = max(dtype.itemsize for dtype in (*problem.a.dtypes, *problem.b.dtypes))
    for core in [wanted.core] if wanted.core else cores:
        loop = wanted.loop or ("specialised" if core == "wgmma" else "multistage")
        depth = {"wgmma": 64, "mma": 32, "scalar": max(16, 64 // size)}[core]
        clusters = [(1, 1), (2, 1), (1, 2)] if loop == "specialised" else [(1, 1)]
        packs = [True] if loop == "specialised" else [True, False]
        for (m, n, *warps, pingpong), cluster, swap, pack in itertools.product(
            SHAPES[core], clusters, (False, True), packs
        ):
            fields: dict[str, Any] = {"loop": loop, "core": core, "tile": (m, n, depth), "warps": tuple(warps)}
            fields |= {"cluster": cluster, "pingpong": pingpong, "band": 2048 // (n if cluster[0] > cluster[1] else m), "swap": swap, "pack": pack}
            yield Schedule(**fields | given)


def choose(problem: Problem, target: Target, wanted: Schedule) -> Schedule:
    model, refusals = cost.Model(problem, target), []
    for schedule in sorted(dict.fromkeys(candidates(problem, target, wanted)), key=model.seconds):
        refusal = next(objections(problem, schedule, target), None)
        if refusal is None:
            room = most_stages(problem, schedule, target)
            stages = schedule.stages or max(2, min(room, MAX_STAGES[schedule.loop]))
            if 2 <= stages <= room:
                return attrs.evolve(schedule, stages=stages)
            refusal = f"there must be at least 2 stages, and shared memory has room for {room}; {stages} were asked for"
        refusals.append(refusal)
    raise ValueError(f"schedule cannot be used: {max(refusals, key=refusals.count)}")
