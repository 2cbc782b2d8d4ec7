"""A GPU as a `Device`."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from ...lang import Launch, ir
from ..device import Program, Target
from . import driver, printer
from .driver import CudaError, check
from .launcher import Launcher


class Allocation:
    """Memory from the driver's stream-ordered pool."""

    def __init__(self, device: "Gpu", size: int, stream: int) -> None:
        with device.current():
            self.pointer = int(check(cu.cuMemAllocAsync(max(size, 1), stream)))
        weakref.finalize(self, device.free, self.pointer, stream).atexit = False


class Gpu:
    in_host_memory = False

    def __init__(self, ordinal: int) -> None:
        driver.start()
        handle = check(cu.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            return int(
                check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))
            )

        self.label = f"cuda:{ordinal}"
        self.name = check(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < 80:
            raise CudaError(f"{self.name} is sm_{capability}; flexgemm needs sm_80 (Ampere) or later")
        arch = f"sm_{capability}{'a' * (capability == 90)}"
        self.target = Target(arch, attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        self.context = check(cu.cuDevicePrimaryCtxRetain(handle))
        self._functions: dict[str, Any] = {}

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU the thread's current one, and afterwards restore whichever was."""
        check(cu.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def check_size(self, operations: int) -> None:
        pass

    def _function(self, kernel: ir.Kernel) -> Any:
        from .compiler import cubin  # not at import, since cuda.core is slow to load

        source = printer.source(kernel)
        if source not in self._functions:
            binary = cubin(source, self.target.arch)
            with self.current():  # Never unloaded: a CUDA graph that captured a launch may outlive every object here.
                module = check(cu.cuModuleLoadData(binary.cubin))
                function = check(cu.cuModuleGetFunction(module, printer.entry(kernel).encode()))
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuFuncSetAttribute(function, limit, self.target.shared_bytes))
            self._functions[source] = function
        return self._functions[source]

    def load(self, launches: Sequence[Launch]) -> Program:
        launchers = [Launcher(self._function(launch.kernel), launch) for launch in launches]
        context, get_context = int(self.context), cu.cuCtxGetCurrent

        def run(words: Sequence[Any], stream: int) -> None:
            if int(get_context()[1]) == context:
                for launcher in launchers:
                    launcher.launch(words, stream)
            else:
                with self.current():
                    run(words, stream)

        return run

    def allocate(self, size: int, stream: int) -> Allocation:
        return Allocation(self, size, stream)

    def free(self, pointer: int, stream: int) -> None:
        with contextlib.suppress(CudaError), self.current():
            cu.cuMemFreeAsync(pointer, stream)

    def upload(self, memory: np.ndarray, stream: int) -> Allocation:
        buffer = self.allocate(memory.nbytes, stream)
        with self.current():
            check(cu.cuMemcpyHtoDAsync(buffer.pointer, memory.ctypes.data, memory.nbytes, stream))
        return buffer

    def download(self, pointer: int, memory: np.ndarray, stream: int) -> None:
        with self.current():
            check(cu.cuMemcpyDtoHAsync(memory.ctypes.data, pointer, memory.nbytes, stream))
            check(cu.cuStreamSynchronize(stream))

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        with self.current():
            check(cu.cuMemcpyDtoDAsync(target, source, size, stream))


@functools.cache
def gpu(ordinal: int) -> Gpu:
    return Gpu(ordinal)
