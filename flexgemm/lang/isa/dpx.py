"""Hopper's instructions for dynamic programming. The assembler makes each of these pairs one instruction."""

from typing import Any

import numpy as np

from ..dtypes import i32, u16
from ..instruction import Threads, instruction, out

_PORTS: dict[str, Any] = {"least": out(i32), "x": i32, "y": i32, "best": i32}


@instruction("{ .reg .b32 t; min.s32 t, $x, $y; min.s32 $least, t, $best; }", _PORTS, pure=True)
def minimum_of_three(threads: Threads, x: np.ndarray, y: np.ndarray, best: np.ndarray) -> Any:
    return np.minimum(np.minimum(x, y), best)


@instruction("{ .reg .b32 t; add.u16x2 t, $x, $y; min.u16x2 $least, t, $best; }", _PORTS, pure=True)
def min_plus_halves(threads: Threads, x: np.ndarray, y: np.ndarray, best: np.ndarray) -> Any:
    """`min(x + y, best)` on the two unsigned halves of each word (sm_90)."""
    x, y, best = (np.ascontiguousarray(word).view(u16) for word in (x, y, best))
    return np.minimum(x + y, best).view(i32)
