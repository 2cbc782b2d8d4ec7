"""Tensor cores a warpgroup at a time (sm_90a). They read shared memory themselves, and run while the threads go on."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from ...lang import Tile, Value, arange, empty, variable
from ...lang.fragment import TENSOR_CORE, Placement
from ...lang.isa.wgmma import collect, descriptor, products, wgmma, wgmma_fence
from ...lang.value import apply
from ..base import Accumulator, Terms
from .base import ALL, WarpGrid, blocks

ROWS = 64  # of one instruction, 16 to each warp


class WgmmaCore(WarpGrid):
    uncommitted = False

    @property
    def group_origin(self) -> tuple[Value, Value]:
        return self.warp % self.warps[0] // 4 * (4 * self.shape[0]), self.origin[1]

    @property
    def placement(self) -> Placement:
        row, column = self.group_origin
        return Placement(TENSOR_CORE, (row + self.warp % 4 * 16, column), self.shape, pitch=ROWS)

    def accumulator(self) -> Accumulator:
        return AsyncRegisters(self)

    def descriptors(self, tile: Tile, side: int, ks: np.ndarray) -> Value:
        """One for each of these k and each instruction's rows."""
        rows = arange(0, 4 * self.shape[0], ROWS) if side == 0 else arange(1)
        layout = tile.layout
        start = tile.address + layout.offset(self.group_origin[side], 0, swizzled=False)
        offsets = layout.offset(rows, ks[:, None], swizzled=False)
        return descriptor(start, layout.width, 16 if layout.inner else layout.panel_bytes, offsets).named("ab"[side])

    def begin(self, registers: Value, a: Tile, b: Tile, keep: Any, strips: slice = ALL) -> None:
        """Issue `registers = a @ b.T + keep * registers`, for some of the instructions' rows.

        A left side that goes through registers does so in two halves, and each is made while the other is multiplied.
        """
        left, right = self.sides(a, b)
        ks, sign = arange(0, self.depth, 32 // right.dtype.itemsize), -1 if a.negated != b.negated else 1
        majors = bool(left.layout.inner) if left.is_plain else None, bool(right.layout.inner)
        multiply = wgmma(left.made or left.dtype, right.dtype, self.shape[1], *majors, sign)
        rows = self.placement.origin[0] + arange(0, 4 * self.shape[0], ROWS)
        for batch in [ks] if left.is_plain or len(ks) == 1 else np.array_split(ks, 2):
            if batch[0]:
                self.settle(pending=1)  # the last stage's second half has finished with these registers
            if left.is_plain:
                lefts = list(self.descriptors(left, 0, batch)[:, strips])
            else:
                lefts = [blocks(attrs.evolve(left, negated=False), rows, k, strips=strips) for k in batch.tolist()]
            rights = self.descriptors(right, 1, batch)
            wgmma_fence()
            for k, x, y in zip(batch, lefts, rights, strict=True):
                multiply(registers, x, y, True if k else keep)
            self.busy = self.uncommitted = True
        if not left.is_plain and len(ks) == 1:
            self.settle()

    @functools.cached_property
    def _piece(self) -> Value:
        """Every piece of a step is in this one variable. Given one each, the compiler keeps them all, and spills."""
        return empty((1, 2 * self.placement.held[1]), self.dtype, name="piece")

    def pieces(self, terms: Terms, release: Callable[[], None]) -> Iterator[tuple[slice, Value]]:
        strips, registers = self.placement.held[0] // 2, self._piece
        for strip in range(strips):
            for number, (a, b) in enumerate(terms):
                self.begin(registers, a, b, number > 0, slice(strip, strip + 1))
            if strip == strips - 1:
                release()
            self.settle()
            yield slice(2 * strip, 2 * strip + 2), _as_held(collect(self.dtype)(registers))

    def settle(self, pending: int = 0) -> None:
        if self.uncommitted:
            products.commit()
        if self.busy:
            products.wait(pending)
        self.uncommitted, self.busy = False, self.busy and pending > 0


def _as_held(registers: Value) -> Value:
    """From wgmma's order, a strip to a row, to `Placement.held`."""
    strips = registers.shape[0]
    return registers.reshape(strips, -1, 2, 2).transpose(0, 2, 1, 3).reshape(2 * strips, -1)


class AsyncRegisters:
    """`clear` writes nothing: it has the next product overwrite the sum, which is free."""

    def __init__(self, core: WgmmaCore) -> None:
        self.core = core
        rows, columns = core.placement.held
        self.registers = variable(0, core.dtype, shape=(rows // 2, 2 * columns), name="acc")
        self.keep = variable(True, name="keep")

    def add_product(self, a: Tile, b: Tile) -> None:
        self.core.begin(self.registers, a, b, self.keep)
        self.keep[...] = True

    def read(self) -> Value:
        self.core.settle()
        return _as_held(apply("where", self.keep, collect(self.core.dtype)(self.registers), 0))

    def clear(self) -> None:
        self.keep[...] = False
