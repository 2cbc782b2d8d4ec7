"""A GPU as a `Device`."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
from cuda.bindings import driver as cu

from ...lang import Launch, Slot, ir
from ..device import Program
from ..targets import Target
from . import driver, printer, trays
from .compiler import cubin
from .driver import CudaError, check
from .launcher import Launcher, OpenLauncher
from .mailbox import GpuMailbox
from .staging import Staging
from .timer import Timer

KEPT_BYTES = 256 * 2**20


class Allocation:
    """Memory from the GPU's stream-ordered pool."""

    def __init__(self, device: "Gpu", size: int, stream: int) -> None:
        with device:
            self.pointer = int(check(cu.cuMemAllocFromPoolAsync(max(size, 1), device.pool, stream)))
        self.finalizer = weakref.finalize(self, device.free, self.pointer, stream)
        self.finalizer.atexit = False


class Gpu:
    in_host_memory = False

    def __init__(self, ordinal: int) -> None:
        driver.start()
        handle = check(cu.cuDeviceGet(ordinal))

        def attribute(name: str) -> int:
            return int(
                check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))
            )

        self.ordinal, self.label = ordinal, f"cuda:{ordinal}"
        name = check(cu.cuDeviceGetName(256, handle)).partition(b"\0")[0].decode()
        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < 80:
            raise CudaError(f"{name} is sm_{capability}; flexgemm needs sm_80 (Ampere) or later")
        arch = f"sm_{capability}{'a' * (capability == 90)}"
        limits = map(attribute, ("MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", "L2_CACHE_SIZE"))
        self.target = Target.queried(name, arch, *limits, int(check(cu.cuDeviceTotalMem(handle))))
        self.context = check(cu.cuDevicePrimaryCtxRetain(handle))
        self._functions: dict[str, Any] = {}
        self.staging, self.trays = Staging(), trays.unmade()
        if self.target.has_wgmma:
            counts = map(self._clusters, range(3, len(self.target.clusters) + 1))
            self.target = attrs.evolve(self.target, clusters=(*self.target.clusters[:2], *counts))

    def _clusters(self, blocks: int) -> int:
        """How many run at once. It differs between chips of one model, which have lost different SMs."""
        size, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
        size.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = blocks, 1, 1
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes, config.attrs, config.numAttrs = self.target.shared_bytes, [size], 1
        with self:
            return max(1, int(check(cu.cuOccupancyMaxActiveClusters(self._function(ir.Kernel("empty")), config))))

    def __enter__(self) -> None:
        """Make this GPU the thread's current one; afterwards, whichever was is restored."""
        check(cu.cuCtxPushCurrent(self.context))

    def __exit__(self, *error: object) -> None:
        cu.cuCtxPopCurrent()

    @functools.cached_property
    def pool(self) -> Any:
        """For mirrors and `DeviceArray`s. It keeps some freed memory: mapping it anew takes longer than a call."""
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = (
            cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE,
            self.ordinal,
        )
        pool = check(cu.cuMemPoolCreate(properties))
        check(
            cu.cuMemPoolSetAttribute(
                pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, cu.cuuint64_t(KEPT_BYTES)
            )
        )
        return pool

    def check_size(self, operations: int) -> None:
        pass

    def _function(self, kernel: ir.Kernel) -> Any:
        source = printer.source(kernel)
        if source not in self._functions:
            binary = cubin(source, self.target.arch)
            if binary.unsound:
                raise CudaError(
                    "this kernel uses an accumulator while a wgmma is writing it, so its results could be wrong. "
                    "fg.Schedule(core='mma') avoids wgmma"
                )
            with self:  # Never unloaded: a CUDA graph that captured a launch may outlive every object here.
                module = check(cu.cuModuleLoadData(binary.cubin))
                function = check(cu.cuModuleGetFunction(module, printer.entry(kernel).encode()))
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuFuncSetAttribute(function, limit, self.target.shared_bytes))
            self._functions[source] = function
        return self._functions[source]

    def load(self, launches: Sequence[Launch]) -> Program:
        launchers = [
            (OpenLauncher if isinstance(x.blocks, Slot) else Launcher)(self._function(x.kernel), x) for x in launches
        ]
        context, get_context = int(self.context), cu.cuCtxGetCurrent

        def run(words: Sequence[Any], stream: int) -> None:
            if int(get_context()[1] or 0) == context:  # it is None if the driver refuses, as `with` then reports
                for launcher in launchers:
                    launcher.launch(words, stream)
            else:
                with self:
                    run(words, stream)

        return run

    def allocate(self, size: int, stream: int) -> Allocation:
        return Allocation(self, size, stream)

    def free(self, pointer: int, stream: int) -> None:
        with contextlib.suppress(CudaError), self:
            cu.cuMemFreeAsync(pointer, stream)

    def upload(self, memory: np.ndarray, stream: int) -> Allocation:
        buffer = self.allocate(memory.nbytes, stream)
        with self:
            if not self.staging.upload(buffer.pointer, memory, stream):
                check(cu.cuMemcpyHtoDAsync(buffer.pointer, memory.ctypes.data, memory.nbytes, stream))
        return buffer

    def download(self, pointer: int, memory: np.ndarray, stream: int) -> None:
        with self:
            if not self.staging.download(pointer, memory, stream):
                check(cu.cuMemcpyDtoHAsync(memory.ctypes.data, pointer, memory.nbytes, stream))
                check(cu.cuStreamSynchronize(stream))

    def transfers(self, stream: int) -> trays.TrayTransfers:
        return trays.TrayTransfers(self, stream)

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        with self:
            check(cu.cuMemcpyDtoDAsync(target, source, size, stream))

    def clear(self, pointer: int, size: int, stream: int) -> None:
        with self:
            check(cu.cuMemsetD8Async(pointer, 0, size, stream))

    def mailbox(self, size: int, stream: int) -> GpuMailbox:
        return GpuMailbox(self, size, stream)

    def timer(self, works: Sequence[Callable[[int], None]]) -> Timer:
        return Timer(self, works)


_gpus: dict[int, Gpu] = {}


@functools.cache
def gpu(ordinal: int) -> Gpu:
    """Devices are told apart by identity, so threads that all miss the cache must still get the same one."""
    return _gpus.setdefault(ordinal, Gpu(ordinal))
