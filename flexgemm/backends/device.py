"""What the rest of the library asks of a backend."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ..lang import Launch
from .targets import Target
from .transfers import Transfers

Program = Callable[[Sequence[Any], int], None]  # runs a list of launches, given the call's words and a stream
SLATE_BYTES = 128


class Buffer(Protocol):
    """Device memory, which lives as long as this object does."""

    @property
    def pointer(self) -> int: ...


class Mailbox(Protocol):
    """How a kernel tells the host something, with no copy and no wait for later kernels."""

    page: int  # the address of device memory, which is zeros at first
    slate: int  # and of `SLATE_BYTES` that the host sees. A kernel sets their last word to 1, after the others

    def wait(self, stream: int) -> bytes:
        """For that word, which it resets. It gives the slate's bytes."""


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

    def transfers(self, stream: int) -> Transfers:
        """For all the host arrays of one call."""

    def copy(self, target: int, source: int, size: int, stream: int) -> None: ...

    def clear(self, pointer: int, size: int, stream: int) -> None: ...

    def mailbox(self, size: int, stream: int) -> Mailbox:
        """With a page of that size."""

    def timer(self, works: Sequence[Callable[[int], None]]) -> Callable[[], list[float]]:
        """Each of `works` queues launches on a stream. The timer runs them in turn, and gives each one's seconds."""
