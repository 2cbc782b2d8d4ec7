"""Starting the CUDA driver, and its errors."""

import functools
from typing import Any

from cuda.bindings import driver as cu

REQUIRED_VERSION = 13000


class CudaError(RuntimeError):
    """The driver refused a call."""


def check(result: tuple[Any, ...]) -> Any:
    """The value from a driver call, which returns its status first."""
    if status := result[0]:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("the GPU is out of memory")
        if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
            raise CudaError(
                f"{status.name}: the driver cannot be used in this process. If it was forked from one that had "
                "started CUDA, use multiprocessing's 'spawn' or 'forkserver' method, or fork earlier"
            )
        raise CudaError(f"{status.name}: {cu.cuGetErrorString(status)[1].decode()}")
    return result[1] if len(result) > 1 else None


@functools.cache
def installed() -> bool:
    """Whether the driver's library exists, working or not."""
    try:
        cu.cuDriverGetVersion()
    except RuntimeError:
        return False
    return True


def version() -> str:
    number = check(cu.cuDriverGetVersion())
    return f"{number // 1000}.{number % 1000 // 10}"


@functools.cache
def start() -> None:
    if not installed():
        raise CudaError("no NVIDIA driver was found; install version 580 or later, or set FLEXGEMM_DEVICE=emulator")
    check(cu.cuInit(0))
    if check(cu.cuDriverGetVersion()) < REQUIRED_VERSION:
        raise CudaError(f"this driver supports CUDA {version()}; flexgemm needs CUDA 13, from driver 580 on")


def current_ordinal() -> int:
    """The GPU that this thread is using, or else the first."""
    start()
    return int(check(cu.cuCtxGetDevice())) if int(check(cu.cuCtxGetCurrent())) else 0


def ordinal_of(pointer: int) -> int:
    """The GPU whose memory this is."""
    start()
    return int(check(cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)))
