"""Guard bytes: round a call's arrays, and round every buffer that the library takes on the device."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import attrs
import numpy as np

from flexgemm.backends import Device
from flexgemm.backends.transfers import Transfers
from flexgemm.calling.dispatch import forget_calls
from flexgemm.interop.base import ArrayInfo
from flexgemm.interop.mirror import Mirror

GUARD, UNWRITTEN = 0xFE, 0xFF  # as a float, the one is huge or NaN, and the other is NaN
MARGIN, ARENA_BYTES = 512, 2**28


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + MARGIN, np.uint8)
    return memory[-memory.ctypes.data % MARGIN :][:size]


@attrs.frozen
class Storage:
    """How an array lies in memory. Its axes are counted from the innermost there."""

    order: str = "C"  # or "F"; or "T", with only the last two axes exchanged
    step: int = 1  # the innermost stride, in elements
    pitch: int = 16  # the next stride is rounded up to so many bytes; -1 makes it odd
    flipped: bool = False  # the outer strides are negative
    repeated: int | None = None  # an axis whose stride is zero
    offset: int = 0  # elements past an aligned address
    swapped: bool = False  # on the host: the other byte order
    askew: bool = False  # on the host: a byte past an aligned address

    def strides(self, shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
        axes = list(range(len(shape)))[:: 1 if self.order == "F" else -1]
        axes[:2] = axes[:2][::-1] if self.order == "T" else axes[:2]
        strides, reach = [0] * len(shape), abs(self.step)
        for place, axis in enumerate(axes):
            if place != self.repeated:
                strides[axis] = self.step if place == 0 else -reach if self.flipped else reach
                reach *= max(shape[axis], 1)
                reach = reach | 1 if self.pitch < 0 else reach + -reach % max(self.pitch // itemsize, 1)
        return tuple(strides)


@attrs.frozen(eq=False)
class Held:
    array: Any  # for the library
    view: np.ndarray  # the same place in the arena
    start: int  # its lowest byte there


class Arena:
    """One stretch of guard bytes with a call's arrays in it. Given a device, they are that device's arrays."""

    def __init__(self, device: Device | None) -> None:
        self.device, self.memory, self.top = device, aligned_bytes(ARENA_BYTES), 0
        self.buffer = SimpleNamespace(pointer=0)

    def place(
        self, shape: tuple[int, ...], dtype: np.dtype, storage: Storage, writable: bool, start: int | None = None
    ) -> Held:
        """Room for an array, after the others, or else over them from the byte `start`."""
        size, on_host = dtype.itemsize, self.device is None
        strides = storage.strides(shape, size)
        ends = [max(n - 1, 0) * stride * size for n, stride in zip(shape, strides, strict=True)]
        start = self.top + MARGIN + storage.offset * size if start is None else start - start % size
        start += on_host and storage.askew
        stop = start + sum(map(abs, ends)) + size + MARGIN
        top = max(self.top, stop + -stop % MARGIN)
        self.memory[self.top : top], self.top = GUARD, top
        first = start - sum(end for end in ends if end < 0)
        dtype = dtype.newbyteorder() if on_host and storage.swapped and dtype.isbuiltin == 1 else dtype
        view = np.ndarray(shape, dtype, self.memory, first, [stride * size for stride in strides])
        if self.device is not None:
            return Held(
                Mirror(self.device, ArrayInfo(dtype, shape, strides), self.buffer, first, writable), view, start
            )
        array = view.view()
        array.flags.writeable = writable
        return Held(array, view, start)

    @contextlib.contextmanager
    def watched(self, written: Sequence[Held]) -> Iterator[None]:
        """The block may change the elements of `written`, and no other byte. Their views show what it left."""
        memory = self.memory[: self.top]
        before = memory.copy()
        if self.device is not None:
            buffer = self.device.upload(memory, 0)
            self.buffer.pointer = buffer.pointer
        yield
        if self.device is not None:
            self.device.download(buffer.pointer, memory, 0)
        changed = memory != before
        for view in (x.view for x in written if x.view.size):
            first = view.ctypes.data - memory.ctypes.data
            np.ndarray((*view.shape, view.itemsize), bool, changed, first, (*view.strides, 1))[...] = False
        assert not changed.any(), f"bytes outside the results were written: {np.flatnonzero(changed)}"


@contextlib.contextmanager
def guarded(device: Device) -> Iterator[None]:
    """Every buffer that `device` gives out in the block lies between guards, which are checked at the end.

    The emulator then acts as a GPU does: it works on copies of host arrays.
    """
    device.allocate(1, 0)  # so that the two share a pool
    plain, buffers = copy.copy(device), []

    def fenced(size: int, contents: Any, stream: int) -> SimpleNamespace:
        image = aligned_bytes(size + 2 * MARGIN)
        image[:], image[MARGIN:-MARGIN] = GUARD, contents
        buffers.append((buffer := plain.upload(image, stream), image))
        return SimpleNamespace(pointer=buffer.pointer + MARGIN, whole=buffer)

    def allocate(size: int, stream: int) -> SimpleNamespace:
        return fenced(size, UNWRITTEN, stream)

    def upload(memory: np.ndarray, stream: int) -> SimpleNamespace:
        return fenced(memory.nbytes, memory.reshape(-1).view(np.uint8), stream)

    with contextlib.ExitStack() as stack:
        if device.in_host_memory:  # a host call's plan depends on it
            forget_calls()
            stack.callback(forget_calls)
        ways = {"allocate": allocate, "upload": upload, "transfers": lambda stream: Transfers(device, stream)}
        stack.enter_context(mock.patch.multiple(device, **ways, in_host_memory=False))
        yield
    for buffer, image in buffers:
        device.download(buffer.pointer, image, 0)
        intact = (image[:MARGIN] == GUARD).all() and (image[-MARGIN:] == GUARD).all()
        assert intact, f"a guard of a device buffer of {len(image) - 2 * MARGIN} bytes was written"
