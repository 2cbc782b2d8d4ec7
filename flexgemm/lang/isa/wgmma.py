"""A warpgroup's asynchronous matrix product (sm_90a). It reads shared memory itself."""

import functools
from typing import Any

import numpy as np

from ..dtypes import FLOATS, DType, boolean, u32, u64
from ..instruction import Issuer, Threads, in_place, instruction, out, vector
from ..value import Value
from .copies import Queue, swizzle
from .matrix import added, as_factors, gather_matrices, scatter_accumulator, sum_type, type_suffix

SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}

products = Queue("wgmma", "wgmma.commit_group.sync.aligned;", "wgmma.wait_group.sync.aligned", scope=128)


@instruction("wgmma.fence.sync.aligned;", scope=128)
def wgmma_fence(threads: Threads) -> None:
    """Comes between other instructions' use of an accumulator and the next wgmma on it."""


@functools.cache
def collect(dtype: DType) -> Issuer:
    """The only way that an accumulator is read. It costs nothing, but the compiler can neither hoist it above the wait
    nor retype the accumulator to suit a later use. A retyped one is copied while in flight, which gives wrong results.
    """

    @instruction("mov.b32 $copy, $held;", {"copy": out(dtype), "held": dtype}, name="collect")
    def meaning(threads: Threads, held: np.ndarray) -> Any:
        return held

    return meaning


def descriptor(address: Value, width: int, panel_bytes: int, offsets: Any = 0) -> Value:
    """Describe the swizzled matrices at `address + offsets`. Rows are `width` bytes; panels are `panel_bytes` apart.

    bits 0-13: address / 16;  16-29: bytes between panels / 16;  32-45: bytes between 8-row groups / 16;  62-63: swizzle
    """
    low = (address >> 4 & 0x3FFF) + np.asarray((offsets >> 4) + (panel_bytes >> 4 << 16), np.int32)
    whole: Value = low.view("u4").astype(u64) | (8 * width >> 4 << 32 | SWIZZLE_MODES[width] << 62)
    return whole


def _read(threads: Threads, descriptors: np.ndarray, rows: int, dtype: DType, k_major: bool) -> np.ndarray:
    """The matrix of `rows` x 32 bytes that a descriptor stands for."""
    bits = int(descriptors[0])
    if (descriptors != descriptors[0]).any() or not bits >> 62:
        raise threads.fail("a wgmma descriptor must name a swizzle, and be the same across the warpgroup")
    start, panel, group = ((bits >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = 256 >> (bits >> 62)
    outer = np.arange(rows if k_major else 16)[:, None]
    inner = np.arange(0, 32 if k_major else 2 * rows, 16)
    chunks = start + outer // 8 * group + outer % 8 * width + inner // width * panel + inner % width
    matrix = threads.load("shared", swizzle(chunks, width)[..., None], dtype, 16 // dtype.itemsize, queue="wgmma")
    matrix = as_factors(matrix.reshape(len(outer), -1))
    return matrix if k_major else matrix.T


def _held(words: np.ndarray, dtype: DType) -> np.ndarray:
    """The matrix of 64 x 32 bytes in a warpgroup's registers. Each warp holds 16 rows, as it would for `mma`."""
    return as_factors(gather_matrices(words, dtype)).reshape(4, 2, 16, -1).transpose(0, 2, 1, 3).reshape(64, -1)


@functools.cache
def wgmma(a_type: DType, b_type: DType, n: int, a_k_major: bool | None, b_k_major: bool, sign: int = 1) -> Issuer:
    """d (64 x n) = sign * a (64 x 32 bytes) @ b (n x 32 bytes).T, plus d if `keep`. Warp w holds the rows from 16w.

    `b` is a descriptor. So is `a`, unless `a_k_major` is None: then it is four registers. Only floats can have a sign,
    and only 16-bit ones can be other than K-major.
    """
    shape, types = f"m64n{n}k{32 // a_type.itemsize}", type_suffix(a_type, b_type)
    transposes = [int(not major) for major in (a_k_major, b_k_major) if major is not None]
    options = "".join(f", {x}" for x in [sign, 1] * (a_type in FLOATS) + transposes * (a_type.itemsize == 2))
    ptx = f"wgmma.mma_async.sync.aligned.{shape}.{types} $d, $a, $b, $keep{options};"
    left = vector(u32, 4) if a_k_major is None else u64
    ports: dict[str, Any] = {"d": in_place(sum_type(a_type), n // 2), "a": left, "b": u64, "keep": boolean}

    @instruction(ptx, ports, name=f"wgmma_{shape}_{types}{'_minus' * (sign < 0)}", scope=128, queue="wgmma")
    def meaning(threads: Threads, d: np.ndarray, a: np.ndarray, b: np.ndarray, keep: np.ndarray) -> Any:
        total = np.where(keep[..., None, :], d, 0)
        for at in np.ndindex(b.shape[:-1]):
            rows = _held(a[at], a_type) if a_k_major is None else _read(threads, a[at], 64, a_type, a_k_major)
            product = rows @ _read(threads, b[at], n, b_type, b_k_major).T
            total[at] = added(total[at], sign * scatter_accumulator(product.reshape(4, 16, n)))
        return total

    return meaning
