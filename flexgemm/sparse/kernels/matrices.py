"""Sparse matrices as kernels get them. An array is a `Vector` on the host, and a `Pointer` in a kernel."""

from typing import Any

import attrs
import numpy as np

from ...lang import Value
from ...lang.dtypes import DType, i32, is_complex
from ...lang.value import pair
from ...operators.termwise import Parts, Termwise

END = 2**31 - 1  # a column past every other
SIDE = 16  # of a tile


@attrs.define(eq=False)
class Csr:
    rows: Any
    width: Any
    entries: Any  # that its arrays have room for
    pointers: Any
    columns: Any
    values: Any = None

    def span(self, row: Any, wanted: Any = True) -> tuple[Value, Value]:
        """Where a row's entries start and stop."""
        start, stop = (self.pointers.get(row + at, wanted).astype(i32) for at in (0, 1))
        return start, stop

    def column(self, entry: Any, wanted: Any = True) -> Any:
        """`END` where it is not wanted."""
        column = self.columns.get(entry, wanted).astype(i32)
        return column if wanted is True else np.where(wanted, column, END)

    def find(self, start: Any, stop: Any, column: Any) -> tuple[Value, Any]:
        """Where a column is or would be among a row's entries, and whether it is."""
        entry = self.columns.search(start, stop, column)
        return entry, self.column(entry, entry < stop) == column

    def holding(self, values: Any) -> "Csr":
        return Csr(self.rows, self.width, self.entries, self.pointers, self.columns, values)


@attrs.define(eq=False)
class Tiles:
    """Only tiles that have entries are kept. Each one's entries lie together, row by row."""

    grid: Csr  # the pattern of the tiles
    offsets: Any  # of each tile's first entry, and then of the end
    masks: Any  # for each tile, 16 bits for each of its rows, with column 0 in the lowest
    starts: Any  # and a byte: how many of its entries come before that row
    indices: Any  # for each entry, a byte: 16 times its row in the tile, plus its column
    values: Any

    def holding(self, values: Any) -> "Tiles":
        return Tiles(self.grid, self.offsets, self.masks, self.starts, self.indices, values)


def parts(x: Value | None) -> Parts:
    return () if x is None else (x.real, x.imag) if is_complex(x.dtype) else (x,)


def whole(x: Parts, dtype: DType) -> Value:
    return pair(dtype, *x) if len(x) > 1 else x[0].astype(dtype)


def finished(arithmetic: Termwise, total: Parts, dtype: DType) -> Value:
    """A sum, as an element of the result."""
    stored = [arithmetic.finished(x) for x in total]
    return pair(dtype, stored[0], (*stored, 0)[1]) if is_complex(dtype) else stored[0]
