"""Shared memory, and swizzled tiles in it."""

from typing import Any

import attrs
import numpy as np

from . import builder
from .dtypes import DType
from .isa import memory
from .isa.threads import lane_index
from .value import Value

TILE_ALIGNMENT = 1024  # one period of the widest swizzle


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def round_up(a: int, b: int) -> int:
    return -(-a // b) * b


def allocate(size: int, alignment: int = TILE_ALIGNMENT, *, name: str = "shared") -> Value:
    """Reserve shared memory for the life of the block, and give its address."""
    kernel = builder.current().kernel
    offset = round_up(kernel.shared_bytes, alignment)
    kernel.shared_bytes = offset + size
    address: Value = memory.shared_base() + offset
    return address.named(name)


@attrs.frozen
class TileLayout:
    """A matrix in shared memory, in the form that TMA writes and wgmma reads, and free of bank conflicts for the rest.

    Axis `inner` is contiguous. It is cut into panels `width` bytes wide, which lie one after another, each swizzled:

        panel 0: | row 0 | row 1 | ... |   panel 1: | row 0 | row 1 | ... |
    """

    dtype: DType
    shape: tuple[int, int]
    inner: int

    @property
    def width(self) -> int:
        """As wide as can be, even if that pads the last panel: TMA moves narrow rows at half the rate."""
        size = self.shape[self.inner] * self.dtype.itemsize
        return next((width for width in (16, 32, 64) if size <= width), 128)

    @property
    def panel_shape(self) -> tuple[int, int]:
        """Elements along the inner axis, then along the outer."""
        return self.width // self.dtype.itemsize, self.shape[1 - self.inner]

    @property
    def panels(self) -> int:
        return int(ceil_div(self.shape[self.inner], self.panel_shape[0]))

    @property
    def panel_bytes(self) -> int:
        return self.width * self.panel_shape[1]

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
        if swizzled and self.width > 16:  # `copies.swizzle`, arranged so that constant steps of 8 rows fold away
            within = within ^ outer % 8 // (128 // self.width) * 16
        offset = outer * self.width + within
        return offset + byte // self.width * self.panel_bytes if self.panels > 1 else offset


@attrs.frozen(eq=False)
class Tile:
    layout: TileLayout
    address: Value
    negated: bool = False  # `-tile` changes nothing in memory: whatever reads it flips the signs

    def __neg__(self) -> "Tile":
        return attrs.evolve(self, negated=not self.negated)

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    def at(self, i: Any, j: Any) -> Value:
        address: Value = self.address + self.layout.offset(i, j)
        return address

    def read(self, i: Any, j: Any, count: int = 1) -> Value:
        """`count` elements along the inner axis from each (i, j), on a new last axis."""
        values = memory.load("shared", self.at(i, j), self.dtype, count)
        return -values if self.negated else values

    def write(self, i: Any, j: Any, values: Value) -> None:
        memory.store("shared", self.at(i, j), values)

    def matrix_rows(self, i: Any, j: Any, *, down: bool = True) -> Value:
        """What this lane gives `ldmatrix` or `stmatrix` to move the 16 x 16 block at (i, j), as four 8 x 8 matrices.

        They go down the block first, or else across it.
        """
        lane = lane_index()
        rows, columns = (lane & 8, lane // 16 * 8) if down else (lane // 16 * 8, lane & 8)
        rows, columns = (rows + lane % 8, columns) if self.layout.inner else (rows, columns + lane % 8)
        return self.at(rows + i, columns + j)

    def __getitem__(self, index: tuple[Any, Any]) -> Value:
        return self.read(*index)[..., 0]

    def __setitem__(self, index: tuple[Any, Any], values: Any) -> None:
        self.write(*index, values[..., np.newaxis])
