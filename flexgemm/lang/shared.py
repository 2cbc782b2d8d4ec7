"""Shared memory, and tiles in it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import attrs
import numpy as np

from . import builder
from .dtypes import DType, i32
from .isa import memory
from .isa.threads import lane_index
from .value import Value, arange, as_value

TILE_ALIGNMENT = 1024  # one period of the widest swizzle


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def round_up(a: Any, b: int) -> Any:
    return -(-a // b) * b


def allocate(size: int, alignment: int = TILE_ALIGNMENT, *, name: str = "shared") -> Value:
    """Reserve shared memory for the life of the block, and give its address."""
    kernel = builder.current().kernel
    offset = round_up(kernel.shared_bytes, alignment)
    kernel.shared_bytes = offset + size
    address: Value = memory.shared_base() + offset
    return address.named(name)


def alternatives(items: Iterable[Any]) -> Iterator[Any]:
    """Use it as a `for`, whose turns all allocate the same shared memory. A block must use one's at a time."""
    kernel = builder.current().kernel
    start = most = kernel.shared_bytes
    for item in items:
        kernel.shared_bytes = start
        yield item
        most = max(most, kernel.shared_bytes)
    kernel.shared_bytes = most


@attrs.frozen
class Swizzled:
    """Rows are cut into panels at most `width` bytes wide, in which each row's 16-byte chunks are shuffled.

    It is what TMA writes and wgmma reads. At the full width it has no bank conflicts, and TMA runs at its full rate.
    """

    width: int = attrs.field(default=128, validator=attrs.validators.in_((32, 64, 128)))
    padding: ClassVar[int] = 0

    def panel_width(self, row_bytes: int) -> int:
        """As wide as can be, even if that pads the last panel."""
        return next((width for width in (16, 32, 64) if row_bytes <= width < self.width), self.width)

    def moved(self, byte: Any, row: Any, width: int) -> Any:
        """`copies.swizzle`, arranged so that constant steps of 8 rows fold away."""
        return byte ^ row % 8 // (128 // width) * 16 if width > 16 else byte


@attrs.frozen
class Padded:
    """Whole rows, one after another, with `padding` unused bytes after each to move the next to other banks."""

    padding: int = attrs.field(default=16, validator=attrs.validators.in_(range(0, 129, 16)))

    def panel_width(self, row_bytes: int) -> int:
        return row_bytes

    def moved(self, byte: Any, row: Any, width: int) -> Any:
        return byte


@attrs.frozen
class TileLayout:
    """A matrix in shared memory. Axis `inner` is contiguous, and is cut into panels, which lie one after another:

    panel 0: | row 0 | row 1 | ... |   panel 1: | row 0 | row 1 | ... |
    """

    dtype: DType
    shape: tuple[int, int]
    inner: int
    form: Swizzled | Padded = Swizzled()

    @property
    def width(self) -> int:
        """Of a panel, in bytes."""
        return self.form.panel_width(self.shape[self.inner] * self.dtype.itemsize)

    @property
    def panel_shape(self) -> tuple[int, int]:
        """Elements along the inner axis, then along the outer."""
        return self.width // self.dtype.itemsize, self.shape[1 - self.inner]

    @property
    def panels(self) -> int:
        return int(ceil_div(self.shape[self.inner], self.panel_shape[0]))

    @property
    def panel_bytes(self) -> int:
        return (self.width + self.form.padding) * self.panel_shape[1]

    @property
    def bytes(self) -> int:
        return self.panels * self.panel_bytes

    def ordered(self, i: Any, j: Any) -> tuple[Any, Any]:
        """(inner, outer) from (row, column), or back."""
        return (j, i) if self.inner else (i, j)

    def offset(self, i: Any, j: Any, *, swizzled: bool = True) -> Any:
        """Bytes from the tile's start to element (i, j)."""
        inner, outer = self.ordered(i, j)
        byte = inner * self.dtype.itemsize
        within = byte % self.width if self.panels > 1 else byte
        within = self.form.moved(within, outer, self.width) if swizzled else within
        offset = outer * (self.width + self.form.padding) + within
        return offset + byte // self.width * self.panel_bytes if self.panels > 1 else offset


@attrs.frozen(eq=False)
class Tile:
    layout: TileLayout
    address: Value
    negated: bool = False  # `-tile` changes nothing in memory: whatever reads it flips the signs
    function: Callable[[Value, Any, Any], Value] | None = None  # likewise: of what is stored, and its row and column
    fragments: Callable[[Value, int, slice], Value] | None = None  # or, for tensor cores: see `cores.base.blocks`
    made: DType | None = None  # the type that either of those gives

    def __neg__(self) -> "Tile":
        return attrs.evolve(self, negated=not self.negated)

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @property
    def is_plain(self) -> bool:
        """Whether it is what is stored, but for its sign."""
        return self.made is None

    def at(self, i: Any, j: Any) -> Value:
        address: Value = self.address + self.layout.offset(i, j)
        return address

    def shifted(self, rows: Any, columns: Any = 0) -> "Tile":
        """From each such corner on, so that the corners share the work of finding addresses.

        The shift must be whole periods of the swizzle: 8 along the outer axis, and a panel along the inner.
        """
        function, address = self.function, self.address + self.layout.offset(rows, columns, swizzled=False)

        def moved(values: Value, i: Any, j: Any) -> Any:
            assert function is not None
            return function(values, i + as_value(rows, i32)[..., None], j + as_value(columns, i32)[..., None])

        return attrs.evolve(self, address=address, function=function and moved)

    def read(self, i: Any, j: Any, count: int = 1) -> Value:
        """`count` elements along the inner axis from each (i, j), on a new last axis."""
        values = memory.load("shared", self.at(i, j), self.dtype, count)
        if self.function is not None:
            values = self.function(values, *self.run_from(i, j, count))
        return -values if self.negated else values

    def run_from(self, i: Any, j: Any, count: int) -> tuple[Any, Any]:
        """The rows and columns of what `read` gives."""
        inner, outer = (as_value(x, i32)[..., None] for x in self.layout.ordered(i, j))
        return self.layout.ordered(inner + arange(count), outer)

    def write(self, i: Any, j: Any, values: Value) -> None:
        memory.store("shared", self.at(i, j), values)

    def matrix_rows(self, i: Any, j: Any, *, down: bool = True) -> Value:
        """What this lane gives `ldmatrix` or `stmatrix` to move 16 rows of 32 bytes from (i, j), as four matrices.

        They go down the block first, or else across it. Unless its elements are 16-bit, rows must be contiguous.
        """
        lane = lane_index()
        rows, columns = (lane & 8, lane // 16 * 8) if down else (lane // 16 * 8, lane & 8)
        rows, columns = (rows + lane % 8, columns) if self.layout.inner else (rows, columns + lane % 8)
        columns = columns if self.dtype.itemsize == 2 else columns * 2 // self.dtype.itemsize
        return self.shifted(i).at(rows, columns + j) if self.layout.inner else self.shifted(0, j).at(rows + i, columns)

    def __getitem__(self, index: tuple[Any, Any]) -> Value:
        return self.read(*index)[..., 0]

    def __setitem__(self, index: tuple[Any, Any], values: Any) -> None:
        self.write(*index, values[..., np.newaxis])
