"""Launching on a stream. New sizes never trace or compile anything."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import Device, Program
from ..lang import launch, overlapped
from ..memo import Bounded
from .binding import Binding, Vector

MAX_VARIANTS = 64  # of one kernel
_programs = Bounded[tuple[tuple[Any, Program], ...]](1024)


class Queue:
    def __init__(self, device: Device, stream: int) -> None:
        self.device, self.stream = device, stream

    def read(self, x: Vector) -> np.ndarray:
        """It waits for the stream."""
        self.device.download(x.address, array := np.empty(x.length, x.dtype), self.stream)
        return array

    def run(self, kernel: Callable[..., None], blocks: int, *arguments: Any, beside: bool = False) -> None:
        """In the kernel, an int is an int32 and a vector is a `Pointer`. It may run `beside` the last one."""
        if blocks:
            for read, program in (known := _programs.get(key := (kernel, self.device, beside), ())):
                if words := read(blocks, *arguments):
                    return program(words, self.stream)
            binding = Binding((blocks, *arguments))
            traced = launch(overlapped(kernel, beside) if self.device.target.has_tma else kernel, *binding.trees)
            _programs[key] = (binding.words, self.device.load([traced])), *known[: MAX_VARIANTS - 1]
            self.run(kernel, blocks, *arguments, beside=beside)
