"""float32 arithmetic that gives up its last two bits or so, for a fraction of the instructions."""

import math
from typing import Any

import numpy as np

from ..dtypes import f32
from ..instruction import Threads, instruction, out


@instruction("ex2.approx.ftz.f32 $power, $x;", {"power": out(f32), "x": f32}, pure=True)
def flushing_exp2(threads: Threads, x: np.ndarray) -> Any:
    return np.where(x < -126, 0, np.exp2(x))


@instruction("rcp.approx.ftz.f32 $reciprocal, $x;", {"reciprocal": out(f32), "x": f32}, pure=True)
def flushing_reciprocal(threads: Threads, x: np.ndarray) -> Any:
    return np.where(np.abs(x) > 2.0**126, 0 * np.sign(x), 1 / x)


@instruction("div.full.f32 $quotient, $a, $b;", {"quotient": out(f32), "a": f32, "b": f32}, pure=True)
def approximate_divide(threads: Threads, a: np.ndarray, b: np.ndarray) -> Any:
    return a / b


EXPONENTIALS = {"exp": math.log2(math.e), "exp2": 1}  # each is a power of 2, of this times its argument


def exponential(name: str, x: Any) -> Any:
    """Within about (4 + |x|) units. It is a square, so that subnormal results are not flushed to zero."""
    root = flushing_exp2(x * (EXPONENTIALS[name] / 2))
    return root * root


def negligible_exponential(name: str, x: Any) -> Any:
    """For where it is added to 1 or more, and so a subnormal result would be lost anyway."""
    return flushing_exp2(x * EXPONENTIALS[name] if EXPONENTIALS[name] != 1 else x)
