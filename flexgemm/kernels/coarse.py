"""Values that are constant over runs of K, such as scales. They come with each stage, as thin tiles."""

import math
from typing import Any

import attrs

from ..lang import Tile, TileLayout, Value, arange
from ..lang.fragment import Placement
from .group import Group
from .routes_in import Aimed, Gathered, RouteIn, TmaIn


@attrs.frozen
class Through:
    """A route that is another route, seen differently."""

    route: RouteIn

    @property
    def layout(self) -> TileLayout:
        return self.route.layout

    def prefetch(self) -> None:
        assert isinstance(self.route, TmaIn)
        self.route.prefetch()

    def aimed(self, problem: tuple[Any, ...], row: Any, cluster: int) -> Aimed:
        assert isinstance(self.route, TmaIn)
        size, load = self.route.aimed(problem, row, cluster)
        return Aimed(size, lambda address, k, barrier: load(address, k // self.run, barrier))

    def load(self, tile: Tile, problem: tuple[Any, ...], row: Any, k: Any, group: Group) -> None:
        assert not isinstance(self.route, TmaIn)
        self.route.load(tile, problem, row, k // self.run, group)

    def unstaged(self, problem: tuple[Any, ...], row: Any, k: Any) -> Tile:
        assert isinstance(self.route, Gathered)
        return self.route.unstaged(problem, row, k // self.run)

    @property
    def run(self) -> int:
        """The values of k that one element of the tile stands for."""
        return 1


@attrs.frozen
class Coarse(Through):
    block: int
    alike: int  # the length of the runs of rows that are equal

    @property
    def run(self) -> int:
        return self.block

    def held(self, tile: Tile, side: int, placement: Placement) -> Value:
        """For each of this thread's rows (`side` 0) or columns (1), the values along the stage."""
        positions, spread = placement.coordinates()[side].reshape(-1), placement.arrangement.columns
        alike = math.gcd(self.alike, placement.shape[1]) if side else 1
        step = 1 if alike % (spread.lanes * spread.run) else alike // spread.lanes
        return tile[positions[::step, None], arange(self.layout.shape[1])][arange(positions.size) // step]
