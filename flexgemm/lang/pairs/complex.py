"""NumPy's functions of complex numbers. Each takes (real, imaginary) pairs, and gives such a pair or a real array."""

from collections.abc import Callable
from typing import Any

import numpy as np

Pair = tuple[Any, Any]

# For each part of a product, its terms: a part of the left factor, a part of the right one, and a sign.
PRODUCTS = (((0, 0, 1), (1, 1, -1)), ((0, 1, 1), (1, 0, 1)))


def _multiply(x: Pair, y: Pair) -> Pair:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _divide(x: Pair, y: Pair) -> Pair:
    """Through the ratio of the divisor's smaller part to its larger, so that no square overflows."""
    (a, b), (c, d) = x, y
    steep = abs(c) < abs(d)
    larger: Any = np.where(steep, d, c)
    smaller: Any = np.where(steep, c, d)
    ratio = np.where(larger == 0, 0, smaller / larger)
    scale = larger + smaller * ratio
    return np.where(steep, a * ratio + b, a + b * ratio) / scale, np.where(steep, b * ratio - a, b - a * ratio) / scale


def _exp(x: Pair) -> Pair:
    root = np.exp(0.5 * x[0])  # the length may overflow where the parts do not
    return root * np.cos(x[1]) * root, np.where(x[1] == 0, x[1], root * np.sin(x[1]) * root)


def _moderated(x: Pair) -> tuple[Any, Any, Any]:
    """The parts, scaled away from the ends of float32's range; and the power of four that they were scaled by."""
    size = np.maximum(abs(x[0]), abs(x[1]))
    scale = np.where(size > 2.0**100, 2.0**-4, np.where(size < 2.0**-100, 2.0**40, np.ones_like(size)))
    return x[0] * scale, x[1] * scale, scale


def _log(x: Pair) -> Pair:
    real, imag, scale = _moderated(x)
    return np.log(np.hypot(real, imag)) - np.log(scale), np.arctan2(x[1], x[0])


def _sqrt(x: Pair) -> Pair:
    real, imag, scale = _moderated(x)
    larger = np.sqrt(0.5 * (abs(real) + np.hypot(real, imag))) / np.sqrt(scale)
    smaller = np.where(larger == 0, 0, abs(x[1]) / (2 * larger))
    return np.where(real < 0, smaller, larger), np.copysign(np.where(real < 0, larger, smaller), imag)


def _power(x: Pair, y: Pair) -> Pair:
    real, imag = _exp(_multiply(y, _log(x)))
    one, zero = (y[0] == 0) & (y[1] == 0), (x[0] == 0) & (x[1] == 0) & (y[0] > 0)
    return np.where(one, 1, np.where(zero, 0, real)), np.where(one | zero, 0, imag)


def _tanh(x: Pair) -> Pair:
    t, u = np.tanh(x[0]), np.tan(x[1])
    divisor = 1 + (t * u) ** 2
    return t * (1 + u * u) / divisor, u / np.cosh(x[0]) ** 2 / divisor


def _sign(x: Pair) -> Pair:
    length = np.hypot(*x)
    return np.where(length == 0, 0, x[0] / length), np.where(length == 0, 0, x[1] / length)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y: (x[0] + y[0], x[1] + y[1]),
    "subtract": lambda x, y: (x[0] - y[0], x[1] - y[1]),
    "multiply": _multiply,
    "divide": _divide,
    "positive": lambda x: x,
    "negative": lambda x: (-x[0], -x[1]),
    "absolute": lambda x: np.hypot(*x),
    "sign": _sign,
    "rint": lambda x: (np.rint(x[0]), np.rint(x[1])),
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "power": _power,
    "sin": lambda x: (np.sin(x[0]) * np.cosh(x[1]), np.cos(x[0]) * np.sinh(x[1])),
    "cos": lambda x: (np.cos(x[0]) * np.cosh(x[1]), -np.sin(x[0]) * np.sinh(x[1])),
    "sinh": lambda x: (np.sinh(x[0]) * np.cos(x[1]), np.cosh(x[0]) * np.sin(x[1])),
    "cosh": lambda x: (np.cosh(x[0]) * np.cos(x[1]), np.sinh(x[0]) * np.sin(x[1])),
    "tanh": _tanh,
    "equal": lambda x, y: (x[0] == y[0]) & (x[1] == y[1]),
    "not_equal": lambda x, y: (x[0] != y[0]) | (x[1] != y[1]),
    "isnan": lambda x: np.isnan(x[0]) | np.isnan(x[1]),
    "isinf": lambda x: np.isinf(x[0]) | np.isinf(x[1]),
    "isfinite": lambda x: np.isfinite(x[0]) & np.isfinite(x[1]),
}


def apply(function: str, *numbers: tuple[Any, ...]) -> Any:
    """A real operand has only one part."""
    if function not in FUNCTIONS:
        raise TypeError(f"{function} cannot be traced for complex numbers; these can: {', '.join(FUNCTIONS)}")
    if function in ("multiply", "divide") and len(numbers[1]) == 1:
        return tuple(getattr(np, function)(part, numbers[1][0]) for part in numbers[0])
    if function == "multiply" and len(numbers[0]) == 1:
        return apply(function, *numbers[::-1])
    return FUNCTIONS[function](*((*x, np.zeros_like(x[0]))[:2] for x in numbers))
