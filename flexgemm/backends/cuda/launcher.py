"""Launching one kernel again and again, at the least cost to the host."""

import ctypes
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ...lang import Launch, Slot, TensorMap, ir
from ...lang.arguments import Table
from .driver import check

_SWIZZLES = {16: "NONE", 32: "32B", 64: "64B", 128: "128B"}


def _encode(tensor: TensorMap, address: int) -> Any:
    element = "TFLOAT32" if tensor.tf32 else f"UINT{8 * tensor.itemsize}"
    return check(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(tensor.shape),
            address,
            list(map(cu.cuuint64_t, tensor.shape)),
            list(map(cu.cuuint64_t, tensor.strides)),
            list(map(cu.cuuint32_t, tensor.box)),
            [cu.cuuint32_t(1)] * len(tensor.shape),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[tensor.swizzle]}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # 256 is up to 15% slower on unaligned rows
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


def _configuration(kernel: ir.Kernel, blocks: int) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes = kernel.shared_bytes
    if kernel.early:
        early = cu.CUlaunchAttribute()
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [early], 1
    return config


class Launcher:
    """Keeps the kernel's `Parameters` struct packed, and rewrites only the fields whose words have changed."""

    def __init__(self, function: Any, launch: Launch) -> None:
        self._function, self._lock = function, threading.Lock()
        self._memory = ctypes.create_string_buffer(64 + sum(2 * x.dtype.itemsize for x in launch.arguments) + 64)
        start = -ctypes.addressof(self._memory) % 64
        self._struct = ctypes.c_void_p(ctypes.addressof(self._memory) + start)
        self._parameters = ctypes.addressof(self._struct)
        self._fields: list[tuple[int, Callable[[Any], object]]] = []
        self._fillers: list[Callable[[Sequence[Any]], None]] = []
        for argument in launch.arguments:
            size = argument.dtype.itemsize
            start += -(ctypes.addressof(self._memory) + start) % min(size, 64)
            if isinstance(argument, TensorMap):
                self._fields.append((argument.pointer.index, self._map_writer(argument, start)))
            elif isinstance(argument, Slot):
                self._fields.append((argument.index, self._word_writer(argument, start)))
            elif isinstance(argument, Table):
                data = np.frombuffer(memoryview(self._memory), np.uint8, size, start)
                data[:] = argument.data
                self._fillers.append(argument.filler(data))
            else:
                struct.pack_into(argument.dtype.char, self._memory, start, argument)
            start += size
        self._words: Sequence[Any] = [None] * (1 + max((abs(index) for index, _ in self._fields), default=0))
        self._stream: int | None = None
        self._config = _configuration(launch.kernel, launch.blocks)

    def _word_writer(self, slot: Slot, start: int) -> Callable[[Any], object]:
        memory, offset = self._memory, slot.offset
        if slot.dtype.kind in "fc":  # the word is the number's bits, which tell 0.0 from -0.0
            return lambda word: ctypes.memmove(ctypes.addressof(memory) + start, word, len(word))
        pack = struct.Struct(slot.dtype.char).pack_into
        return lambda word: pack(memory, start, word + offset)

    def _map_writer(self, tensor: TensorMap, start: int) -> Callable[[Any], object]:
        address, offset = ctypes.addressof(self._memory) + start, tensor.pointer.offset
        in_place, encoded = cu.CUtensorMap(_ptr=address), False

        def write(word: int) -> None:
            nonlocal encoded
            if not encoded:
                fresh = _encode(tensor, word + offset)
                ctypes.memmove(address, fresh.getPtr(), 128)
                encoded = True
            elif (result := cu.cuTensorMapReplaceAddress(in_place, word + offset))[0]:
                check(result)

        return write

    def launch(self, words: Sequence[Any], stream: int) -> None:
        with self._lock:  # the driver reads the struct with the GIL released
            if words is not (last := self._words) and words != last:
                self._words = [None] * len(words)  # in case this is interrupted
                for index, write in self._fields:
                    if words[index] != last[index]:
                        write(words[index])
                for fill in self._fillers:
                    fill(words)
                self._words = words
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            result = cu.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
        if result[0]:
            check(result)


class OpenLauncher:
    """For a launch whose grid and arguments are all integers among the words. It packs them afresh, in one go."""

    def __init__(self, function: Any, launch: Launch) -> None:
        slots: Any = launch.arguments
        layout = struct.Struct("".join(slot.dtype.char for slot in slots) + "0q")
        self._function, self._lock, self._config = function, threading.Lock(), _configuration(launch.kernel, 1)
        self._memory, self._pack = ctypes.create_string_buffer(layout.size), layout.pack_into
        self._struct = ctypes.c_void_p(ctypes.addressof(self._memory))
        self._parameters, self._stream = ctypes.addressof(self._struct), 0
        self._picked = operator.itemgetter(launch.blocks.index, *(slot.index for slot in slots))

    def launch(self, words: Sequence[Any], stream: int) -> None:
        with self._lock:
            self._config.gridDimX, *arguments = self._picked(words)
            self._pack(self._memory, 0, *arguments)
            if stream != self._stream:
                self._config.hStream = self._stream = stream
            result = cu.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)
        if result[0]:
            check(result)
