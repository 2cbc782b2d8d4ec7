"""Moving large host arrays through pinned buffers: threads copy some chunks while the GPU's DMA moves others.

Only the caller's thread uses the driver, so contexts and per-thread streams mean what they do for a direct copy.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cu

from .copiers import Copiers
from .driver import check

STAGED_FROM = 4 * 2**20  # bytes, under which an array is left to the driver
CHUNK_BYTES = 4 * 2**20  # of a pinned buffer
LEAST_CHUNK_BYTES = 2**20  # an array that would not fill a ring is cut finer, down to this
THREADS = 8  # that copy for one ring, which has two buffers for each
RINGS = 2  # transfers that can be staged at once on a GPU
TOUCH_STRIDE = 1024  # under a page, since NumPy keeps the GIL for a loop of few elements


class Unavailable(Exception):
    """No thread can be started, or no memory set aside."""


def pinned(size: int) -> tuple[int, np.ndarray]:
    """The address and the bytes of new pinned memory."""
    status, address = cu.cuMemHostAlloc(size, 0)
    if status:
        raise Unavailable
    return int(address), np.asarray((ctypes.c_uint8 * size).from_address(int(address)))


class _Chunk(NamedTuple):
    host: np.ndarray
    pointer: int  # on the device
    stream: int


class _Buffer:
    """Pinned memory, which is never freed. One thread or one DMA uses it at a time, and `wait` waits for that."""

    def __init__(self, size: int) -> None:
        self.address, self.bytes = pinned(size)
        self.event = check(cu.cuEventCreate(int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)))
        self.pending: Callable[[], object] | None = None

    def wait(self) -> None:
        if self.pending is not None:
            self.pending()
            self.pending = None

    def send(self, chunk: _Chunk) -> None:
        check(cu.cuMemcpyHtoDAsync(chunk.pointer, self.address, len(chunk.host), chunk.stream))
        self._record(chunk.stream)

    def receive(self, chunk: _Chunk) -> None:
        check(cu.cuMemcpyDtoHAsync(self.address, chunk.pointer, len(chunk.host), chunk.stream))
        self._record(chunk.stream)

    def _record(self, stream: int) -> None:
        check(cu.cuEventRecord(self.event, stream))
        self.pending = lambda: check(cu.cuEventSynchronize(self.event))


_Stage = Callable[[_Buffer, _Chunk], None]


class _Ring:
    """The buffers and threads of one transfer at a time. Each is made when it is first needed."""

    def __init__(self) -> None:
        self.threads, self.length, self.chunk_bytes = THREADS, 2 * THREADS, CHUNK_BYTES
        self.buffers: list[_Buffer] = []
        self.copiers: Copiers | None = None

    def upload(self, pointer: int, memory: np.ndarray, stream: int) -> None:
        """On return the array has been read, though its last chunks may still be on their way."""
        self._pipeline(self._chunks(pointer, memory, stream), self._fill, _Buffer.send, 3 * self.length // 4)

    def download(self, pointer: int, memory: np.ndarray, stream: int) -> None:
        chunks = self._chunks(pointer, memory, stream)
        for at, chunk in enumerate(chunks if memory.flags.owndata else ()):  # a new array, and not a view of `out`
            buffer = self._idle(at)  # the chunk's own, so this is over before its contents come
            if cu.cuStreamQuery(stream)[0] != cu.CUresult.CUDA_ERROR_NOT_READY:
                break
            self._start(buffer, chunk.host[::TOUCH_STRIDE], np.uint8(0))  # page faults, while the kernels run
        self._pipeline(chunks, _Buffer.receive, self._drain, self.length // 4)
        for buffer in self.buffers[: len(chunks)]:
            buffer.wait()

    def settle(self, stream: int) -> None:
        """After a transfer that stopped at any point, wait for all that it may have started."""
        if self.copiers is not None:
            self.copiers.close()
            self.copiers = None
        cu.cuStreamSynchronize(stream)
        for buffer in self.buffers:
            cu.cuEventSynchronize(buffer.event)  # it may be an earlier transfer's, on another stream
            buffer.pending = None

    def _chunks(self, pointer: int, memory: np.ndarray, stream: int) -> list[_Chunk]:
        flat = memory.ravel("K").view(np.uint8)
        size = min(self.chunk_bytes, LEAST_CHUNK_BYTES * -(-len(flat) // (self.length * LEAST_CHUNK_BYTES)))
        return [_Chunk(flat[at : at + size], pointer + at, stream) for at in range(0, len(flat), size)]

    def _pipeline(self, chunks: list[_Chunk], first: _Stage, second: _Stage, lead: int) -> None:
        """Start both stages of each chunk, with the first running `lead` chunks ahead."""
        for at in range(len(chunks) + lead):
            if at < len(chunks):
                first(self._idle(at), chunks[at])
            if at >= lead:
                second(self._idle(at - lead), chunks[at - lead])

    def _idle(self, number: int) -> _Buffer:
        """That chunk's buffer, once nothing is using it."""
        if number == len(self.buffers) < self.length:
            self.buffers.append(_Buffer(self.chunk_bytes))
        (buffer := self.buffers[number % self.length]).wait()
        return buffer

    def _fill(self, buffer: _Buffer, chunk: _Chunk) -> None:
        self._start(buffer, buffer.bytes[: len(chunk.host)], chunk.host)

    def _drain(self, buffer: _Buffer, chunk: _Chunk) -> None:
        self._start(buffer, chunk.host, buffer.bytes[: len(chunk.host)])

    def _start(self, buffer: _Buffer, target: np.ndarray, source: Any) -> None:
        try:
            self.copiers = self.copiers or Copiers(self.threads)
        except RuntimeError:
            raise Unavailable from None
        buffer.pending = self.copiers.start(target, source)


class Staging:
    """One GPU's rings. Its context must be current, which it cannot be in a forked child.

    Each method says whether it made the transfer; if not, the driver's own copy should. No caller waits for a ring.
    """

    def __init__(self) -> None:
        self._spare = [_Ring() for _ in range(RINGS)]

    def upload(self, pointer: int, memory: np.ndarray, stream: int) -> bool:
        return self._staged(_Ring.upload, pointer, memory, stream)

    def download(self, pointer: int, memory: np.ndarray, stream: int) -> bool:
        return self._staged(_Ring.download, pointer, memory, stream)

    def _staged(self, transfer: Callable[..., None], pointer: int, memory: np.ndarray, stream: int) -> bool:
        if memory.nbytes < STAGED_FROM or sys.is_finalizing():  # by then no other thread runs
            return False
        if _is_pinned(memory) or int(check(cu.cuStreamIsCapturing(stream))):
            return False
        try:
            ring = self._spare.pop()
        except IndexError:
            return False
        is_usable = False
        try:
            transfer(ring, pointer, memory, stream)
            is_usable = True
        except BaseException as error:
            ring.settle(stream)
            is_usable = True
            if isinstance(error, Unavailable):
                return False
            raise
        finally:  # after a second interrupt, its buffers may still be in use
            self._spare.append(ring if is_usable else _Ring())
        return True


def _is_pinned(memory: np.ndarray) -> bool:
    """The driver knows nothing of other host memory."""
    return not cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, memory.ctypes.data)[0]
