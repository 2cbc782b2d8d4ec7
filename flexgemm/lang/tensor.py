"""Strided arrays in global memory."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from .arguments import Long, Size, Slot
from .dtypes import COMPLEX, DType, i32, i64, u64, unsigned
from .isa import memory
from .value import Value, arange, as_value


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes that a strided array reaches, from its first element; its strides are in elements."""
    ends = [(extent - 1) * stride * itemsize for extent, stride in zip(shape, strides, strict=True)]
    return (0, 0) if 0 in shape else (sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + itemsize)


def _combined(function: Callable[[Any, Any], Any], terms: Sequence[Any]) -> Any:
    """Terms of one shape go first, so that those of a row and those of a column meet only once."""
    alike = ([x for x in terms if np.shape(x) == shape] for shape in dict.fromkeys(map(np.shape, terms)))
    return functools.reduce(function, (functools.reduce(function, each) for each in alike))


@attrs.frozen
class Tensor:
    """On the host its fields are numbers and a slot; inside a kernel they are values.

    A kernel is specialised on the strides that are 0 or 1, and on `whole`; it takes the rest at run time.
    """

    pointer: Any
    dtype: DType
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]  # in elements
    whole: bool  # its rows are made of whole, aligned 16-byte vectors

    @classmethod
    def of(cls, pointer: Slot, dtype: DType, shape: Sequence[int], strides: Sequence[int] | None = None) -> "Tensor":
        strides = row_major(shape) if strides is None else strides
        spans = [extent if stride == 1 else stride for extent, stride in zip(shape, strides, strict=True)]
        whole = (
            list(strides).count(1) == 1
            and math.gcd(pointer.residue, *(span * dtype.itemsize for span in spans)) % 16 == 0
        )
        extents = tuple(Size(extent) if extent < 2**31 else Long(extent) for extent in shape)
        return cls(pointer, dtype, extents, tuple(int(s) if s in (0, 1) else Long(s) for s in strides), whole)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> "Tensor":
        return attrs.evolve(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def __len__(self) -> int:
        return int(self.shape[0])

    @property
    def mT(self) -> "Tensor":
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides))
        return Tensor(self.pointer, self.dtype, shape, strides, self.whole)

    def generalised(self, inner: int) -> "Tensor":
        """With every stride a run-time value, but for a 1 along matrix axis `inner`: fewer kernels to compile."""
        axis = self.ndim - 2 + inner
        unit = self.strides[axis] == 1 or self.shape[axis] == 1
        strides = tuple(1 if unit and at == axis else Long(stride) for at, stride in enumerate(self.strides))
        return attrs.evolve(self, strides=strides, whole=False)

    def as_complex(self) -> "Tensor | None":
        """With its last axis, of two floats, as one complex number; None unless they are adjacent and aligned."""
        *strides, last = (stride if extent > 1 else 0 for extent, stride in zip(self.shape, self.strides, strict=True))
        if (self.shape[-1], last) != (2, 1) or math.gcd(self.pointer.residue // self.dtype.itemsize, *strides) % 2:
            return None
        return Tensor.of(self.pointer, COMPLEX[self.dtype], self.shape[:-1], [stride // 2 for stride in strides])

    def is_contiguous_along(self, axis: int) -> bool:
        return type(self.strides[axis]) is int and self.strides[axis] == 1

    # Inside a kernel

    def address(self, index: Sequence[Any]) -> Value:
        axes = [
            (x, stride) for x, stride in zip(index, self.strides, strict=True) if isinstance(stride, Value) or stride
        ]
        offsets = [(as_value(x, i64) * (stride * self.dtype.itemsize)).view(u64) for x, stride in axes]
        address: Value = _combined(operator.add, [self.pointer, *offsets])
        return address

    def nearby_addresses(self, index: Sequence[Value]) -> Value:
        """`address`, for int32 positions at fixed distances from their first. Each then costs one addition."""
        firsts = [position[(0,) * position.ndim] for position in index]
        steps = [position - first for position, first in zip(index, firsts, strict=True)]
        return attrs.evolve(self, pointer=self.address(firsts)).address(steps)

    def contains(self, index: Sequence[Any]) -> Any:
        below = []
        for position, extent in zip(index, self.shape, strict=True):
            dtype = np.promote_types(getattr(position, "dtype", extent.dtype), extent.dtype)
            bits = unsigned(dtype.itemsize)  # as unsigned numbers, negative positions are too large
            below.append(as_value(position, dtype).view(bits) < extent.astype(bits))
        return _combined(operator.and_, below) if below else True

    def read_runs(self, index: Sequence[Any], axis: int, count: int) -> Value:
        """`count` elements along the contiguous `axis`, on a new last axis, from each index, a multiple of `count`."""
        address, inside = self.address(index), self.contains(index)
        if self.whole:
            return memory.load("global", address, self.dtype, count, inside)
        present = np.where(inside, np.minimum(self.shape[axis] - index[axis], count).astype(i32), 0)
        offsets = np.arange(count, dtype=u64) * self.dtype.itemsize
        return memory.load("global", address[..., None] + offsets, self.dtype, 1, arange(count) < present[..., None])[
            ..., 0
        ]

    def write(self, index: Sequence[Any], values: Value) -> None:
        """Store the last axis of `values` from each index on. Outside the array nothing is stored."""
        memory.store("global", self.address(index), values, self.contains(index))

    def __getitem__(self, index: Any) -> Value:
        """Outside the array, elements are zero."""
        index = index if isinstance(index, tuple) else (index,)
        return memory.load("global", self.address(index), self.dtype, 1, self.contains(index))[..., 0]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.write(index if isinstance(index, tuple) else (index,), as_value(value, self.dtype)[..., None])


@attrs.frozen
class Conjugated(Tensor):
    """An array whose memory holds the complex conjugates of its elements, as PyTorch's `x.mH` does."""
