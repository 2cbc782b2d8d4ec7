"""NumPy's functions of dual numbers: each value's tangent follows by the chain rule."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..traced import call

PRODUCTS = (((0, 0, 1),), ((0, 1, 1), (1, 0, 1)))  # as for complex numbers

Slope = Callable[..., Any]  # a partial derivative, from the function's operands and then its result


def _chosen(x: Any, other: Any, result: Any) -> Any:
    """1 for the operand that a maximum or minimum took. As in PyTorch and JAX, a tie is shared."""
    return np.where(x == result, np.where(other == result, 0.5, np.ones_like(result)), 0)


def _bell(x: Any) -> Any:
    return 2 / math.sqrt(math.pi) * np.exp(-x * x)


_UNARY: dict[str, Slope] = {
    "positive": lambda x, y: 1,
    "negative": lambda x, y: -1,
    "absolute": lambda x, y: np.sign(x),
    "sqrt": lambda x, y: 0.5 / y,
    "cbrt": lambda x, y: 1 / (3 * y * y),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "expm1": lambda x, y: np.exp(x),
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: 1 / (x * math.log(2)),
    "log10": lambda x, y: 1 / (x * math.log(10)),
    "log1p": lambda x, y: 1 / (1 + x),
    "sin": lambda x, y: np.cos(x),
    "cos": lambda x, y: -np.sin(x),
    "tan": lambda x, y: 1 + y * y,
    "arcsin": lambda x, y: 1 / np.sqrt((1 - x) * (1 + x)),
    "arccos": lambda x, y: -1 / np.sqrt((1 - x) * (1 + x)),
    "arctan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: np.cosh(x),
    "cosh": lambda x, y: np.sinh(x),
    "tanh": lambda x, y: (1 - y) * (1 + y),
    "arcsinh": lambda x, y: 1 / np.hypot(x, 1),
    "arccosh": lambda x, y: 1 / np.sqrt((x - 1) * (x + 1)),
    "arctanh": lambda x, y: 1 / ((1 - x) * (1 + x)),
    "erf": lambda x, y: _bell(x),
    "erfc": lambda x, y: -_bell(x),
}
_SELECTING: tuple[Slope, ...] = _chosen, lambda x, y, z: _chosen(y, x, z)
SLOPES: dict[str, tuple[Slope, ...]] = {
    **{name: (slope,) for name, slope in _UNARY.items()},
    "add": (lambda x, y, z: 1, lambda x, y, z: 1),
    "subtract": (lambda x, y, z: 1, lambda x, y, z: -1),
    "multiply": (lambda x, y, z: y, lambda x, y, z: x),
    "divide": (lambda x, y, z: 1 / y, lambda x, y, z: -z / y),
    "remainder": (lambda x, y, z: 1, lambda x, y, z: -(x // y)),
    "power": (
        lambda x, y, z: np.where(y == 0, 0, y * x ** (y - 1)),
        lambda x, y, z: np.where(z == 0, 0, z * np.log(x)),
    ),
    **dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _SELECTING),
    "copysign": (lambda x, y, z: np.sign(x) * np.sign(z), lambda x, y, z: 0),
    "hypot": (lambda x, y, z: x / z, lambda x, y, z: y / z),
    "arctan2": (lambda x, y, z: y / (x * x + y * y), lambda x, y, z: -x / (x * x + y * y)),
    "logaddexp": (lambda x, y, z: np.exp(x - z), lambda x, y, z: np.exp(y - z)),
}


def _scaled(slope: Any, tangent: Any) -> Any:
    """A slope of zero ends even an infinite tangent, so that `1 / (1 + exp(x))` has no NaN where `exp` overflows."""
    if isinstance(slope, int):
        return tangent if slope == 1 else -tangent if slope else np.zeros_like(tangent)
    return np.where(slope == 0, 0, slope * tangent)


def apply(function: str, *numbers: tuple[Any, ...]) -> Any:
    """A constant operand has only one part. Comparisons and step functions give a plain array."""
    values = [x[0] for x in numbers]
    result = call(function, *values)
    if function not in SLOPES:
        return result
    varying = ((slope, x[1]) for slope, x in zip(SLOPES[function], numbers, strict=True) if len(x) > 1)
    return result, functools.reduce(np.add, (_scaled(slope(*values, result), tangent) for slope, tangent in varying))
