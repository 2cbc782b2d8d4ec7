"""What a call on DLPack or CUDA-interface arrays gives back."""

import math
import weakref
from typing import Any, NoReturn, cast

import numpy as np

from ..backends.cuda.events import Event, free_after
from ..backends.cuda.gpu import Allocation, Gpu
from ..lang.dtypes import DType
from . import dlpack
from .base import stream_handle
from .mirror import Mirror, on_stream


class History:
    """The work that has used an allocation. It keeps events, since a user's stream may be destroyed at any time."""

    def __init__(self, device: Gpu, done: Event, stream: int) -> None:
        self.device, self.write, self.uses = device, done, {stream: done}
        self.exported = False  # from then on, streams that we know nothing of may use it

    def precede(self, stream: int, writing: bool) -> None:
        """Make the stream wait until it may read the memory, or write it."""
        if self.exported:
            Event(self.device, None).precede(stream)
        else:
            for event in list(self.uses.values()) if writing else [self.write]:
                event.precede(stream)

    def add(self, done: Event, stream: int, writing: bool) -> None:
        if writing:
            self.write, self.uses = done, {}
        self.uses[stream] = done

    def free(self, pointer: int) -> None:
        if self.uses.keys() == {0} and not self.exported:  # so that the stream's next call can have it at once
            self.device.free(pointer, 0)
        else:
            free_after(self.device, pointer, None if self.exported else self.uses.values())


class DeviceArray:
    """A contiguous array on a GPU, which exports DLPack and the CUDA array interface.

    Calls make these, and take them as inputs and as `out`. Whatever uses one is ordered after the call that wrote it.
    """

    def __init__(self, mirror: Mirror, done: Event, stream: int) -> None:
        """It takes over a new array, which the work up to `done` on `stream` has written."""
        self._mirror, self._history = mirror, History(cast(Gpu, mirror.device), done, stream)
        cast(Allocation, mirror.buffer).finalizer.detach()
        weakref.finalize(mirror.buffer, self._history.free, mirror.pointer).atexit = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._mirror.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self._mirror.info.dtype

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self._mirror.device.label!r})"

    def to_numpy(self) -> np.ndarray:
        """A copy on the host. It waits for the array."""
        self._history.precede(0, writing=False)
        with on_stream(0):
            return self._mirror.to_numpy()

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        raise TypeError("a DeviceArray is on a GPU; its to_numpy() copies it to the host")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self._history.device.ordinal

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The consumer's `stream` is made to wait for the array, unless it is -1. The host does not wait."""
        here = self.__dlpack_device__()
        there = here if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if there != here:
            if there != (dlpack.CPU, 0) or copy is False:
                raise BufferError(f"this array is on DLPack's device {here}, and can only be copied to the host")
            return dlpack.exported(self.to_numpy(), there, max_version, copied=True)
        source = self._copy() if copy else self
        memory = dlpack.Memory(source._mirror.pointer, source._mirror.info, True, source)
        capsule = dlpack.exported(memory.as_numpy(), here, max_version, copied=bool(copy))
        if stream != dlpack.NO_STREAM:
            source._history.write.precede(0 if stream is None else stream_handle(stream))
        source._history.exported = True
        return capsule

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """It waits for the array, and names no stream: PyTorch would ignore one, and others wait for it on the host."""
        if self.dtype.type.__module__ != "numpy":
            raise AttributeError(f"the CUDA array interface has no {self.dtype}; use DLPack")
        self._history.write.wait()
        self._history.exported = True
        data = 0 if 0 in self.shape else self._mirror.pointer, False
        typestr = self.dtype.str
        return {"version": 3, "data": data, "typestr": typestr, "shape": self.shape, "strides": None, "stream": None}

    def _copy(self) -> "DeviceArray":
        device = self._history.device
        self._history.precede(0, writing=False)
        with on_stream(0):
            mirror = Mirror.empty(device, self.shape, self.dtype)
        device.copy(mirror.pointer, self._mirror.pointer, math.prod(self.shape) * self.dtype.itemsize, 0)
        self._history.add(done := Event(device, 0), 0, writing=False)
        return DeviceArray(mirror, done, 0)
