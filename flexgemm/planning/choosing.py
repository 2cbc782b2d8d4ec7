"""Choosing a schedule without running anything: list the candidates, and take the cheapest legal one."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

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
        (128, 128, 4, 2, False),
        (128, 64, 4, 2, False),
        (96, 64, 2, 4, False),
        (64, 64, 4, 2, False),
        (64, 32, 4, 2, False),
        (32, 32, 2, 2, False),
        (64, 16, 4, 1, False),
    ],
    "scalar": [
        (128, 256, 4, 2, False),
        (128, 128, 4, 2, False),
        (128, 64, 4, 2, False),
        (64, 64, 4, 2, False),
        (64, 32, 4, 1, False),
        (32, 32, 2, 2, False),
        (64, 16, 4, 1, False),
    ],
}
ROW_BYTES = {"wgmma": 128, "mma": 64, "dmma": 128, "scalar": 128}  # along K, in a stage
BAND_ELEMENTS = 2048  # about the side of the square that one wave of large tiles covers
SHORTEST_SPLIT, MAX_PARTS = 512, 64  # the least K that is split, and into how many parts at most
MAX_STAGES = {"specialised": 8, "multistage": 3}


@attrs.frozen
class Traits:
    """All that the list of candidates depends on, of a problem and a GPU."""

    itemsize: int
    planes: int
    sources: tuple[bool, ...]  # whether A, and B, could be made in registers, and cannot be loaded as they are
    codes: bool
    scale_block: int
    hopper: bool

    @classmethod
    def of(cls, problem: Problem, target: Target) -> "Traits":
        operands, sizes = (problem.a, problem.b), [x.itemsize for x in (*problem.a.dtypes, *problem.b.dtypes)]
        sources = tuple(bool((x.views[0] is None or (sizes[0] != 2 and not x.inner)) and x.source) for x in operands)
        block = math.gcd(*(x.coarse.block for x in operands if x.coarse and not x.codes))
        return cls(max(sizes), len(sizes), sources, any(x.codes for x in operands), block, target.has_wgmma)


def _depth(core: str, loop: str, shape: tuple[int, ...], traits: Traits) -> int:
    """The K of a stage. Where the multiplying stops between stages, or the elements are mere codes, it is deeper."""
    crowded = traits.planes > 6 and core != "scalar" and (core != "wgmma" or shape[0] + shape[1] > 96)
    depth = max(16, ROW_BYTES[core] // (1 + crowded) // traits.itemsize)
    if core == "scalar":
        depth = min(depth, 64)
    elif core == "dmma" and loop == "specialised":
        depth = max(
            (x for x in (32, 64) if x * sum(shape[:2]) * traits.planes * traits.itemsize // 2 <= 96 * 1024),
            default=depth,
        )
    elif core == "wgmma" and traits.codes and shape[0] <= 128:
        depth = max((x for x in (128, 256) if x * shape[1] <= 2**14), default=depth)
    return math.gcd(depth, traits.scale_block)


@functools.lru_cache(maxsize=256)
def candidates(cores: tuple[str, ...], traits: Traits, wanted: Schedule) -> tuple[Schedule, ...]:
    """Schedules with all but their stages filled in, and the `wanted` fields as given."""
    given = {key: value for key, value in attrs.asdict(wanted, recurse=False).items() if value is not None}
    found = []
    for core in cores:
        loops = ["specialised"] * (traits.hopper and core != "mma") + ["multistage"] * (core != "wgmma")
        for loop in [wanted.loop] if wanted.loop else loops or ["specialised"]:
            clusters = [(1, 1), (2, 1), (1, 2)] if loop == "specialised" and core != "scalar" else [(1, 1)]
            packs = [True] if loop == "specialised" else [True, False]
            for shape, cluster, swap, pack in itertools.product(SHAPES[core], clusters, (False, True), packs):
                m, n, down, across, pingpong = shape
                for inline in (False, True) if traits.sources[swap] and core in ("wgmma", "mma") else (False,):
                    schedule = Schedule(
                        loop=loop, core=core, tile=(m, n, _depth(core, loop, shape, traits)), warps=(down, across),
                        cluster=cluster, pingpong=pingpong, split=1, swap=swap, pack=pack, inline=inline,
                        shared=Swizzled(),
                    )  # fmt: skip
                    found.append(_completed(attrs.evolve(schedule, **given), wanted))
    return tuple(dict.fromkeys(found))


def _completed(schedule: Schedule, wanted: Schedule) -> Schedule:
    if wanted.tile and not wanted.warps:
        shares = zip(schedule.warps, wanted.tile, strict=False)
        schedule = attrs.evolve(schedule, warps=[math.gcd(warps, size // 16) for warps, size in shares])
    return attrs.evolve(schedule, band=wanted.band or max(1, BAND_ELEMENTS // schedule.tile[band_axis(schedule)]))


def _splits(problem: Problem, target: Target, schedules: Iterable[Schedule]) -> Iterator[Schedule]:
    """Those that leave most of the SMs idle, with K split to fill them."""
    for schedule in schedules if problem.is_divisible and not problem.is_retry and problem.k >= SHORTEST_SPLIT else ():
        parts = min(target.sms // max(problem.tiles(schedule), 1), problem.k // (4 * schedule.tile[2]), MAX_PARTS)
        if parts > 1 and schedule.pack and not schedule.pingpong and schedule.cluster_blocks == 1:
            yield attrs.evolve(schedule, split=parts)


def choose(problem: Problem, target: Target, wanted: Schedule) -> Schedule:
    usable = tuple(core for core in problem.tensor_cores if core != "wgmma" or target.has_wgmma)
    cores = (wanted.core,) if wanted.core else usable or ("scalar",)
    model, refusals = cost.Model(problem, target), []
    found = candidates(cores, Traits.of(problem, target), wanted)
    found += () if wanted.split else tuple(_splits(problem, target, found))
    for schedule in sorted(found, key=model.time):
        refusal = next(objections(problem, schedule, target), None)
        if refusal is None:
            room = most_stages(problem, schedule, target)
            stages = schedule.stages or max(2, min(room, MAX_STAGES[schedule.loop]))
            if 2 <= stages <= room:
                return attrs.evolve(schedule, stages=stages)
            refusal = f"there must be at least 2 stages, and shared memory has room for {room}; {stages} were asked for"
        refusals.append(refusal)
    raise ValueError(f"schedule cannot be used: {max(refusals, key=refusals.count)}")
