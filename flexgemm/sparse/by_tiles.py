"""The tiled product, and the way into its format and out of it."""

import attrs

from ..backends import Target
from ..lang import ceil_div
from ..lang.dtypes import DType, boolean, f32, f64, i32, u8, u16
from ..operators.termwise import Termwise
from .binding import Vector
from .by_rows import Analysis, RowProduct
from .kernels.conversion import IntoRows, IntoTiles, cut_tiles, place_rows, renumber, untile
from .kernels.matrices import SIDE, Csr, Tiles
from .kernels.team import BLOCK
from .kernels.tiles import Job, find_patterns, find_values
from .ledger import Ledger, index_type
from .workshop import Workshop

WARPS = BLOCK // 32
WARP_TILES = 4  # of C, that a warp should take
MAX_TILES = 2**31 - 2**16
TILE_COST = 2**18  # to the emulator, in a dense product's terms


class Cutting:
    """Making it counts the tiles of a matrix in canonical CSR."""

    def __init__(self, work: Workshop, x: Csr) -> None:
        self.x, self.blocks, ledger = x.holding(None), ceil_div(x.rows or 1, BLOCK), Ledger(work)
        counts = work.empty(ceil_div(x.rows, SIDE), i32)
        work.run(cut_tiles, self.blocks, self.x, counts, None)
        self.pointers = ledger.pointers(counts, 0, i32)
        self.count = ledger.read().totals[0]

    def tiles(self, work: Workshop, values: Vector | None) -> Tiles:
        x = self.x
        work.device.check_size(TILE_COST // 8 * self.count)
        tiles = _new_tiles(
            work,
            self.pointers,
            ceil_div(x.width, SIDE),
            self.count,
            x.entries,
            i32,
            None if values is None else values.dtype,
        )
        work.run(cut_tiles, self.blocks, x.holding(values), None, tiles)
        return tiles


def _new_tiles(
    work: Workshop, pointers: Vector, width: int, count: int, entries: int, index: DType, dtype: DType | None
) -> Tiles:
    columns, offsets, masks, starts, indices = work.carved(
        (count, i32), (count + 1, index), (SIDE * count, u16), (SIDE * count, u8), (entries, u8)
    )
    values = work.several((entries, dtype), purpose=f"{entries:,} entries")[0] if dtype is not None else None
    return Tiles(Csr(pointers.length - 1, width, count, pointers, columns), offsets, masks, starts, indices, values)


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

    def __init__(
        self, work: Workshop, a: Tiles, b: Tiles, mask: Tiles | None, shape: tuple[int, int], index: DType | None
    ) -> None:
        outline = RowProduct(work, Analysis(work, a.grid, b.grid, mask.grid if mask else None), i32)
        if outline.entries > MAX_TILES:
            raise MemoryError(
                f"the result would have {outline.entries:,} tiles, of over 50 bytes each; use method='rows'"
            )
        work.device.check_size(TILE_COST * outline.entries)
        grid, ledger = outline.result(work), Ledger(work)
        masks, counts, filled = work.carved((SIDE * grid.entries, u16), (grid.entries, u16), (grid.entries, boolean))
        sharers = max(1, min(ceil_div(grid.entries, WARPS * WARP_TILES * grid.rows or 1), 2**10))
        self.job, self.blocks = Job(a, b, grid, sharers, masks, counts), grid.rows * sharers if grid.entries else 0
        work.run(find_patterns, self.blocks, self.job, mask, filled if index is None else None)
        self.offsets, self.placing = ledger.pointers(counts, 0, i32), None
        self.numbers = ledger.pointers(filled, 1, i32) if index is None else None
        self.entries, self.count = ledger.read().totals[:2]
        if index_type(self.entries, i32) != i32:
            self.offsets = ledger.pointers(counts, 0, index_type(self.entries, i32))
        if index is not None:
            self.placing = Placing(work, shape, grid, self.offsets, masks, self.entries, index)

    def keep_pattern(self, work: Workshop) -> None:
        """It has it already."""

    def result(self, work: Workshop, left: Vector, right: Vector, arithmetic: Termwise, dtype: DType) -> Csr | Tiles:
        old, into = self.job, self.placing.into(work, dtype) if self.placing else self._into_tiles(work, dtype)
        job = attrs.evolve(old, a=attrs.evolve(old.a, values=left), b=attrs.evolve(old.b, values=right))
        work.run(find_values, self.blocks, job, into, arithmetic, tensor_cores(arithmetic, work.device.target))
        return into.c

    def _into_tiles(self, work: Workshop, dtype: DType) -> IntoTiles:
        grid = self.job.grid
        c = _new_tiles(
            work, work.empty(grid.rows + 1, i32), grid.width, self.count, self.entries, self.offsets.dtype, dtype
        )
        work.run(renumber, ceil_div(grid.rows + 1, BLOCK), grid, self.numbers, c)
        return IntoTiles(c, self.offsets, self.numbers)
