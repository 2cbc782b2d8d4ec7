"""Words as sets of bits."""

from typing import Any

import numpy as np

from ..dtypes import i32, u32, u64
from ..instruction import Threads, instruction, out


@instruction("popc.b32 $count, $bits;", {"count": out(i32), "bits": u32}, pure=True)
def count_bits(threads: Threads, bits: np.ndarray) -> Any:
    return np.bitwise_count(bits)


@instruction("bfind.u32 $place, $bits;", {"place": out(i32), "bits": u32}, pure=True)
def highest_bit(threads: Threads, bits: np.ndarray) -> Any:
    """Its place, or -1 if there is none."""
    return np.frexp(bits)[1] - 1


@instruction("shl.b32 $bits, 1, $place;", {"bits": out(u32), "place": i32}, pure=True)
def one_bit(threads: Threads, place: np.ndarray) -> Any:
    """No bit at all, unless the place is from 0 to 31."""
    return np.uint64(1) << np.minimum(place.view(u32), 32).astype(u64)


@instruction("szext.wrap.u32 $low, $bits, $place;", {"low": out(u32), "bits": u32, "place": i32}, pure=True)
def bits_below(threads: Threads, bits: np.ndarray, place: np.ndarray) -> Any:
    """Those under a place, which is taken modulo 32."""
    return bits & (np.uint32(1) << (place & 31).astype(u32)) - 1
