"""The second and third steps of TileSpGEMM (Niu and others, 2022): each tile's pattern, and then its values.

A warp takes a tile of C. Lanes 2r and 2r + 1 have the left and the right half of its row r.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from ... import lang
from ...lang import Pointer, Value, arange, lane_index, shuffle, stack, variable, when
from ...lang.dtypes import f64, i32, u8, u16, u32
from ...lang.isa.bits import bits_below, count_bits, one_bit
from ...lang.isa.matrix import double_mma
from ...lang.isa.threads import WARP, ballot, warp_reduction
from ...lang.monoids import along
from ...operators.termwise import Termwise
from .conversion import IntoRows, IntoTiles, Piece, line
from .matrices import SIDE, Csr, Tiles, finished, parts, whole
from .team import BLOCK, Team, each_lane, running_sum

HALF = SIDE // 2
RESIDENT = 6
DENSE = 8  # entries of a tile of C, from which the tensor cores are faster


@attrs.define(eq=False)
class Job:
    a: Tiles
    b: Tiles
    grid: Csr  # C's tiles, some of which may turn out empty
    sharers: Any  # blocks for each row of them
    masks: Any
    counts: Any

    def tiles(self, resident: int) -> Iterator[tuple[Value, Value, Value]]:
        """A kernel loop over this warp's tiles: each one's number, row and column."""
        lang.configure(threads=BLOCK, resident=resident)
        row = (lang.block_index().view(u32) // self.sharers.view(u32)).view(i32)
        first = (lang.block_index() - row * self.sharers) * (BLOCK // WARP) + lang.warp_index()
        start, stop = self.grid.span(row, (row < self.grid.rows) & (self.grid.pointers[self.grid.rows] > 0))
        for tile in lang.loop(start + first, stop, self.sharers * (BLOCK // WARP), name="tile"):
            yield tile, row, self.grid.column(tile)

    def pairs(self, row: Value, column: Value) -> Iterator[tuple[Value, Value]]:
        """A kernel loop over the tiles of A and B that meet there. Each lane looks for the match of one of A's."""
        start, stop = self.a.grid.span(row)
        for first in lang.loop(start, stop, WARP, name="first"):
            wanted = first + lane_index() < stop
            k = self.a.grid.columns.get(first + lane_index(), wanted)
            match, found = self.b.grid.find(*self.b.grid.span(k, wanted), column)
            for lane in each_lane(found):
                yield first + lane, shuffle(match, lane)


