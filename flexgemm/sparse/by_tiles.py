"""The tiled product, and the way into its format and out of it."""

import attrs

from ..backends import Target
from ..lang import ceil_div
from ..lang.dtypes import DType, f32, f64, i32, i64, u8, u16
from ..operators.termwise import Termwise
from .binding import Vector
from .kernels.conversion import IntoRows, IntoTiles, cut_tiles, place_rows, untile
from .kernels.grid import ROWS, find_tiles, number_tiles
from .kernels.matrices import SIDE, Csr, Tiles
from .kernels.prefix import STEP, stretches
from .kernels.team import BLOCK
from .kernels.tiles import Job, find_patterns, find_values
from .ledger import Ledger, index_type
from .workshop import Workshop

WARPS = BLOCK // 32
WARP_TILES, SM_WARPS = 4, 48  # of C, that a warp should take, once each SM has so many warps
SM_GUESS = 2**13  # tiles for each SM, past which a second try costs little beside the work
MAX_TILES = 2**31 - 2**16
TILE_COST = 2**18  # to the emulator, in a dense product's terms


class Cutting:
    """Making it counts the tiles of a matrix in canonical CSR."""

    def __init__(self, work: Workshop, x: Csr) -> None:
        self.x, self.blocks = x.holding(None), ceil_div(x.rows or 1, BLOCK)
        counts = work.empty(ceil_div(x.rows, SIDE), i32)
        work.run(cut_tiles, self.blocks, self.x, counts, None)
        self.pointers, reading = Ledger.taken(work).pointers(work, counts, i32)
        self.count = reading.totals[0]

    def tiles(self, work: Workshop, values: Vector | None) -> Tiles:
        x = self.x
        work.device.check_size(TILE_COST // 8 * self.count)
        dtype = None if values is None else values.dtype
        grid = Csr(self.pointers.length - 1, ceil_div(x.width, SIDE), self.count, self.pointers, None)
        tiles = _new_tiles(work, grid, x.entries, i32, dtype)
        work.run(cut_tiles, self.blocks, x.holding(values), None, tiles)
        return tiles


def _new_tiles(work: Workshop, grid: Csr, entries: int, index: DType, dtype: DType | None) -> Tiles:
    """The `grid` gets its columns, and its pointers if it has none."""
    count, rows = grid.entries, 0 if grid.pointers else grid.rows + 1
    pointers, grid.columns, *arrays = work.carved(
        (rows, i32), (count, i32), (count + 1, index), (SIDE * count, u16), (SIDE * count, u8), (entries, u8)
    )
    grid.pointers, (offsets, masks, starts, indices) = grid.pointers or pointers, arrays
    values = work.several((entries, dtype), purpose=f"{entries:,} entries")[0] if dtype is not None else None
    return Tiles(grid, offsets, masks, starts, indices, values)


class Placing:
    """Where the rows of some tiles go in CSR."""

    def __init__(
        self,
        work: Workshop,
        shape: tuple[int, int],
        grid: Csr,
        offsets: Vector,
        masks: Vector,
        entries: int,
        index: DType,
    ) -> None:
        self.entries, index = entries, index_type(entries, index)
        self.pointers, self.places = work.several((shape[0] + 1, index), (SIDE * grid.entries, index))
        self.pattern = Csr(*shape, min(entries, 2**31 - 1), self.pointers, None)
        work.run(place_rows, ceil_div(shape[0] or 1, BLOCK), grid, offsets, masks, self.pattern, self.places)

    def into(self, work: Workshop, dtype: DType) -> IntoRows:
        wanted = (self.entries, self.pointers.dtype), (self.entries, dtype)
        columns, values = work.several(*wanted, purpose=f"a result with {self.entries:,} entries")
        return IntoRows(attrs.evolve(self.pattern, columns=columns, values=values), self.places)

    def untiled(self, work: Workshop, x: Tiles) -> Csr:
        work.run(untile, ceil_div(x.grid.entries, WARPS), x, into := self.into(work, x.values.dtype))
        return into.c


def tensor_cores(arithmetic: Termwise, target: Target) -> str | None:
    """Their kind, if they can do this arithmetic and are fast in float64."""
    usable = arithmetic.is_sum and arithmetic.dtype in (f32, f64) and 4 * target.rates.dmma >= target.rates.single
    return None if not usable else "hopper" if target.has_tma else "ampere"


class TileProduct:
    """Making it takes the first two steps. The result is tiled, unless there is an `index` type for CSR."""

    grid: Csr

    def __init__(
        self, work: Workshop, a: Tiles, b: Tiles, mask: Tiles | None, shape: tuple[int, int], index: DType | None
    ) -> None:
        self.a, self.b, rows, width = a.holding(None), b.holding(None), a.grid.rows, b.grid.width
        work.device.check_size(TILE_COST * max(rows // ROWS, mask.grid.entries if mask else 0))
        # About as many bytes as the larger operand has.
        guess = max(x.grid.entries + x.indices.length // 8 for x in (a, b))
        room = mask.grid.entries if mask else min(guess, rows * width, SM_GUESS * work.device.target.sms)
        totals = self._outline(work, mask, room, min(room, 2 * (a.grid.entries + b.grid.entries)), index is None)
        work.device.check_size(TILE_COST * (count := room if mask else totals[0]))
        if count > MAX_TILES:
            raise MemoryError(f"the result would have {count:,} tiles, of over 50 bytes each; use method='rows'")
        if count > room:
            totals = self._outline(work, mask, count, count, index is None)
        self.grid.entries, (_, self.entries, self.count), self.placing = count, totals, None
        if index_type(self.entries, i32) != i32:
            self.offsets = Ledger.taken(work).pointers(work, self.counts.part(0, count), i64)[0]
        if index is not None:
            self.placing = Placing(work, shape, self.grid, self.offsets, self.masks, self.entries, index)

    def _outline(self, work: Workshop, mask: Tiles | None, room: int, likely: int, numbered: bool) -> tuple[int, ...]:
        """It counts the tiles that there may be and, if there is `room` for them, their entries and those with any."""
        a, b, ledger = self.a.grid, self.b.grid, Ledger.taken(work)
        lengths, pointers, columns, self.masks, self.counts, self.offsets, self.numbers = work.carved(
            (a.rows, i32),
            (a.rows + 1, i32),
            (room, i32),
            (SIDE * room, u16),
            (room, u16),
            (room + 1, i32),
            (room + 1, i32),
        )
        self.grid = grid = mask.grid if mask else Csr(a.rows, b.width, room, pointers, columns)
        if not mask:
            work.run(find_tiles, stretches(a.rows, ROWS), a, b, grid, lengths, ledger.tallies[0])
        work.run(find_patterns, *self._job(work, self.a, self.b, likely), mask.masks if mask else None)
        sums = ledger.tallies[1], self.offsets, ledger.tallies[2], self.numbers if numbered else None
        ledger.close(work, number_tiles, stretches(room, STEP), grid, self.counts, *sums)
        return ledger.read(work).totals

    def _job(self, work: Workshop, a: Tiles, b: Tiles, tiles: int) -> tuple[int, Job]:
        """And its blocks."""
        rows, each = self.grid.rows or 1, max(1, min(tiles // (SM_WARPS * work.device.target.sms), WARP_TILES))
        sharers = max(1, min(ceil_div(tiles, WARPS * each * rows), 2**10))
        return rows * sharers, Job(a, b, self.grid, sharers, self.masks, self.counts)

    def keep_pattern(self, work: Workshop) -> None:
        """It has it already."""

    def result(self, work: Workshop, left: Vector, right: Vector, arithmetic: Termwise, dtype: DType) -> Csr | Tiles:
        into = self.placing.into(work, dtype) if self.placing else self._into_tiles(work, dtype)
        job = self._job(work, self.a.holding(left), self.b.holding(right), self.grid.entries)
        work.run(find_values, *job, into, arithmetic, tensor_cores(arithmetic, work.device.target))
        return into.c

    def _into_tiles(self, work: Workshop, dtype: DType) -> IntoTiles:
        grid = Csr(self.grid.rows, self.grid.width, self.count, None, None)
        return IntoTiles(_new_tiles(work, grid, self.entries, self.offsets.dtype, dtype), self.offsets, self.numbers)
