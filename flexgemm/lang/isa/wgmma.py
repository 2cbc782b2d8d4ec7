"""A warpgroup's asynchronous matrix product (sm_90a). It reads shared memory itself."""

import functools
from typing import Any

import numpy as np

from ..dtypes import DType, boolean, f32, u32, u64
from ..instruction import Issuer, Threads, in_place, instruction, out, vector
from ..value import Value
from .convert import PTX_NAMES
from .copies import Queue, swizzle
from .matrix import gather_matrices, scatter_accumulator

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


def _held(words: np.ndarray, dtype: DType) -> np.ndarray:
    """The 64 x 16 matrix in a warpgroup's registers. Each warp holds 16 rows, as it would for `mma`."""
    return gather_matrices(words, dtype).astype(f32).reshape(4, 2, 16, 8).transpose(0, 2, 1, 3).reshape(64, 16)


@functools.cache
def wgmma(dtype: DType, n: int, a_k_major: bool | None, b_k_major: bool, sign: int = 1) -> Issuer:
    """d (64 x n, float32) = sign * a (64 x 16) @ b (n x 16).T, plus d if `keep`. Warp w holds the rows from 16w.

    `b` is a descriptor. So is `a`, unless `a_k_major` is None: then it is four registers.
    """
    name = PTX_NAMES[dtype]
    transposes = ", ".join(str(int(not major)) for major in (a_k_major, b_k_major) if major is not None)
    ptx = f"wgmma.mma_async.sync.aligned.m64n{n}k16.f32.{name}.{name} $d, $a, $b, $keep, {sign}, 1, {transposes};"
    left = vector(u32, 4) if a_k_major is None else u64
    ports: dict[str, Any] = {"d": in_place(f32, n // 2), "a": left, "b": u64, "keep": boolean}

    @instruction(ptx, ports, name=f"wgmma_m64n{n}k16_{name}{'_minus' * (sign < 0)}", scope=128, queue="wgmma")
    def meaning(threads: Threads, d: np.ndarray, a: np.ndarray, b: np.ndarray, keep: np.ndarray) -> Any:
        total = np.where(keep[..., None, :], d, 0)
        for at in np.ndindex(b.shape[:-1]):
            rows = _held(a[at], dtype) if a_k_major is None else _read(threads, a[at], 64, dtype, a_k_major)
            product = rows @ _read(threads, b[at], n, dtype, b_k_major).T
            total[at] += sign * scatter_accumulator(product.reshape(4, 16, n))
        return total

    return meaning
