"""The specialised main loop (sm_90a): persistent blocks, in which one thread loads and warpgroups multiply."""

from typing import Any

from .. import lang
from ..lang import Value, ceil_div, comment, otherwise, variable, when
from ..lang.isa.barriers import mbarrier_publish
from ..lang.isa.copies import fence_proxy, leave_undefined
from ..lang.isa.threads import WARP, WARPGROUP, elect, set_registers, sync_cluster
from ..operators import Core
from .order import Banded, TileOrder, Work
from .ring import Cursor, Ring, Turns
from .routes_out import TmaOut
from .schedule import Schedule
from .staged import Staged
from .stages import Factor, Recipe, Stages, stage_bytes
from .streaming import Streamed
from .writer import Output, Writer

REGISTER_FILE = 65536


def registers_at_launch(schedule: Schedule) -> int:
    return int(REGISTER_FILE // WARPGROUP // (ceil_div(schedule.teams * schedule.team_warps, 4) + 1) // 8 * 8)


def registers(schedule: Schedule) -> tuple[int, int]:
    """Registers for each thread of the producer's warpgroup, and of the consumers'."""
    groups, at_launch = ceil_div(schedule.teams * schedule.team_warps, 4), registers_at_launch(schedule)
    producer = 40 if groups <= 2 else 32
    return producer, min((at_launch * (groups + 1) - producer) // groups // 8 * 8, 248)


def specialised(recipe: Recipe, order: TileOrder, a: Factor, b: Factor, d: Output) -> None:
    schedule = recipe.schedule
    consumer_warps, cluster = schedule.teams * schedule.team_warps, schedule.cluster_blocks
    lang.configure(threads=WARP * consumer_warps + WARPGROUP, cluster=cluster)
    stages, writer = Stages(recipe, a, b), Writer(d, consumer_warps)
    ring = Ring(schedule.stages, schedule.team_warps, cluster)
    turns = Turns(schedule.team_warps) if schedule.pingpong else None
    warp = lang.warp_index()
    with when(lang.thread_index() == WARP * consumer_warps):
        for route in (*stages.routes, *(x for x in d.routes if isinstance(x, TmaOut))):
            route.prefetch()
        leave_undefined(stages.address, schedule.stages * stage_bytes(stages.layouts))
    mbarrier_publish()
    sync_cluster() if cluster > 1 else lang.sync_block()

    rebalance = consumer_warps > 4  # with one consumer warpgroup, there are registers enough for everyone
    with when(warp >= consumer_warps):
        comment("Producer")
        if rebalance:
            set_registers("dec", registers(schedule)[0])()
        with when(warp == consumer_warps), when(elect()):
            produce(stages, order, Cursor(ring), d.staged)
    with otherwise():
        comment("Consumers")
        if rebalance:
            set_registers("inc", registers(schedule)[1])()
        lang.start_early()
        consume(stages, order, Cursor(ring), turns, writer, warp)


def produce(stages: Stages, order: TileOrder, cursor: Cursor, staged: Staged | None) -> None:
    """If the order reads no memory, the first tile is found, and warmed, while the stream's last kernel is ending."""
    is_first = variable(True, name="is_first")
    if not isinstance(order, Banded | Streamed):
        lang.start_early()
    for work in order.works():
        size, load = stages.aimed(work)
        with when(is_first):
            load(0, work.k_range[0], None)
            lang.start_early()
            is_first[...] = False
        for k in work.steps(stages.recipe.schedule.tile[2]):
            load(cursor.slot, k, cursor.claim(size))
            cursor.advance()
        if staged:
            staged.load(stages, cursor, work)
    cursor.drain()


def consume(stages: Stages, order: TileOrder, cursor: Cursor, turns: Turns | None, writer: Writer, warp: Value) -> None:
    schedule, operator = stages.recipe.schedule, stages.recipe.operator
    team, core = warp // schedule.team_warps, stages.core(warp % schedule.team_warps, hopper=True)
    tiles, staged = variable(0, name="tiles"), writer.output.staged
    # A ragged group's last tile is often under half full. A warpgroup with no rows then leaves the others its turns.
    skips = writer.output.ragged and not (schedule.swap or turns) and stages.has_stacked_warpgroups
    first_row = warp % schedule.warps[0] // 4 * (4 * schedule.tile[0] // schedule.warps[0]) if skips else 0
    for work in order.works():
        start, stop = work.k_range
        with when(tiles % 2 == team if turns else work.origin[0] + first_row < work.extents[0] if skips else True):
            operands = writer.begin(warp, work, core.placement)
            state = operator.start(core)
            if turns:
                turns.wait(team, tiles)
            for k in work.steps(schedule.tile[2]):
                cursor.wait()
                lagging = step(stages, core, state, cursor, work, k)
                cursor.advance()
            if turns:
                turns.hand_over(team)
            if lagging:
                core.settle()
                with when(stop > start):
                    cursor.release(behind=1)
            sums = operator.finish(state)
            writer.write(warp, work, core.placement, sums, operands, staged and staged.wait(stages, cursor))
            if staged:
                staged.release(cursor)
        if turns:
            with otherwise():
                cursor.skip(ceil_div(stop - start, schedule.tile[2]))
            tiles += 1
        elif skips:
            with otherwise():
                for _ in work.steps(schedule.tile[2]):
                    cursor.wait()
                    cursor.release()
                    cursor.advance()
    writer.close()


def step(stages: Stages, core: Core, state: Any, cursor: Cursor, work: Work, k: Value) -> bool:
    """Multiply one stage. If its products are still running, release the stage before it instead, and say so."""
    released = False

    def release() -> None:
        nonlocal released
        if not released:
            if stages.has_unawaited_loads:  # an arrival can overtake them, and TMA would then overwrite what they read
                fence_proxy()
            core.settle()
            cursor.release()
            released = True

    stages.recipe.operator.step(state, stages.stage(cursor.slot, work, k, release))
    if released or not core.busy:
        release()
        return False
    core.settle(pending=1)
    with when(k > work.k_range[0]):
        cursor.release(behind=1)
    return True
