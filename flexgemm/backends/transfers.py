"""The copies to and from a device that one call makes, one at a time. A device may do better: see `cuda/trays.py`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from .device import Buffer, Device


class Transfers:
    """In a `with`: upload and allocate, flush, launch, and download. The device memory lasts until the block ends.

    Host arrays are contiguous, and those that are uploaded are vectors of bytes.
    """

    def __init__(self, device: "Device", stream: int) -> None:
        self.device, self.stream = device, stream
        self._buffers: list[Buffer] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._buffers.clear()

    def upload(self, memory: np.ndarray) -> int:
        """The address that its bytes will have."""
        self._buffers.append(buffer := self.device.upload(memory, self.stream))
        return buffer.pointer

    def allocate(self, size: int) -> int:
        self._buffers.append(buffer := self.device.allocate(size, self.stream))
        return buffer.pointer

    def flush(self) -> None:
        """Have every upload queued on the stream."""

    def download(self, wanted: Sequence[tuple[int, np.ndarray]]) -> None:
        """Fill each array from its address, once the stream's work is done."""
        for pointer, memory in wanted:
            self.device.download(pointer, memory, self.stream)
