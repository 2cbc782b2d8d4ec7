"""The stock epilogues. They hold their arrays as fields, and chain with `|`: `Bias(b) | GELU() | Residual(x)`."""

import math
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ..component import Array, Operand
from ..lang import dtypes
from ..lang.functions import promote
from ..lang.traced import call
from .base import Epilogue


@attrs.frozen
class Scale(Epilogue):
    """`acc * factor`, for a scalar or an array that broadcasts."""

    factor: Operand

    def __call__(self, acc: Any, /) -> Any:
        return acc * self.factor


@attrs.frozen
class Bias(Epilogue):
    """`acc + values`. A vector is added to every row."""

    values: Array

    def __call__(self, acc: Any, /) -> Any:
        return acc + self.values


@attrs.frozen
class Residual(Epilogue):
    """`acc + beta * values`. `values` may also be the call's `out`."""

    values: Array
    beta: Operand = None

    def __call__(self, acc: Any, /) -> Any:
        return acc + (
            self.values if self.beta is None else self.beta * self.values.astype(promote(self.values.dtype, acc.dtype))
        )


@attrs.frozen
class ReLU(Epilogue):
    def __call__(self, acc: Any, /) -> Any:
        return np.maximum(acc, 0)


@attrs.frozen
class SiLU(Epilogue):
    def __call__(self, acc: Any, /) -> Any:
        return acc / (1 + np.exp(-1.0 * acc))


@attrs.frozen
class GELU(Epilogue):
    """By the error function, or with `tanh=True` by the usual approximation to it, which is what cuBLAS has."""

    tanh: bool = False

    def __call__(self, acc: Any, /) -> Any:
        if self.tanh:  # (1 + tanh(u)) / 2 is 1 / (1 + exp(-2u)), which is cheaper, and does not cancel
            slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
            return acc / (1 + np.exp2(acc * (slope + 0.044715 * slope * acc * acc)))
        scaled = acc * math.sqrt(0.5)
        return 0.5 * acc * (1 + call("erf", scaled))


@attrs.frozen
class Gated(Epilogue):
    """`activation(gate) * up`, half as wide as the product. SwiGLU by default.

    The gates are the first half of the columns or, if `interleaved`, the even ones.
    """

    activation: Callable[[Any], Any] = SiLU()
    interleaved: bool = False

    def __call__(self, acc: Any, /) -> Any:
        if acc.shape[-1] % 2:
            raise ValueError(f"Gated needs an even number of columns, not {acc.shape[-1]}")
        gate, up = (acc[..., 0::2], acc[..., 1::2]) if self.interleaved else np.split(acc, 2, -1)
        return self.activation(gate) * up


def _dtype(dtype: Any) -> dtypes.DType:
    return dtypes.supported(dtype, "Quantise's dtype")


@attrs.frozen
class Quantise(Epilogue):
    """`acc * scale` as `dtype`, saturating; and the largest magnitude in `acc`, to choose the next scale by."""

    scale: Operand
    dtype: Any = attrs.field(converter=_dtype)

    def __call__(self, acc: Any, /) -> Any:
        wide = acc * 1.0  # an integer product could wrap
        scaled, amax = wide * self.scale, np.abs(wide).max() if acc.size else np.abs(wide).sum()
        if self.dtype in dtypes.FLOATS:
            largest = float(dtypes.finfo(self.dtype).max)
            return np.clip(scaled, -largest, largest).astype(self.dtype), amax
        limits, scaled = np.iinfo(self.dtype), np.rint(scaled)
        within = np.maximum(scaled, limits.min).astype(self.dtype)  # the largest integer may not be a float at all
        return np.where(scaled >= float(limits.max), limits.max, within).astype(self.dtype), amax
