"""float32 arithmetic that gives up its last two bits or so, for a fraction of the instructions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..dtypes import f32
from ..instruction import Threads, instruction, out


@instruction("ex2.approx.f32 $power, $x;", {"power": out(f32), "x": f32}, pure=True)
def approximate_exp2(threads: Threads, x: np.ndarray) -> Any:
    return np.exp2(x)


@instruction("div.full.f32 $quotient, $a, $b;", {"quotient": out(f32), "a": f32, "b": f32}, pure=True)
def approximate_divide(threads: Threads, a: np.ndarray, b: np.ndarray) -> Any:
    return a / b


def fast_exp(x: Any) -> Any:
    """Its relative error is about (2 + |x|) units of float32. Other types get the exact function."""
    return approximate_exp2(x * math.log2(math.e)) if x.dtype == f32 else np.exp(x)


APPROXIMATIONS: dict[str, Callable[..., Any]] = {
    "exp": fast_exp,
    "exp2": approximate_exp2,
    "divide": approximate_divide,
}
