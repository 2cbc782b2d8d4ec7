"""The packing kernel: it writes operands out as aligned matrices, which every main loop can load directly.

It costs O(MK + NK) against the product's O(MNK). That is how odd strides, any layout and any transform run at nearly
full speed on large problems.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from .. import lang
from ..lang import Size, Tensor, Value, arange, ceil_div, when
from ..lang.dtypes import DType, i32
from ..lang.formula import Formula
from ..lang.isa.threads import WARP
from ..lang.monoids import along
from .boxes import vector_bytes
from .counting import counted, unravel
from .order import Reach

THREADS = 256
VECTORS = 2  # to a thread, all loaded before any is stored
LANES = 8, 4  # to transpose, a warp covers this many of its threads' blocks, along the rows and along K


@attrs.frozen
class Packing:
    """One operand: its formula's outputs go to `planes`, which are padded to whole vectors along axis `inner`.

    If the source runs along the rows, and the planes along K, each thread transposes a block in its registers.
    """

    formula: Formula
    planes: tuple[Tensor, ...]
    inner: int
    run: int  # elements in a vector
    rows: int  # in a thread's block; 0 if nothing is transposed
    first: tuple[Any, ...]  # where a panel starts, in the batch and the rows; empty for the whole operand
    grid: tuple[Any, ...]  # of the vectors, or the threads' blocks
    blocks: Any
    index: DType  # in which the grid is counted through
    reach: Reach | None  # what lies outside it is never loaded, and so is not written

    @classmethod
    def of(
        cls,
        formula: Formula,
        planes: tuple[Tensor, ...],
        inners: tuple[int, int] = (1, 1),
        first: tuple[int, ...] = (),
        reach: Reach | None = None,
    ) -> "Packing":
        """`inners` has the source's contiguous axis, and the planes'."""
        read = max((node.dtype.itemsize for node in formula.nodes if node.op == "read"), default=1)
        run, height = min(16 // max(plane.dtype.itemsize for plane in planes), 64 // read), 0
        *batch, rows, depth = planes[0].shape
        run = math.gcd(
            run, planes[0].shape[inners[1] - 2], vector_bytes(planes[0], inners[1]) // planes[0].dtype.itemsize or 1
        )
        if inners != (0, 1):
            grid = (*batch, rows, depth // run) if inners[1] else (*batch, depth, rows // run)
        else:
            whole = all(x.whole for x in formula.arguments if isinstance(x, Tensor))
            height = max(1, (8 if whole else 2) // read)
            grid = (*batch, ceil_div(rows, height * LANES[0]), ceil_div(depth, run * LANES[1]), *LANES)
        blocks = ceil_div(math.prod(grid), THREADS * _at_once(planes, height))
        sizes = tuple(map(Size, first)), (*map(Size, grid[: len(batch) + 2]),), Size(blocks)
        return cls(formula, planes, inners[1], run, height, *sizes, counted(math.prod(grid)).dtype, reach)

    @classmethod
    def permuting(cls, formula: Formula, planes: Sequence[Tensor]) -> "Packing":
        """For planes of any axes. Those along which the planes and the source run go last, as K and the rows."""
        shape, strides = planes[0].shape, planes[0].strides
        order = sorted(range(-len(shape), 0), key=lambda axis: (shape[axis] > 1, -abs(strides[axis])))
        if transposes := (nearest := formula.nearest_axis(order)) not in (None, order[-1]) and shape[nearest] > 1:
            order.insert(-1, order.pop(order.index(nearest)))
        moved = [
            Tensor.of(x.pointer, x.dtype, *([y[at] for at in order] for y in (x.shape, x.strides))) for x in planes
        ]
        return cls.of(formula.transposed(order), tuple(moved), (1 - transposes, 1))

    def copy(self, block: Value) -> None:
        span = THREADS * _at_once(self.planes, self.rows)
        item = (block.astype(self.index) * span + lang.thread_index() + arange(0, span, THREADS))[:, None]
        if self.rows:
            *problem, row, k = unravel(item // WARP, self.grid)
            item = item.astype(i32)  # only its lowest bits are left to use
            row = (row * LANES[0] + item % LANES[0]) * self.rows + arange(self.rows)
            k = (k * LANES[1] + item % WARP // LANES[0]) * self.run + arange(self.run)
            index, run = [*problem, row, k.T], (-2, self.rows)
        else:
            *problem, outer, inner = unravel(item, self.grid)
            inner = inner * self.run + arange(self.run)
            index, run = [*problem, *((outer, inner) if self.inner else (inner, outer))], (self.inner - 2, self.run)
        source: list[Any] = [x + first for x, first in itertools.zip_longest(index, self.first, fillvalue=0)]
        with when(self._is_needed(*(position[:, 0] for position in source[-2:]))):
            turned = [[x.T for x in group] if self.rows else group for group in (index, self.formula(source, run=run))]
            for plane, values in zip(self.planes, turned[1], strict=True):
                plane.write([position[:, 0] for position in turned[0]], values)

    def _is_needed(self, row: Value, k: Value) -> Any:
        if self.reach is None:
            return True
        start, stop = self.reach.k_range(row)
        return along(0)(np.logical_or, (k >= start) & (k < stop))[0]


def _at_once(planes: tuple[Tensor, ...], rows: int) -> int:
    return 1 if rows or len(planes) > 6 else VECTORS


def pack(operands: tuple[Packing, ...], condition: Formula | None, hopper: bool) -> None:
    """The operands' blocks come one after another."""
    lang.configure(threads=THREADS, resident=2)
    if hopper:
        lang.start_early()
    block = lang.block_index()
    with when(True if condition is None else condition(())[0]):
        for operand in operands:
            with when((block >= 0) & (block < operand.blocks)):
                operand.copy(block)
            block = block - operand.blocks
