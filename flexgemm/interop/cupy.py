"""CuPy's arrays, which are always on a GPU."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from ..backends import Device
from ..backends.cuda.gpu import gpu
from ..lang import dtypes
from ..lang.dtypes import DType
from .base import ArrayInfo, Framework


class CuPy(Framework):
    name = "CuPy"
    has_byte_strides = True
    pointer = staticmethod(operator.attrgetter("data.ptr"))

    def read(self, x: Any, words: list[Any]) -> object:
        memory = x.data
        words.append(address := memory.ptr)
        return x.shape, x.strides, address & 15, "cupy", x.dtype, memory.device_id

    def check(self, x: Any, name: str) -> None:
        dtypes.supported(x.dtype, name)
        if any(offset % x.itemsize for offset in (x.data.ptr, *x.strides)):
            raise ValueError(f"{name} has elements that are not aligned to their own size; pass a copy")

    def device(self, x: Any) -> Device:
        return gpu(x.device.id)

    def to_numpy(self, x: Any) -> np.ndarray:
        array: np.ndarray = cupy.asnumpy(x)
        return array

    def beside(self, like: Any, x: np.ndarray) -> Any:
        with like.device:
            return cupy.asarray(x)

    def info(self, x: Any) -> ArrayInfo:
        return ArrayInfo(
            dtypes.supported(x.dtype, "an array"), x.shape, tuple(stride // x.itemsize for stride in x.strides)
        )

    def allocator(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        ordinal, current = like.device.id, cupy.cuda.runtime.getDevice

        def allocate() -> Any:
            if current() == ordinal:
                return cupy.ndarray(shape, dtype)
            with cupy.cuda.Device(ordinal):
                return cupy.ndarray(shape, dtype)

        return allocate

    def stream_getter(self, like: Any) -> Callable[[], int]:
        current = functools.partial(cupy.cuda.get_current_stream, like.device.id)
        return lambda: current().ptr

    def stream_setter(self, like: Any) -> Callable[[int], contextlib.AbstractContextManager[Any]]:
        return functools.partial(_on_stream, like.device.id)


@contextlib.contextmanager
def _on_stream(ordinal: int, handle: int) -> Iterator[None]:
    stream = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    with cupy.cuda.Device(ordinal), cupy.cuda.Stream.from_external(stream):
        yield


FRAMEWORK = CuPy()
