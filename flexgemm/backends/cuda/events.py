"""Ordering work between streams, for memory that other libraries use too."""

import concurrent.futures
import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any

from cuda.bindings import driver as cu

from .driver import CudaError, check
from .gpu import Gpu

_FLAGS = int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING) | int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC)
_keeper = concurrent.futures.ThreadPoolExecutor(1, "flexgemm-keeper")  # its thread starts with its first task


class Event:
    """The work that has been queued so far on a stream or, for None, on all of a GPU's. It may outlive the stream."""

    def __init__(self, device: Gpu, stream: int | None) -> None:
        self._device = device
        with device:
            self._handle = handle = check(cu.cuEventCreate(_FLAGS))
            weakref.finalize(self, cu.cuEventDestroy, handle).atexit = False
            check(cu.cuCtxRecordEvent(device.context, handle) if stream is None else cu.cuEventRecord(handle, stream))

    def precede(self, stream: int) -> None:
        """Make the stream wait for it."""
        with self._device:
            check(cu.cuStreamWaitEvent(stream, self._handle, 0))

    def wait(self) -> None:
        """Make the host wait for it."""
        with self._device:
            check(cu.cuEventSynchronize(self._handle))

    def keep(self, owners: object) -> None:
        """Hold a reference to `owners` until the work is done."""
        try:
            _keeper.submit(self._outlast, owners)
        except RuntimeError:  # the interpreter is shutting down
            self.wait()

    def _outlast(self, owners: object) -> None:
        with self._device:  # in any other mode, this thread's wait would spoil a graph that another is capturing
            cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        self.wait()


def is_capturing(device: Gpu, stream: int) -> bool:
    with device:
        return bool(int(check(cu.cuStreamIsCapturing(stream))))


def free_after(device: Gpu, pointer: int, events: Iterable[Event] | None) -> None:
    """Free pooled memory after these events or, for None, all the work so far. Only a stream of our own waits."""
    with contextlib.suppress(CudaError):
        stream = int(_spare_stream(device))
        for event in [Event(device, None)] if events is None else events:
            event.precede(stream)
        device.free(pointer, stream)


@functools.cache
def _spare_stream(device: Gpu) -> Any:
    with device:
        return check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
