"""The tuner. The model proposes schedules, rules vary the best of them, and each is checked before it is timed."""

import collections
import concurrent.futures
import functools
import itertools
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import attrs
import numpy as np
from numpy.typing import ArrayLike

from ..backends import Program
from ..backends.cuda import compiler, printer
from ..calling.arguments import Arguments
from ..calling.dispatch import forget_calls
from ..kernels.schedule import Schedule
from ..plan import Trial
from ..planning.lowering import Lowered, Pass
from ..planning.scheduling import rules, store
from ..planning.scheduling.choosing import predicted, ranked
from ..planning.scheduling.derivations import refusal, rewritten
from ..planning.scheduling.roofline import roofline
from ..planning.scheduling.rules import Rule
from ..planning.scheduling.space import CLUSTERS
from .scratch import Scratch

PROPOSED, ALIKE, HOPELESS = 24, 2, 1.35  # how many the model proposes; with one tile; and how much slower than its best
CLIMBS = 2  # times that the winner is varied
BATCH = 12  # candidates that are compiled, and then raced, together
SAMPLE, MAX_CALLS = 300.0, 48  # microseconds, and launches, in one timing
HEAT, FINAL = 3, 8  # rounds for all of a batch, and then for those within `CLOSE` of its best
CLOSE, MARGIN = 1.04, 1.005  # a challenger must win by the margin
COLD = 0.85  # a product is timed with a cold L2 if its arithmetic would take less than this share of its traffic's time


@attrs.frozen(eq=False)
class Candidate:
    schedule: Schedule
    lowered: Lowered


