"""What the rest of the library asks of a backend."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ..lang import Launch
from .targets import Target

Program = Callable[[Sequence[Any], int], None]  # runs a list of launches, given the call's words and a stream


class Buffer(Protocol):
    """Device memory, which lives as long as this object does."""

    @property
    def pointer(self) -> int: ...


class Device(Protocol):
    label: str  # short, for messages
    target: Target
    in_host_memory: bool  # kernels can use host arrays where they are

    def check_size(self, operations: int) -> None:
        """Refuse a problem that this device could not finish in reasonable time."""

    def load(self, launches: Sequence[Launch]) -> Program: ...
    def allocate(self, size: int, stream: int) -> Buffer: ...
    def upload(self, memory: np.ndarray, stream: int) -> Buffer:
        """A buffer with the bytes of a contiguous host array."""

    def download(self, pointer: int, memory: np.ndarray, stream: int) -> None:
        """Fill a contiguous host array from the device, once the stream's work is done."""

    def copy(self, target: int, source: int, size: int, stream: int) -> None: ...

    def clear(self, pointer: int, size: int, stream: int) -> None: ...

    def timer(self, works: Sequence[Callable[[int], None]]) -> Callable[[], list[float]]:
        """Each of `works` queues launches on a stream. The timer runs them in turn, and gives each one's seconds."""
