"""Moving a call's small host arrays together: one copy to the GPU, one back, one wait, and no allocation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np
from cuda.bindings import driver as cu

from ..transfers import Transfers
from .driver import check
from .staging import Unavailable, pinned

if TYPE_CHECKING:
    from .gpu import Gpu

TRAY_BYTES = 4 * 2**20
LARGEST_BYTES = 2**20  # of an array on a tray, whose copy on the host is not overlapped with any DMA
TRAYS = 4  # calls that can have one at once on a GPU
ALIGNMENT = 256  # as the driver's allocations have


class Tray:
    """Pinned memory, and as much on the device. Neither is ever freed."""

    def __init__(self, device: "Gpu", stream: int) -> None:
        if int(check(cu.cuStreamIsCapturing(stream))):  # the memory would be the graph's
            raise Unavailable
        memory = device.allocate(TRAY_BYTES, stream)
        self.address, self.bytes = pinned(TRAY_BYTES)
        self.pointer = memory.pointer
        memory.finalizer.detach()


def unmade() -> list[Tray | None]:
    """A GPU's spare trays, each of which is made when it is first needed."""
    return [None] * TRAYS


class TrayTransfers(Transfers):
    """An array that is large, or finds no room or no tray, crosses by itself. No caller waits for a tray.

    A tray is idle whenever it is spare, so that any thread and any stream may have it next.
    """

    device: "Gpu"

    def __init__(self, device: "Gpu", stream: int) -> None:
        super().__init__(device, stream)
        self._tray: Tray | None = None
        self._has_asked = self._is_idle = False
        self._used = self._filled = 0

    def __enter__(self) -> Self:
        self.device.__enter__()  # which fails in a forked child, where the pinned memory is gone
        return self

    def __exit__(self, *error: object) -> None:
        try:
            if self._tray is not None and not self._is_idle:
                cu.cuStreamSynchronize(self.stream)  # if it is refused, nothing can be running either
                self._is_idle = True
        finally:
            if self._tray is not None:  # after a second interrupt, it may still be in use
                self.device.trays.append(self._tray if self._is_idle else None)
            super().__exit__()
            self.device.__exit__()

    def upload(self, memory: np.ndarray) -> int:
        start = self._used
        if (tray := self._with_room(len(memory))) is None:
            return super().upload(memory)
        self._filled = start + len(memory)
        tray.bytes[start : self._filled] = memory
        return tray.pointer + start

    def allocate(self, size: int) -> int:
        start = self._used
        return super().allocate(size) if (tray := self._with_room(size)) is None else tray.pointer + start

    def flush(self) -> None:
        if self._tray is not None and self._filled:
            check(cu.cuMemcpyHtoDAsync(self._tray.pointer, self._tray.address, self._filled, self.stream))

    def download(self, wanted: Sequence[tuple[int, np.ndarray]]) -> None:
        if (tray := self._tray) is None:
            return super().download(wanted)
        small, others, low, high = [], [], self._used, 0
        for pointer, memory in wanted:
            if 0 <= (start := pointer - tray.pointer) < self._used:
                small.append((start, stop := start + memory.nbytes, memory))
                low, high = min(low, start), max(high, stop)
            else:
                others.append((pointer, memory))
        if low < high:
            check(cu.cuMemcpyDtoHAsync(tray.address + low, tray.pointer + low, high - low, self.stream))
        super().download(others)
        check(cu.cuStreamSynchronize(self.stream))
        self._is_idle = True
        for start, stop, memory in small:
            memory.ravel("K").view(np.uint8)[:] = tray.bytes[start:stop]

    def _with_room(self, size: int) -> Tray | None:
        """The tray, if it has room for so many bytes, which are then taken. Even none get an address of their own."""
        if size > LARGEST_BYTES or self._used + size >= TRAY_BYTES:
            return None
        if not self._has_asked:
            self._has_asked, self._tray = True, self._taken()
        self._used += (size or 1) + -(size or 1) % ALIGNMENT
        return self._tray

    def _taken(self) -> Tray | None:
        try:
            tray = self.device.trays.pop()
        except IndexError:
            return None
        try:
            tray = tray or Tray(self.device, self.stream)
        except (Unavailable, MemoryError):
            pass
        finally:
            if tray is None:
                self.device.trays.insert(0, None)
        return tray
