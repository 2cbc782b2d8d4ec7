"""Kernels for checking a product where it lies: one draws its data, and one compares two results."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import lang
from ..lang import Tensor, Value, as_value, loop, variable
from ..lang.dtypes import FLOATS, f64, finfo, i64, u32

THREADS = 256
SLACK = 2**-10  # of the largest element, for methods whose sums are inexact even on such data


def _thread() -> Value:
    thread: Value = lang.block_index() * THREADS + lang.thread_index()
    return thread


def _elements(x: Tensor) -> Iterator[Value]:
    lang.configure(threads=THREADS)
    return loop(as_value(_thread(), i64), x.shape[0], lang.block_count() * THREADS)


def draw(x: Tensor, seed: Value, halvings: Value) -> None:
    """0 to 3 of a power of two, whose sums are exact in any order. Signs are kept, as a user's function may need."""
    for i in _elements(x):
        bits: Any = i.astype(u32) + seed.view(u32)
        for _ in range(3):
            bits = (bits ^ bits >> 15) * np.uint32(0x9E3779B1)
        size = (bits >> 30).astype(np.float32)
        x[i] = np.where(x[i] < 0, -size, size) / (1 << halvings).astype(np.float32) if x.dtype in FLOATS else size


def compare(x: Tensor, y: Tensor, findings: Tensor) -> None:
    """For each thread, the most by which its elements differ beyond their rounding, and the largest that is finite."""
    excess, largest = variable(0, f64), variable(0, f64)
    for i in _elements(x):
        ours, theirs, difference = x[i], y[i], np.inf
        same = (ours == theirs) | (ours != ours) & (theirs != theirs)
        if x.dtype in FLOATS:
            size, unit = abs(theirs.astype(f64)), float(finfo(x.dtype).eps)
            difference = abs(ours.astype(f64) - theirs) - unit * size
            largest[...] = np.maximum(largest, np.where(np.isfinite(size), size, 0))
        excess[...] = np.maximum(excess, np.where(same, 0, difference))
    findings[0, _thread()], findings[1, _thread()] = excess, largest


def verdict(findings: np.ndarray) -> bool:
    return bool(findings[0].max() <= SLACK * findings[1].max())
