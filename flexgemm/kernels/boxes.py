"""Arrays as the copy engine, TMA, sees them."""

import math
from typing import Any

import attrs

from ..lang import Size, Tensor, TensorMap, ceil_div

TALL = 2**30


def vector_bytes(tensor: Tensor, inner: int) -> int:
    """The largest power of two up to 16 that every row starts on, if rows run along matrix axis `inner`; 0 if not."""
    axis = tensor.ndim - 2 + inner
    if tensor.strides[axis] != 1 and tensor.shape[axis] > 1:
        return 0
    pitches = [stride for at, stride in enumerate(tensor.strides) if at != axis and tensor.shape[at] > 1]
    return math.gcd(16, tensor.pointer.residue, *(pitch * tensor.dtype.itemsize for pitch in pitches))


def is_whole(tensor: Tensor, inner: int) -> bool:
    """Whether such rows are made of aligned 16-byte vectors."""
    return vector_bytes(tensor, inner) == 16 and tensor.shape[inner - 2] * tensor.dtype.itemsize % 16 == 0


@attrs.frozen
class Boxes:
    """A batch of matrices as TMA sees it. However many axes the batch has, they become one: its strides' divisor.

    TMA clips a box only at the end of an axis. To clip it after any line, the matrix slides down an axis of `TALL`
    lines until that one is the last. The batch's axis and a fourth, whose stride wraps round, bring the address back.
    Moving the map's own pointer would fault, on loads that are partly zeros.
    """

    map: Any
    steps: tuple[Any, ...]  # along that axis, for each axis of the batch
    words: int  # the map's elements in one of the tensor's
    sliding: bool

    @classmethod
    def of(
        cls, tensor: Tensor, inner: int, box: tuple[int, int], sliding: bool = False, **options: Any
    ) -> "Boxes | None":
        """None if TMA cannot address this tensor."""
        size = tensor.dtype.itemsize
        *batch, rows, columns = (max(extent, 1) for extent in tensor.shape)
        *strides, down, across = (s * size if n > 1 else 0 for n, s in zip(tensor.shape, tensor.strides, strict=True))
        shape, pitch = ((columns, rows), down) if inner else ((rows, columns), across)
        batch, strides = batch + [shape[1] + 1] * sliding, strides + [pitch or 16] * sliding
        unit = math.gcd(*strides) or 16
        steps = tuple(Size(stride // unit) for stride in strides)
        depth = 1 + sum(step * (extent - 1) for step, extent in zip(steps, batch, strict=True))
        repeats = pitch == 0 and shape[1] > 1
        if (
            vector_bytes(tensor, inner) < 16
            or repeats
            or min(pitch, *steps, 0) < 0
            or max(pitch, unit) >= 2**40
            or (sliding and max(shape[1], pitch // 16) >= TALL)
            or max(depth, shape[0] * size // 8) >= 2**31 - 2**12
        ):
            return None
        rank = 3 if batch else 2
        words = ceil_div(size, 8)  # TMA has no element of 16 bytes
        shape, box = (shape[0] * words, shape[1]), (box[0] * words, box[1])
        geometry = (*shape, depth)[:rank], (pitch or 16, unit)[: rank - 1], (*box, 1)[:rank]
        if sliding:
            geometry = (
                (shape[0], TALL, depth, TALL + 1),
                (pitch or 16, unit, 2**64 // TALL - (pitch or 16)),
                (*box, 1, 1),
            )
        return cls(TensorMap(tensor.pointer, size // words, *geometry, **options), steps, words, sliding)

    @property
    def rank(self) -> int:
        return 4 if self.sliding else 3 if self.steps else 2

    def cut(self, inner: int, outer: int) -> TensorMap:
        """The map of a smaller box."""
        return attrs.evolve(self.map, box=(inner * self.words, outer, 1, 1)[: self.rank])  # type: ignore[no-any-return]

    def at(self, problem: tuple[Any, ...], inner: Any, outer: Any, end: Any) -> tuple[Any, ...]:
        """The coordinates, as TMA instructions take them. If it slides, lines from `end` on are outside it."""
        if self.sliding:
            problem, outer = (*problem, end), outer + (TALL - end)
        depth = sum(index * step for index, step in zip(problem, self.steps, strict=True))
        return (inner * self.words, outer, depth, TALL)[: self.rank]
