"""A warpgroup's asynchronous matrix product (sm_90a), with both factors in shared memory."""

import functools
from typing import Any

import numpy as np

from ..dtypes import DType, boolean, f32, u64
from ..instruction import Issuer, Threads, in_place, instruction, out
from ..value import Value
from .convert import PTX_NAMES
from .copies import Queue, swizzle
from .matrix import scatter_accumulator

SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}

products = Queue("wgmma", "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned", scope=128)


@instruction("wgmma.fence.sync.aligned;", scope=128)
def wgmma_fence(threads: Threads) -> None:
    """Comes between other instructions' use of an accumulator and the next wgmma on it."""


@instruction("mov.b32 $copy, $held;", {"copy": out(f32), "held": f32})
def collect(threads: Threads, held: np.ndarray) -> Any:
    """The only way that an accumulator is read. It costs nothing, but the compiler can neither hoist it above the wait
    nor retype the accumulator to suit a later use. A retyped one is copied while in flight, which gives wrong results.
    """
    return held


def descriptor(address: Value, width: int, panel_bytes: int, offsets: Any = 0) -> Value:
    """Describe the swizzled matrices at `address + offsets`. Rows are `width` bytes; panels are `panel_bytes` apart.

    bits 0-13: address / 16;  16-29: bytes between panels / 16;  32-45: bytes between 8-row groups / 16;  62-63: swizzle
    """
    low = (address >> 4 & 0x3FFF) + np.asarray((offsets >> 4) + (panel_bytes >> 4 << 16), np.int32)
    whole: Value = low.view("u4").astype(u64) | (8 * width >> 4 << 32 | SWIZZLE_MODES[width] << 62)
    return whole


def _read(threads: Threads, descriptors: np.ndarray, rows: int, dtype: DType, k_major: bool) -> np.ndarray:
    """The `rows` x 16 matrix that a descriptor stands for."""
    bits = int(descriptors[0])
    if (descriptors != descriptors[0]).any() or not bits >> 62:
        raise threads.fail("a wgmma descriptor must name a swizzle, and be the same across the warpgroup")
    start, panel, group = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = 256 >> (bits >> 62)
    outer = np.arange(rows if k_major else 16)[:, None]
    inner = np.arange(0, 32 if k_major else 2 * rows, 16)
    chunks = start + outer // 8 * group + outer % 8 * width + inner // width * panel + inner % width
    matrix = threads.load("shared", swizzle(chunks, width)[..., None], dtype, 8, queue="wgmma")
    matrix = matrix.reshape(len(outer), -1).astype(f32)
    return matrix if k_major else matrix.T


@functools.cache
def wgmma(dtype: DType, n: int, a_k_major: bool, b_k_major: bool, sign: int = 1) -> Issuer:
    """d (64 x n, float32) = sign * a (64 x 16) @ b (n x 16).T, plus d if `keep`. Warp w holds the rows from 16w."""
    name = PTX_NAMES[dtype]
    ptx = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{name}.{name} "
        f"$d, $a, $b, $keep, {sign}, 1, {int(not a_k_major)}, {int(not b_k_major)};"
    )
    ports: dict[str, Any] = {"d": in_place(f32, n // 2), "a": u64, "b": u64, "keep": boolean}

    @instruction(ptx, ports, name=f"wgmma_m64n{n}k16_{name}{'_minus' * (sign < 0)}", scope=128, queue="wgmma")
    def meaning(threads: Threads, d: np.ndarray, a: np.ndarray, b: np.ndarray, keep: np.ndarray) -> Any:
        total = np.where(keep[..., None, :], d, 0)
        for at in np.ndindex(a.shape[:-1]):
            product = _read(threads, a[at], 64, dtype, a_k_major) @ _read(threads, b[at], n, dtype, b_k_major).T
            total[at] += sign * scatter_accumulator(product.reshape(4, 16, n))
        return total

    return meaning
