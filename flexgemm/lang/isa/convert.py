"""Conversions between float32 and the narrow floats."""

import functools
from typing import Any

import numpy as np

from ..dtypes import DType, bf16, cast, e4m3, e5m2, f16, f32, f64, u8, u16, u32, unsigned
from ..instruction import Issuer, Threads, instruction, out
from ..value import Value, apply

PTX_NAMES = {f16: "f16", bf16: "bf16", e4m3: "e4m3", e5m2: "e5m2"}


@instruction("cvt.f32.f16 $wide, $half;", {"wide": out(f32), "half": f16}, pure=True)
def widen_f16(threads: Threads, half: np.ndarray) -> Any:
    return half


@instruction("cvt.rn.f16.f64 $half, $wide;", {"half": out(f16), "wide": f64}, pure=True)
def narrow_f64(threads: Threads, wide: np.ndarray) -> Any:
    return wide


@functools.cache
def pack_pair(dtype: DType) -> Issuer:
    """Round two floats to `dtype`, into one register. fp8 saturates, and needs sm_89."""
    word, name = unsigned(2 * dtype.itemsize), PTX_NAMES[dtype]
    ptx = f"cvt.rn{'.satfinite' * (dtype.itemsize == 1)}.{name}x2.f32 $pair, $high, $low;"

    @instruction(ptx, {"pair": out(word), "low": f32, "high": f32}, name=f"pack_{name}", pure=True)
    def meaning(threads: Threads, low: np.ndarray, high: np.ndarray) -> Any:
        return cast(np.stack([low, high], -1), dtype).view(word)[..., 0]

    return meaning


def widen(x: Value) -> Value:
    """A narrow float as float32, exactly."""
    wide: Value
    if x.dtype == f16:
        wide = widen_f16(x)
    elif x.dtype == bf16:
        wide = (x.view(u16).astype(u32) << 16).view(f32)
    elif x.dtype == e5m2:
        wide = widen_f16((x.view(u8).astype(u16) << 8).view(f16))
    else:  # e4m3's fields, moved to a half's places, make 1/256 of its value
        bits = x.view(u8).astype(u16)
        half = np.where(bits & 0x7F == 0x7F, 0x7FFF, (bits & 0x80) << 8 | (bits & 0x7F) << 7)
        wide = apply("multiply", widen_f16(half.view(f16)), 256)
    return wide


def narrow(x: Value, dtype: DType) -> Value:
    """A float32 rounded to a narrow float, two elements to an instruction where it can be."""
    if not x.shape or x.shape[-1] % 2:
        return narrow(x[..., None].broadcast_to((*x.shape, 2)), dtype)[..., 0]
    pairs: Value = pack_pair(dtype)(x[..., 0::2], x[..., 1::2])
    return pairs.view(dtype)
