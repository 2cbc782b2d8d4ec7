"""NumPy's reductions and splits, for symbols. A reduction's result is a new array in the plan's workspace."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from . import dtypes
from .arguments import Long
from .builder import TraceError
from .dtypes import FLOATS, PARTS, DType, boolean, f32, f64, i32, i64, u64
from .functions import promote
from .monoids import ArgExtreme, ExtremeTangent, LogSumExp, LogSumExpTangent, Monoid, Norm
from .tensor import Tensor

if TYPE_CHECKING:
    from .symbol import Symbol

MANY = 2**15  # terms, past which one block is too few, and an operand's rows are reduced first


@attrs.frozen(eq=False)
class Derived:
    """An array in the workspace. It is the fold of `terms` or, with no monoid, those terms side by side."""

    tensor: Tensor  # with an extent of 1 for each axis that is reduced
    monoid: Monoid | None
    terms: tuple["Symbol", ...]


def _reduce(
    x: "Symbol", monoid: Monoid, dtype: DType, axis: Any, keepdims: bool, result: DType | None = None
) -> "Symbol":
    if dtypes.is_complex(dtype) or (x.dtype in PARTS and not isinstance(monoid, ExtremeTangent)):
        return _reduce_pairs(x.astype(dtype), monoid, axis, keepdims, result)
    axes = range(x.ndim) if axis is None else sorted(normalize_axis_tuple(axis, x.ndim))
    count = math.prod(x.shape[at] for at in axes)
    if count == 0 and monoid.ufunc.identity is None and not isinstance(monoid, LogSumExp | LogSumExpTangent):
        raise ValueError(f"an empty axis has no {monoid.ufunc.__name__}")
    long, repeatable = [at for at in axes if x.shape[at] > 1], not isinstance(monoid, ArgExtreme | ExtremeTangent)
    if len(long) > 1 and count > MANY and repeatable and not x.graph.uses_accumulator(x):
        rows = _reduce(x.astype(dtype), monoid, dtypes.working(dtype), long[-1], keepdims=True)
        return _reduce(rows, monoid, rows.dtype, axis, keepdims, dtype)
    coordinates, position = x.graph.indices(x.shape), x.constant(0)
    for order, at in enumerate(axes):
        position = position * Long(x.shape[at]) + coordinates[at] if order else coordinates[at]
    reach = count * (1 if len(axes) == 1 else 512)  # a tile's padding has positions too, which must not wrap
    position = position.astype(i32 if reach < 2**31 - 2**16 else i64).broadcast_to(x.shape)
    terms = monoid.lift(x.astype(dtype).astype(dtypes.working(dtype)), position)
    shape = tuple(1 if at in axes else extent for at, extent in enumerate(x.shape))
    kept = x.graph.derive(result or dtype, shape, monoid, tuple(terms))
    return kept if keepdims else kept[tuple(0 if at in axes else slice(None) for at in range(x.ndim))].copy()


def _reduce_pairs(x: "Symbol", monoid: Monoid, axis: Any, keepdims: bool, result: DType | None) -> "Symbol":
    """`x` has had its cast, and may no longer be a pair."""
    part = dtypes.part(x.dtype)
    if x.dtype == part or monoid == Monoid(np.add):
        sums = [_reduce(y, monoid, part, axis, keepdims) for y in x.parts]
        return x.graph.paired(x.dtype, *sums) if len(sums) > 1 else sums[0]
    if dtypes.is_complex(x.dtype):
        raise TypeError("complex numbers have only sums and means; reduce their abs, real or imag")
    if monoid.ufunc is np.multiply:
        raise TypeError("prod cannot be traced for dual numbers; sum their logarithms")
    value = _reduce(x.parts[0], monoid, part, axis, keepdims, result)
    if isinstance(monoid, ArgExtreme):
        return value
    tangent = (LogSumExpTangent if isinstance(monoid, LogSumExp) else ExtremeTangent)(monoid.ufunc)
    return x.graph.paired(x.dtype, value, _reduce(x, tangent, part, axis, keepdims))


def _inexact(dtype: DType) -> DType:
    return dtype if dtypes.part(dtype) in FLOATS else f64


def _total(ufunc: np.ufunc) -> Callable[..., "Symbol"]:
    def total(x: "Symbol", axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> "Symbol":
        natural = x.dtype if dtypes.part(x.dtype) in FLOATS else u64 if x.dtype.kind == "u" else i64
        return _reduce(x, Monoid(ufunc), np.dtype(dtype or natural), axis, keepdims)

    return total


def _extreme(ufunc: np.ufunc, dtype: DType | None = None) -> Callable[..., "Symbol"]:
    def extreme(x: "Symbol", axis: Any = None, *, keepdims: bool = False) -> "Symbol":
        return _reduce(x, Monoid(ufunc), dtype or x.dtype, axis, keepdims)

    return extreme


def _where_extreme(ufunc: np.ufunc) -> Callable[..., "Symbol"]:
    def where_extreme(x: "Symbol", axis: int | None = None, *, keepdims: bool = False) -> "Symbol":
        axis = None if axis is None else normalize_axis_index(axis, x.ndim)
        return _reduce(x, ArgExtreme(ufunc), x.dtype, axis, keepdims, i64)

    return where_extreme


def _log_sum_exp(x: "Symbol", axis: Any = None, *, keepdims: bool = False) -> "Symbol":
    return _reduce(x, LogSumExp(), _inexact(x.dtype), axis, keepdims)


def _norm(x: "Symbol", axis: Any = None, *, keepdims: bool = False) -> "Symbol":
    if x.dtype in PARTS:
        raise TypeError(f"hypot.reduce takes real numbers, not {dtypes.name(x.dtype)}")
    return _reduce(x, Norm(), _inexact(x.dtype), axis, keepdims)


def _mean(x: "Symbol", axis: Any = None, *, keepdims: bool = False) -> Any:
    dtype = _inexact(x.dtype)
    count = math.prod(x.shape if axis is None else [x.shape[at] for at in normalize_axis_tuple(axis, x.ndim)])
    mean = np.sum(x, axis, promote(dtype, f32), keepdims=keepdims) / Long(count)
    return mean.converted(dtype)


def _split(x: "Symbol", sections: int, axis: int = 0) -> list["Symbol"]:
    if not isinstance(sections, int):
        raise TraceError("np.split can be traced only into equal parts; use slices")
    axis = normalize_axis_index(axis, x.ndim)
    size, left_over = divmod(x.shape[axis], sections)
    if left_over:
        raise ValueError(f"an axis of {x.shape[axis]} does not split into {sections} equal parts")
    return [x[(*[slice(None)] * axis, slice(part * size, (part + 1) * size))] for part in range(sections)]


# By the name of NumPy's function, which is also that of the array's method.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _total(np.add),
    "prod": _total(np.multiply),
    "mean": _mean,
    **dict.fromkeys(("max", "amax"), _extreme(np.maximum)),
    **dict.fromkeys(("min", "amin"), _extreme(np.minimum)),
    "any": _extreme(np.logical_or, boolean),
    "all": _extreme(np.logical_and, boolean),
    "argmax": _where_extreme(np.maximum),
    "argmin": _where_extreme(np.minimum),
    "split": _split,
}
_UFUNC_REDUCTIONS = {
    **{
        ufunc: FUNCTIONS[name]
        for ufunc, name in {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}.items()
    },
    "logaddexp": _log_sum_exp,
    "hypot": _norm,
}
FUNCTIONS |= {
    f"{name}.reduce": lambda x, axis=0, _function=function, **options: _function(x, axis, **options)
    for name, function in _UFUNC_REDUCTIONS.items()
}
