"""Conversions between float32 and the narrow floats."""

import functools
from typing import Any

import numpy as np

from ..dtypes import DType, bf16, boolean, cast, e4m3, e5m2, f16, f32, f64, i8, u8, u16, u32, unsigned
from ..instruction import Issuer, Threads, instruction, out
from ..value import Value, apply

PTX_NAMES = {f16: "f16", bf16: "bf16", e4m3: "e4m3", e5m2: "e5m2", f32: "tf32", i8: "s8", u8: "u8", boolean: "u8"}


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


def tf32_bits(bits: np.ndarray, *, ties_away: bool) -> np.ndarray:
    """A float32's bits, rounded to ten bits of fraction."""
    half = 0x1000 if ties_away else 0xFFF + (bits >> 13 & 1)
    return np.where(np.isnan(bits.view(f32)), 0x7FFFFFFF, bits + half) & 0xFFFFE000


@instruction("cvt.rna.tf32.f32 $rounded, $wide;", {"rounded": out(u32), "wide": f32}, pure=True)
def round_tf32(threads: Threads, wide: np.ndarray) -> Any:
    return tf32_bits(wide.view(u32), ties_away=True)


@functools.cache
def fma_pairs(dtype: DType) -> Issuer:
    """`a * b + c`, on registers of two 16-bit floats."""
    name = PTX_NAMES[dtype]
    ports: dict[str, Any] = {"d": out(u32), "a": u32, "b": u32, "c": u32}

    @instruction(f"fma.rn.{name}x2 $d, $a, $b, $c;", ports, name=f"fma_{name}x2", pure=True)
    def meaning(threads: Threads, *words: np.ndarray) -> Any:
        a, b, c = (x[..., None].view(dtype).astype(f64) for x in words)
        return cast(a * b + c, dtype).view(u32)[..., 0]

    return meaning


@instruction("lop3.b32 $d, $a, $mask, $b, 0xEA;", {"d": out(u32), "a": u32, "mask": u32, "b": u32}, pure=True)
def and_or(threads: Threads, a: np.ndarray, mask: np.ndarray, b: np.ndarray) -> Any:
    """One instruction, where the compiler makes two of a pair of constants."""
    return a & mask | b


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
