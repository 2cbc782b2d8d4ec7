"""An epilogue's M x N operand, brought through the specialised loop's ring after a tile's last stage.

Read straight from global memory, in the accumulator's arrangement, it would keep the tensor cores waiting.
"""

import math
from collections.abc import Callable

import attrs

from ..lang import Tile, Value
from ..lang.fragment import Patch
from .order import Work
from .ring import Cursor
from .routes_in import Source, TmaIn
from .stages import Stages


@attrs.frozen
class Staged:
    node: int  # the epilogue's read
    route: TmaIn  # for the tile's rows, and as many of its columns as a slot holds
    slots: int

    def load(self, stages: Stages, cursor: Cursor, work: Work) -> None:
        size, load = self.route.aimed(Source(work.problem, work.origin[0]), 1)
        for part in range(self.slots):
            load(stages.start(cursor.slot), work.origin[1] + part * self.route.layout.shape[1], cursor.claim(size))
            cursor.advance()

    def wait(self, stages: Stages, cursor: Cursor) -> Callable[[Patch], Value]:
        """Gives a function that reads this thread's part of a patch, until `release`."""
        layout, first = self.route.layout, cursor.slot.copy()
        for _ in range(self.slots):
            cursor.wait()
            cursor.advance()

        def read(patch: Patch) -> Value:
            (row, column), (i, j) = patch.origin, patch.arrangement.coordinates(patch.shape)
            tile = Tile(layout, stages.start((first + column // layout.shape[1]) % cursor.ring.slots))
            run = math.gcd(patch.arrangement.columns.run, 16 // tile.dtype.itemsize) if layout.inner else 1
            return tile.read(row + i, column % layout.shape[1] + j[::run], run).reshape(i.shape[0], -1)

        return read

    def release(self, cursor: Cursor) -> None:
        for behind in range(self.slots, 0, -1):
            cursor.release(behind)
