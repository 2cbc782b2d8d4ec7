"""The packing kernel: it writes operands out as aligned matrices, which every main loop can load directly.

It costs O(MK + NK) against the product's O(MNK). That is how odd strides, any layout and any transform run at nearly
full speed on large problems.
"""

import math
from typing import Any

import attrs
import numpy as np

from .. import lang
from ..lang import Size, Tensor, Value, arange, ceil_div, when
from ..lang.formula import Formula
from ..lang.monoids import along
from .group import unravel
from .order import Reach

THREADS = 256
VECTORS = 2  # to a thread, all loaded before any is stored


@attrs.frozen
class Packing:
    """One operand: its formula's outputs go to `planes`, which are padded to whole vectors along axis `inner`."""

    formula: Formula
    planes: tuple[Tensor, ...]
    inner: int
    run: int  # elements in a vector
    grid: tuple[Any, ...]  # vectors along each axis, the inner one last
    blocks: Any
    reach: Reach | None  # what lies outside it is never loaded, and so is not written

    @classmethod
    def of(cls, formula: Formula, planes: tuple[Tensor, ...], inner: int, reach: Reach | None) -> "Packing":
        run = 16 // max(plane.dtype.itemsize for plane in planes)
        *batch, rows, depth = planes[0].shape
        grid = (*batch, rows, depth // run) if inner else (*batch, depth, rows // run)
        blocks = ceil_div(math.prod(grid), THREADS * VECTORS)
        return cls(formula, planes, inner, run, tuple(map(Size, grid)), Size(blocks), reach)

    def copy(self, block: Value) -> None:
        vector = block * (THREADS * VECTORS) + lang.thread_index() + arange(0, THREADS * VECTORS, THREADS)
        *problem, outer, inner = unravel(vector[:, None], self.grid)
        inner = inner * self.run + arange(self.run)
        index = (*problem, outer, inner) if self.inner else (*problem, inner, outer)
        with when(self._is_needed(*(position[:, 0] for position in index[-2:]))):
            results = self.formula(index, run=(self.inner - 2, self.run))
            for plane, values in zip(self.planes, results, strict=True):
                plane.write([position[:, 0] for position in index], values)

    def _is_needed(self, row: Value, k: Value) -> Any:
        if self.reach is None:
            return True
        start, stop = self.reach.k_range(row)
        return along(0)(np.logical_or, (k >= start) & (k < stop))[0]


def pack(operands: tuple[Packing, ...], condition: Formula | None, hopper: bool) -> None:
    """The operands' blocks come one after another."""
    lang.configure(threads=THREADS)
    if hopper:
        lang.start_early()
    block = lang.block_index()
    with when(True if condition is None else condition(())[0]):
        for operand in operands:
            with when((block >= 0) & (block < operand.blocks)):
                operand.copy(block)
            block = block - operand.blocks
