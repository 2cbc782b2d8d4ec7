"""From CSR to tiles and back. Half a warp takes a row of tiles, with a lane to each of its 16 rows."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, lane_index, loop_while, shuffle, variable, when
from ...lang.dtypes import i32, i64, u32
from ...lang.isa.bits import count_bits, one_bit
from ...lang.isa.threads import WARP, ballot
from ...lang.monoids import across, along
from .matrices import END, SIDE, Csr, Tiles
from .team import BLOCK, item, running_sum

AHEAD = 4  # loads that a lane has in flight


def line(tile: Any, row: Any) -> Any:
    """Where a tile's row has its mask and its start."""
    return tile.astype(i64) * SIDE + row


def cut_tiles(x: Csr, counts: Pointer | None, tiles: Tiles | None) -> None:
    """It counts each row's tiles or, once there is room for them, fills them in. Their entries keep the same range."""
    row, lane = item(), lane_index()
    start, stop = (x.pointers[np.minimum(row + at, x.rows)].astype(i32) for at in (0, 1))
    cursor, head = variable(start, name="cursor"), variable(x.column(start, start < stop), name="head")
    is_first = (row % SIDE == 0) & (row < x.rows)
    tile = variable(tiles.grid.pointers.get(row // SIDE, row // SIDE < tiles.grid.rows) if tiles else 0, name="tile")
    offset = variable(shuffle(start, lane & SIDE), name="offset")
    for _ in loop_while(lambda: ballot(head < END) != 0):
        least, first, mask = across(SIDE - 1)(np.minimum, head), cursor.copy(), variable(0, u32, name="mask")
        limit = np.where(least < END, (least | SIDE - 1) + 1, 0)
        for _ in loop_while(lambda: head < limit):
            columns = x.column(cursor + arange(AHEAD + 1), cursor + arange(AHEAD + 1) < stop)
            mask |= along(0)(np.bitwise_or, one_bit(columns[:AHEAD] - (limit - SIDE)))[0] & 0xFFFF
            cursor += along(0)(np.add, (columns[:AHEAD] < limit).astype(i32))[0]
            beyond = along(0)(np.minimum, np.where(columns < limit, END, columns))[0]
            head[...] = np.where(columns[AHEAD] < limit, columns[AHEAD], beyond)
        if tiles:
            end = running_sum(count := cursor - first, SIDE)
            total = shuffle(end, lane | SIDE - 1)
            with when(least < END):
                tiles.masks[line(tile, row % SIDE)], tiles.starts[line(tile, row % SIDE)] = mask, end - count
                tiles.grid.columns.put(tile, least // SIDE, is_first)
                tiles.offsets.put(tile + 1, offset + total, is_first)
                for base in lang.loop(0, count, AHEAD, name="base"):
                    wanted, target = (at := base + arange(AHEAD)) < count, offset + end - count + at
                    columns, values = x.columns.get(first + at, wanted), x.values and x.values.get(first + at, wanted)
                    tiles.indices.put(target, row % SIDE * SIDE + columns % SIDE, wanted)
                    if x.values:
                        tiles.values.put(target, values, wanted)
            offset += total
        tile += least < END
    if tiles:
        tiles.offsets.put(0, 0, row == 0)
    elif counts:
        counts.put(row // SIDE, tile, is_first)


def place_rows(grid: Csr, offsets: Pointer, masks: Pointer, c: Csr, places: Pointer) -> None:
    """The pointers of the same matrix in CSR; and for each row of each tile, its place there."""
    row, count = item(), variable(0, c.pointers.dtype, name="count")
    start, stop = grid.span(row // SIDE, row // SIDE < grid.rows)

    def lengths() -> Any:
        for first in lang.loop(start, stop, 2 * AHEAD, name="first"):
            wanted, lines = (tiles := first + arange(2 * AHEAD)) < stop, line(tiles, row % SIDE)
            yield lines, wanted, count_bits(masks.get(lines, wanted))

    for _, _, each in lengths():
        count += along(0)(np.add, each)[0]
    end = offsets[start].astype(count.dtype) + running_sum(count.copy(), SIDE)
    c.pointers.put(row + 1, end, row < c.rows)
    c.pointers.put(0, 0, row == 0)
    place = variable(end - count, name="place")
    for lines, wanted, each in lengths():
        for at in range(2 * AHEAD):
            places.put(lines[at], place, wanted[at])
            place += each[at]


@attrs.define(eq=False)
class Piece:
    """A tile of a result, in a warp. Lanes 2r and 2r + 1 have the `mask` and the `start` of its row r."""

    tile: Value
    column: Value
    count: Value
    mask: Value
    start: Value
    entry: Callable[[Value, Any], tuple[Value, Value]]  # the index and the value of one, if it is wanted

    def entries(self) -> Any:
        for first in lang.loop(0, self.count, WARP, name="first"):
            wanted = (at := first + lane_index()) < self.count
            yield at, wanted, *self.entry(at, wanted)


@attrs.define(eq=False)
class IntoRows:
    c: Csr
    places: Any

    def begin(self, grid: Csr) -> None:
        """Its pointers are there already."""

    def store(self, piece: Piece) -> None:
        origin = self.places[line(piece.tile, lane_index() // 2)] - piece.start
        for at, wanted, index, value in piece.entries():
            target = shuffle(origin, index.astype(i32) // SIDE * 2) + at
            self.c.columns.put(target, piece.column * SIDE + index % SIDE, wanted)
            self.c.values.put(target, value, wanted)


@attrs.define(eq=False)
class IntoTiles:
    """The pieces are numbered with the empty ones, which are left out here."""

    c: Tiles
    offsets: Any
    numbers: Any

    def begin(self, grid: Csr) -> None:
        for row in lang.loop(item(), grid.rows + 1, lang.block_count() * BLOCK, name="row"):
            self.c.grid.pointers[row] = self.numbers[grid.pointers[row]]
            self.c.offsets.put(0, 0, row == 0)

    def store(self, piece: Piece) -> None:
        c, lane, offset, number = self.c, lane_index(), self.offsets[piece.tile], self.numbers[piece.tile]
        with when(lane % 2 == 0):
            c.masks[line(number, lane // 2)], c.starts[line(number, lane // 2)] = piece.mask, piece.start
        with when(lane == 0):
            c.grid.columns[number], c.offsets[number + 1] = piece.column, offset + piece.count
        for at, wanted, index, value in piece.entries():
            c.indices.put(offset + at, index, wanted)
            c.values.put(offset + at, value, wanted)


def untile(x: Tiles, into: IntoRows) -> None:
    """A warp to each tile."""
    lang.configure(threads=BLOCK)
    with when((tile := lang.block_index() * (BLOCK // WARP) + lang.warp_index()) < x.grid.entries):
        (start, stop), mine = x.offsets[tile + arange(2)], line(tile, lane_index() // 2)

        def entry(at: Value, wanted: Any) -> tuple[Value, Value]:
            return x.indices.get(start + at, wanted), x.values.get(start + at, wanted)

        count = (stop - start).astype(i32)
        into.store(Piece(tile, x.grid.column(tile), count, x.masks[mine], x.starts[mine].astype(i32), entry))
