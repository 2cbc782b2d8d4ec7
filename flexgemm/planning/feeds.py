"""How one operand reaches a main loop, under a schedule."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs

from ..kernels.boxes import is_whole
from ..kernels.coarse import Coarse
from ..kernels.gathering import Gathered
from ..kernels.group import grid
from ..kernels.order import Reach
from ..kernels.register_routes import Inlined, Unpacked
from ..kernels.routes_in import AsyncIn, TmaIn
from ..kernels.schedule import Schedule
from ..kernels.stages import Factor
from ..lang import Size, Tensor, TileLayout
from ..lang.isa.threads import WARP
from .panels import Window, packed_bytes
from .problem import Matrix, Problem
from .routing import coarse_layouts, cuts_boxes, direct_route, inlined, tile_layouts
from .runs import zero_keeping_source
from .scheduling.budgets import waiting_registers
from .scheduling.crowding import gathered_at_once

HOT_BYTES, HOT_RESULTS = 2**14, 2**20


@attrs.frozen(eq=False)
class Feed:
    problem: Problem
    schedule: Schedule
    side: int  # 0 supplies the tile's rows, and 1 its columns
    matrix: Matrix
    layouts: list[TileLayout]
    is_coarse: bool

    @classmethod
    def all(cls, problem: Problem, schedule: Schedule) -> list["Feed"]:
        """The two sides' planes, and then any coarse values that they have."""
        sides = list(enumerate(problem.sides(schedule.swap)))
        feeds = [cls(problem, schedule, side, x, tile_layouts(problem, schedule, side), False) for side, x in sides]
        for side, x in sides:
            if x.coarse and (layouts := coarse_layouts(problem, schedule, side)):
                feeds.append(cls(problem, schedule, side, x.coarse, layouts, True))
        return feeds

    @property
    def inner(self) -> int:
        return self.layouts[0].inner

    @property
    def span(self) -> int:
        """The rows that a cluster takes at a time."""
        return self.schedule.tile[self.side] * self.schedule.cluster[self.side]

    @property
    def reach(self) -> Reach | None:
        formula = None if self.is_coarse else self.problem.k_ranges[self.side ^ self.schedule.swap]
        return (
            None if formula is None else Reach(formula, Size(self.matrix.shape[-2]), self.span, self.schedule.tile[2])
        )

    def _routes(self, views: Sequence[Tensor | None], *, rounding: bool = True) -> list[Any]:
        options = {"rounding": rounding and not self.is_coarse, "shared": not self.is_coarse}
        pairs, options["sliding"] = zip(views, self.layouts, strict=True), bool(self.problem.slices)
        routes = [direct_route(view, layout, self.schedule, self.side, **options) for view, layout in pairs]
        if self.schedule.loop == "multistage" and self._is_hot:
            return [attrs.evolve(x, cached=True) if isinstance(x, AsyncIn) else x for x in routes]
        if cuts_boxes(self.problem, self.schedule, self.side):
            return routes
        return [attrs.evolve(x, rows=None, ends=()) if isinstance(x, TmaIn) else x for x in routes]

    @property
    def _is_hot(self) -> bool:
        """Whether it is small, and serves many tiles."""
        size = math.prod(self.matrix.distinct_shape)
        return size * self.layouts[0].dtype.itemsize <= HOT_BYTES and math.prod(self.problem.shape) >= HOT_RESULTS

    def _followed(self, plane: int) -> AsyncIn | None:
        """For a plane that is not a strided array, but is made of vectors."""
        matrix, size = self.matrix, min(self.matrix.runs[plane], self.schedule.vector)
        if (
            self.schedule.loop != "multistage"
            or self.inner != matrix.inner
            or size < max(4, matrix.dtypes[plane].itemsize)
        ):
            return None
        return AsyncIn(self.layouts[plane], matrix.formula.only(plane), tuple(map(Size, matrix.shape[-2:])), size, True)

    def _gathered(self, first: int, count: int) -> Gathered:
        matrix, schedule, layouts = self.matrix, self.schedule, tuple(self.layouts[first : first + count])
        formula, shape = matrix.formula.only(first * matrix.rounds, count * matrix.rounds), matrix.shape[-2:]
        route = Gathered(layouts, formula, tuple(map(Size, shape)))
        if schedule.vector == 1 or self.is_coarse:
            return route
        arrays = list(map(formula.tensor, formula.free_reads))
        whole = self.inner == matrix.inner and all(x.whole for x in arrays)
        if (array := zero_keeping_source(formula, matrix.shape)) is not None:
            whole = is_whole(array, self.inner)
            rest = attrs.evolve(formula.given(formula.free_reads, 0), arguments=())
            route = attrs.evolve(route, formula=rest, array=attrs.evolve(array.generalised(self.inner), whole=whole))
        read, made = [x.dtype.itemsize for x in arrays], [x.dtype.itemsize for x in layouts]
        vector = 16 // max(read + made) if whole else max(4 // max(made), 1)
        # The sides share the spare registers by their sizes, and each thread must have a part of the tile.
        threads, registers = WARP * schedule.team_warps, sum(max(size, 4 * (not whole)) for size in read) / 4
        waiting = registers * sum(schedule.tile[:2]) * schedule.tile[2] / threads
        fits = 0 < waiting <= waiting_registers(self.problem, schedule)
        ahead = schedule.stages > 1 and fits and math.prod(grid(threads, layouts[0], vector)) == threads
        return attrs.evolve(route, vector=vector, ahead=ahead, at_once=gathered_at_once(self.problem, schedule))

    @functools.cached_property
    def direct(self) -> list[Any]:
        """For each plane, the route from the caller's own memory, if there is one."""
        if self.is_coarse or (source := inlined(self.problem, self.schedule, self.side)) is None:
            return [route or self._followed(plane) for plane, route in enumerate(self._routes(self.matrix.views))]
        (route,) = self._routes([source.view], rounding=False)
        depth = Size(self.problem.k) if self.problem.k % self.schedule.tile[2] else None
        return [
            Unpacked(route, depth, source.bits) if source.formula is None else Inlined(route, depth, source.formula)
        ]

    @property
    def is_packed(self) -> bool:
        return self.schedule.pack and not all(self.direct)

    def contents(self, panel: Window) -> tuple[Matrix, int, Window, Reach | None]:
        """All that decides what is packed for this part of the product."""
        return self.matrix, self.inner, panel.side(self.side, self.matrix), self.reach

    def bytes(self, panel: Window) -> int:
        """Of workspace, for this part of the product."""
        return packed_bytes(self.matrix, self.inner, panel.side(self.side, self.matrix)) if self.is_packed else 0

    def routes(self, packed: Sequence[Tensor] | None) -> tuple[Any, ...]:
        matrix, routes = self.matrix, self.direct if packed is None else self._routes(packed)
        if not any(routes) and self.schedule.stages and not self.is_coarse:
            return (self._gathered(0, len(routes)),)
        routes = [route or self._gathered(plane, 1) for plane, route in enumerate(routes)]
        if self.is_coarse:
            alike = (math.gcd(matrix.formula.only(plane).block(-2), 256) for plane in range(len(routes)))
            return tuple(Coarse(route, matrix.block, rows) for route, rows in zip(routes, alike, strict=True))
        return tuple(routes)


def sides(feeds: Sequence[Feed], routes: Sequence[tuple[Any, ...]]) -> list[Factor]:
    """The two sides, given the routes of each of `Feed.all`."""
    problem, swap = feeds[0].problem, feeds[0].schedule.swap
    coarse = {feed.side: x for feed, x in zip(feeds[2:], routes[2:], strict=True)}
    return [
        Factor(problem.planes[x], routes[side], problem.scalars[x], problem.scale_names[x], coarse.get(side, ()))
        for side, x in enumerate((0, 1)[:: -1 if swap else 1])
    ]
