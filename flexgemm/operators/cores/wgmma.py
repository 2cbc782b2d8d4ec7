"""Tensor cores a warpgroup at a time (sm_90a). They read shared memory themselves, and run while the threads go on."""

import attrs

from ...lang import Tile, Value, arange, variable
from ...lang.fragment import TENSOR_CORE, Placement
from ...lang.isa.wgmma import collect, descriptor, products, wgmma, wgmma_fence
from ...lang.value import apply
from ..base import Accumulator
from .base import WarpGrid, blocks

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

    def descriptors(self, tile: Tile, side: int) -> Value:
        """One for each 16 of K and each instruction's rows."""
        rows = arange(0, 4 * self.shape[0], ROWS) if side == 0 else arange(1)
        layout = tile.layout
        start = tile.address + layout.offset(self.group_origin[side], 0, swizzled=False)
        offsets = layout.offset(rows, arange(0, self.depth, 16)[:, None], swizzled=False)
        return descriptor(start, layout.width, 16 if layout.inner else layout.panel_bytes, offsets).named("ab"[side])

    def settle(self, pending: int = 0) -> None:
        if self.uncommitted:
            products.commit()
        if self.busy:
            products.wait(pending)
        self.uncommitted, self.busy = False, self.busy and pending > 0


class AsyncRegisters:
    """`clear` writes nothing: it has the next product overwrite the sum, which is free."""

    def __init__(self, core: WgmmaCore) -> None:
        self.core = core
        rows, columns = core.placement.held
        self.registers = variable(0, core.dtype, shape=(rows // 2, 2 * columns), name="acc")  # in wgmma's order
        self.keep = variable(True, name="keep")

    def add_product(self, a: Tile, b: Tile) -> None:
        core = self.core
        left, right = core.sides(a, b)
        in_registers, sign = left.function is not None, -1 if a.negated != b.negated else 1
        if in_registers:
            rows = core.placement.origin[0] + arange(0, 4 * core.shape[0], ROWS)
            lefts = blocks(attrs.evolve(left, negated=False), rows, arange(0, core.depth, 16)[:, None]).named("a")
        else:
            lefts = core.descriptors(left, 0)
        rights, a_k_major = core.descriptors(right, 1), None if in_registers else bool(left.layout.inner)
        multiply = wgmma(right.dtype, core.shape[1], a_k_major, bool(right.layout.inner), sign)
        wgmma_fence()
        for step in range(core.depth // 16):
            multiply(self.registers, lefts[step], rights[step], True if step else self.keep)
        self.keep[...] = True
        core.busy = core.uncommitted = True
        if in_registers:  # they are in use until then. Meanwhile the tensor cores have the other warpgroup's work
            core.settle()

    def read(self) -> Value:
        self.core.settle()
        blocks = self.registers.shape[0]
        total = apply("where", self.keep, collect(self.registers), 0)
        return total.reshape(blocks, -1, 2, 2).transpose(0, 2, 1, 3).reshape(2 * blocks, -1)

    def clear(self) -> None:
        self.keep[...] = False
