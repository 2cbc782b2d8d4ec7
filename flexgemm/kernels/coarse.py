"""Values that are constant over runs of K, such as scales. They come with each stage, as thin tiles."""

import math
from collections.abc import Sequence
from typing import Any

import attrs

from ..lang import Tile, TileLayout, Value, arange
from ..lang.fragment import Placement
from .group import Group
from .routes_in import Aimed, RouteIn, Source


@attrs.frozen
class Through(RouteIn):
    """A route that is another route, seen differently."""

    route: RouteIn

    @property
    def layout(self) -> TileLayout:  # type: ignore[override]
        return self.route.layout

    def prefetch(self) -> None:
        self.route.prefetch()

    def aimed(self, source: Source, cluster: int) -> Aimed:
        size, load = self.route.aimed(source, cluster)
        return Aimed(size, lambda address, k, barrier: load(address, k // self.run, barrier))

    def load(self, tiles: Sequence[Tile], source: Source, k: Any, group: Group) -> None:
        self.route.load(tiles, source, k // self.run, group)

    def unstaged(self, source: Source, k: Any) -> Tile:
        return self.route.unstaged(source, k // self.run)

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
