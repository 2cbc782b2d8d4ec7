"""A warp's matrix instructions: `ldmatrix`, `stmatrix` (sm_90) and `mma.sync`.

But for float64, they deal in matrices of 8 rows of 16 bytes, a 32-bit register to a lane. For 16-bit elements:

              columns 0,1   2,3   4,5   6,7
        row 0    lane 0     1     2     3
        row 1    lane 4     5     6     7
        ...
        row 7    lane 28    29    30    31
"""

import functools
from typing import Any

import numpy as np

from ..dtypes import FLOATS, DType, f32, f64, i32, u16, u32
from ..instruction import Issuer, Threads, in_place, instruction, out, vector
from .convert import PTX_NAMES


def gather_matrices(registers: np.ndarray, dtype: DType) -> np.ndarray:
    """Registers (..., count, threads) as the matrices (..., warps, count, 8, columns) that they hold."""
    *batch, count, threads = registers.shape
    elements = np.ascontiguousarray(registers).view(dtype)
    return elements.reshape(*batch, count, threads // 32, 8, -1).swapaxes(-3, -4)


def scatter_matrices(matrices: np.ndarray) -> np.ndarray:
    """The inverse of `gather_matrices`."""
    *batch, _, count, _, _ = matrices.shape
    return np.ascontiguousarray(matrices.swapaxes(-3, -4)).reshape(*batch, count, -1).view(u32)


def scatter_accumulator(matrix: np.ndarray) -> np.ndarray:
    """Each warp's matrix, (..., warps, 16, n), as its registers, (..., n / 2, threads).

    Register 4j + 2h + e of a lane is row lane / 4 + 8h, column 8j + 2 (lane % 4) + e.
    """
    *batch, warps, _, n = matrix.shape
    split = matrix.reshape(*batch, warps, 2, 8, n // 8, 4, 2)
    return np.einsum("...whrjqe->...jhewrq", split).reshape(*batch, n // 2, 32 * warps)  # type: ignore[no-any-return]


def _suffix(count: int, transpose: bool) -> str:
    return f".sync.aligned.m8n8.x{count}{'.trans' * transpose}.shared.b16"


@functools.cache
def load_matrices(count: int, transpose: bool) -> Issuer:
    """Load 1, 2 or 4 matrices. Lanes 8m to 8m + 7 give the addresses of matrix m's rows, 16 bytes each."""
    ptx = f"ldmatrix{_suffix(count, transpose)} $words, [$row];"

    @instruction(ptx, {"words": out(u32, count), "row": i32}, name=f"ldmatrix_x{count}{'_t' * transpose}", scope=32)
    def meaning(threads: Threads, row: np.ndarray) -> Any:
        rows = threads.load("shared", row, u16, 8, threads.ids % 32 < 8 * count)
        matrices = rows.reshape(*row.shape[:-1], -1, 4, 8, 8)[..., :count, :, :]
        return scatter_matrices(matrices.swapaxes(-1, -2) if transpose else matrices)

    return meaning


@functools.cache
def store_matrices(transpose: bool) -> Issuer:
    """Store four matrices, addressed as in `load_matrices`."""
    ptx = f"stmatrix{_suffix(4, transpose)} [$row], $words;"

    @instruction(ptx, {"row": i32, "words": vector(u32, 4)}, name=f"stmatrix_x4{'_t' * transpose}", scope=32)
    def meaning(threads: Threads, row: np.ndarray, words: np.ndarray) -> None:
        matrices = gather_matrices(words, u16)
        threads.store("shared", row, (matrices.swapaxes(-1, -2) if transpose else matrices).reshape(*row.shape, 8))

    return meaning


def sum_type(factor: DType) -> DType:
    return f32 if factor in FLOATS else i32


def type_suffix(a: DType, b: DType) -> str:
    return f"{'f32' if a in FLOATS else 's32'}.{PTX_NAMES[a]}.{PTX_NAMES[b]}"


def as_factors(x: np.ndarray) -> np.ndarray:
    """As the tensor cores see them, in a type that holds their products. They drop a float32's last 13 bits."""
    return (x.view(u32) & 0xFFFFE000).view(f32) if x.dtype == f32 else x.astype(f32 if x.dtype in FLOATS else f64)


def added(total: np.ndarray, product: np.ndarray) -> Any:
    return total + product.astype(total.dtype)  # integers wrap


@functools.cache
def mma(a_type: DType, b_type: DType) -> Issuer:
    """d (16 x 8) += a (16 x 32 bytes) @ b (8 x 32 bytes).T. The matrices of a go down its rows first, then along K."""
    shape, types = f"m16n8k{32 // a_type.itemsize}", type_suffix(a_type, b_type)
    ptx = f"mma.sync.aligned.{shape}.row.col.{types}.{types[:3]} $d, $a, $b, $d;"
    ports: dict[str, Any] = {"d": in_place(sum_type(a_type), 4), "a": vector(u32, 4), "b": vector(u32, 2)}

    @instruction(ptx, ports, name=f"mma_{shape}_{types}", scope=32)
    def meaning(threads: Threads, d: np.ndarray, a: np.ndarray, b: np.ndarray) -> Any:
        left, right = as_factors(gather_matrices(a, a_type)), as_factors(gather_matrices(b, b_type))
        left = left.reshape(*left.shape[:-3], 2, 16, -1)
        return added(d, scatter_accumulator((left @ right.swapaxes(-1, -2)).sum(-3)))

    return meaning


@functools.cache
def double_mma(hopper: bool) -> Issuer:
    """d (16 x 8) += a (16 x 8) @ b (8 x 8).T, in float64. Before sm_90 it takes four instructions.

    Register 2q + h of a is row lane / 4 + 8h, column lane % 4 + 4q; register q of b is row lane / 4, at that column.
    """
    opcode, sums = "mma.sync.aligned.{}.row.col.f64.f64.f64.f64".format, ("{$d[0], $d[1]}", "{$d[2], $d[3]}")
    quarters = (f"{opcode('m8n8k4')} {sums[r % 2]}, {{$a[{r}]}}, {{$b[{r // 2}]}}, {sums[r % 2]};" for r in range(4))
    ptx = f"{opcode('m16n8k8')} $d, $a, $b, $d;" if hopper else " ".join(quarters)
    ports: dict[str, Any] = {"d": in_place(f64, 4), "a": vector(f64, 4), "b": vector(f64, 2)}

    @instruction(ptx, ports, name="mma_m16n8k8_f64", scope=32)
    def meaning(threads: Threads, d: np.ndarray, a: np.ndarray, b: np.ndarray) -> Any:
        left, right = a.reshape(*a.shape[:-2], 2, 2, -1, 8, 4), b.reshape(*b.shape[:-1], -1, 8, 4)
        product = np.einsum("...qhwrt,...qwct->...whrc", left, right)
        return d + scatter_accumulator(product.reshape(*product.shape[:-3], 16, 8))

    return meaning
