"""From the naive product to any schedule, by rules. A schedule is legal if none of its rules objects."""

import functools
from typing import Any

from ...backends import Target
from ...kernels.schedule import Schedule
from ...lang import Padded, Swizzled
from ..problem import Problem
from . import rules
from .rules import UNIT, Rule

# One warp to each 16 x 16 of the result, in rows. It reads each element that it needs from global memory.
NAIVE = Schedule(
    loop="multistage", core="scalar", tile=(UNIT, UNIT, UNIT), warps=(1, 1), stages=0, cluster=(1, 1), pingpong=False,
    band=1, zorder=False, split=1, stream=0, swap=False, pack=False, inline=False, vector=1, shared=Padded(0),
)  # fmt: skip


def _complete(schedule: Any, name: str) -> Schedule:
    if not isinstance(schedule, Schedule) or schedule.given.keys() != NAIVE.given.keys():
        raise TypeError(f"{name} must be an fg.Schedule with every field given, not {schedule!r:.200}")
    return schedule


def rewritten(schedule: Schedule, rule: Rule) -> Schedule:
    return _complete(rule.apply(schedule), f"what {type(rule).__name__}.apply returns")


def derive(*steps: Rule, start: Schedule = NAIVE) -> Schedule:
    """The schedule that these rules make. It is checked when a product is planned with it."""
    return functools.reduce(rewritten, steps, _complete(start, "start"))


def leading_to(schedule: Schedule) -> list[Rule]:
    """Rules that make it from `NAIVE`. Tiles stay small until the tensor cores have them, so that every step fits."""
    (m, n, k), (down, across), shared = schedule.tile, schedule.warps, schedule.shared
    steps: list[tuple[Any, Rule]] = [
        (True, rules.Tile(UNIT * down, UNIT * across, 2 * UNIT if k % (2 * UNIT) == 0 else UNIT)),
        (schedule.stages, rules.Stage()),
        (schedule.vector > 1, rules.Vectorise(schedule.vector)),
        (True, rules.Swizzle(shared.width) if isinstance(shared, Swizzled) else rules.Pad(shared.padding)),
        (schedule.stages > 1, rules.Pipeline(2)),
        (schedule.pack, rules.Pack()),
        (schedule.loop == "specialised", rules.Specialise()),
        (schedule.core != "scalar", rules.TensorCores(schedule.core)),
        (schedule.swap, rules.Swap()),
        (schedule.inline, rules.Inline()),
        (True, rules.Block(m // down, n // across)),
        (True, rules.Tile(m, n, k)),
        (schedule.pingpong, rules.PingPong()),
        (schedule.stages > 2, rules.Pipeline(schedule.stages)),
        (schedule.cluster_blocks > 1, rules.Cluster(*schedule.cluster)),
        (True, rules.Reorder(schedule.band, schedule.zorder)),
        (schedule.split > 1, rules.SplitK(schedule.split)),
        (schedule.stream, rules.StreamK(schedule.stream)),
    ]
    return [rule for applies, rule in steps if applies]


def derivation(schedule: Schedule) -> list[tuple[Rule, Schedule]]:
    """Each rule that changes something on the way from `NAIVE`, with the schedule that it gives."""
    steps, last = [], NAIVE
    for rule in leading_to(_complete(schedule, "schedule")):
        if (following := rule.apply(last)) != last:
            steps.append((rule, last := following))
    return steps


def refusal(schedule: Schedule, problem: Problem, target: Target, *asked: Rule) -> str | None:
    """The first objection of these rules or, with none, of those that lead to the schedule.

    Shared memory is counted last, since that can be done only for a schedule that is otherwise sound.
    """
    each = {isinstance(rule, rules.Stage) or type(rule): rule for rule in leading_to(schedule)}
    for rule in asked or sorted(each.values(), key=lambda rule: isinstance(rule, rules.Stage)):
        objections: Any = rule.objections(schedule, problem, target)
        for objection in [objections] if isinstance(objections, str) else objections or ():
            return f"by the rule {type(rule).__name__}, {objection}"
    return None
