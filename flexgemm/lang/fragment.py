"""Which elements of a matrix each lane of a warp holds.

A lane always holds the crossings of some rows with some columns, so its share is a small matrix of its own, and
NumPy's broadcasting applies to it: a row of biases is a value of shape (columns,).
"""

import math
from typing import Any

import attrs

from .isa.matrix import store_matrices
from .isa.threads import lane_index
from .shared import Tile
from .value import Value, arange

STRIP = 16  # rows in a patch


@attrs.frozen
class Spread:
    """An axis dealt out to `lanes` lanes in runs. For 4 lanes and runs of 2:  0 0 1 1 2 2 3 3 0 0 1 1 ..."""

    lanes: int
    run: int

    def positions(self, lane: Value, extent: int) -> Value:
        held = arange(extent // self.lanes)
        positions: Value = lane * self.run + (held // self.run * self.lanes * self.run + held % self.run)
        return positions


@attrs.frozen
class Arrangement:
    rows: Spread
    columns: Spread

    def coordinates(self, shape: tuple[int, int]) -> tuple[Value, Value]:
        """This lane's rows, as a column, and its columns, in a warp's matrix of `shape`."""
        lane = lane_index()
        rows = self.rows.positions(lane // self.columns.lanes, shape[0])
        return rows[:, None], self.columns.positions(lane % self.columns.lanes, shape[1])


TENSOR_CORE = Arrangement(Spread(8, 1), Spread(4, 2))  # drawn in `isa.matrix`


@attrs.frozen(eq=False)
class Patch:
    """A rectangle of the block's tile that one warp holds: the unit in which results leave."""

    arrangement: Arrangement
    origin: tuple[Any, Any]
    shape: tuple[int, int]

    def store(self, tile: Tile, values: Value, *, stmatrix: bool) -> None:
        """Write the patch's values to a tile of the same shape."""
        if stmatrix and self.arrangement == TENSOR_CORE and tile.dtype.itemsize == 2:
            words = values.view("u4").reshape(2, -1, 2).transpose(1, 2, 0).reshape(-1, 4)
            store_matrices(not tile.layout.inner)(tile.matrix_rows(0, arange(0, self.shape[1], 16)), words)
            return
        i, j = self.arrangement.coordinates(self.shape)
        run = math.gcd(self.arrangement.columns.run, 16 // tile.dtype.itemsize) if tile.layout.inner else 1
        tile.write(i, j[::run], values.reshape(values.shape[0], -1, run))


@attrs.frozen(eq=False)
class Placement:
    """A warp's share of the block's tile: strips of 16 rows, `pitch` rows apart, from `origin` on."""

    arrangement: Arrangement
    origin: tuple[Any, Any]
    shape: tuple[int, int]
    pitch: int = STRIP

    @property
    def held(self) -> tuple[int, int]:
        """The shape of one lane's share."""
        return self.shape[0] // self.arrangement.rows.lanes, self.shape[1] // self.arrangement.columns.lanes

    def coordinates(self) -> tuple[Value, Value]:
        """This lane's rows of the block's tile, as a column, and its columns."""
        rows, columns = self.arrangement.coordinates((STRIP, self.shape[1]))
        strips = rows + arange(self.shape[0] // STRIP)[:, None, None] * self.pitch
        return self.origin[0] + strips.reshape(-1, 1), self.origin[1] + columns

    def count(self, width: int) -> int:
        """How many patches of this width it has. They are numbered along the strips."""
        return self.shape[0] // STRIP * (self.shape[1] // width)

    def patch(self, number: Any, width: int) -> Patch:
        strip, step = number // (self.shape[1] // width), number % (self.shape[1] // width)
        return Patch(
            self.arrangement, (self.origin[0] + strip * self.pitch, self.origin[1] + step * width), (STRIP, width)
        )

    def part(self, number: int, width: int) -> tuple[slice, slice]:
        """Where a patch is in each lane's share."""
        strip, step = divmod(number, self.shape[1] // width)
        rows, columns = STRIP // self.arrangement.rows.lanes, width // self.arrangement.columns.lanes
        return slice(strip * rows, (strip + 1) * rows), slice(step * columns, (step + 1) * columns)
