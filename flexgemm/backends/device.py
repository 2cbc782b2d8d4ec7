"""What the rest of the library asks of a backend."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from ..lang import Launch


@attrs.frozen
class Target:
    """What planning needs to know of a GPU."""

    arch: str  # as NVRTC names it
    sms: int
    shared_bytes: int  # the most that one block may have
    memory_bytes: int

    @property
    def capability(self) -> int:
        return int(self.arch[3:].rstrip("a"))

    @property
    def has_wgmma(self) -> bool:
        return self.arch == "sm_90a"

    @property
    def has_tma(self) -> bool:
        """TMA comes with `stmatrix`, clusters and early launch."""
        return self.capability >= 90


# For planning and compiling without the hardware: an A100, an RTX 3090, an RTX 4090, an H100, a B200 and an RTX 5090.
TARGETS = {
    target.arch: target
    for target in (
        Target("sm_80", 108, 163 * 1024, 40 * 2**30),
        Target("sm_86", 82, 99 * 1024, 24 * 2**30),
        Target("sm_89", 128, 99 * 1024, 24 * 2**30),
        Target("sm_90a", 132, 227 * 1024, 80 * 2**30),
        Target("sm_100", 148, 227 * 1024, 180 * 2**30),
        Target("sm_120", 170, 99 * 1024, 32 * 2**30),
    )
}

Program = Callable[[Sequence[Any], int], None]  # runs a list of launches, given the call's words and a stream


class Buffer(Protocol):
    """Device memory, which lives as long as this object does."""

    @property
    def pointer(self) -> int: ...


class Device(Protocol):
    name: str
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
