"""Global memory: the host's own, at its real addresses, but only where a live buffer is."""

import operator
import weakref

import numpy as np

from ..device import SLATE_BYTES
from .errors import DeadlockError, MemoryFault

POISON = 0xFF  # NaN in every float type


class HostBuffer:
    def __init__(self, memory: np.ndarray) -> None:
        self.bytes = memory.reshape(-1).view(np.uint8)
        self.pointer = int(memory.ctypes.data)


class GlobalMemory:
    def __init__(self) -> None:
        # Threads can copy this in one step. A lock that one of them held would stay held in a forked child.
        self._buffers: set[weakref.ref[HostBuffer]] = set()

    def adopt(self, memory: np.ndarray) -> HostBuffer:
        buffer = HostBuffer(memory)
        self._buffers.add(weakref.ref(buffer, self._buffers.discard))
        return buffer

    def allocate(self, size: int) -> HostBuffer:
        memory = np.full(size + 256, POISON, np.uint8)
        start = -memory.ctypes.data % 256
        return self.adopt(memory[start : start + size])

    def span(self, start: int, stop: int, *, writing: bool = False) -> np.ndarray:
        """The bytes from address `start` to `stop`, which must lie in one buffer."""
        for buffer in filter(None, map(operator.call, self._buffers.copy())):
            inside = buffer.pointer <= start and stop <= buffer.pointer + len(buffer.bytes)
            if inside and (buffer.bytes.flags.writeable or not writing):
                return buffer.bytes[start - buffer.pointer : stop - buffer.pointer]
        raise MemoryFault(
            f"out-of-bounds {'store to' if writing else 'load from'} global memory: "
            f"no {'writable ' * writing}array holds the addresses {start:#x} to {stop:#x}"
        )

    def _rows(self, addresses: np.ndarray, size: int, writing: bool) -> tuple[np.ndarray, np.ndarray]:
        if (addresses % size).any():
            raise MemoryFault(f"a {size}-byte access to global memory is misaligned")
        start = int(addresses.min())
        rows = self.span(start, int(addresses.max()) + size, writing=writing).reshape(-1, size)
        return rows, (addresses - start) // size

    def load(self, addresses: np.ndarray, size: int) -> np.ndarray:
        rows, index = self._rows(addresses, size, False)
        return rows.take(index, 0)

    def store(self, addresses: np.ndarray, data: np.ndarray) -> None:
        rows, index = self._rows(addresses, data.shape[1], True)
        rows[index] = data


class HostMailbox:
    def __init__(self, memory: GlobalMemory, size: int) -> None:
        self._page, self._slate = memory.allocate(size), memory.allocate(SLATE_BYTES)
        self.page, self.slate = self._page.pointer, self._slate.pointer
        self._page.bytes[:] = self._slate.bytes[-4:] = 0

    def wait(self, stream: int) -> bytes:
        if not self._slate.bytes[-4]:
            raise DeadlockError("the host is waiting for a mailbox that no kernel wrote to")
        self._slate.bytes[-4] = 0
        return bytes(self._slate.bytes)
