"""Room for packed operands. If the workspace cannot hold them whole, the product is cut into panels.

A panel is made of whole tiles, and has all of K. So each tile is computed just as it would have been.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import attrs

from ..kernels.order import Reach
from ..kernels.packing import Packing
from ..lang import Tensor, ceil_div, round_up
from ..lang.graph import Graph
from .problem import Matrix
from .runs import by_modes

MAX_PANELS = 1024


@attrs.frozen
class Window:
    """Part of a product, over its batch, rows and columns; or of an operand, over its batch and rows."""

    first: tuple[int, ...]
    shape: tuple[int, ...]

    def side(self, side: int, matrix: Matrix) -> "Window":
        """The part of an operand that it uses. Along the batch's axes, one that is broadcast has one matrix."""
        axes = zip(self.first[:-2], self.shape, matrix.distinct_shape, strict=False)
        parts = [*((0, 1) if n == 1 else (first, size) for first, size, n in axes)]
        return Window(*zip(*parts, (self.first[side - 2], self.shape[side - 2]), strict=True))


def windows(
    shape: tuple[int, ...], units: Sequence[int], need: Callable[[Window], int], room: int
) -> list[Window] | None:
    """Few windows that cover `shape`, in multiples of `units`, none of which needs more than `room` bytes."""
    size, origin = shape, (0,) * len(shape)
    while need(Window(origin, size)) > room:
        halved = [(*size[:at], round_up(ceil_div(n, 2), units[at]), *size[at + 1 :]) for at, n in enumerate(size)]
        if not (smaller := [x for x in halved if math.prod(x) < math.prod(size)]):
            return None
        size = min(smaller, key=lambda x: need(Window(origin, x)))
    if math.prod(map(ceil_div, shape, size)) > MAX_PANELS:
        return None
    firsts = itertools.product(*map(range, origin, shape, size))
    return [Window(x, tuple(min(n, end - at) for at, n, end in zip(x, size, shape, strict=True))) for x in firsts]


def _stored_shape(matrix: Matrix, inner: int, part: Window) -> tuple[int, ...]:
    *batch, rows, depth = *part.shape, max(matrix.shape[-1], 1)
    length, outer = (depth, rows) if inner else (rows, depth)
    line = 128 // min(dtype.itemsize for dtype in matrix.dtypes)  # rows that start on cache lines load fastest
    return matrix.rounds, *batch, outer, round_up(length, line if length > 4 * line else line // 8)


def packed_bytes(matrix: Matrix, inner: int, part: Window) -> int:
    return sum(round_up(math.prod(_stored_shape(matrix, inner, part)) * x.itemsize, 256) for x in matrix.dtypes)


def packed(
    matrix: Matrix, inner: int, part: Window, reach: Reach | None, room: Graph, packings: list[Packing]
) -> list[Tensor]:
    """Make room for part of a matrix, add what packs it to `packings`, and give each plane."""
    buffers = [room.scratch(dtype, _stored_shape(matrix, inner, part)) for dtype in matrix.dtypes]
    buffers = buffers if inner else [buffer.mT for buffer in buffers]
    targets = tuple(
        Tensor.of(x.pointer + turn * x.strides[0] * x.dtype.itemsize, x.dtype, x.shape[1:], x.strides[1:])
        for x in buffers
        for turn in range(matrix.rounds)
    )
    first = part.first if part.shape != matrix.distinct_shape[:-1] else ()
    if 0 not in matrix.shape and (first or reach):
        packings.append(Packing.of(matrix.formula, targets, (matrix.inner, inner), first, reach))
    elif 0 not in matrix.shape:
        packings.append(Packing.permuting(*by_modes(matrix.formula, matrix.shape, targets)))
    return [_in_place_of(matrix, part, buffer) for buffer in buffers]


def _in_place_of(matrix: Matrix, part: Window, buffer: Tensor) -> Tensor:
    """The buffer as an array that takes the whole matrix's indices. What comes before the part must not be read."""
    shape, strides, pointer = [], [], buffer.pointer
    for axis, (first, extent) in enumerate(zip(part.first, part.shape, strict=True)):
        is_broadcast = axis < len(part.shape) - 1 and matrix.distinct_shape[axis] == 1
        shape.append(matrix.shape[axis] if is_broadcast else first + extent)
        strides.append(0 if is_broadcast else buffer.strides[axis + 1])
        pointer += -first * strides[-1] * buffer.dtype.itemsize
    shape, strides = [*shape, max(matrix.shape[-1], 1)], [*strides, buffer.strides[-1]]
    if matrix.rounds > 1:
        shape, strides = [matrix.rounds, *shape], [buffer.strides[0], *strides]
    return Tensor.of(pointer, buffer.dtype, shape, strides)
