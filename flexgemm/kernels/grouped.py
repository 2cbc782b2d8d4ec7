"""Products of any sizes in one launch. A block finds its tile in a table, and runs that product's own main loop."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import Value, block_count, block_index, loop, loop_while, variable, when
from ..lang.dtypes import i32, u64
from ..lang.shared import alternatives
from ..lang.tables import Column, Tabulated
from .counting import unravel
from .multistage import multistage
from .order import Reach, Skipping, Work
from .stages import Factor, Recipe
from .writer import Output

FIRST, BODY, ACROSS = (Column(offset, i32, i32) for offset in (0, 0, 4))
HEADER = 8  # bytes of a row: its body's number, and its tiles along N


@attrs.frozen
class Body:
    """The main loop for one kind of product and one shape of tile."""

    recipe: Recipe
    a: Factor
    b: Factor
    d: Output
    sizes: tuple[Any, Any, Any]
    reaches: tuple[Reach | None, ...]
    retry: "Body | None"  # if a sum is not finite, the block runs this instead of the epilogue

    def run(self, down: Value, across: Value) -> None:
        (m, n, k), tile, failed = self.sizes, self.recipe.schedule.tile, variable(False, name="failed")
        order: Any = _Lone(
            Work((), ((down * tile[0]).named("row"), (across * tile[1]).named("column")), (m, n), (0, k))
        )
        order = Skipping(order, self.reaches) if any(self.reaches) else order
        for retry in alternatives([None, self.retry] if self.retry else [None]):
            if retry:
                with when(failed):
                    retry.run(down, across)
            else:
                multistage(
                    self.recipe, order, self.a, self.b, attrs.evolve(self.d, alarm=failed if self.retry else None)
                )


@attrs.frozen
class _Lone:
    work: Work

    def works(self) -> Iterator[Work]:
        yield self.work


@attrs.frozen
class Dealing:
    """Tiles are numbered from the longest to the shortest. The first have a block each; the rest go to and fro.

    blocks   a  b  c  d  e
    tiles    0  1  2  3  4      2 are alone, and there are 3 turns
                   7  6  5
                   8  9
    """

    tiles: Any
    alone: Any
    turns: Any

    def numbers(self) -> Iterator[Value]:
        block, sharers = block_index(), block_count() - self.alone
        for turn in loop(0, np.where(block < self.alone, 1, self.turns), name="turn"):
            number = np.where(turn % 2 == 0, block, block_count() - 1 - block + self.alone) + turn * sharers
            with when(number < self.tiles):
                yield number.named("tile")


@attrs.frozen
class Products:
    """The table has each product's first tile, and then from byte `start` on, each one's row."""

    table: Any
    count: Any
    start: Any
    pitch: Any

    def find(self, tile: Value) -> tuple[Value, Value]:
        """The address of the row that has this tile, and the tile's place in that product."""

        def first(product: Any) -> Value:
            return FIRST.read(self.table + (4 * product).astype(u64))

        low, high = variable(0, name="low"), variable(self.count, name="high")
        for _ in loop_while(lambda: high - low > 1):
            middle = (low + high) // 2
            reached = first(middle) <= tile
            low[...], high[...] = np.where(reached, middle, low), np.where(reached, high, middle)
        return self.table + (self.start + low * self.pitch).astype(u64), tile - first(low)


def grouped(bodies: Sequence[Tabulated], dealing: Dealing | None, products: Products) -> None:
    """With no `dealing`, each block has one tile."""
    for tile in dealing.numbers() if dealing else [block_index()]:
        row, place = products.find(tile)
        which, position = BODY.read(row), unravel(place, (None, ACROSS.read(row)))
        for number, body in alternatives(enumerate(bodies)):
            with when(len(bodies) == 1 or which == number):
                body.filled(row).run(*position)
