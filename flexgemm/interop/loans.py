"""Borrowing another library's array for a call: as a NumPy view or a mirror, in order with its owner's work."""

from typing import Any, NamedTuple

import numpy as np

from ..backends.cuda.events import Event, is_capturing
from ..backends.cuda.gpu import Gpu, gpu
from . import cuda_interface, dlpack
from .device_array import DeviceArray, History
from .mirror import Mirror


class Loan(NamedTuple):
    view: Mirror | np.ndarray
    stream: int | None = None  # its owner's, if that is known
    history: History | None = None  # if it is one of our own


def _speaks_dlpack(x: Any, name: str) -> bool:
    """DLPack is preferred, for it has more types."""
    if hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__"):
        return True
    if not hasattr(x, "__cuda_array_interface__"):
        raise TypeError(f"{name} must have both __dlpack__ and __dlpack_device__, or a __cuda_array_interface__")
    return False


def device_of(x: Any, name: str) -> Gpu | None:
    """None for the host."""
    if not _speaks_dlpack(x, name):
        return gpu(cuda_interface.ordinal(cuda_interface.imported(x, name)[0], name))
    kind, ordinal = map(int, x.__dlpack_device__())
    if kind not in (dlpack.CPU, dlpack.PINNED, dlpack.CUDA, dlpack.MANAGED):
        raise ValueError(f"{name} is on a device of DLPack's type {kind}; it must be on the CPU or a CUDA device")
    return gpu(ordinal) if kind in (dlpack.CUDA, dlpack.MANAGED) else None


def borrow(x: Any, name: str, stream: int, writing: bool = False) -> Loan:
    """The stream is made to wait for the work that the owner has queued."""
    if isinstance(x, DeviceArray):
        _refuse_capture(x._history.device, stream, name)
        x._history.precede(stream, writing)
        return Loan(x._mirror, history=x._history)
    if _speaks_dlpack(x, name):
        if (device := device_of(x, name)) is None:
            return Loan(dlpack.imported(x, name, None).as_numpy())
        _refuse_capture(device, stream, name)
        with device:  # PyTorch exports only from the current one
            return Loan(_mirror(dlpack.imported(x, name, stream), device, name))
    memory, theirs, has_streams = cuda_interface.imported(x, name)
    _refuse_capture(device := gpu(cuda_interface.ordinal(memory, name)), stream, name)
    if theirs is not None or not has_streams:  # before version 3, any stream may be writing it
        Event(device, theirs).precede(stream)
    return Loan(_mirror(memory, device, name), theirs)


def repay(loans: list[tuple[Loan, bool]], done: Event, stream: int) -> None:
    """Order each owner after the call's work, which ends with `done`. Each loan comes with whether it was written."""
    must_wait, held = False, []
    for loan, written in loans:
        if loan.history is not None:
            loan.history.add(done, stream, written)
            must_wait |= written and loan.history.exported
        else:
            held.append(loan)
            must_wait |= written and loan.stream is None
    for theirs in {loan.stream for loan in held if loan.stream is not None}:
        done.precede(theirs)
    if must_wait:  # there is no stream to tell
        done.wait()
    elif held:  # their allocators know nothing of our stream
        done.keep(held)


def _refuse_capture(device: Gpu, stream: int, name: str) -> None:
    if stream and is_capturing(device, stream):
        raise ValueError(f"{name} is a DLPack or CUDA-interface array, so this call cannot be captured in a CUDA graph")


def _mirror(memory: dlpack.Memory, device: Gpu, name: str) -> Mirror:
    if memory.pointer % memory.info.dtype.itemsize:
        raise ValueError(f"{name} has elements that are not aligned to their own size; pass a copy")
    return Mirror(device, memory.info, memory, writable=memory.writable)
