"""The rules that a schedule must keep, for a given problem and GPU."""

from collections.abc import Iterator

from ..backends import Target
from ..kernels.routes_out import PredicatedOut
from ..kernels.schedule import Schedule
from ..kernels.specialised import REGISTER_FILE, registers
from ..kernels.stages import stage_bytes
from ..kernels.writer import HEAVY, Output
from ..lang import Swizzled
from ..lang.fragment import STRIP
from ..lang.isa.threads import WARP
from .problem import Problem
from .routing import coarse_layouts, inlined, output, stage_layouts, tile_layouts

SPARE_REGISTERS = 32  # a thread needs at least these beside its accumulators


def most_stages(problem: Problem, schedule: Schedule, target: Target) -> int:
    """How many stages fit in shared memory, beside the patches and the barriers."""
    fixed = schedule.teams * schedule.team_warps * output(problem, schedule, target).bytes_per_warp + 16
    each = stage_bytes(stage_layouts(problem, schedule)) + 16
    return (target.shared_bytes - fixed) // each


def accumulator_registers(problem: Problem, schedule: Schedule) -> int:
    size = schedule.tile[0] * schedule.tile[1] * problem.accumulator.itemsize
    return problem.operator.accumulators * size // (4 * WARP * schedule.team_warps)


def scratch_registers(problem: Problem, schedule: Schedule) -> int:
    """For `Core.pieces`, which on wgmma takes one strip of rows at a time."""
    strips = max(1, schedule.tile[0] // schedule.warps[0] // STRIP) if schedule.core == "wgmma" else 1
    return (
        problem.operator.scratch * accumulator_registers(problem, schedule) // problem.operator.accumulators // strips
    )


def register_limit(schedule: Schedule) -> int:
    if schedule.loop == "specialised":
        return registers(schedule)[1]
    return min(255, REGISTER_FILE // (WARP * schedule.team_warps))


def spare_registers(problem: Problem, schedule: Schedule, results: Output) -> int:
    """Those that the epilogue's operands can wait in. Cores that load fragments leave none."""
    if schedule.core != "wgmma" or problem.epilogue.weight > HEAVY:
        return 0
    predicated = any(isinstance(route, PredicatedOut) for route in results.routes)
    working = 80 if predicated else 24 if schedule.pingpong else 48
    working += scratch_registers(problem, schedule) + (48 if inlined(problem, schedule, 0) else 0)
    return max(0, register_limit(schedule) - accumulator_registers(problem, schedule) - working)


def objections(problem: Problem, schedule: Schedule, target: Target) -> Iterator[str]:
    """The rules that `schedule` breaks, its stages apart. Later ones assume the earlier, so stop at the first."""
    (m, n, k), (down, across) = schedule.tile, schedule.warps
    if schedule.core != "scalar" and schedule.core not in problem.tensor_cores:
        given = " and ".join(map(str, (*problem.a.dtypes, *problem.b.dtypes)))
        wanted = "float64" if schedule.core == "dmma" else "float16, bfloat16, fp8, 8-bit integer or tf32"
        yield f"the {schedule.core} core needs sums of products of {wanted} planes; these are {given}"
    if m % (16 * down) or n % (16 * across) or k % 16 or max(m, n, k) > 256:
        yield f"tile {schedule.tile} must be at most 256 each way, and give {down} x {across} warps multiples of 16"
    if schedule.core in ("wgmma", "mma") and k * problem.b.dtypes[0].itemsize % 32:
        yield f"the {schedule.core} core takes 32 bytes of K at a time, which do not divide tile {schedule.tile}"
    for side, matrix in enumerate(problem.sides(schedule.swap)):
        if matrix.coarse and coarse_layouts(problem, schedule, side):
            block, alone = matrix.coarse.block, matrix.coarse.shape[-1] == 1
            if not (block % k == 0 or (alone and block > k) or (matrix.codes and k % block == 0)):
                yield f"tile {schedule.tile} must divide the {block} values of K that share a scale"
    if schedule.split > 1 and not problem.is_divisible:
        yield "K can be split only for the ordinary product, in one round"
    if problem.operator.rounds > 1 and schedule.pingpong:
        yield "pingpong cannot be used with an operator that has rounds"
    if schedule.core == "wgmma" and (schedule.loop != "specialised" or down % 4):
        yield "the wgmma core needs the specialised loop, and a multiple of 4 warps along M"
    if schedule.loop == "specialised":
        yield from _specialised_objections(problem, schedule, target)
    elif schedule.pingpong or schedule.cluster_blocks > 1:
        yield "pingpong and clusters need the specialised loop"
    if schedule.teams * schedule.team_warps > 16:
        yield f"a block has at most 16 warps that multiply, not {schedule.teams * schedule.team_warps}"
    needed = accumulator_registers(problem, schedule) + scratch_registers(problem, schedule)
    if needed > (limit := register_limit(schedule) - SPARE_REGISTERS):
        yield f"the accumulators need {needed} registers a thread, and there is room for {limit}"


def _specialised_objections(problem: Problem, schedule: Schedule, target: Target) -> Iterator[str]:
    if not target.has_wgmma:
        yield f"the specialised loop needs sm_90a, not {target.arch}"
    if schedule.team_warps % 4:
        yield f"the specialised loop needs whole warpgroups, not {schedule.team_warps} warps"
    if not isinstance(schedule.shared, Swizzled):
        yield "the specialised loop loads by TMA, which cannot pad rows; use loop='multistage'"
    if not schedule.pack:
        yield "the specialised loop loads by TMA alone, so it needs pack=True"
    if schedule.cluster_blocks not in (1, 2):
        yield f"a cluster has 1 or 2 blocks, not {schedule.cluster_blocks}"
    for side in (0, 1):
        layout = tile_layouts(problem, schedule, side)[0]
        if layout.panel_shape[1] % (8 * schedule.cluster[1 - side]):
            yield f"tile {schedule.tile} does not split into groups of 8 rows among cluster {schedule.cluster}"
        share = schedule.tile[side] // schedule.warps[side]
        if (
            side
            and schedule.core == "wgmma"
            and not layout.inner
            and schedule.warps[1] > 1
            and share % layout.panel_shape[0]
        ):
            yield f"each warpgroup's {share} columns must be whole panels of {layout.panel_shape[0]}"
