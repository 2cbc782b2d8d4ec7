"""The CUDA array interface, read. `cuda.core` refuses its version 2, which PyTorch and its imitators give."""

import operator
from typing import Any

import numpy as np

from ..backends.cuda import driver
from ..lang import dtypes
from ..lang.tensor import row_major
from .base import ArrayInfo
from .dlpack import Memory


def imported(x: Any, name: str) -> tuple[Memory, int | None, bool]:
    """Its memory; the stream that its owner uses, if it names one; and whether its version could name one."""
    interface = x.__cuda_array_interface__
    try:
        (pointer, read_only), typestr = interface["data"], interface["typestr"]
        pointer, shape = operator.index(pointer or 0), tuple(map(operator.index, interface["shape"]))
        steps, stream = interface.get("strides"), interface.get("stream")
        steps = None if steps is None else tuple(map(operator.index, steps))
        stream, has_streams = None if stream is None else operator.index(stream), interface.get("version", 0) >= 3
        if min(shape, default=0) < 0 or (steps is not None and len(steps) != len(shape)):
            raise ValueError(f"the shape {shape} with the strides {steps}")
    except (KeyError, TypeError, ValueError) as error:
        raise TypeError(f"{name} has a malformed __cuda_array_interface__: {error!r}") from None
    if interface.get("mask") is not None:
        raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass one with its gaps filled")
    dtype = dtypes.supported(typestr, name)
    if not np.dtype(typestr).isnative:
        raise TypeError(f"{name} has type {typestr}, whose byte order is not the GPU's")
    if steps is None or 0 in shape:
        strides = row_major([extent or 1 for extent in shape])
    elif any(step % dtype.itemsize for step, extent in zip(steps, shape, strict=True) if extent > 1):
        raise ValueError(f"{name} has elements that are not aligned to their own size; pass a copy")
    else:
        strides = tuple(step // dtype.itemsize for step in steps)
    return Memory(pointer, ArrayInfo(dtype, shape, strides), not read_only, x), stream, has_streams


def ordinal(memory: Memory, name: str) -> int:
    """The interface does not say which GPU an array is on, and an empty one has no address to ask about."""
    try:
        return driver.current_ordinal() if 0 in memory.info.shape else driver.ordinal_of(memory.pointer)
    except driver.CudaError as error:
        raise ValueError(f"{name} is not in the memory of a GPU that can be used: {error}") from None