def variations(schedule: Schedule) -> list[Rule]:
    """Rules that lead to the neighbours of a schedule, among them those that the model cannot tell apart."""
    stages, split, band = schedule.stages, schedule.split, schedule.band
    rows, columns = (size // warps for size, warps in zip(schedule.tile, schedule.warps, strict=False))
    return [
        *(rules.Block(rows, max(rules.UNIT, columns + x)) for x in (-rules.UNIT, rules.UNIT)),
        *(rules.Pipeline(x) for x in (stages + 1, stages + 4, max(2, stages // 2), max(2, stages - 1))),
        *(rules.Reorder(*x) for x in ((2 * band, False), (max(1, band // 2), False), (band, True))),
        *(rules.Cluster(*x) for x in ((1, 1), *CLUSTERS, (4, 2), (2, 4))),
        *(rules.SplitK(max(1, x)) for x in (1, split - 1, split + 1, 2 * split // 3, 3 * split // 2)),
        *(rules.StreamK(x) for x in (1, 2)),
        rules.Swap(),
    ]


def medians(rounds: ArrayLike) -> list[float]:
    """Each contender's time, from rounds that have one for each.

    At its power limit a GPU's clock jumps by 15% from moment to moment, and plain medians can fall on either side of a
    jump. So each time is taken relative to its own round's mean, and scaled back by the median of those means.
    """
    means = np.mean(samples := np.asarray(rounds), 1, keepdims=True)
    return list(map(float, np.median(samples / means, 0) * np.median(means)))


class Search:
    """For one pass of a call. `best` is up to date after each batch."""

    def __init__(
        self, arguments: Arguments, scratch: Scratch, one: Pass, wanted: Schedule, known: store.Findings
    ) -> None:
        self.arguments, self.scratch, self.known, self.problem = arguments, scratch, known, one.problem
        self.wanted = wanted
        self.key, self.target = store.description(one.problem, self.wanted), known.calibrated(scratch.device.target)
        self.seen, self.trials = {one.schedule}, list[Trial]()
        self.calls = min(math.ceil(SAMPLE / predicted(one.problem, self.target, one.schedule)), MAX_CALLS)
        self.best, self.microseconds = self._candidate(one.schedule), math.nan

    @property
    def findings(self) -> store.Findings:
        return store.Findings(winners={self.key: self.best.schedule})

    def _candidate(self, schedule: Schedule) -> Candidate:
        findings = self.known | store.Findings(winners={self.key: schedule})
        _, lowered = self.arguments.planned(self.scratch.device.target, findings=findings)
        if lowered.wanted != self.wanted:
            raise ValueError("it does not fit the workspace, and another was planned in its place")
        self.scratch.reserve(lowered.workspace_bytes)
        return Candidate(schedule, lowered)

    def batches(self, extra: Sequence[Rule]) -> Iterator[list[Schedule]]:
        """Each must be raced before the next is asked for."""
        yield from self._batched([*self._varied(extra), *self._proposed()])
        for _ in range(CLIMBS):
            yield from self._batched(self._varied([*extra, *variations(self.best.schedule)]))

    def _batched(self, schedules: Iterable[Schedule]) -> Iterator[list[Schedule]]:
        fresh = [x for x in dict.fromkeys(schedules) if x not in self.seen]
        self.seen.update(fresh)
        return (fresh[at : at + BATCH] for at in range(0, len(fresh), BATCH))

    def _proposed(self) -> Iterator[Schedule]:
        ranking, counts = ranked(self.problem, self.target, self.wanted), collections.Counter[object]()
        first, least = next(ranking)
        yield first
        for schedule, _ in itertools.takewhile(lambda x: x[1] < HOPELESS * least, ranking):
            counts[kind := (schedule.tile, schedule.pingpong, schedule.shares_k)] += 1
            if counts[kind] <= ALIKE:
                yield schedule
            if sum(min(count, ALIKE) for count in counts.values()) == PROPOSED:
                return

    def _varied(self, steps: Sequence[Rule]) -> Iterator[Schedule]:
        problem, target = self.problem, self.target
        for rule in steps:
            schedule = rewritten(self.best.schedule, rule)
            objection = refusal(schedule, problem, target) or refusal(schedule, problem, target, rule)
            if objection is None and schedule.has(self.wanted):
                yield schedule

    def race(self, schedules: Sequence[Schedule], pool: concurrent.futures.Executor) -> None:
        """Against the best so far, since the GPU's clock drifts from one batch to the next."""
        programs = {self.best: self.scratch.device.load(self.best.lowered.launches)}
        programs |= self._checked(self._compiled(schedules, pool))
        times = self._times(programs, HEAT)
        close = {
            x: program for x, program in programs.items() if x is self.best or times[x] < CLOSE * min(times.values())
        }
        scale = 1 if math.isnan(self.microseconds) else self.microseconds / times[self.best]
        times = {x: time * scale for x, time in times.items()}
        if len(close) > 1:
            final = self._times(close, FINAL)
            times |= {x: time * times[self.best] / final[self.best] for x, time in final.items()}
        self.trials += [Trial(x.schedule, time) for x, time in times.items() if x is not self.best or not self.trials]
        self.best = min(close, key=lambda x: times[x] * (1 if x is self.best else MARGIN))
        self.microseconds = times[self.best]

    def _compiled(self, schedules: Sequence[Schedule], pool: concurrent.futures.Executor) -> Iterator[Candidate]:
        """NVRTC runs in other threads, while this one traces. What it makes is then in the cache on disk."""
        jobs = {}
        for schedule in schedules:
            try:
                candidate = self._candidate(schedule)
            except (ValueError, MemoryError):  # its workspace is too large
                continue
            sources = [printer.source(launch.kernel) for launch in candidate.lowered.launches]
            jobs[candidate] = [pool.submit(compiler.cubin, source, self.target.arch) for source in sources]
        return (candidate for candidate, each in jobs.items() if not any(job.result().unsound for job in each))

    def _checked(self, candidates: Iterable[Candidate]) -> Iterator[tuple[Candidate, Program]]:
        for candidate in candidates:
            if self.scratch.agrees(program := self.scratch.device.load(candidate.lowered.launches)):
                yield candidate, program
            else:
                warnings.warn(f"{candidate.schedule} is left out: it disagrees with the reference", RuntimeWarning, 2)

    def _times(self, programs: dict[Candidate, Program], rounds: int) -> dict[Candidate, float]:
        works = [functools.partial(self.scratch.timed, x, self.calls) for x in programs.values()]
        timer = self.scratch.device.timer(works)
        return dict(zip(programs, medians(np.array([timer() for _ in range(rounds)]) * 1e6 / self.calls), strict=True))


def tune(
    arguments: Arguments, budget: float, extra: Sequence[Rule], progress: Callable[[float], None]
) -> list[list[Trial]]:
    """For each pass but the retries, all that were timed. The arrays are on a device."""
    started, device = time.monotonic(), arguments.home().device
    assert device is not None
    with store.locked(device.target):  # if it cannot be written, say so before any time is spent
        known = store.stored(device.target)
    posed, lowered = arguments.planned(device.target, check=device.check_size, findings=known)
    if not (passes := [one for one in lowered.passes if not one.problem.is_retry]):
        raise ValueError("there is nothing to tune: the result is empty, or takes no main loop")
    arithmetic, traffic = roofline(passes[0].problem, device.target)
    scratch = Scratch(arguments, posed, passes[0].problem.k, cold=arithmetic < COLD * traffic)
    scratch.reserve(lowered.workspace_bytes)
    scratch.expect(untuned := device.load(lowered.launches), passes[0].problem.operator.is_product)
    if not scratch.agrees(untuned):
        raise RuntimeError("no schedule can be checked, for even the untuned one disagrees with the reference")

    trials = []
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for number, one in enumerate(passes, 1):
            search = Search(arguments, scratch, one, lowered.wanted, known)
            for batch in itertools.chain([[]], search.batches(extra)):
                if batch and time.monotonic() - started > budget * number / len(passes):
                    break
                search.race(batch, pool)
                store.add(device.target, search.findings)  # so that an interrupted search keeps what it found
                forget_calls()
                progress(
                    max((time.monotonic() - started) / budget, (number - 1 + len(search.trials) / 50) / len(passes))
                )
            known |= search.findings
            trials.append(search.trials)
    return trials
