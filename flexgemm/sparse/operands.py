"""A sparse operand, on its way from how it was stored to the form that a product needs."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from ..interop.sparse import Stored, sparse_kind
from ..lang import ceil_div, dtypes
from ..lang.dtypes import DType, f32, i32, i64
from ..memo import memoised
from ..operators import Product
from ..operators.termwise import Termwise
from ..planning.forms import MAX_EXTENT
from .binding import Vector
from .by_rows import Analysis, RowProduct
from .by_tiles import Cutting, Placing
from .kernels.coordinates import count_entries, count_up, deal_entries, expand, take
from .kernels.matrices import Csr, Tiles
from .kernels.survey import ROUNDS
from .kernels.team import BLOCK
from .ledger import AXES, Ledger
from .workshop import Workshop

_TRANSPOSES = {"csr": "csc", "csc": "csr", "coo": "coo"}


@attrs.define(eq=False)
class Source:
    """A matrix on a device, as it was given. Nothing is known yet of its indices."""

    name: str
    format: str  # "csr", "csc", "coo" or "tiled"
    shape: tuple[int, int]
    indices: tuple[Vector, ...]
    values: Vector
    index: DType  # that a result should have
    axes: tuple[str, str] = AXES  # as its owner calls them
    converted_from: str | None = None  # see `Stored`

    @classmethod
    def of(cls, work: Workshop, stored: Stored, shape: tuple[int, int], name: str) -> "Source":
        first, second, values = (work.vector(x, name) for x in (*stored.indices, stored.values))
        if first.dtype not in (i32, i64) or second.dtype not in (i32, i64):
            raise TypeError(f"{name} must have int32 or int64 indices, not {first.dtype} and {second.dtype}")
        wanted = values.length if stored.format == "coo" else shape[stored.format == "csc"] + 1
        if (first.length, second.length) != (wanted, values.length):
            raise ValueError(
                f"{name} has index arrays of lengths {first.length} and {second.length}, but {stored.format.upper()} "
                f"of shape {shape} with {values.length} values needs {wanted} and {values.length}"
            )
        return cls(
            name, stored.format, shape, (first, second), values, first.dtype, converted_from=stored.converted_from
        )

    def transposed(self) -> "Source":
        indices = self.indices[:: -1 if self.format == "coo" else 1]
        return attrs.evolve(
            self, format=_TRANSPOSES[self.format], shape=self.shape[::-1], indices=indices, axes=self.axes[::-1]
        )

    def __attrs_post_init__(self) -> None:
        if max(*self.shape, self.values.length) > MAX_EXTENT:
            raise ValueError(
                f"{self.name} has shape {self.shape} and {self.values.length:,} entries, "
                f"but an operand can have at most {MAX_EXTENT:,} rows, columns and entries"
            )


def stored_parts(x: Any, name: str, takes_vector: bool) -> Stored:
    if (kind := sparse_kind(x)) is None:
        raise TypeError(f"{name} must be a sparse matrix of SciPy, CuPy or PyTorch, not {type(x).__name__}")
    if x.ndim not in (kind.ranks if takes_vector else (2,)):
        raise ValueError(f"{name} must be a matrix, not a sparse array of shape {tuple(x.shape)}")
    return kind.stored(x, name)


@memoised
def _adding_up(dtype: DType) -> Termwise:
    types = Product().types(part := dtypes.part(dtype), part)
    total = dtypes.like(dtype, f32 if part in dtypes.NARROW_FLOATS else types.accumulator)
    return Termwise(Product(), None, attrs.evolve(types, result=part), total)


class Operand:
    """`matrix` has its latest form. `steps` take other values of its source the same way."""

    def __init__(self, work: Workshop, source: Source, deterministic: bool, *, values: bool = True) -> None:
        self.name, self.shape, self.deterministic = source.name, source.shape, deterministic
        self.axes = source.axes
        self.steps: list[Callable[[Workshop, Vector], Vector]] = []
        self.is_checked, entries = source.format != "csr", source.values.length
        given = source.values if values else None
        first, second = source.indices[:2]
        self.matrix: Any
        if source.format == "csr":
            self.matrix = Csr(*self.shape, entries, first, second, given)
        elif source.format == "tiled":
            pointers, columns, offsets, masks, starts, indices = source.indices
            grid = Csr(pointers.length - 1, ceil_div(self.shape[1], 16), columns.length, pointers, columns)
            self.matrix = Tiles(grid, offsets, masks, starts, indices, source.values)
        elif source.format == "coo":
            self._gather(work, first, second, given)
        else:
            transpose, ledger = Csr(*self.shape[::-1], entries, first, second), Ledger.taken(work)
            ledger.survey(work, transpose, self.name, axes=self.axes[::-1])
            ledger.close(work)
            self.deterministic &= bool(ledger.read(work).unsorted)
            transpose.entries = self._used(work, transpose)
            work.run(
                expand, ceil_div(transpose.entries, BLOCK), transpose, columns := work.empty(transpose.entries, i32)
            )
            self._gather(work, transpose.columns.part(0, transpose.entries), columns, given)

    def _used(self, work: Workshop, x: Csr) -> int:
        return int(work.read(x.pointers.part(x.rows, 1))[0])

    def _numbers(self, work: Workshop, count: int) -> Vector:
        work.run(count_up, ceil_div(count + 1, BLOCK), numbers := work.empty(count + 1, i32), count + 1)
        return numbers

    def _gather(self, work: Workshop, rows: Vector, columns: Vector, values: Vector | None) -> None:
        """From a row and a column for each entry."""
        (height, _), entries = self.shape, rows.length
        work.device.check_size(2**10 * (entries + height))
        counts, blocks, ledger = work.cleared(work.empty(height, i32)), ceil_div(entries, BLOCK), Ledger.taken(work)
        findings = ledger.watching(Csr(0, height, entries, None, rows), self.name, self.axes[::-1])
        work.run(count_entries, blocks, rows, entries, height, counts, findings)
        pointers = ledger.pointers(work, counts, i32)[0]
        picks, numbers = Csr(height, entries, entries, pointers, work.empty(entries, i32)), self._numbers(work, entries)
        work.run(deal_entries, blocks, rows, counts, picks)
        if self.deterministic:  # in order, so that repeated entries are added in order
            identity = Csr(entries, entries, entries, numbers, numbers)
            picks = RowProduct(work, Analysis(work, picks, identity, None), i32).result(work)
        self._add_up(work, picks, numbers, columns, values)

    def sort(self, work: Workshop) -> None:
        """For CSR that is sound, but has unsorted or repeated columns."""
        x = self.matrix
        numbers = self._numbers(work, entries := self._used(work, x))
        self._add_up(work, Csr(x.rows, entries, entries, x.pointers, numbers), numbers, x.columns, x.values)

    def _add_up(self, work: Workshop, picks: Csr, numbers: Vector, columns: Vector, values: Vector | None) -> None:
        """Canonical CSR is a product: of a matrix that picks each row's entries, and one with a row for each entry."""
        singles = Csr(picks.entries, self.shape[1], picks.entries, numbers, columns)
        product = RowProduct(
            work, Analysis(work, picks, singles, None, (None, self.name, None), self.axes), i32, self.deterministic
        )

        def made(work: Workshop, values: Vector) -> Csr:
            return product.result(work, None, values, _adding_up(values.dtype), values.dtype)

        self.matrix, self.is_checked = made(work, values) if values else product.result(work), True
        self.steps.append(lambda work, values: made(work, values).values)

    def cut(self, work: Workshop, cutting: Cutting | None = None, *, is_kept: bool = False) -> Tiles:
        """As tiles, once it is canonical. If it `is_kept` for other values, so is the order that those go in."""
        if isinstance(x := self.matrix, Csr):
            counted = cutting or Cutting(work, x)
            self.matrix = counted.tiles(work, self._numbers(work, x.entries) if is_kept else x.values)
            if is_kept:
                self.steps.append(functools.partial(_reordered, self.matrix.values, self._used(work, x)))
        tiles: Tiles = self.matrix
        return tiles

    def uncut(self, work: Workshop) -> Csr:
        if isinstance(x := self.matrix, Tiles):
            placing = Placing(work, self.shape, x.grid, x.offsets, x.masks, x.values.length, i32)
            self.matrix = placing.untiled(work, x)
            self.steps.append(lambda work, values: placing.untiled(work, x.holding(values)).values)
        rows: Csr = self.matrix
        return rows


def _reordered(order: Vector, count: int, work: Workshop, values: Vector) -> Vector:
    work.run(take, ceil_div(count, ROUNDS * BLOCK), values, order, count, taken := work.empty(count, values.dtype))
    return taken


def make_canonical(work: Workshop, operands: list[Operand]) -> None:
    if unchecked := [x for x in operands if not x.is_checked]:
        work.device.check_size(2**10 * max(x.matrix.entries + x.matrix.rows for x in unchecked))
        ledger = Ledger.taken(work)
        for x in unchecked:
            ledger.survey(work, x.matrix, x.name, axes=x.axes)
        ledger.close(work)
        unsorted = ledger.read(work).unsorted
        for x in unchecked:
            if x.matrix in unsorted:
                x.sort(work)
            x.is_checked = True
