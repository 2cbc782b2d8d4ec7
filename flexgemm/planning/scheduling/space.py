"""The schedules that the planner ranks: every way to apply the rules that a GPU's limits leave, as a table."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from ...backends import Target
from ...kernels.order import band_axis
from ...kernels.schedule import CORES, Schedule
from ...lang import Swizzled
from ...lang.dtypes import HALVES
from ...lang.isa.threads import WARP
from ..problem import Problem
from ..routing import has_whole_rows
from .budgets import LEAST_SPARE, register_limit, widest_wgmma
from .rules import MAX_TILE, UNIT

ROW_BYTES = {"wgmma": 128, "mma": 64, "dmma": 128, "scalar": 128}  # along K, in a stage
DEEP_ROWS = 192  # a tile's rows and columns, up to which four stages of twice that depth fit
MAX_STAGES = {"specialised": 8, "multistage": 3}
ONE_WARP_BLOCKINGS = [((m, n), (1, 1), False) for m in (UNIT, 2 * UNIT) for n in (UNIT, 2 * UNIT)]
SHALLOW, SHALLOW_AREA = 32, 128 * 192  # with so short a K, a larger tile would save no loads worth having
FINE_DEPTH = 1536  # the K from which columns in steps of 16 repay their narrower stores
CLUSTERS = (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)
BAND_ELEMENTS = 2048  # about the side of the square that one wave of large tiles covers


@attrs.frozen(cache_hash=True)
class Traits:
    """All that the space depends on, of a problem and a GPU."""

    cores: tuple[str, ...]
    itemsize: int
    planes: int
    sources: tuple[bool, ...]  # whether A, and B, could be made in registers, and cannot be loaded as they are
    codes: bool
    scale_block: int
    promoted: bool  # each stage is summed apart, so a deeper one would be less accurate
    hopper: bool
    shallow: bool  # its K is at most `SHALLOW`, so that a deeper stage would be mostly zeros
    tiny: bool  # it is a batch of matrices that one warp can take
    steps: tuple[int, ...]  # of wgmma's columns, unswapped and swapped

    @classmethod
    def of(cls, problem: Problem, target: Target) -> "Traits":
        cores = tuple(core for core in problem.tensor_cores if core != "wgmma" or target.has_wgmma) or ("scalar",)
        operands, sizes = (problem.a, problem.b), [x.itemsize for x in (*problem.a.dtypes, *problem.b.dtypes)]
        sources = tuple(bool((x.views[0] is None or (sizes[0] != 2 and not x.inner)) and x.source) for x in operands)
        sources = (False, False) if problem.slices else sources
        block = math.gcd(*(x.coarse.block for x in operands if x.coarse and not x.codes))
        codes, promoted = any(x.codes for x in operands), bool(problem.operator.scratch)
        tiny = problem.count > target.sms and max(problem.shape[-2:]) <= 2 * UNIT
        hopper, shallow, steps = target.has_wgmma, problem.k <= SHALLOW, _steps(problem)
        return cls(cores, max(sizes), len(sizes), sources, codes, block, promoted, hopper, shallow, tiny, steps)


def _steps(problem: Problem) -> tuple[int, ...]:
    """Finer ones mean narrower stores, and narrower loads unless what supplies the columns runs along K."""
    is_fine = problem.is_plain and not problem.reductions and problem.k >= FINE_DEPTH
    is_fine = is_fine and all(x.dtypes[0] in HALVES for x in (problem.a, problem.b, *problem.results))
    is_fine = is_fine and all(map(has_whole_rows, problem.results))
    return tuple(UNIT if is_fine and x.inner else 2 * UNIT for x in (problem.b, problem.a))


def _is_fine(columns: Any) -> Any:
    """Whether only those finer steps reach it."""
    return (columns > UNIT) & (columns % (2 * UNIT) > 0)


def blockings(core: str, step: int = 2 * UNIT) -> Iterator[tuple[tuple[int, int], tuple[int, int], bool]]:
    """A tile's rows and columns, its grid of warps, and whether it is for ping-pong.

    wgmma takes all of a warpgroup's columns in one instruction, so warpgroups lie down the tile, and its columns go by
    `step`. Other cores load each warp's fragments, so a warp's share is about square. `Swap` gives the transposes.
    """
    if core == "wgmma":
        teams = [((4, 1), False), ((8, 1), False), ((4, 1), True), ((12, 1), False)]
        shares = list(itertools.product((UNIT, 2 * UNIT), (UNIT, *range(2 * UNIT, MAX_TILE + 1, step))))
    else:  # with mma, two blocks of four warps on an SM do better than one of eight, which all wait at one barrier
        teams = [(grid, False) for grid in ((4, 1), (2, 2), *[(4, 2)] * (core != "mma"))]
        widths = UNIT, 2 * UNIT, 3 * UNIT, 4 * UNIT, 8 * UNIT
        heights = UNIT, 2 * UNIT, *[4 * UNIT] * (core == "mma")
        shares = [(m, n) for m, n in itertools.product(heights, widths) if m <= 2 * n <= 8 * m]
    for (warps, pingpong), (m, n) in itertools.product(teams, shares):
        tile, loop = (m * warps[0], n * warps[1]), "specialised" if core == "wgmma" else "multistage"
        sketch, held = Schedule(loop=loop, warps=warps, pingpong=pingpong), m * n // WARP * (1 + (core == "dmma"))
        # One warpgroup would leave the SM idle, and is only for tiles that two cannot share.
        alone = sketch.teams * sketch.team_warps == 4 and {"wgmma": m, "mma": 0}.get(core, max(m, n)) > UNIT
        too_wide = core == "wgmma" and n > (8 * m if pingpong else widest_wgmma(sketch))
        if max(tile) <= MAX_TILE and held <= register_limit(sketch) - LEAST_SPARE and not (alone or too_wide):
            yield tile, warps, pingpong


def _depths(core: str, loop: str, rows: int, columns: int, traits: Traits) -> list[int]:
    """The K of a stage. Where the multiplying stops between stages, or the elements are mere codes, it is deeper."""
    crowded = traits.planes > 6 and core != "scalar" and (core != "wgmma" or rows + columns > 96)
    depths = [max(UNIT, ROW_BYTES[core] // (1 + crowded) // traits.itemsize)]
    if core == "scalar":
        depths = [min(depths[0], 64)]
    elif core == "dmma" and loop == "specialised":
        depths += [x for x in (32, 64) if x * (rows + columns) * traits.planes * traits.itemsize // 2 <= 96 * 1024]
        depths = depths[-1:]
    elif core == "wgmma" and traits.codes and rows <= 128:
        depths = [*depths, *(x for x in (128, 256) if x * columns <= 2**14)][-1:]
    elif core == "wgmma" and traits.planes == 2 and not traits.promoted and rows + columns <= DEEP_ROWS:
        depths.append(2 * depths[0])
    if traits.tiny and loop == "multistage":
        depths.append(max(UNIT, 2 * UNIT // traits.itemsize))
    return [math.gcd(depth, traits.scale_block, SHALLOW * traits.shallow) for depth in depths]


def _rows(traits: Traits, wanted: Schedule) -> Iterator[tuple[Any, ...]]:
    def either(name: str, *options: Any) -> tuple[Any, ...]:
        return options if getattr(wanted, name) is None else (getattr(wanted, name),)

    for core in either("core", *traits.cores):
        loops = ["specialised"] * (traits.hopper and core != "mma") + ["multistage"] * (core != "wgmma")
        for loop in either("loop", *loops or ["specialised"]):
            specialised = loop == "specialised"
            clusters = either("cluster", (1, 1), *CLUSTERS * (specialised and core == "wgmma"))
            packs = either("pack", True, *[False] * (not specialised))
            ways = [
                (*cluster, swap, pack, inline)
                for cluster, swap, pack in itertools.product(clusters, either("swap", False, True), packs)
                for inline in either("inline", False, *[True] * (traits.sources[swap] and core in ("wgmma", "mma")))
            ]
            fine = [way for way in ways if traits.steps[way[2]] == UNIT and way[0] <= 2]  # each sharer loads 8 rows
            tiny = ONE_WARP_BLOCKINGS * (traits.tiny and not specialised)
            for sides, grid, turns in (*blockings(core, min(traits.steps)), *tiny):
                allowed = fine if core == "wgmma" and _is_fine(sides[1]) else ways
                if traits.shallow and math.prod(sides) > SHALLOW_AREA and not (wanted.tile or wanted.warps):
                    continue
                for tile in either("tile", *((*sides, depth) for depth in _depths(core, loop, *sides, traits))):
                    warps = wanted.warps or tuple(
                        math.gcd(x, size // UNIT) for x, size in zip(grid, tile, strict=False)
                    )
                    (pingpong,) = either("pingpong", turns)
                    limit = register_limit(Schedule(loop=loop, warps=warps, pingpong=pingpong))
                    yield from ((CORES.index(core), specialised, *tile, *warps, pingpong, limit, *x) for x in allowed)


@attrs.define(eq=False, slots=False)
class Space:
    """It has a `Schedule`'s attributes, with an array for each number. It has no stages, nor shared K."""

    traits: Traits
    wanted: Schedule
    table: Any

    def __attrs_post_init__(self) -> None:
        self.kind, specialised, m, n, k, down, across, pingpong, self.register_limit, *ways = self.table.T.copy()
        self.core, self.tile, self.warps, self.cluster = np.array(CORES)[self.kind], (m, n, k), (down, across), ways[:2]
        self.specialised, self.pingpong, self.swap, self.pack, self.inline = (
            x.astype(bool) for x in (specialised, pingpong, *ways[2:])
        )
        self.team_warps, self.cluster_blocks, self.area = down * across, ways[0] * ways[1], m * n
        self.hops = np.log2(self.cluster_blocks)
        self.is_fine = (self.kind == CORES.index("wgmma")) & _is_fine(n)
        self.is_one_group = (self.team_warps == 4) & ~self.pingpong
        # For A, and for B: its rows in a tile, the blocks that lie along those, and the blocks that share its tile.
        pairs = (m, n), self.cluster, self.cluster[::-1]
        self.operands: Any = [[np.where(self.swap == operand, x, y) for x, y in pairs] for operand in (0, 1)]

    def schedule(self, at: int, split: int, stream: int) -> Schedule:
        """With two stages, unless others are wanted."""
        kind, specialised, m, n, k, down, across, pingpong, _, *cluster, swap, pack, inline = self.table[at].tolist()
        fields = {
            "loop": "specialised" if specialised else "multistage", "core": CORES[kind], "tile": (m, n, k),
            "warps": (down, across), "stages": 2, "cluster": cluster, "pingpong": bool(pingpong),
            "band": max(1, BAND_ELEMENTS // (m, n)[band_axis(cluster)]), "zorder": False, "split": split,
            "stream": stream, "swap": bool(swap), "pack": bool(pack), "inline": bool(inline), "vector": 16,
            "shared": Swizzled(),
        }  # fmt: skip
        return Schedule(**fields | self.wanted.given)


@functools.lru_cache(maxsize=256)
def space_of(traits: Traits, wanted: Schedule) -> Space:
    if wanted.stages == 0:  # only the naive product's way of reading can do without them
        wanted = attrs.evolve(Schedule(loop="multistage", core="scalar", pack=False, vector=1), **wanted.given)
    return Space(traits, wanted, np.array(list(dict.fromkeys(_rows(traits, wanted)))))
