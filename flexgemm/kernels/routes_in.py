"""Routes in: the ways that a plane of an operand reaches shared memory.

A route fills a tile from `(problem, row, k)` on, with zeros past the operand's edges. B is seen as N x K, like A.
"""

import functools
import math
from typing import Any

import attrs
import numpy as np

from ..lang import Size, Swizzled, Tensor, TensorMap, Tile, TileLayout, Value, arange, block_index, ceil_div
from ..lang.formula import Formula
from ..lang.isa.copies import async_copy, tma_load, tma_prefetch
from .group import Group


def vector_bytes(tensor: Tensor, inner: int) -> int:
    """The largest power of two up to 16 that every row starts on, if rows run along matrix axis `inner`; 0 if not."""
    axis = tensor.ndim - 2 + inner
    if tensor.strides[axis] != 1 and tensor.shape[axis] > 1:
        return 0
    pitches = [stride for at, stride in enumerate(tensor.strides) if at != axis and tensor.shape[at] > 1]
    return math.gcd(16, tensor.pointer.residue, *(pitch * tensor.dtype.itemsize for pitch in pitches))


@attrs.frozen
class Boxes:
    """A batch of matrices as TMA sees it. However many axes the batch has, they become one: its strides' divisor."""

    map: Any
    steps: tuple[Any, ...]  # along that axis, for each axis of the batch
    words: int  # the map's elements in one of the tensor's

    @classmethod
    def of(cls, tensor: Tensor, inner: int, box: tuple[int, int], **options: Any) -> "Boxes | None":
        """None if TMA cannot address this tensor."""
        size = tensor.dtype.itemsize
        *batch, rows, columns = (max(extent, 1) for extent in tensor.shape)
        *strides, down, across = (s * size if n > 1 else 0 for n, s in zip(tensor.shape, tensor.strides, strict=True))
        shape, pitch = ((columns, rows), down) if inner else ((rows, columns), across)
        unit = math.gcd(*strides) or 16
        steps = tuple(Size(stride // unit) for stride in strides)
        depth = 1 + sum(step * (extent - 1) for step, extent in zip(steps, batch, strict=True))
        repeats = pitch == 0 and shape[1] > 1
        if (
            vector_bytes(tensor, inner) < 16
            or repeats
            or min(pitch, *steps, 0) < 0
            or max(pitch, unit) >= 2**40
            or max(depth, shape[0] * size // 8) >= 2**31 - 2**12
        ):
            return None
        rank = 3 if batch else 2
        words = ceil_div(size, 8)  # TMA has no element of 16 bytes
        shape, box = (shape[0] * words, shape[1]), (box[0] * words, box[1])
        geometry = (*shape, depth)[:rank], (pitch or 16, unit)[: rank - 1], (*box, 1)[:rank]
        return cls(TensorMap(tensor.pointer, size // words, *geometry, **options), steps, words)

    @property
    def rank(self) -> int:
        return 3 if self.steps else 2

    def at(self, problem: tuple[Any, ...], inner: Any, outer: Any) -> tuple[Any, ...]:
        """The map and the coordinates, as TMA instructions take them."""
        depth = sum(index * step for index, step in zip(problem, self.steps, strict=True))
        return (self.map, inner * self.words, outer, depth)[: 1 + self.rank]


@attrs.frozen
class TmaIn:
    """One thread has the copy engine do it. Each of the blocks that share the tile loads a slice, for all of them."""

    layout: TileLayout
    boxes: Boxes
    sharers: int
    spacing: int  # between the sharers' ranks in the cluster

    @classmethod
    def of(cls, tensor: Tensor, layout: TileLayout, sharers: int, spacing: int, tf32: bool) -> "TmaIn | None":
        inner, outer = layout.panel_shape
        boxes = Boxes.of(
            tensor, layout.inner, (inner, outer // sharers), swizzled=isinstance(layout.form, Swizzled), tf32=tf32
        )
        return cls(layout, boxes, sharers, spacing) if boxes else None

    def prefetch(self) -> None:
        tma_prefetch(self.boxes.map)

    def load(self, tile: Tile, problem: tuple[Any, ...], row: Any, k: Any, barrier: Value, cluster: int) -> None:
        layout, multicast = self.layout, []
        (inner, outer), target = layout.ordered(row, k), tile.address
        if self.sharers > 1:
            rank = block_index() % cluster
            place = rank // self.spacing % self.sharers
            skipped = place * (layout.panel_shape[1] // self.sharers)
            outer, target = outer + skipped, target + skipped * layout.width
            multicast = [sum(1 << n * self.spacing for n in range(self.sharers)) << rank - place * self.spacing]
        panels = arange(layout.panels) if layout.panels > 1 else 0
        box = self.boxes.at(problem, inner + panels * layout.panel_shape[0], outer)
        tma_load(self.boxes.rank, self.sharers > 1)(target + panels * layout.panel_bytes, barrier, *box, *multicast)


@attrs.frozen
class AsyncIn:
    """A group of threads copies it with `cp.async`, as widely as its alignment allows."""

    layout: TileLayout
    tensor: Tensor
    vector_bytes: int

    @classmethod
    def of(cls, tensor: Tensor, layout: TileLayout, most: int) -> "AsyncIn | None":
        size = min(vector_bytes(tensor, layout.inner), max(most, tensor.dtype.itemsize)) if most > 1 else 0
        return cls(layout, tensor.generalised(layout.inner), size) if size >= 4 else None

    def load(self, tile: Tile, problem: tuple[Any, ...], row: Any, k: Any, group: Group) -> None:
        layout, size = self.layout, self.layout.dtype.itemsize
        count = self.vector_bytes // size
        for i, j in group.cover(layout, count):
            index = row + i, k + j
            (inner, outer), (width, height) = layout.ordered(*index), layout.ordered(*self.tensor.shape[-2:])
            valid = np.where(outer < height, np.clip(width - inner, 0, count) * size, 0)
            async_copy(self.vector_bytes)(tile.at(i, j), self.tensor.nearby_addresses((*problem, *index)), valid)


@attrs.frozen
class Gathered:
    """A group of threads computes each element from the operand's formula. It takes any layout and any transform."""

    layout: TileLayout
    formula: Formula  # with an output for each round
    rows: Any
    depth: Any

    def load(self, tile: Tile, problem: tuple[Any, ...], row: Any, k: Any, group: Group) -> None:
        for i, j in group.cover(self.layout, 1, at_once=16):
            tile[i, j] = self._elements(problem, row, k, i, j)

    def unstaged(self, problem: tuple[Any, ...], row: Any, k: Any) -> Tile:
        """A tile that is never stored: whoever reads it computes the elements."""
        return _Unstaged(self.layout, k, function=functools.partial(self._elements, problem, row, k))

    def _elements(self, problem: tuple[Any, ...], row: Any, k: Any, i: Any, j: Any) -> Any:
        index = row + i, k + j
        values, *later = self.formula((*problem[len(self.formula.outputs) > 1 :], *index))
        for number, others in enumerate(later, 1):
            values = np.where(problem[0] == number, others, values)  # type: ignore[assignment]
        inside = (index[0] < self.rows) & (index[1] < self.depth)
        return np.where(inside, values, np.zeros((), values.dtype))


@attrs.frozen(eq=False)
class _Unstaged(Tile):
    function: Any = None  # of a row and a column

    def read(self, i: Any, j: Any, count: int = 1) -> Value:
        values: Value = self.function(*self.run_from(i, j, count))
        return -values if self.negated else values


RouteIn = TmaIn | AsyncIn | Gathered
