"""Kernel values: small per-thread arrays in registers, which behave like NumPy's."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import builder, dtypes, ir
from .builder import TraceError
from .dtypes import FLOATS, INTEGERS, NARROW_FLOATS, PARTS, DType, boolean, f16, f32, f64, i32, i64, unsigned
from .functions import Weak, promote, signature
from .traced import Traced

_SCALAR = np.zeros((), np.intp)


class Value(Traced):
    """What one thread holds. `shape` counts the thread's own elements; most values are scalars.

    Indexing, reshaping and transposing take trace-time arguments and give views, at no cost in the kernel.
    Only a `variable`, or a view of one, can be assigned to.
    """

    __slots__ = ("ref",)

    def __init__(self, ref: ir.Ref) -> None:
        self.ref = ref

    @property
    def dtype(self) -> DType:
        return self.ref.register.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ref.index.shape

    def __repr__(self) -> str:
        return f"Value({self.dtype}, {self.shape})"

    def named(self, name: str) -> "Value":
        """Give this value a name in the printed source."""
        self.ref.register.name = self.ref.register.name or name
        return self

    # Views

    def _arranged(self, index: Any) -> "Value":
        return Value(ir.Ref(self.ref.register, np.asarray(index)))

    def __getitem__(self, key: Any) -> "Value":
        return self._arranged(self.ref.index[key])

    def __iter__(self) -> Iterator["Value"]:
        return map(self._arranged, self.ref.index)

    def reshape(self, *shape: int) -> "Value":
        return self._arranged(self.ref.index.reshape(shape))

    def transpose(self, *axes: int) -> "Value":
        return self._arranged(self.ref.index.transpose(*axes))

    def broadcast_to(self, shape: tuple[int, ...]) -> "Value":
        return self._arranged(np.broadcast_to(self.ref.index, shape))

    # Arithmetic

    def apply(self, function: str, *operands: Any) -> "Value":
        return apply(function, *operands)

    def constant(self, value: Any) -> "Value":
        return as_value(value, promote(type_of(value)))

    def copy(self) -> "Value":
        return _emit("cast", self.dtype, operand(self))

    def astype(self, dtype: DTypeLike) -> "Value":
        from .isa import convert  # conversions of narrow floats are instructions, which are built on values

        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        if self.dtype in NARROW_FLOATS:
            return convert.widen(self).astype(dtype)
        if (self.dtype, dtype) == (f64, f16):
            half: Value = convert.narrow_f64(self)
            return half
        if self.dtype in FLOATS and dtype in INTEGERS and dtype.itemsize < 4:  # so that it wraps, as it does in NumPy
            return self.astype(i32).astype(dtype)
        if dtype in NARROW_FLOATS:
            return convert.narrow(self.astype(f32), dtype)
        return _emit("cast", dtype, operand(self))

    def view(self, dtype: DTypeLike) -> "Value":
        """The same bits as another type. As in NumPy, a change of width resizes the last axis."""
        dtype = np.dtype(dtype)
        if self.dtype in PARTS:
            parts = stack([self.real, self.imag]).transpose(*range(1, self.ndim + 1), 0)
            return parts.reshape(*self.shape[:-1], -1).view(dtype)
        if dtype in PARTS:
            parts = self.view(PARTS[dtype])
            return pair(dtype, parts[..., 0::2], parts[..., 1::2])
        old, new = self.dtype.itemsize, dtype.itemsize
        if old == new:
            return self if dtype == self.dtype else _emit("bitcast", dtype, operand(self))
        wide = unsigned(max(old, new))
        shifts = np.arange(0, 8 * wide.itemsize, 8 * min(old, new), dtype=wide)
        bits = self.view(unsigned(old))
        if old > new:
            pieces: Value = (bits[..., None] >> shifts).astype(unsigned(new))
            return pieces.reshape(*self.shape[:-1], -1).view(dtype)
        bits = bits.reshape(*self.shape[:-1], -1, len(shifts))
        joined = bits[..., 0].astype(wide)
        for position, shift in enumerate(shifts[1:], 1):
            joined = joined | bits[..., position].astype(wide) << shift
        return joined.view(dtype)

    # A kernel moves complex numbers whole, but computes only on their parts.

    @property
    def real(self) -> "Value":
        return _emit("real", PARTS[self.dtype], operand(self)) if self.dtype in PARTS else self

    @property
    def imag(self) -> "Value":
        return _emit("imag", PARTS[self.dtype], operand(self))

    # Assignment

    def __setitem__(self, key: Any, value: Any) -> None:
        target = self[key]
        if not target.ref.register.mutable:
            raise TraceError("only a `variable` can be assigned to")
        if isinstance(value, Value) and value.ref.register is target.ref.register:
            if np.array_equal(value.ref.index, target.ref.index):
                return  # the second half of `x[i] += y`
            value = value.copy()
        source = operand(value, self.dtype)
        if np.broadcast_shapes(source.shape, target.shape) != target.shape:
            raise TraceError(f"cannot assign a value of shape {source.shape} to one of shape {target.shape}")
        builder.current().emit(ir.Apply("cast", reference(target), (source,), builder.where()))

    def updated(self, result: "Value") -> "Value":
        if self.ref.register.mutable:
            self[...] = result
            return self
        trace = builder.current()
        if trace.homes[self.ref.register] is not trace.scopes[-1]:
            raise TraceError("this update would not outlive its block; make the value a `variable`")
        return result


def reference(value: Value) -> ir.Ref:
    builder.current().check_visible(value.ref.register)
    return value.ref


def operand(x: Any, dtype: DType | None = None) -> ir.Operand:
    """A value or a constant as an operand of the IR, converted to `dtype`."""
    if isinstance(x, Value):
        return reference(x if dtype is None else x.astype(dtype))
    if dtype is None:
        return np.asarray(x)
    return np.asarray(x, dtype) if type(x) is int and dtype not in NARROW_FLOATS else dtypes.cast(x, dtype)


def type_of(x: Any) -> DType | Weak:
    """The type that `x` brings to a promotion."""
    if isinstance(x, Value | np.ndarray | np.generic):
        return x.dtype
    for weak in (bool, int, float):
        if isinstance(x, weak):
            return weak
    raise TraceError(f"a kernel cannot compute with a {type(x).__name__}")


def fresh(dtype: DType, shape: tuple[int, ...], *, mutable: bool = False, name: str | None = None) -> Value:
    """A new register, for the caller to define."""
    size = math.prod(shape)
    register = builder.current().register(dtype, size, mutable=mutable, name=name)
    return Value(ir.Ref(register, np.arange(size).reshape(shape) if shape else _SCALAR))


def _emit(function: str, dtype: DType, *operands: ir.Operand) -> Value:
    shapes = {x.shape for x in operands} - {()}
    result = fresh(dtype, np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ()))
    builder.current().emit(ir.Apply(function, result.ref, operands, builder.where()))
    return result


_NEUTRAL = {"add": 0, "multiply": 1, "subtract": 0, "floor_divide": 1}


def apply(function: str, *operands: Any) -> Value:
    """Record an elementwise function of values and constants."""
    condition = [operand(operands[0], boolean)] if function == "where" else []
    operands = operands[len(condition) :]
    taken, given = signature(function, *map(type_of, operands))
    if function in _NEUTRAL and taken in (i32, i64):  # keep `x + 0` and `1 * x` out of the printed source
        for x, constant in (operands, operands[::-1]) if function in ("add", "multiply") else (operands,):
            if type(constant) is int and constant == _NEUTRAL[function] and isinstance(x, Value):
                return x.astype(taken).copy() if x.ref.register.mutable else x.astype(taken)
    if taken in NARROW_FLOATS and function != "where":
        widened = [x.astype(taken).astype(f32) if isinstance(x, Value) else operand(x, taken) for x in operands]
        return _emit(function, f32 if given == taken else given, *(operand(x, f32) for x in widened)).astype(given)
    return _emit(function, given, *condition, *(operand(x, taken) for x in operands))


def variable(
    initial: Any, dtype: DTypeLike | None = None, *, shape: tuple[int, ...] | None = None, name: str | None = None
) -> Value:
    """A mutable value, which carries state out of loops and branches. Python numbers give int32 or float32."""
    if dtype is None:
        dtype = promote(type_of(initial))
        dtype = dtype if hasattr(initial, "dtype") else {i64: i32, f64: f32}.get(dtype, dtype)
    result = empty(np.shape(initial) if shape is None else shape, dtype, name=name)
    result[...] = initial
    return result


def empty(shape: tuple[int, ...], dtype: DTypeLike, *, name: str | None = None) -> Value:
    """A mutable value that holds nothing yet."""
    result = fresh(np.dtype(dtype), shape, mutable=True, name=name)
    builder.current().emit(ir.Declare(result.ref.register))
    return result


def as_value(x: Any, dtype: DTypeLike) -> Value:
    """`x`, a value or a constant, as a value of `dtype`."""
    return x.astype(dtype) if isinstance(x, Value) else _emit("cast", np.dtype(dtype), operand(x, np.dtype(dtype)))


def stack(values: Sequence[Any]) -> Value:
    """Join values of one shape and type along a new first axis."""
    result = empty((len(values), *values[0].shape), values[0].dtype)
    for position, value in enumerate(values):
        result[position] = value
    return result


def pair(dtype: DType, real: Any, imag: Any) -> Value:
    """The complex numbers with these parts."""
    return _emit("pair", dtype, operand(real, PARTS[dtype]), operand(imag, PARTS[dtype]))


def fma(a: Any, b: Any, c: Any) -> Value:
    """`a * b + c` with one rounding; integers wrap."""
    return apply("fma", a, b, c)


def arange(*bounds: int) -> np.ndarray:
    """`np.arange` in int32, so that index arithmetic stays in 32 bits."""
    return np.arange(*bounds, dtype=i32)
