"""How one operand reaches a main loop, under a schedule."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs

from ..kernels.coarse import Coarse
from ..kernels.order import Reach
from ..kernels.register_routes import Inlined, Unpacked
from ..kernels.routes_in import Gathered, TmaIn
from ..kernels.schedule import Schedule
from ..kernels.stages import Factor
from ..lang import Size, Tensor, TileLayout
from .panels import Window, packed_bytes
from .problem import Matrix, Problem
from .routing import coarse_layouts, cuts_boxes, direct_route, inlined, tile_layouts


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
        pairs = zip(views, self.layouts, strict=True)
        routes = [direct_route(view, layout, self.schedule, self.side, **options) for view, layout in pairs]
        if cuts_boxes(self.problem, self.schedule, self.side):
            return routes
        return [attrs.evolve(x, rows=None, ends=()) if isinstance(x, TmaIn) else x for x in routes]

    @functools.cached_property
    def direct(self) -> list[Any]:
        """For each plane, the route from the caller's own memory, if there is one."""
        if self.is_coarse or (source := inlined(self.problem, self.schedule, self.side)) is None:
            return self._routes(self.matrix.views)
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
        return self.matrix, self.inner, panel.side(self.side, self.matrix), None if self.problem.grain else self.reach

    def bytes(self, panel: Window) -> int:
        """Of workspace, for this part of the product."""
        return packed_bytes(self.matrix, self.inner, panel.side(self.side, self.matrix)) if self.is_packed else 0

    def routes(self, packed: Sequence[Tensor] | None) -> tuple[Any, ...]:
        matrix, routes = self.matrix, []
        for plane, route in enumerate(self.direct if packed is None else self._routes(packed)):
            formula = matrix.formula.only(plane * matrix.rounds, matrix.rounds)
            route = route or Gathered(self.layouts[plane], formula, *map(Size, matrix.shape[-2:]))
            routes.append(Coarse(route, matrix.block, math.gcd(formula.block(-2), 256)) if self.is_coarse else route)
        return tuple(routes)


def sides(feeds: Sequence[Feed], routes: Sequence[tuple[Any, ...]]) -> list[Factor]:
    """The two sides, given the routes of each of `Feed.all`."""
    problem, swap = feeds[0].problem, feeds[0].schedule.swap
    coarse = {feed.side: x for feed, x in zip(feeds[2:], routes[2:], strict=True)}
    return [
        Factor(problem.planes[x], routes[side], problem.scalars[x], problem.scale_names[x], coarse.get(side, ()))
        for side, x in enumerate((0, 1)[:: -1 if swap else 1])
    ]
