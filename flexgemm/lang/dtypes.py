"""The element types that kernels can hold."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

DType = np.dtype[Any]

boolean: DType = np.dtype(np.bool_)
i8, i16, i32, i64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
u8, u16, u32, u64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
f16, f32, f64 = (np.dtype(f"f{size}") for size in (2, 4, 8))
bf16: DType = np.dtype(ml_dtypes.bfloat16)
e4m3: DType = np.dtype(ml_dtypes.float8_e4m3fn)
e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
c32, bc32, c64, c128 = map(np.dtype, (ml_dtypes.complex32, ml_dtypes.bcomplex32, np.complex64, np.complex128))

tf32: DType = np.dtype([("tf32", f32)])  # a way to multiply float32, which no array has

FP8 = {e4m3: 448, e5m2: 57344}  # and the largest value of each
HALVES = (f16, bf16)
NARROW_FLOATS = (*FP8, *HALVES)  # stored as they are, but computed on in float32
FLOATS = (*NARROW_FLOATS, f32, f64)
INTEGERS = (i8, i16, i32, i64, u8, u16, u32, u64)
BYTES = (boolean, i8, u8)

# Pairs, by the type of their parts. No array in memory has a dual type.
COMPLEX: dict[DType, DType] = {f16: c32, bf16: bc32, f32: c64, f64: c128}
DUAL: dict[DType, DType] = {part: np.dtype([("value", part), ("tangent", part)]) for part in COMPLEX}
PARTS = {pair: part for pairs in (COMPLEX, DUAL) for part, pair in pairs.items()}

ALL = (boolean, *INTEGERS, *FLOATS, *COMPLEX.values())


def supported(dtype: DTypeLike, name: str) -> DType:
    """`dtype` in the machine's byte order, or a TypeError that blames the argument called `name`."""
    try:
        dtype = np.dtype(dtype)
        return ALL[ALL.index(dtype if dtype.isnative else dtype.newbyteorder())]
    except (TypeError, ValueError):
        raise TypeError(f"{name} has type {dtype}; the supported types are {', '.join(map(str, ALL))}") from None


def unsigned(size: int) -> DType:
    """The unsigned integer type of `size` bytes."""
    return np.dtype(f"u{size}")


def part(dtype: DType) -> DType:
    """The type of a pair's parts. Any other number is its own only part."""
    return PARTS.get(dtype, dtype)


def is_complex(dtype: DType) -> bool:
    return dtype in COMPLEX.values()


def is_dual(dtype: DType) -> bool:
    return dtype in DUAL.values()


def like(dtype: DType, parts: DType) -> DType:
    """`parts`, as complex or dual numbers if `dtype` is such."""
    return next((pairs[parts] for pairs in (COMPLEX, DUAL) if dtype in pairs.values()), parts)


def working(dtype: DType) -> DType:
    """The type that arithmetic on it is done in: narrow floats, alone or as parts, become float32."""
    return like(dtype, f32) if part(dtype) in NARROW_FLOATS else dtype


def finfo(dtype: DType) -> Any:
    """`np.finfo`, for the narrow floats too."""
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def name(dtype: DType) -> str:
    return f"dual {PARTS[dtype]}" if is_dual(dtype) else str(dtype)


def kind(dtype: DType) -> int:
    """Booleans, then integers, then floats, then pairs: a cast to a lower kind loses more than precision."""
    return 3 if dtype in PARTS else 2 if dtype in FLOATS else int(dtype != boolean)


def cast(array: Any, dtype: DType) -> np.ndarray:
    """Convert on the host as kernels do: NumPy's `astype`, except that casts to fp8 saturate."""
    array = np.asarray(array)
    if array.dtype == dtype:
        return np.asarray(array)
    if array.dtype in NARROW_FLOATS or (dtype in NARROW_FLOATS and dtype != f16):
        array = array.astype(f32)
    if dtype in FP8:
        array = np.clip(array, -FP8[dtype], FP8[dtype])
    return np.asarray(array.astype(dtype))
