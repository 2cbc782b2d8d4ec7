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


@attrs.frozen
class Passage:
    """How a host array lies on a device. That goes by its type, shape, strides and address modulo 16."""

    info: ArrayInfo
    offset: int  # of the first element, from the lowest byte
    is_copied: bool

    @classmethod
    def of(cls, x: np.ndarray, device: Device) -> "Passage":
        return _staged(x, device)[0]

    def staged(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The array, or the copy that is sent in its place; and the bytes of that."""
        x = _packed(x, self.info.dtype) if self.is_copied else x
        return x, _memory(x)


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
    def of(cls, x: np.ndarray, device: Device) -> "Mirror":
        passage, memory = _staged(x, device)
        return cls(device, passage.info, device.upload(memory, _stream.get()), passage.offset)

    @classmethod
    def outline(cls, x: np.ndarray, device: Device) -> "Mirror":
        """A mirror with the strides and alignment that `of` would give it, but no memory: enough to plan with."""
        passage, memory = _staged(x, device)
        return cls.at((memory.ctypes.data if device.in_host_memory else 0) + passage.offset, passage.info, device)

    @classmethod
    def at(cls, pointer: int, info: ArrayInfo, device: Device) -> "Mirror":
        """Of memory that it does not keep alive."""
        return cls(device, info, SimpleNamespace(pointer=pointer))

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


def _is_sent_as_it_is(x: np.ndarray, device: Device) -> bool:
    """An array keeps its strides, so that a transpose or a broadcast costs nothing, unless gaps would be sent too."""
    usable = x.dtype.isnative and math.gcd(x.ctypes.data, *x.strides) % x.itemsize == 0
    return usable and (device.in_host_memory or x.flags.forc or len(_memory(x)) <= x.nbytes)


def _packed(x: np.ndarray, dtype: DType) -> np.ndarray:
    return np.array(x, dtype, order="K")


def _staged(x: np.ndarray, device: Device) -> tuple[Passage, np.ndarray]:
    dtype, is_copied = dtypes.supported(x.dtype, "an array"), not _is_sent_as_it_is(x, device)
    x = _packed(x, dtype) if is_copied else x
    strides = tuple(stride // x.itemsize for stride in x.strides)
    offset = 0 if x.flags.forc else -span(x.shape, strides, x.itemsize)[0]
    return Passage(ArrayInfo(dtype, x.shape, strides), offset, is_copied), _memory(x)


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
