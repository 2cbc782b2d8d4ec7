"""Mirrors: host arrays as a device has them for the length of a call."""

import functools
import math
import operator
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import attrs
import numpy as np

from ..backends import Device
from ..backends.device import Buffer
from ..lang import dtypes
from ..lang.dtypes import DType
from ..lang.tensor import row_major, span
from .base import ArrayInfo, Framework


@attrs.frozen(eq=False)
class Mirror:
    device: Device
    stream: int
    info: ArrayInfo
    buffer: Buffer
    offset: int = 0  # of the first element in the buffer

    @classmethod
    def empty(cls, device: Device, stream: int, shape: tuple[int, ...], dtype: DType) -> "Mirror":
        buffer = device.allocate(math.prod(shape) * dtype.itemsize, stream)
        return cls(device, stream, ArrayInfo(dtype, shape, row_major(shape)), buffer)

    @classmethod
    def of(cls, x: np.ndarray, device: Device, stream: int, name: str, *, copy: bool = True) -> "Mirror":
        x, info, offset = _staged(x, device, name)
        memory = _memory(x)
        buffer = (
            device.upload(memory, stream) if copy or device.in_host_memory else device.allocate(len(memory), stream)
        )
        return cls(device, stream, info, buffer, offset)

    @classmethod
    def outline(cls, x: np.ndarray, device: Device, name: str) -> "Mirror":
        """A mirror with the strides and alignment that `of` would give it, but no memory: enough to plan with."""
        x, info, offset = _staged(x, device, name)
        return cls(
            device, 0, info, SimpleNamespace(pointer=_memory(x).ctypes.data if device.in_host_memory else 0), offset
        )

    @property
    def pointer(self) -> int:
        return self.buffer.pointer + self.offset

    def to_numpy(self) -> np.ndarray:
        array = np.empty(self.info.shape, self.info.dtype)
        self.copy_to(array)
        return array

    def copy_to(self, x: np.ndarray) -> None:
        """Wait for the stream, and fill a host array of the same shape."""
        dtype, shape, strides = self.info
        low, high = span(shape, strides, dtype.itemsize)
        byte_strides = tuple(stride * dtype.itemsize for stride in strides)
        alike = x.dtype == dtype and x.strides == byte_strides
        if alike and (x.ctypes.data == self.pointer or high - low == x.nbytes):
            return self.device.download(self.pointer + low, _memory(x), self.stream)
        memory = np.empty(high - low, np.uint8)
        self.device.download(self.pointer + low, memory, self.stream)
        x[...] = np.ndarray(shape, dtype, memory, -low, byte_strides)


def _staged(x: np.ndarray, device: Device, name: str) -> tuple[np.ndarray, ArrayInfo, int]:
    """An array keeps its strides, so that a transpose or a broadcast costs nothing, unless its gaps would be sent too."""
    dtype = dtypes.supported(x.dtype, name)
    usable = x.dtype.isnative and not any(offset % x.itemsize for offset in (x.ctypes.data, *x.strides))
    if not usable or (not device.in_host_memory and len(_memory(x)) > x.nbytes):
        x = np.array(x, dtype, order="K")
    strides = tuple(stride // x.itemsize for stride in x.strides)
    return x, ArrayInfo(dtype, x.shape, strides), -span(x.shape, strides, x.itemsize)[0]


def _memory(x: np.ndarray) -> np.ndarray:
    """All the bytes from an array's lowest to its highest."""
    if not x.size:
        return np.empty(0, np.uint8)
    low, high = np.lib.array_utils.byte_bounds(x)
    lowest = x[(..., *(slice(-1, None) if stride < 0 else slice(1) for stride in x.strides))].reshape(1)
    return np.lib.stride_tricks.as_strided(lowest.view(np.uint8), (high - low,), (1,))


class Mirrors(Framework):
    name = "host"
    pointer = staticmethod(operator.attrgetter("pointer"))

    def read(self, x: Mirror, words: list[Any]) -> Hashable:
        words.append(address := x.pointer)
        return x.device, x.stream, x.info, address & 15

    def device(self, x: Mirror) -> Device:
        return x.device

    def to_numpy(self, x: Mirror) -> np.ndarray:
        return x.to_numpy()

    def info(self, x: Mirror, name: str) -> ArrayInfo:
        return x.info

    def allocator(self, like: Mirror, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        return functools.partial(Mirror.empty, like.device, like.stream, shape, dtype)

    def stream_getter(self, like: Mirror) -> Callable[[], int]:
        stream = like.stream
        return lambda: stream


FRAMEWORK = Mirrors()
