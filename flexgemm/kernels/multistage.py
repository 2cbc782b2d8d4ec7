"""The multistage main loop (sm_80 and later): every thread loads a few stages ahead, and every thread multiplies."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .. import lang
from ..lang import Value, loop, sync_block, variable
from ..lang.dtypes import i32
from ..lang.isa.copies import async_copies
from ..lang.isa.threads import WARP
from .group import Group
from .order import TileOrder, Work
from .stages import Factor, Recipe, Stages
from .writer import Output, Writer


def multistage(recipe: Recipe, order: TileOrder, a: Factor, b: Factor, d: Output) -> None:
    schedule, operator = recipe.schedule, recipe.operator
    depth, slots = schedule.tile[2], schedule.stages
    lang.configure(threads=WARP * schedule.team_warps, resident=recipe.resident)
    stages, writer = Stages(recipe, a, b), Writer(d, schedule.team_warps)
    block, warp = Group(WARP * schedule.team_warps, lang.thread_index().named("thread")), lang.warp_index()
    if d.hopper:
        lang.start_early()
    core = stages.core(warp, d.hopper)

    def fetch(slot: Any, work: Work, k: Value) -> Callable[[], None]:
        finish = stages.load(slot, work, k, block)
        async_copies.commit()  # even an empty group, so that counting groups counts stages
        return finish

    def pipelined(work: Work) -> Iterator[tuple[Any, Value]]:
        slot, vacant = variable(0, name="slot"), variable(slots - 1, name="vacant")
        for k in work.steps(depth):
            async_copies.wait(pending=slots - 2)
            sync_block()  # all of this stage has come, and everyone has finished with the last one
            finish = fetch(vacant, work, k + (slots - 1) * depth)
            yield slot, k
            finish()
            vacant[...] = slot
            slot[...] = np.where(slot == slots - 1, 0, slot + 1)

    def stepwise(work: Work) -> Iterator[tuple[Any, Value]]:
        """With one stage, or with none, which the first steps of a derivation have."""
        for k in [lang.as_value(0, i32)] if recipe.is_one_step else work.steps(depth):
            if slots:
                sync_block()
                fetch(0, work, k)()
                async_copies.wait()
                sync_block()
            yield 0, k

    for work in order.works():
        for ahead in loop(0, slots - 1, name="ahead") if slots > 1 else ():
            fetch(ahead, work, work.k_range[0] + ahead * depth)()
        operands = writer.begin(warp, work, core.placement)
        state = operator.start(core)
        for slot, k in (pipelined if slots > 1 else stepwise)(work):
            operator.step(state, stages.stage(slot, work, k))
        writer.write(warp, work, core.placement, operator.finish(state), operands)
        sync_block()  # before the next tile's loads
    writer.close()
