"""Taking pairs apart and putting them together, for symbols and for NumPy's arrays alike."""

import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import dtypes
from ..dtypes import COMPLEX, DUAL, FLOATS, FP8, PARTS, DType, boolean, f16
from ..functions import MEANINGS, promote
from ..traced import Traced
from . import complex, dual

_LINEAR, _OF_THE_VALUE = ("sum", "mean", "add.reduce"), ("argmax", "argmin", "any", "all")
_EXTREMES = ("max", "min", "amax", "amin", "maximum.reduce", "minimum.reduce")


def _rules(dtype: DType) -> ModuleType:
    return dual if dtypes.is_dual(dtype) else complex


def products(dtype: DType) -> tuple[tuple[tuple[int, int, int], ...], ...]:
    """For each part of a product of such numbers, its terms: a part of each factor, and a sign."""
    return _rules(dtype).PRODUCTS if dtype in PARTS else (((0, 0, 1),),)


def parts(x: Any) -> tuple[Any, ...]:
    """The two parts of a traced or dual array, or else just `x`. NumPy does its own complex arithmetic."""
    return getattr(x, "parts", (x,))


def _type(x: Any) -> Any:
    return getattr(x, "dtype", type(x))


def _as(x: Any, dtype: DType) -> Any:
    return x.converted(dtype) if isinstance(x, Traced) else np.asanyarray(x).astype(dtype, copy=False)


def paired(dtype: DType, first: Any, second: Any = 0) -> Any:
    """The array of type `dtype` with these parts, which broadcast against each other."""
    for part in (first, second):
        if hasattr(part, "graph"):
            return part.graph.paired(dtype, first, second)
    first, second = np.broadcast_arrays(_as(first, PARTS[dtype]), _as(second, PARTS[dtype]), subok=True)
    return DualArray(first, second) if dtypes.is_dual(dtype) else MEANINGS["pair"](first, second)


def each(function: Callable[[Any], Any], x: Any) -> Any:
    """A linear function of `x`, a part at a time."""
    results = [function(part) for part in parts(x)]
    return results[0] if len(results) == 1 else paired(dtypes.like(x.dtype, results[0].dtype), *results)


def _joined(types: dict[DType, DType], first: Any, second: Any) -> Any:
    part = promote(_type(first), _type(second))
    if part in PARTS:
        raise TypeError(f"the parts of a complex or dual number must be real, not {dtypes.name(part)}")
    return paired(types[part if part in types else f16 if part in FP8 else promote(part, f16)], first, second)


def as_complex(real: Any, imag: Any) -> Any:
    """`real + 1j * imag`, exactly, and with 16-bit parts kept so."""
    return _joined(COMPLEX, real, imag)


def as_dual(value: Any, tangent: Any) -> Any:
    """The dual numbers `value + tangent * e`, where `e * e` is 0."""
    return _joined(DUAL, value, tangent)


def cast_type(old: DType, new: DType) -> DType:
    """What a cast gives: dual numbers stay dual as any float."""
    return DUAL.get(new, new) if dtypes.is_dual(old) else new


def converted(x: Any, dtype: DType) -> Any:
    """`astype`, from or to a pair. As an integer, a dual number is just its value."""
    dtype = cast_type(x.dtype, dtype)
    if dtype in PARTS:
        promote(x.dtype, dtype)  # complex and dual numbers do not mix
        return paired(dtype, *parts(x))
    if dtype == boolean:
        return x != 0
    if dtypes.is_dual(x.dtype) and dtype not in FLOATS:
        return _as(parts(x)[0], dtype)
    raise TypeError(f"{dtypes.name(x.dtype)} numbers would lose a part as {dtype}; take the part that is wanted")


def apply(function: str, dtype: DType, operands: Sequence[Any]) -> Any:
    """An elementwise function of operands that promote to `dtype`. The condition of `where` comes first."""
    if function == "where":
        condition, *sides = operands
        x, y = ([_as(part, PARTS[dtype]) for part in (*parts(side), 0)[:2]] for side in sides)
        return paired(dtype, *(np.where(condition, *choices) for choices in zip(x, y, strict=True)))
    if function.startswith("logical_"):
        return getattr(np, function)(*(x != 0 for x in operands))
    working = dtypes.working(PARTS[dtype])
    result = _rules(dtype).apply(function, *(tuple(_as(part, working) for part in parts(x)) for x in operands))
    if isinstance(result, tuple):
        return paired(dtype, *result)
    return result if result.dtype == boolean else _as(result, PARTS[dtype])


class DualArray(Traced):
    """Dual numbers in two of NumPy's arrays: what a user's functions get in `Gemm.reference`."""

    __slots__ = ("tangent", "value")

    def __init__(self, value: Any, tangent: Any) -> None:
        self.value, self.tangent = value, tangent

    @property
    def parts(self) -> tuple[Any, Any]:
        return self.value, self.tangent

    @property
    def dtype(self) -> DType:
        return DUAL[self.value.dtype]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape)

    def __len__(self) -> int:
        return len(self.value)

    def apply(self, function: str, *operands: Any) -> Any:
        numbers = operands[function == "where" :]
        return apply(function, promote(*map(_type, numbers)), operands)

    def _call(self, name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if name not in (*_LINEAR, *_EXTREMES, *_OF_THE_VALUE, "logaddexp.reduce", "split"):
            return super()._call(name, operands, options)

        def numpy(part: Any, **changes: Any) -> Any:
            return operator.attrgetter(name)(np)(part, *operands[1:], **(options | changes))

        if name == "split":
            return list(map(DualArray, numpy(self.value), numpy(self.tangent)))
        if name in (*_LINEAR, *_OF_THE_VALUE):
            return each(numpy, self) if name in _LINEAR else numpy(self.value)
        kept, value = numpy(self.value, keepdims=True), numpy(self.value)
        axes = tuple(axis for axis, extent in enumerate(kept.shape) if extent == 1)
        weights = self.value == kept if name in _EXTREMES else np.exp(self.value - kept)
        tangent = np.where(weights == 0, 0, weights * self.tangent).sum(axes) / weights.sum(axes)
        return paired(self.dtype, value, np.reshape(tangent, np.shape(value)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name in ("real", "imag"):
            return each(operator.attrgetter(name), self)
        if name in ("copy", "conj"):
            return lambda: each(operator.methodcaller(name), self)
        return lambda *operands, **options: self._call(name, (self, *operands), options)

    def __getitem__(self, key: Any) -> Any:
        return each(operator.itemgetter(key), self)

    def __setitem__(self, mask: Any, value: Any) -> None:
        self.updated(np.where(mask[..., *[None] * (self.ndim - mask.ndim)], value, self))

    def astype(self, dtype: DTypeLike, copy: bool = True) -> Any:
        return converted(self, np.dtype(dtype))

    def transpose(self, *axes: Any) -> Any:
        return each(operator.methodcaller("transpose", *axes), self)

    def broadcast_to(self, shape: Sequence[int]) -> Any:
        return each(lambda part: np.broadcast_to(part, shape, subok=True), self)

    def constant(self, value: Any) -> Any:
        return paired(self.dtype, value)

    def updated(self, result: Any) -> Any:
        self.value, self.tangent = paired(self.dtype, *parts(result)).parts
        return self