def find_patterns(job: Job, allowed: Pointer | None) -> None:
    """A row of C's tile is the union of the rows of B's that the same row of A's has, if it is `allowed`."""
    lane = lane_index()
    for tile, row, column in job.tiles(12):
        found = variable(0, u32, name="found")
        for left, right in job.pairs(row, column):
            picks = job.a.masks.view(u8)[line(left, 0) * 2 + lane].astype(u32)
            rows = job.b.masks.read(2 * right.astype("i8") + lane % 2, HALF).astype(u32)
            found |= along(0)(np.bitwise_or, np.where(picks & one_bit(arange(HALF)) != 0, rows, 0))[0]
        found |= shuffle(found, lane ^ 1)
        if allowed:
            found &= allowed[line(tile, lane // 2)]
        job.masks.put(line(tile, lane // 2), found, lane % 2 == 0)
        count = warp_reduction("add")(count_bits(found)) // 2
        job.counts.put(tile, count, lane == 0)


def find_values(job: Job, into: IntoRows | IntoTiles, arithmetic: Termwise, tensor_cores: str | None) -> None:
    """The tensor cores also multiply absent entries, as zeros. So a sum that is not finite is done again."""
    warp, lane = Team(WARP, BLOCK // WARP), lane_index()
    cells, indices = warp.shared(SIDE**2, arithmetic.dtype, "cells"), warp.shared(SIDE**2, u8, "indices")
    into.begin(job.grid)
    for tile, row, column in job.tiles(RESIDENT if tensor_cores != "ampere" else 5):
        mask, count = job.masks[line(tile, lane // 2)].astype(u32), job.counts[tile].astype(i32)
        with when(count > 0):
            own = mask >> (lane % 2 * HALF).view(u32) & 0xFF
            first = running_sum(count_bits(own)) - count_bits(own)
            start, places = shuffle(first, lane & ~1), first + count_bits(bits_below(own, arange(HALF)))
            has = own & one_bit(arange(HALF)) != 0
            indices.put(places, lane * HALF + arange(HALF), has)
            pending = variable(True, name="pending")
            if tensor_cores:
                with when(count >= DENSE):
                    sums = _dense_sums(job, row, column, hopper=tensor_cores == "hopper")
                    pending[...] = ballot(~np.isfinite(along(0)(np.add, sums.reshape(-1))[0])) != 0
                    _spread(sums, cells, mask, start)
            with when(pending):
                warp.sync()
                cells.put(places, whole(arithmetic.zero, cells.dtype), has)
                _sparse_sums(job, row, column, cells + start, mask, arithmetic)
            warp.sync()

            def entry(at: Value, wanted: Any) -> tuple[Value, Value]:
                return indices.get(at, wanted), finished(arithmetic, parts(cells.get(at, wanted)), into.c.values.dtype)

            into.store(Piece(tile, column, count, mask, start, entry))
            warp.sync()


def _sparse_sums(job: Job, row: Value, column: Value, cells: Pointer, mask: Value, arithmetic: Termwise) -> None:
    """The sparse accumulator has a cell for each entry, found by counting bits. Each lane has its own."""
    a, b, lane = job.a, job.b, lane_index()
    for left, right in job.pairs(row, column):
        first, base = a.offsets[left] + a.starts[line(left, lane // 2)], b.offsets[right]
        for mine in lang.loop(first, first + count_bits(a.masks[line(left, lane // 2)]), name="mine"):
            k, x = line(right, a.indices[mine] % SIDE), arithmetic.widened(parts(a.values[mine]))
            bits, start = b.masks[k].astype(u32), base + b.starts[k]
            low, high = (start + count_bits(bits_below(bits, (lane % 2 + at) * HALF)) for at in (0, 1))
            for theirs in lang.loop(low, high, name="theirs"):
                j, y = b.indices[theirs].astype(i32) % SIDE, arithmetic.widened(parts(b.values[theirs]))
                with when(mask & one_bit(j) != 0):
                    cell = count_bits(bits_below(mask, j))
                    cells[cell] = whole(arithmetic.added(parts(cells[cell]), x, y), cells.dtype)


def _block(x: Tiles, tile: Value, rows: tuple[Any, int], columns: tuple[Any, int]) -> Value:
    """Part of a tile, dense and in float64. Each axis is given by the number of a run, and the runs' length."""
    (down, height), (along_, width) = rows, columns
    number = tile.astype("i8") * (SIDE // height) + down
    masks = x.masks.view(u16).read(number, height).astype(u32)
    places = [x.offsets[tile] + x.starts.read(number, height) + count_bits(bits_below(masks, along_ * width))]
    present = masks >> (along_ * width).view(u32) & one_bit(arange(width))[:, None] != 0
    for at in range(width - 1):
        places.append(places[-1] + present[at])
    values: Value = x.values.get(stack(places), present)
    return values.astype(f64).T


def _dense_sums(job: Job, row: Value, column: Value, *, hopper: bool) -> Value:
    """The dense accumulator, for the tensor cores: rows 2g and 2g + 1, columns 4q to 4q + 3, in lane 4g + q.

    The instruction does not mind which rows, columns and k are which, so each lane's are chosen to be neighbours.
    """
    group, quarter = lane_index() // 4, lane_index() % 4
    sums = variable(0, f64, shape=(2, 2, 2), name="sums")  # by instruction, row, and column of the instruction
    for left, right in job.pairs(row, column):
        a, b = _block(job.a, left, (group, 2), (quarter, 4)), _block(job.b, right, (quarter, 4), (group, 2))
        for k in (0, 2):
            double_mma(hopper)(sums.reshape(2, 4), a[:, k : k + 2].T.reshape(4), b[k : k + 2].T)
    return sums.transpose(1, 2, 0).reshape(2, 4)


def _spread(sums: Value, cells: Pointer, mask: Value, start: Value) -> None:
    """From the dense accumulator to the sparse one."""
    owners, columns = lane_index() // 4 * 4 + 2 * arange(2)[:, None], lane_index() % 4 * 4 + arange(4)
    packed = shuffle((start << SIDE | mask.view(i32)).broadcast_to((2, 1)), owners)
    bits = packed.view(u32)
    cells.put((packed >> SIDE) + count_bits(bits_below(bits, columns)), sums, bits & one_bit(columns) != 0)
