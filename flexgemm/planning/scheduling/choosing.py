"""Choosing a schedule without running anything: one that tuning found, or else the model's best legal one."""

import collections
from collections.abc import Iterator

import attrs

from ...backends import Target
from ...kernels.schedule import Schedule
from ..problem import Problem
from .budgets import most_stages
from .cost import Model
from .derivations import refusal
from .space import Traits, space_of

MAX_STAGES = {"specialised": 8, "multistage": 3}


def ranked(problem: Problem, target: Target, wanted: Schedule) -> Iterator[tuple[Schedule, float]]:
    """The legal schedules that have the `wanted` fields, and their predicted microseconds, from the fastest on."""
    space, refusals, found = space_of(Traits.of(problem, target), wanted), collections.Counter[str](), False
    for at, split, stream, time in Model(problem, target, space).ranking():
        schedule = space.schedule(at, split, stream)
        if objection := refusal(
            attrs.evolve(schedule, stages=2) if wanted.stages is None else schedule, problem, target
        ):
            refusals[objection] += 1
            continue
        if wanted.stages is None:
            room = most_stages(problem, schedule, target)
            schedule = attrs.evolve(schedule, stages=min(room, MAX_STAGES[schedule.loop]))
        found = True
        yield schedule, time
    if not found:
        raise ValueError(f"schedule cannot be used: {refusals.most_common(1)[0][0]}")


def choose(problem: Problem, target: Target, wanted: Schedule, tuned: Schedule | None) -> Schedule:
    """What was tuned for a problem with the same description need not be legal for this one."""
    if tuned is not None and refusal(tuned, problem, target) is None:
        return tuned
    return next(ranked(problem, target, wanted))[0]


def predicted(problem: Problem, target: Target, schedule: Schedule) -> float:
    return next(ranked(problem, target, schedule))[1]
