"""Values that are constant over runs of K, such as scales. They come with each stage, as thin tiles."""

import math

import attrs

from ..lang import Tile, Value, arange
from ..lang.fragment import Placement
from .routes_in import Through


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
