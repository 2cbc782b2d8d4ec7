"""How a call's host arrays reach a device, and its results come back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backends import Device
from ..interop.mirror import Passage, current_stream
from ..lang.dtypes import DType
from .arguments import Arguments


class Crossing:
    """It holds for any arguments with the same key. `written` are the slots of `out`'s arrays, and `new` the results.

    Views of the same memory, such as `x` and `x.T`, cross once.
    """

    def __init__(
        self, arguments: Arguments, device: Device, written: Sequence[int], new: Sequence[tuple[Any, DType]]
    ) -> None:
        arrays = arguments.arrays()
        self.device, self.written, self.new = device, written, new
        self.sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in new]
        self.passages = {at: Passage.of(x.framework.to_numpy(x.array), device) for at, x in arrays.items()}
        # A plain `out` is wholly overwritten, and need not be sent. A layout may leave some of its elements alone.
        self.unsent = {at for at in written if "." not in arrays[at].name and not device.in_host_memory}

    def run(self, words: list[Any], launch: Callable[[list[Any]], object]) -> list[np.ndarray]:
        """`launch` gets the words with addresses for arrays, and then those of the new results, which this gives."""
        on_device, staged, in_host_memory = words.copy(), {}, self.device.in_host_memory
        pointers: dict[tuple[int, int, bool], int] = {}  # the host's own memory may be read-only
        with self.device.transfers(current_stream()) as transfers:
            for at, passage in self.passages.items():
                _, memory = staged[at] = passage.staged(words[at])
                key = memory.ctypes.data, len(memory), in_host_memory and not memory.flags.writeable
                if key not in pointers:
                    pointers[key] = transfers.allocate(len(memory)) if at in self.unsent else transfers.upload(memory)
                on_device[at] = pointers[key] + passage.offset
            wanted = [(on_device[at] - self.passages[at].offset, staged[at][1]) for at in self.written]
            places = list(map(transfers.allocate, self.sizes))
            transfers.flush()
            launch(on_device + places)
            results = [np.empty(shape, dtype) for shape, dtype in self.new]
            transfers.download([*wanted, *zip(places, results, strict=True)])
        for at in self.written:
            if (copy := staged[at][0]) is not words[at]:
                words[at][...] = copy
        return results
