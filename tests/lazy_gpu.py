"""A stand-in for the driver, whose streams run only what is waited for, so that a missing wait gives wrong values.

Its kernels run on the emulator. No stream waits for another unless it is told to, and freed memory is poisoned.
"""

import itertools
import threading
import weakref

import numpy as np
from cuda.bindings import driver as cu

from flexgemm.backends.cuda import driver, events, gpu, staging, trays
from flexgemm.backends.emulator import Emulator
from flexgemm.interop import dlpack, loans

OK = cu.CUresult.CUDA_SUCCESS


class Work:
    def __init__(self, action, after):
        self.action, self.after, self.done = action, after, threading.Event()

    def force(self):
        if not self.done.is_set():
            for earlier in self.after:
                earlier.force()
            self.action()
            self.done.set()


class LazyGpu(gpu.Gpu):
    """It is both the device and, through its `cu...` methods, the driver."""

    def __init__(self, monkeypatch):
        self.emulator = Emulator()
        self.ordinal, self.label, self.target, self.context, self.pool = 0, "cuda:0", self.emulator.target, 0, 0
        self.tails, self.recorded, self.blocks, self.capturing = {}, {}, {}, set()
        self.handles, self.host_waits = itertools.count(100), 0
        self.staging, self.trays = staging.Staging(), []  # it pins no memory
        for module in (gpu, events, staging, trays):
            monkeypatch.setattr(module, "cu", self)
        monkeypatch.setattr(loans, "gpu", lambda ordinal: self)
        monkeypatch.setattr(driver, "ordinal_of", lambda pointer: 0)
        monkeypatch.setattr(driver, "current_ordinal", lambda: 0)

    def queue(self, stream, action=lambda: None, after=()):
        stream = 0 if stream == dlpack.LEGACY_STREAM else stream
        self.tails[stream] = Work(action, [*after, *self.queued(stream)])

    def queued(self, stream):
        return [x for x in [self.tails.get(0 if stream == dlpack.LEGACY_STREAM else stream)] if x]

    def finish(self, last=None):
        """Run everything, with one stream as late as it can be."""
        for stream in sorted(self.tails, key=lambda stream: stream == last):
            self.tails[stream].force()

    def load(self, launches):
        program = self.emulator.load(launches)
        return lambda words, stream: self.queue(stream, lambda words=tuple(words): program(words, 0))

    def free(self, pointer, stream):
        self.queue(stream, lambda: self.blocks.pop(pointer).bytes.fill(0xFF))

    def __enter__(self): ...
    def __exit__(self, *error): ...

    CUstream_flags, CUstreamCaptureMode = cu.CUstream_flags, cu.CUstreamCaptureMode

    def cuMemAllocFromPoolAsync(self, size, pool, stream):
        block = self.emulator.allocate(size, 0)
        self.blocks[block.pointer] = block
        return OK, block.pointer

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        staged = _bytes(source, size).copy()
        return OK, self.queue(stream, lambda: np.copyto(_bytes(target, size), staged))

    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        return OK, self.queue(stream, lambda: np.copyto(_bytes(target, size), _bytes(source, size)))

    cuMemcpyDtoHAsync = cuMemcpyDtoDAsync

    def cuStreamCreate(self, flags):
        return OK, next(self.handles)

    cuEventCreate = cuStreamCreate

    def cuEventDestroy(self, event):
        return OK, self.recorded.pop(event)

    def cuEventRecord(self, event, stream):
        self.recorded[event] = self.queued(stream)
        return (OK,)

    def cuCtxRecordEvent(self, context, event):
        self.recorded[event] = list(self.tails.values())
        return (OK,)

    def cuStreamWaitEvent(self, stream, event, flags):
        return OK, self.queue(stream, after=self.recorded[event])

    def cuStreamSynchronize(self, stream):
        return self._wait(self.queued(stream))

    def cuEventSynchronize(self, event):
        return self._wait(self.recorded[event])

    def _wait(self, works):
        """Only the test's own thread drives the work, so that its order is repeatable."""
        drives = threading.current_thread() is threading.main_thread()
        self.host_waits += drives
        for work in works:
            work.force() if drives else work.done.wait(60)
        return (OK,)

    def cuStreamIsCapturing(self, stream):
        return OK, stream in self.capturing

    def cuThreadExchangeStreamCaptureMode(self, mode):
        return OK, mode


def _bytes(pointer, size):
    return dlpack.Memory(pointer, (np.dtype("u1"), (size,), (1,)), True, None).as_numpy()


class Owned:
    """Another library's view of `values`. Once it is dropped, its allocator reuses the memory in `stream`'s order."""

    def __init__(self, device, values, stream=7):
        self.device, self.values, self.stream = device, values, stream
        whole = values if values.base is None else values.base
        device.blocks[object()] = device.emulator.memory.adopt(whole.ravel("K"))
        weakref.finalize(self, device.queue, stream, lambda: whole.fill(99))

    def fill(self, value):
        self.device.queue(self.stream, lambda values=self.values: values.fill(value))

    def to_numpy(self):
        """As its owner sees it, on its own stream."""
        self.device.cuStreamSynchronize(self.stream)
        return self.values.copy()


class OwnedDLPack(Owned):
    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, *, stream, max_version=None):
        assert stream > 0
        self.device.queue(stream, after=self.device.queued(self.stream))
        return dlpack.exported(self.values, self.__dlpack_device__(), max_version, copied=False)


class OwnedInterface(Owned):
    @property
    def __cuda_array_interface__(self):
        return self.values.__array_interface__ | {"stream": self.stream}


class OwnedInterface2(Owned):
    @property
    def __cuda_array_interface__(self):
        return self.values.__array_interface__ | {"version": 2}
