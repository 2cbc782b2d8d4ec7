"""NumPy's protocols for traced values, so that `np.maximum(x + 1, 0)` records itself."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from . import dtypes
from .builder import TraceError
from .dtypes import FLOATS, PARTS, DType, boolean, f32, i8, part
from .functions import MEANINGS, promote


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None, out: Any = None) -> Any:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    x = x if low is None else np.maximum(x, low)
    x = x if high is None else np.minimum(x, high)
    return x.copy() if out is None else out.updated(x)


def _round(x: Any, decimals: int = 0) -> Any:
    if part(x.dtype) not in FLOATS and decimals >= 0:
        return x.copy()
    return (np.rint(x * 10.0**decimals) / 10.0**decimals if decimals else np.rint(x)).converted(x.dtype)


def _ldexp(x: Any, power: Any) -> Any:
    x, power = (
        (x if isinstance(x, Traced) else power).constant(y) if not isinstance(y, Traced) else y for y in (x, power)
    )
    if x.dtype in PARTS or part(power.dtype) in FLOATS:
        given = " and ".join(dtypes.name(y.dtype) for y in (x, power))
        raise TypeError(f"ldexp takes real numbers and integer powers, not {given}")
    x = x * 1.0
    wide = x.converted(promote(x.dtype, f32))
    return wide.apply("scalb", wide, power.converted(wide.dtype)).converted(x.dtype)


def _full_like(x: Any, value: Any, dtype: DTypeLike | None = None) -> Any:
    full = x.filled(value)
    return full.converted(x.dtype) if dtype is None else full.astype(dtype)


# Functions that are short formulas in the others, by NumPy's or SciPy's name.
DERIVED: dict[str, Callable[..., Any]] = {
    "square": lambda x: x.converted(i8) if x.dtype == boolean else x * x,
    "reciprocal": lambda x: (1 / x).converted(x.dtype),
    "fabs": lambda x: abs(x * 1.0),
    "conjugate": lambda x: x.conjugate(),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "angle": lambda x, deg=False: np.arctan2(x.imag, x.real) * (180 / math.pi if deg else 1),
    "expit": lambda x: 1 / (1 + np.exp(-1.0 * x)),
    "ldexp": _ldexp,
    "round": _round,
    "clip": _clip,
    "astype": lambda x, dtype, copy=True: x.astype(dtype),
    "full_like": _full_like,
    "zeros_like": lambda x, dtype=None: _full_like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _full_like(x, 1, dtype),
    "broadcast_to": lambda x, shape: x.broadcast_to(shape),
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
}


def call(function: str, *operands: Any) -> Any:
    """A function of the IR, by name, on traced arrays or on NumPy's. Some, such as erf, are not in NumPy itself."""
    traced = [x for x in operands if isinstance(x, Traced)]
    return traced[0].apply(function, *operands) if traced else MEANINGS[function](*operands)


class Traced(NDArrayOperatorsMixin):
    """An array whose elements are not known yet. Subclasses say what applying a function records."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def apply(self, function: str, *operands: Any) -> Any:
        """Record `function` (a name in `functions.MEANINGS`) of `operands`, one of which is this value."""
        raise NotImplementedError

    def astype(self, dtype: DTypeLike) -> Any:
        raise NotImplementedError

    def transpose(self, *axes: Any) -> Self:
        raise NotImplementedError

    def converted(self, dtype: DType) -> Any:
        """`astype`, where that is a detail of some function and not the user's choice."""
        return self.astype(dtype)

    def constant(self, value: Any) -> Any:
        """`value` as a traced value of the same trace as this one."""
        raise NotImplementedError

    def filled(self, value: Any) -> Any:
        """The same, in this one's shape."""
        return self.constant(value).broadcast_to(self.shape)

    def indices(self) -> tuple[Any, ...]:
        """Its elements' coordinates."""
        return np.indices(self.shape, sparse=True)

    def updated(self, result: Any) -> Any:
        """What `self += ...` and the like leave in `self`'s name."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        if self.ndim < 2:
            raise ValueError("matrix transpose with ndim < 2 is undefined")
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def conjugate(self) -> Any:
        return +self

    def round(self, decimals: int = 0) -> Any:
        return _round(self, decimals)

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self, min, max)

    def _call(self, name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if name in DERIVED:
            return DERIVED[name](*operands, **options)
        if name not in MEANINGS or options or (name == "where" and len(operands) != 3):
            given = f" with {', '.join(options)}=" if options else ""
            raise TraceError(f"{name}{given} cannot be traced; use arithmetic, comparisons, np.where and ufuncs")
        exponent = operands[-1] if name == "power" else None
        if type(exponent) is int and 1 <= exponent <= 4 and operands[0].dtype != boolean:
            return functools.reduce(np.multiply, [operands[0]] * (exponent - 1), operands[0].copy())
        return self.apply(name, *operands)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        if out is not None and not isinstance(out, Traced):
            raise TraceError("a traced value cannot be written into a NumPy array; return it instead")
        result = self._call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", operands, options)
        return result if out is None else out.updated(result)

    def __array_function__(self, function: Any, types: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return self._call(function.__name__, operands, options)

    def __bool__(self) -> NoReturn:
        raise TraceError(
            "Python cannot branch on a traced value. Write np.where(condition, x, y) for `if`, np.maximum for `max`, "
            "and &, | and ~ for `and`, `or` and `not`"
        )

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TraceError(
            "a traced value has no numeric value yet. Use NumPy's ufuncs (np.exp, not math.exp) and x.astype(...), "
            "and pass any array that it indexes as an operand or a field"
        )

    __float__ = __int__ = __index__ = __array__
