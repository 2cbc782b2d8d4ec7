"""Elements that lie in a row, in either space. Unlike a `Tensor`, a pointer knows no bounds, and so checks none."""

from typing import Any

import attrs
import numpy as np

from .control import loop_while
from .dtypes import DType, i32, i64, u64
from .instruction import Space
from .isa import memory
from .shared import allocate
from .value import Value, as_value, variable


@attrs.frozen
class Pointer:
    address: Any
    dtype: DType
    space: Space = "global"

    @classmethod
    def shared(cls, count: int, dtype: DType, name: str) -> "Pointer":
        return cls(allocate(count * dtype.itemsize, 16, name=name), dtype, "shared")

    def at(self, index: Any) -> Value:
        offset: Any = as_value(index, i32 if self.space == "shared" else i64) * self.dtype.itemsize
        address: Value = self.address + (offset if self.space == "shared" else offset.view(u64))
        return address

    def __add__(self, index: Any) -> "Pointer":
        return Pointer(self.at(index), self.dtype, self.space)

    def view(self, dtype: DType) -> "Pointer":
        return Pointer(self.address, dtype, self.space)

    def get(self, index: Any, wanted: Any = True) -> Value:
        """Zeros, and no access, where they are not `wanted`."""
        return memory.load(self.space, self.at(index), self.dtype, 1, wanted)[..., 0]

    def put(self, index: Any, values: Any, wanted: Any = True) -> None:
        memory.store(self.space, self.at(index), as_value(values, self.dtype)[..., None], wanted)

    __getitem__, __setitem__ = get, put

    def read(self, index: Any, count: int, wanted: Any = True) -> Value:
        """Record number `index`, where each is `count` elements and at most 16 bytes. They lie on a new last axis."""
        return memory.load(self.space, self._record(index, count), self.dtype, count, wanted)

    def write(self, index: Any, values: Value, wanted: Any = True) -> None:
        memory.store(self.space, self._record(index, values.shape[-1]), values.astype(self.dtype), wanted)

    def _record(self, index: Any, count: int) -> Value:
        return self.view(np.dtype(f"V{count * self.dtype.itemsize}")).at(index)

    def atomic(self, operation: str, index: Any, *values: Any) -> Value:
        old: Value = memory.atomic(operation, self.space, self.dtype)(self.at(index), *values)
        return old

    def search(self, start: Any, stop: Any, key: Any, pitch: int = 1) -> Value:
        """The first of some sorted records whose first element is not under `key`, or else `stop`."""
        low, count = variable(start, i32, name="low"), variable(stop - start, i32, name="count")
        for _ in loop_while(lambda: count > 0):
            half = count >> 1
            under = memory.load(self.space, self._record(low + half, pitch), self.dtype)[0] < key
            low[...], count[...] = np.where(under, low + half + 1, low), np.where(under, count - half - 1, half)
        return low
