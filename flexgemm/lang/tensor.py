"""Strided arrays in global memory."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from .arguments import Long, Size, Slot
from .dtypes import DType, i64, u64, unsigned
from .isa import memory
from .value import Value, as_value


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The bytes that a strided array reaches, from its first element; its strides are in elements."""
    ends = [(extent - 1) * stride * itemsize for extent, stride in zip(shape, strides, strict=True)]
    return (0, 0) if 0 in shape else (sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends) + itemsize)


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
        whole = 1 in strides and math.gcd(pointer.residue, *(span * dtype.itemsize for span in spans)) % 16 == 0
        extents = tuple(Size(extent) if extent < 2**31 else Long(extent) for extent in shape)
        return cls(pointer, dtype, extents, tuple(int(s) if s in (0, 1) else Long(s) for s in strides), whole)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    @property
    def mT(self) -> "Tensor":
        shape, strides = ((*axes[:-2], axes[-1], axes[-2]) for axes in (self.shape, self.strides))
        return Tensor(self.pointer, self.dtype, shape, strides, self.whole)

    def is_contiguous_along(self, axis: int) -> bool:
        return type(self.strides[axis]) is int and self.strides[axis] == 1

    # Inside a kernel

    def address(self, index: Sequence[Any]) -> Value:
        address: Value = self.pointer
        for position, stride in zip(index, self.strides, strict=True):
            if isinstance(stride, Value) or stride:
                address = address + (as_value(position, i64) * (stride * self.dtype.itemsize)).view(u64)
        return address

    def contains(self, index: Sequence[Any]) -> Any:
        inside: Any = True
        for position, extent in zip(index, self.shape, strict=True):
            dtype = np.promote_types(getattr(position, "dtype", extent.dtype), extent.dtype)
            bits = unsigned(dtype.itemsize)  # as unsigned numbers, negative positions are too large
            below = as_value(position, dtype).view(bits) < extent.astype(bits)
            inside = below if inside is True else inside & below
        return inside

    def read(self, index: Sequence[Any], count: int = 1) -> Value:
        """`count` consecutive elements from each index, on a new last axis. Outside the array they are zero."""
        return memory.load("global", self.address(index), self.dtype, count, self.contains(index))

    def write(self, index: Sequence[Any], values: Value, mask: Any = True) -> None:
        """Store the last axis of `values` from each index on. Outside the array nothing is stored."""
        inside = self.contains(index)
        memory.store("global", self.address(index), values, inside if mask is True else inside & mask)

    def __getitem__(self, index: Any) -> Value:
        return self.read(index if isinstance(index, tuple) else (index,))[..., 0]

    def __setitem__(self, index: Any, value: Any) -> None:
        self.write(index if isinstance(index, tuple) else (index,), as_value(value, self.dtype)[..., None])
