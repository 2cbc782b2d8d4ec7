"""The elementwise functions of the IR: their meanings, and the types that they take and give."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .dtypes import COMPLEX, FLOATS, FP8, NARROW_FLOATS, PARTS, DType, bf16, boolean, f32, f64, i64, is_dual, kind, like

UFUNCS: dict[str, np.ufunc] = {
    name: getattr(np, name)
    for name in """
        add subtract multiply divide floor_divide remainder negative positive absolute sign power maximum minimum
        fmax fmin copysign hypot arctan2 logaddexp sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin
        arccos arctan sinh cosh tanh arcsinh arccosh arctanh floor ceil trunc rint isnan isinf isfinite signbit
        equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not
        bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    """.split()  # noqa: SIM905
}


def _fma(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> Any:
    return a.astype(f64) * b + c if a.dtype == f32 else a * b + c


def _parts(x: np.ndarray) -> np.ndarray:
    return x[..., None].view(PARTS[x.dtype])


MEANINGS: dict[str, Callable[..., Any]] = {
    **UFUNCS,
    "erf": np.vectorize(math.erf, otypes=[f64]),
    "erfc": np.vectorize(math.erfc, otypes=[f64]),
    "fma": _fma,
    "logb": lambda x: np.frexp(x)[1] - 1 + 0 * x,  # for a positive x; NaN if it is not finite
    "scalb": lambda x, power: np.ldexp(x, np.nan_to_num(power).clip(-9999, 9999).astype(int)),
    "where": np.where,
    "pair": lambda real, imag: np.stack(np.broadcast_arrays(real, imag), -1).view(COMPLEX[real.dtype])[..., 0],
    "real": lambda x: _parts(x)[..., 0],
    "imag": lambda x: _parts(x)[..., 1],
    "cast": lambda x: x,  # assigning to the target converts
    "bitcast": lambda x: x,  # the backend reinterprets
}

_TYPED_LIKE = {"erf": np.tanh, "erfc": np.tanh, "logb": np.tanh, "scalb": np.hypot, "fma": np.add, "where": np.add}

Weak = type[bool] | type[int] | type[float] | type[complex]  # a scalar that takes the type of the array that it meets


@functools.cache
def _common(a: DType, b: DType) -> DType:
    """`np.result_type`, as ml_dtypes 0.7 has it. Earlier versions have no answer for some pairs."""
    if a == b or (a in FP8 and b == bf16):
        return b
    return a if b in FP8 and a == bf16 else np.add.resolve_dtypes((a, b, None))[2]


def promote(*types: DType | Weak) -> DType:
    """NumPy's promotion, where a weak scalar widens nothing of its own kind."""
    strong = [t for t in types if isinstance(t, np.dtype)]
    if (pairs := [t for t in strong if t in PARTS]) or any(t is complex for t in types):
        duals = [is_dual(pair) for pair in pairs] + [False for t in types if t is complex]
        if any(duals) and not all(duals):
            raise TypeError("complex and dual numbers cannot be combined")
        parts = promote(*(PARTS.get(t, t) for t in strong), float)
        return like(pairs[0], parts) if pairs else COMPLEX[promote(parts, f32)]
    weak = f64 if any(t is float for t in types) else i64 if any(t is int for t in types) else boolean
    common = functools.reduce(_common, strong) if strong else weak
    return common if kind(common) >= kind(weak) else weak


def signature(function: str, *types: DType | Weak) -> tuple[DType, DType]:
    """The type that `function` converts its operands to, and the type of its result."""
    return _signature(function, promote(*types))


@functools.cache
def _signature(function: str, common: DType) -> tuple[DType, DType]:
    ufunc = _TYPED_LIKE.get(function) or UFUNCS[function]
    narrow = common in NARROW_FLOATS
    try:
        taken, *_, given = ufunc.resolve_dtypes((f32 if narrow else common,) * ufunc.nin + (None,))
    except TypeError:
        raise TypeError(f"{function} does not take values of type {common}") from None
    return (common, common if given in FLOATS else given) if narrow else (taken, given)
