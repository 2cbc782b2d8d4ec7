"""A posed product as bodies of the grouped kernel: one for each shape of tile that it could have."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import attrs

from ...backends import Target
from ...kernels.grouped import HEADER, Body
from ...kernels.schedule import Schedule
from ...kernels.stages import Recipe
from ...lang import Size, Slot, Swizzled, round_up
from ...lang.arguments import Argument, split
from ...lang.dtypes import i32
from ...lang.tables import Column, Tabulated
from ...memo import memoised
from ..feeds import Feed, sides
from ..problem import Job, Problem
from ..routing import output
from ..scheduling.budgets import needed_registers
from ..scheduling.derivations import NAIVE, refusal
from ..scheduling.rules import UNIT
from ..scheduling.space import Traits

WARPS = 2, 2
# The tiles, from the smallest, each with the bytes of K in a stage. Where registers are short, a large one has half.
TILES = (32, 32, 256), (64, 64, 128), (128, 64, 128), (64, 128, 128), (128, 128, 128)
MOST_HELD = {"mma": 128, "dmma": 128, "scalar": 64}  # registers for sums, beside which a thread does not spill


@attrs.frozen(eq=False, slots=False)
class Bodies:
    """`shared` says that arguments of equal value are the same one, as a template's are; see `Kind`."""

    passes: tuple[Problem, ...]  # the product, and any retry
    schedules: tuple[Schedule, ...]
    target: Target
    shared: bool

    @property
    def problem(self) -> Problem:
        return self.passes[0]

    @functools.cached_property
    def is_light(self) -> bool:
        """Whether it can run in a loop over tiles, round which the compiler keeps every body's offsets in registers."""
        return self.problem.a.is_copyable and self.problem.b.is_copyable and self.schedules[0].core != "scalar"

    @functools.cached_property
    def _made(self) -> dict[int, tuple[Tabulated, dict[Column, Argument]]]:
        return {}

    def form(self, number: int) -> tuple[Tabulated, dict[Column, Argument]]:
        """The body for one of the schedules, and what goes in each column of its rows."""
        if number not in self._made:
            body = _body(self.passes, self.schedules[number], self.target)
            self._made[number] = _tabulated(body, self.shared)
        return self._made[number]


@memoised
def bodies_of(job: Job, target: Target, wanted: Schedule, deepest: int | None) -> Bodies | None:
    """None unless the job is one pass of the multistage loop, over one matrix, with no workspace.

    For a template, `deepest` is a power of two that no product's K is over.
    """
    passes = tuple(step for step in job.steps if isinstance(step, Problem))
    if not passes or len(passes) != len(job.steps) or len(passes) != 1 + (passes[0].alarm is not None):
        return None
    problem = passes[0]
    if problem.batch or problem.reductions or problem.condition or problem.operator.rounds > 1:
        return None
    schedules = tuple(
        x
        for x in dict.fromkeys(_schedules(problem, target, wanted, deepest or 1 << max(problem.k - 1, 0).bit_length()))
        if not refusal(x, problem, target)
    )
    return Bodies(passes, schedules, target, deepest is not None) if schedules else None


def _schedules(problem: Problem, target: Target, wanted: Schedule, deepest: int) -> Iterator[Schedule]:
    """Gathered elements wait in registers, so they need a stage less, and leave no room for the largest tile."""
    traits, copied = Traits.of(problem, target), [problem.a.is_copyable, problem.b.is_copyable]
    core = traits.cores[-1]
    least = max(UNIT, 2 * UNIT // traits.itemsize * (core == "mma"))
    plain = attrs.evolve(NAIVE, core=core, warps=WARPS, vector=16, shared=Swizzled())
    for rows, columns, size in TILES:
        size >>= (traits.planes > 4) + (rows * columns > 64**2 and not (all(copied) and core == "mma"))
        depth = math.gcd(max(min(size // traits.itemsize, deepest), least), traits.scale_block)
        schedule = attrs.evolve(plain, tile=(rows, columns, depth), stages=2 + any(copied) if deepest > depth else 1)
        schedule = attrs.evolve(schedule, **wanted.given)
        if schedule.loop != "multistage" or schedule.shares_k or schedule.pack or schedule.swap:
            return
        fits = needed_registers(problem, schedule) <= MOST_HELD.get(schedule.core, 0)
        if wanted.tile or rows == TILES[0][0] or (fits and (all(copied) or rows * columns < 128**2)):
            yield schedule


def _body(passes: tuple[Problem, ...], schedule: Schedule, target: Target) -> Body:
    problem, plain = passes[0], attrs.evolve(schedule, core="scalar", tile=(*schedule.tile[:2], UNIT), stages=1)
    feeds = Feed.all(problem, schedule)
    a, b = sides(feeds, [feed.routes(None) for feed in feeds])
    return Body(
        Recipe(schedule, problem.operator, problem.accumulator, problem.identity),
        a,
        b,
        attrs.evolve(output(problem, schedule, target), alarm=None),
        (Size(problem.shape[0]), Size(problem.shape[1]), Size(problem.k)),
        tuple(feed.reach for feed in feeds[:2]),
        _body(passes[1:], plain, target) if passes[1:] else None,
    )


def _tabulated(body: Body, shared: bool) -> tuple[Tabulated, dict[Column, Argument]]:
    """The widest come first, so that each is aligned."""
    leaves = split(body)[1]
    names: list[Any] = [x if shared or isinstance(x, Slot) else at for at, x in enumerate(leaves)]
    stored = {
        name: (x, i32 if shared and not isinstance(x, Slot) else x.dtype) for name, x in zip(names, leaves, strict=True)
    }
    offset, columns = HEADER, {}
    for name, (_, dtype) in sorted(stored.items(), key=lambda item: -item[1][1].itemsize):
        columns[name], offset = Column(offset, dtype, dtype), offset + round_up(dtype.itemsize, 4)
    each = (columns[name] for name in names)
    form = Tabulated(body, lambda leaf: attrs.evolve(next(each), dtype=leaf.dtype))
    return form, {columns[name]: leaf for name, (leaf, _) in stored.items()}
