"""What XLA's custom call does: launch on its buffers and its stream."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backends import Device, device_for_host_arrays
from ...backends.cuda import driver
from ...backends.cuda.gpu import gpu
from ...calling.dispatch import shortcuts
from ...calling.rehearsal import Rehearsed
from ...interop import ArrayInfo
from ...interop.mirror import Mirror
from ...lang.tensor import row_major
from ...memo import memoised


class Launching:
    """An `ffi.Target`. `make` makes the calls, given an array like each of `buffers`."""

    def __init__(self, make: Callable[[list[Any]], object], buffers: Sequence[Any]) -> None:
        self.make = make
        self.infos = [ArrayInfo(np.dtype(x.dtype), tuple(x.shape), row_major(x.shape)) for x in buffers]

    def __repr__(self) -> str:
        return "launching"

    def __call__(self, addresses: list[int], stream: int | None) -> None:
        if stream is not None:
            self._launch(_gpu_of(stream), addresses, stream)
            return
        memories = list(map(_host_memory, addresses, self.infos))
        if (device := device_for_host_arrays()).in_host_memory:
            buffers = [device.upload(x, 0) for x in memories]
            self._launch(device, [x.pointer for x in buffers], 0)
        else:
            self.make([x.view(info.dtype).reshape(info.shape) for x, info in zip(memories, self.infos, strict=True)])

    def _launch(self, device: Device, addresses: list[int], stream: int) -> None:
        residues = None if math.gcd(16, *addresses) == 16 else tuple([x % 16 for x in addresses])
        if (rehearsed := shortcuts.get(key := (self, device, stream, residues))) is None:
            rehearsed = shortcuts[key] = Rehearsed(self._work, device, stream, residues or [0] * len(addresses))
        rehearsed(addresses)

    def _work(self, device: Device, addresses: Sequence[int]) -> None:
        self.make([Mirror.at(at, x, device) for x, at in zip(self.infos, addresses, strict=True)])


@memoised
def _gpu_of(stream: int) -> Device:
    return gpu(driver.current_ordinal())  # XLA has made it current


def _host_memory(address: int, info: ArrayInfo) -> np.ndarray:
    size = math.prod(info.shape) * info.dtype.itemsize
    return np.asarray((ctypes.c_uint8 * size).from_address(address)) if size else np.empty(0, np.uint8)
