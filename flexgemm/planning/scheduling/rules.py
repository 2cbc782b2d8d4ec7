"""Rewrite rules. Each turns a schedule into another with the same meaning, and says when the result is legal.

They are listed in the order in which a derivation applies them.
"""

from collections.abc import Iterator

import attrs

from ...backends import Target
from ...kernels.schedule import Schedule
from ...kernels.streaming import MAX_PARTS
from ...lang import Padded, Swizzled
from ..problem import Problem
from ..routing import coarse_layouts, tile_layouts
from .budgets import LEAST_SPARE, MAX_WARPS, most_stages, needed_registers, register_limit, widest_wgmma

UNIT, MAX_TILE = 16, 256  # the least that a warp takes along any axis, and the most that a block does


class Rule:
    """Define `apply`, and `objections` if the rule has limits of its own."""

    __slots__ = ()

    def apply(self, schedule: Schedule) -> Schedule:
        raise NotImplementedError

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        """The limits that `schedule`, to which the rule has been applied, breaks for this problem and GPU."""
        yield from ()


@attrs.frozen
class Tile(Rule):
    """A block takes this much of the product at a time. Each warp keeps its share, so the block gets more warps."""

    rows: int
    columns: int
    depth: int

    def apply(self, schedule: Schedule) -> Schedule:
        tile = self.rows, self.columns, self.depth
        warps = [
            max(1, new * count // old) for new, old, count in zip(tile, schedule.tile, schedule.warps, strict=False)
        ]
        return attrs.evolve(schedule, tile=tile, warps=(warps[0], warps[1]))

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        (m, n, k), (down, across) = schedule.tile, schedule.warps
        if m % (UNIT * down) or n % (UNIT * across) or k % UNIT or max(m, n, k) > MAX_TILE:
            yield f"tile {m, n, k} must be {MAX_TILE} at most each way, and give {down}x{across} warps multiples of 16"
        if schedule.teams * schedule.team_warps > MAX_WARPS:
            yield f"a block has at most {MAX_WARPS} warps that multiply, not {schedule.teams * schedule.team_warps}"
        for side, matrix in enumerate(problem.sides(schedule.swap)):
            if matrix.coarse and coarse_layouts(problem, schedule, side):
                block, alone = matrix.coarse.block, matrix.coarse.shape[-1] == 1
                if not (block % k == 0 or (alone and block > k) or (matrix.codes and k % block == 0)):
                    yield f"tile {m, n, k} must divide the {block} values of K that share a scale"


@attrs.frozen
class Stage(Rule):
    """The block copies its tiles of A and B to shared memory, once for all its warps."""

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, stages=max(schedule.stages, 1))

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        if schedule.stages > (room := most_stages(problem, schedule, target)):
            yield f"{target.shared_bytes:,} bytes of shared memory have room for {room} stages, not {schedule.stages}"


@attrs.frozen
class Vectorise(Rule):
    """Threads copy this many bytes at once, with `cp.async`, as far as an operand's alignment allows."""

    bytes: int = 16

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, vector=self.bytes)

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        if not schedule.stages:
            yield "vectors are copied to shared memory, so there must be at least 1 stage"


@attrs.frozen
class Swizzle(Rule):
    """Rows of shared memory are shuffled, in panels of this many bytes, so that reads do not meet in one bank."""

    width: int = 128

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, shared=Swizzled(self.width))


@attrs.frozen
class Pad(Rule):
    """Rows of shared memory are this many bytes apart, to the same end."""

    bytes: int = 16

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, shared=Padded(self.bytes))


@attrs.frozen
class Pipeline(Stage):
    """Later stages are loaded while one is multiplied."""

    stages: int

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, stages=self.stages)


@attrs.frozen
class Pack(Rule):
    """An operand that cannot be copied in vectors is first written out as one that can."""

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, pack=True)

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        if schedule.vector == 1:
            yield "a packed operand is copied in vectors, of 4 bytes or more"


@attrs.frozen
class Specialise(Rule):
    """Blocks persist, and a thread of their own loads by TMA, so that the warps only multiply."""

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, loop="specialised")

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        if not target.has_wgmma:
            yield f"the specialised loop needs sm_90a, not {target.arch}"
        if schedule.team_warps % 4:
            yield f"the specialised loop needs whole warpgroups, not {schedule.team_warps} warps"
        if not isinstance(schedule.shared, Swizzled):
            yield "the specialised loop loads by TMA, which cannot pad rows; use loop='multistage'"
        if not schedule.pack or schedule.vector != 16:
            yield "the specialised loop loads by TMA alone, so it needs pack=True and vector=16"
        if schedule.stages < 2:
            yield f"the specialised loop needs at least 2 stages, not {schedule.stages}"


