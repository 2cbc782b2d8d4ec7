"""The stages in shared memory, and the operands that fill them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import numpy as np

from ..lang import Tile, TileLayout, Value, allocate, round_up, when
from ..lang.dtypes import DType
from ..lang.formula import Formula
from ..lang.shared import TILE_ALIGNMENT
from ..operators import Core, Operator, Stage
from ..operators.cores import CORES
from .coarse import Coarse
from .gathering import Gathered
from .group import Group
from .order import Work
from .register_routes import Inlined, Unpacked
from .routes_in import Aimed, Source
from .schedule import Schedule


@attrs.frozen
class Factor:
    """An operand as a main loop sees it: the routes of the operator's planes."""

    planes: tuple[Any, ...]
    routes: tuple[Any, ...]
    scalars: tuple[tuple[Any, Formula], ...]  # the planes that have no axes
    scales: tuple[Any, ...]  # the names of the coarse values. If there are none, those are for the first route
    coarse: tuple[Coarse, ...]


@attrs.frozen
class Recipe:
    """The static choices behind a kernel."""

    schedule: Schedule
    operator: Operator
    accumulator: DType
    identity: object  # stands for the operator's code and all that it refers to, so that a change there is traced anew
    resident: int = 1  # blocks that must fit on an SM, in the multistage loop
    is_one_step: bool = False  # it has no loop over K, out of which the compiler would hoist every load's address


def stage_bytes(layouts: Iterable[TileLayout]) -> int:
    return sum(round_up(layout.bytes, TILE_ALIGNMENT) for layout in layouts)


class Stages:
    """`left` supplies the rows of the block's tile, and `right` its columns."""

    def __init__(self, recipe: Recipe, left: Factor, right: Factor) -> None:
        self.recipe, self.left, self.right = recipe, left, right
        self.routes = (*left.routes, *left.coarse, *right.routes, *right.coarse)
        self.layouts = [layout for route in self.routes for layout in route.layouts]
        self.address = allocate(recipe.schedule.stages * stage_bytes(self.layouts), name="stages")

    @property
    def has_unawaited_loads(self) -> bool:
        """Whether threads load from a stage other than to make a wgmma's operand, which is waited for."""
        return self.recipe.schedule.core != "wgmma" or bool(self.left.scales or self.right.scales)

    @property
    def has_stacked_warpgroups(self) -> bool:
        """Whether several warpgroups lie down the tile, each multiplying its own rows."""
        return self.recipe.schedule.core == "wgmma" and self.recipe.schedule.warps[0] > 4

    def core(self, warp: Value, hopper: bool) -> Core:
        """The core that multiplies these stages' tiles, for warp `warp` of a team. Making it reads global memory."""
        self.scalars = [{name: formula(())[0] for name, formula in x.scalars} for x in (self.left, self.right)]
        schedule, left, right = self.recipe.schedule, self.left.routes[0].layout, self.right.routes[0].layout
        core = CORES[schedule.core](warp, schedule.warps, left, right, self.recipe.accumulator, schedule.swap, hopper)
        self.placement = core.placement
        return core

    def start(self, slot: Any) -> Value:
        address: Value = self.address + slot * stage_bytes(self.layouts)
        return address

    def _tiles(self, slot: Any) -> list[Tile]:
        start = self.start(slot).named("stage")
        return [Tile(layout, start + stage_bytes(self.layouts[:at])) for at, layout in enumerate(self.layouts)]

    def aimed(self, work: Work) -> Aimed:
        """For the specialised loop: all the routes at once, to a slot's number."""
        each = [route.aimed(source, self.recipe.schedule.cluster_blocks) for route, source in self._sources(work)]

        def load(slot: Any, k: Any, barrier: Value | None) -> None:
            for aimed, tile in zip(each, self._tiles(slot), strict=True):
                aimed.load(tile.address, k, barrier)

        return Aimed(sum(aimed.bytes for aimed in each), load)

    def load(self, slot: Any, work: Work, k: Any, group: Group) -> Callable[[], None]:
        """For the multistage loop: begin filling a slot, if the tile has such a step. Call the result to finish."""
        tiles, wanted = iter(self._tiles(slot)), k < work.k_range[1]
        loads = [(route, [next(tiles) for _ in route.layouts], x) for route, x in self._sources(work)]
        ahead = [load for load in loads if isinstance(load[0], Gathered) and load[0].ahead]
        rests = [route.begin(filled, source, k, group, wanted) for route, filled, source in ahead]
        with when(wanted):
            for route, filled, source in loads:
                if not (isinstance(route, Gathered) and route.ahead):
                    route.load(filled, source, k, group)

        def finish() -> None:
            for rest in rests:
                rest()

        return finish

    def _sources(self, work: Work) -> Iterator[tuple[Any, Source]]:
        lefts, end = len(self.left.routes) + len(self.left.coarse), work.k_range[1] if work.is_slice else None
        return ((route, Source(work.operands, work.origin[at >= lefts], end)) for at, route in enumerate(self.routes))

    def stage(self, slot: Any, work: Work, k: Value, release: Callable[[], None] = lambda: None) -> Stage:
        """A filled slot, as the operator sees it."""
        sides, schedule = [], self.recipe.schedule
        unstaged = (route.unstaged(source, k) for route, source in self._sources(work))
        tiles = iter(self._tiles(slot)) if schedule.stages else unstaged
        for side, factor in enumerate((self.left, self.right)):
            planes: dict[Any, Any] = {name: next(tiles) for name in factor.planes}
            coarse = [route.held(next(tiles), side, self.placement) for route in factor.coarse]
            if isinstance(route := factor.routes[0], Inlined | Unpacked):
                planes = {name: route.plane(tile, work, k, coarse) for name, tile in planes.items()}
            scales = {name: x.T if side else x for name, x in zip(factor.scales, coarse, strict=False)}
            sides.append(planes | scales | self.scalars[side])
        a, b = sides[:: -1 if schedule.swap else 1]
        return Stage(a, b, k, np.minimum(work.k_range[1] - k, schedule.tile[2]), work.round, release)
