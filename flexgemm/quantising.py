"""Making a `Quantised` layout from weights."""

from typing import Any

import attrs
import numpy as np

from .interop import framework_for
from .lang import ceil_div
from .lang.dtypes import HALVES, f32, finfo, i32, u8
from .layouts.quantised import CHUNK, Quantised, code_place


def quantise(weights: Any, bits: int = 4, group: int | None = 128, axis: int = -2) -> Quantised:
    """Round 16-bit weights to the nearest of each group's evenly spaced levels, which span it and include zero.

    Groups run along `axis`, which should be the one that the product sums over; with no `group`, each is that whole
    axis. It is computed on the host, and the layout's arrays are of the same kind and on the same device as `weights`.
    """
    if (framework := framework_for(weights)) is None:
        raise TypeError(f"weights must be an array, not {type(weights).__name__}")
    host = framework.to_numpy(weights)
    if (dtype := host.dtype.newbyteorder("=")) not in HALVES or host.ndim < 2:
        raise TypeError(f"weights must be a matrix of float16 or bfloat16, not {host.dtype} of shape {host.shape}")
    axis = np.lib.array_utils.normalize_axis_index(axis, host.ndim) - host.ndim
    length = host.shape[axis]
    empty = Quantised(None, None, None, length, bits, max(length, 1) if group is None else group, axis)
    x, top = np.ascontiguousarray(np.moveaxis(host, axis, -1), f32), 2**empty.bits - 1
    bits = empty.bits
    if not np.isfinite(x).all():
        raise ValueError("weights has an Inf or a NaN, which no code stands for")
    starts, owners = np.arange(0, length, empty.group), np.arange(length) // empty.group
    low, high = (ufunc(ufunc.reduceat(x, starts, -1), 0) for ufunc in (np.minimum, np.maximum))
    scales = (exact := high / top - low / top).astype(dtype)
    scales = (scales.view("u2") + (scales.astype(f32) < exact)).view(dtype)  # upward, so that the levels reach
    steps = np.where(scales == 0, 1, scales.astype(f32))
    zeros = np.rint(-low / steps)
    codes = np.zeros((*x.shape[:-1], ceil_div(length * bits, CHUNK) * CHUNK // bits), "u4")
    largest = float(finfo(dtype).max)
    reach = np.minimum(largest / steps.astype(float), top) // 1  # further levels overflow
    levels = np.clip(np.rint(x / steps[..., owners]), -reach[..., owners], reach[..., owners])
    codes[..., :length] = np.clip(levels + zeros[..., owners], 0, top)
    codes <<= code_place(np.arange(codes.shape[-1]), bits)[1].astype("u4")
    chunks = codes.reshape(*x.shape[:-1], codes.shape[-1] * bits // CHUNK, 16 // bits, 4, 2)
    words = chunks.sum((-3, -1), "u4").reshape(*x.shape[:-1], codes.shape[-1] * bits // 32).view(i32)
    arrays = {"words": words, "scales": scales.mT.copy(), "zeros": zeros.mT.astype(u8, "C")}
    return attrs.evolve(empty, **{name: framework.beside(weights, array) for name, array in arrays.items()})
