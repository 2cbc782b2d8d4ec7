"""Mirrors: host arrays as a device has them, and other libraries' device arrays, for the length of a call."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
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

_stream: ContextVar[int] = ContextVar("stream", default=0)
current_stream = _stream.get

# By the host memory's address and length, and whether the buffer is read-only, as the host's own memory can be.
Uploads = dict[tuple[int, int, bool], tuple[Buffer, np.ndarray]]


@attrs.define(eq=False)
class Mirror:
    device: Device
    info: ArrayInfo
    buffer: Buffer
    offset: int = 0  # of the first element in the buffer
    writable: bool = True

    @classmethod
    def empty(cls, device: Device, shape: tuple[int, ...], dtype: DType) -> "Mirror":
        buffer = device.allocate(math.prod(shape) * dtype.itemsize, _stream.get())
        return cls(device, ArrayInfo(dtype, shape, row_major(shape)), buffer)

    @classmethod
    def of(cls, x: np.ndarray, device: Device, uploads: Uploads, *, copy: bool = True) -> "Mirror":
        """Views of the same memory, such as `x` and `x.T`, share one of the `uploads`."""
        info, memory, offset = _staged(x, device)
        key = memory.ctypes.data, len(memory), device.in_host_memory and not memory.flags.writeable
        if key not in uploads:
            needed = copy or device.in_host_memory
            buffer = device.upload(memory, _stream.get()) if needed else device.allocate(len(memory), _stream.get())
            uploads[key] = buffer, memory
        return cls(device, info, uploads[key][0], offset)

    @classmethod
    def outline(cls, x: np.ndarray, device: Device) -> "Mirror":
        """A mirror with the strides and alignment that `of` would give it, but no memory: enough to plan with."""
        info, memory, offset = _staged(x, device)
        return cls(device, info, SimpleNamespace(pointer=memory.ctypes.data if device.in_host_memory else 0), offset)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def pointer(self) -> int:
        return self.buffer.pointer + self.offset

    def to_numpy(self) -> np.ndarray:
        """Wait for the stream, and give a copy with the same strides."""
        dtype, shape, strides = self.info
        if strides == row_major(shape):
            self.device.download(self.pointer, array := np.empty(shape, dtype), _stream.get())
            return array
        low, high = span(shape, strides, dtype.itemsize)
        self.device.download(self.pointer + low, memory := np.empty(high - low, np.uint8), _stream.get())
        return np.ndarray(shape, dtype, memory, -low, [stride * dtype.itemsize for stride in strides])

    def copy_to(self, x: np.ndarray) -> None:
        """Wait for the stream, and fill the host array that this mirrors."""
        if _is_sent_as_it_is(x, self.device):
            self.device.download(self.buffer.pointer, _memory(x), _stream.get())
        else:
            x[...] = self.to_numpy()


def _is_sent_as_it_is(x: np.ndarray, device: Device) -> bool:
    """An array keeps its strides, so that a transpose or a broadcast costs nothing, unless gaps would be sent too."""
    usable = x.dtype.isnative and math.gcd(x.ctypes.data, *x.strides) % x.itemsize == 0
    return usable and (device.in_host_memory or x.flags.forc or len(_memory(x)) <= x.nbytes)


def _staged(x: np.ndarray, device: Device) -> tuple[ArrayInfo, np.ndarray, int]:
    dtype = dtypes.supported(x.dtype, "an array")
    x = x if _is_sent_as_it_is(x, device) else np.array(x, dtype, order="K")
    strides = tuple(stride // x.itemsize for stride in x.strides)
    return ArrayInfo(dtype, x.shape, strides), _memory(x), 0 if x.flags.forc else -span(x.shape, strides, x.itemsize)[0]


def _memory(x: np.ndarray) -> np.ndarray:
    """All the bytes from an array's lowest to its highest."""
    if x.flags.forc:
        return x.ravel("K").view(np.uint8)
    low, high = np.lib.array_utils.byte_bounds(x)
    lowest = x[tuple(slice(-1, None) if stride < 0 else slice(1) for stride in x.strides)].reshape(1)
    return np.lib.stride_tricks.as_strided(lowest.view(np.uint8), (high - low,), (1,))


@contextlib.contextmanager
def on_stream(handle: int) -> Iterator[None]:
    token = _stream.set(handle)
    try:
        yield
    finally:
        _stream.reset(token)


class Mirrors(Framework):
    name = "mirrored"
    pointer = staticmethod(operator.attrgetter("pointer"))

    def read(self, x: Mirror, words: list[Any]) -> object:
        words.append(address := x.pointer)
        return x.info.shape, x.info.strides, address & 15, x.device, x.info.dtype, x.writable

    def check_writable(self, x: Mirror, name: str) -> None:
        if not x.writable:
            raise ValueError(f"{name} is read-only")

    def device(self, x: Mirror) -> Device:
        return x.device

    def to_numpy(self, x: Mirror) -> np.ndarray:
        return x.to_numpy()

    def info(self, x: Mirror) -> ArrayInfo:
        return x.info

    def allocator(self, like: Mirror, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        device, info = like.device, ArrayInfo(dtype, shape, row_major(shape))
        size = math.prod(shape) * dtype.itemsize
        return lambda: Mirror(device, info, device.allocate(size, _stream.get()))

    def stream_getter(self, like: Mirror) -> Callable[[], int]:
        return current_stream

    def stream_setter(self, like: Mirror) -> Callable[[int], contextlib.AbstractContextManager[Any]]:
        return on_stream


FRAMEWORK = Mirrors()
