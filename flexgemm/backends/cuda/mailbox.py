"""A kernel's message, written straight to pinned memory. The host need not wait for the rest of the stream."""

import ctypes
import weakref
from contextlib import AbstractContextManager, suppress
from typing import Any

from cuda.bindings import driver as cu

from ..device import SLATE_BYTES
from .driver import CudaError, check

_BUSY = cu.CUresult.CUDA_ERROR_NOT_READY


class GpuMailbox:
    def __init__(self, context: AbstractContextManager[Any], size: int, stream: int) -> None:
        self._context, held = context, list[tuple[Any, int]]()
        weakref.finalize(self, _release, context, held).atexit = False
        with context:
            self.page = int(check(cu.cuMemAlloc(size)))
            held.append((cu.cuMemFree, self.page))
            self.slate = int(check(cu.cuMemHostAlloc(SLATE_BYTES, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
            held.append((cu.cuMemFreeHost, self.slate))
            check(cu.cuMemsetD8Async(self.page, 0, size, stream))
        self._bytes = memoryview((ctypes.c_char * SLATE_BYTES).from_address(self.slate)).cast("B")
        self._bytes[-4] = 0

    def wait(self, stream: int) -> bytes:
        """The query frees the GIL, and reports a stream that has failed."""
        slate = self._bytes
        if not slate[-4]:
            with self._context:
                while not slate[-4] and (status := cu.cuStreamQuery(stream))[0] == _BUSY:
                    pass
            if not slate[-4]:
                check(status)
                raise CudaError("the stream has finished, but no kernel wrote to the mailbox")
        slate[-4] = 0
        return slate.tobytes()


def _release(context: AbstractContextManager[Any], held: list[tuple[Any, int]]) -> None:
    """Only a call that failed drops its mailbox, and its kernels may still be running."""
    with suppress(CudaError), context:
        check(cu.cuCtxSynchronize())
        for free, address in held:
            free(address)
