"""Choosing a schedule without running anything: one that tuning found, or else the model's best legal one."""

import collections
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from ...backends import Target
from ...kernels.schedule import Schedule
from ...kernels.streaming import LEAST_STEPS, MAX_PARTS
from ...lang import ceil_div
from ..problem import Problem
from .budgets import most_stages
from .cost import Model
from .derivations import refusal
from .fitting import fitted
from .repertoire import MARGIN, is_layer, stocked
from .space import MAX_STAGES, Traits, space_of

SHARING_REGISTERS = 32  # further ones that a kernel needs if it shares K
LONGEST_SHARED = 2**22  # steps, so that those of all the shared tiles can be counted


def _sharing(model: Model, times: Any) -> tuple[Any, Any, Any]:
    """Places in the space that leave SMs idle, and might win if they did not, each with a `split` and a `stream`.

    Workers that stream at different k lose the L2 cache's help, by more than the model can tell. Only tuning tries it.
    """
    space, tiles, workers, steps = model.space, model.tiles, model.workers, model.steps
    hopeful = times * tiles < 1.2 * times.min() * ceil_div(tiles, workers) * workers
    hopeful &= space.pack & ~space.pingpong & (model.surplus >= SHARING_REGISTERS) & (steps < LONGEST_SHARED)
    at = np.flatnonzero(
        hopeful & (steps >= 2 * LEAST_STEPS) & (2 * (tiles % workers) <= workers) & (tiles % workers > 0)
    )
    most = np.minimum(np.minimum(workers[at] // tiles[at], steps[at] // LEAST_STEPS), MAX_PARTS)
    splits = most // np.array([[1], [2], [4]])
    may_stream = space.wanted.stream is None and not any(model.problem.k_ranges)  # it counts on all of each tile's K
    split, streamed = np.nonzero(splits > 1), at[(most == 0) & space.specialised[at] & may_stream]
    parts = np.concatenate([splits[split], np.ones_like(streamed)])
    return np.concatenate([at[split[1]], streamed]), parts, (parts == 1).astype(int)


def _ranking(model: Model) -> Iterator[tuple[int, int, int, float]]:
    """Places in the space, each with a `split`, a `stream` and a time: the choice, then from the fastest on."""
    problem, wanted = model.problem, model.space.wanted
    given = wanted.split or 1, wanted.stream or 0
    times = model.times(slice(None), *given)
    count, shared = len(times), np.empty((3, 0), int)
    if problem.is_divisible and not problem.is_retry and wanted.split is None and not wanted.stream:
        shared = np.array(_sharing(model, times))
        times = np.concatenate([times, model.times(*shared)]) if shared.size else times

    def entry(at: int) -> tuple[int, int, int, float]:
        place, split, stream = (at, *given) if at < count else shared[:, at - count].tolist()
        return place, split, stream, float(times[at])

    first = int(times.argmin())
    if not wanted.given and is_layer(problem, model.space.traits) and (stock := stocked(model.space)).size:
        is_fine = model.space.is_fine[np.concatenate([np.arange(count), shared[0]])]  # they would make too many kernels
        stocked_first, first = int(stock[times[stock].argmin()]), int(np.where(is_fine, np.inf, times).argmin())
        first = stocked_first if times[stocked_first] < MARGIN * times[first] else first
    yield entry(first)  # as a rule, no other is asked for
    yield from (entry(at) for at in times.argsort(kind="stable").tolist() if at != first)


def ranked(problem: Problem, target: Target, wanted: Schedule) -> Iterator[tuple[Schedule, float]]:
    """The legal schedules that have the `wanted` fields, and their predicted microseconds, in `_ranking`'s order."""
    space, refusals, found = space_of(Traits.of(problem, target), wanted), collections.Counter[str](), False
    for at, split, stream, time in _ranking(Model(problem, target, space)):
        least = space.schedule(at, split, stream)
        if objection := refusal(least, problem, target):
            refusals[objection] += 1
            continue
        room = min(most_stages(problem, least, target), MAX_STAGES[least.loop])
        room = 1 if least.loop == "multistage" and problem.k <= least.tile[2] else room  # more blocks then fit
        schedule = attrs.evolve(least, stages=room) if wanted.stages is None else least
        found = True
        yield schedule, time
    if not found:
        raise ValueError(f"schedule cannot be used: {refusals.most_common(1)[0][0]}")


def choose(problem: Problem, target: Target, wanted: Schedule, tuned: Schedule | None) -> Schedule:
    """What was tuned for a problem with the same description need not be legal for this one."""
    for known in (tuned, None if wanted.given else fitted(problem, target)):
        if known is not None and refusal(known, problem, target) is None:
            return known
    return next(ranked(problem, target, wanted))[0]


def predicted(problem: Problem, target: Target, schedule: Schedule) -> float:
    return next(ranked(problem, target, schedule))[1]