@attrs.frozen
class TensorCores(Rule):
    """Tiles are multiplied by "mma", "wgmma" or, in float64, "dmma"."""

    core: str

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, core=self.core)

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        if (core := self.core) == "scalar":
            return
        if core not in problem.tensor_cores:
            given = " and ".join(map(str, (*problem.a.dtypes, *problem.b.dtypes)))
            wanted = "float64" if core == "dmma" else "float16, bfloat16, fp8, 8-bit integer or tf32"
            yield f"the {core} core needs sums of products of {wanted} planes; these are {given}"
        if not schedule.stages:
            yield f"the {core} core reads shared memory, so there must be at least 1 stage"
        if core != "dmma" and schedule.tile[2] * problem.b.dtypes[0].itemsize % 32:
            yield f"the {core} core takes 32 bytes of K at a time, which do not divide tile {schedule.tile}"
        if core == "wgmma" and (schedule.loop != "specialised" or schedule.warps[0] % 4):
            yield "the wgmma core needs the specialised loop, and a multiple of 4 warps along M"
        if core == "wgmma" and (share := schedule.tile[1] // schedule.warps[1]) > widest_wgmma(schedule):
            yield f"with so many warps, a wgmma has registers for {widest_wgmma(schedule)} columns, not {share}"
        if core == "wgmma" and schedule.warps[1] > 1:
            layout = tile_layouts(problem, schedule, 1)[0]
            if not layout.inner and share % layout.panel_shape[0]:
                yield f"each warpgroup's {share} columns must be whole panels of {layout.panel_shape[0]}"


@attrs.frozen
class Swap(Rule):
    """B supplies the tile's rows and A its columns, or the other way again."""

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, swap=not schedule.swap)


@attrs.frozen
class Inline(Rule):
    """The left operand, if it is a function of an array that can be loaded, is made in registers instead of packed."""

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, inline=True)

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        if schedule.vector == 1:
            yield "the array that it is made from is copied in vectors, of 4 bytes or more"


@attrs.frozen
class Block(Rule):
    """Each warp keeps this much of the result in its registers. The block keeps its warps, so the tile grows."""

    rows: int
    columns: int

    def apply(self, schedule: Schedule) -> Schedule:
        (down, across), depth = schedule.warps, schedule.tile[2]
        return attrs.evolve(schedule, tile=(self.rows * down, self.columns * across, depth))

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        if (needed := needed_registers(problem, schedule)) > (limit := register_limit(schedule) - LEAST_SPARE):
            yield f"the accumulators need {needed} registers a thread, and there is room for {limit}"


@attrs.frozen
class PingPong(Rule):
    """Two sets of warps take tiles in turn, so that one's epilogue runs under the other's products."""

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, pingpong=True)

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        if schedule.loop != "specialised":
            yield "teams that take turns need the specialised loop"
        if problem.operator.rounds > 1:
            yield "pingpong cannot be used with an operator that has rounds"


@attrs.frozen
class Cluster(Rule):
    """Neighbouring blocks each load a part of the tile that they share, and multicast it."""

    down: int
    across: int

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, cluster=(self.down, self.across))

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        if schedule.loop != "specialised":
            yield "clusters need the specialised loop"
        if schedule.cluster_blocks > len(target.clusters):
            yield f"a cluster has at most {len(target.clusters)} blocks, not {schedule.cluster_blocks}"
        for side in (0, 1):
            if tile_layouts(problem, schedule, side)[0].panel_shape[1] % (8 * schedule.cluster[1 - side]):
                yield f"tile {schedule.tile} does not split into groups of 8 rows among cluster {schedule.cluster}"


@attrs.frozen
class Reorder(Rule):
    """Tiles are walked in bands, column by column or in Z-order, so that those in flight share their operands in L2."""

    band: int
    zorder: bool = False

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, band=self.band, zorder=self.zorder)


def _sharing_objections(schedule: Schedule, problem: Problem) -> Iterator[str]:
    if not problem.is_divisible:
        yield "K can be split only for the ordinary product, in one round and with no groups"
    if schedule.split > 1 and schedule.stream:
        yield "K is either split or streamed"


@attrs.frozen
class SplitK(Rule):
    """Each tile's K is cut into parts, for as many blocks. Their sums are added in order, before the epilogue."""

    parts: int

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, split=self.parts, stream=0)

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        yield from _sharing_objections(schedule, problem)
        if schedule.split > MAX_PARTS:
            yield f"K is cut into at most {MAX_PARTS} parts, not {schedule.split}"


@attrs.frozen
class StreamK(Rule):
    """The steps of the partly filled wave of tiles, and of `waves - 1` full ones, are dealt evenly to all the SMs."""

    waves: int = 1

    def apply(self, schedule: Schedule) -> Schedule:
        return attrs.evolve(schedule, split=1, stream=self.waves)

    def objections(self, schedule: Schedule, problem: Problem, target: Target) -> Iterator[str]:
        return _sharing_objections(schedule, problem)
