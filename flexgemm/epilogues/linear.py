"""The epilogue of BLAS."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ..component import Scalar
from ..lang.functions import promote
from .base import Epilogue


@attrs.frozen
class Linear(Epilogue):
    """`alpha * acc + beta * c`, where `c` is the first operand; `then` gets that sum and the other operands.

    A factor of `None` leaves its term out, so that a NaN there has no effect.
    """

    alpha: Scalar
    beta: Scalar
    then: Callable[..., Any] | None = None

    def __call__(self, acc: Any, /, *operands: Any) -> Any:
        c, *others = operands
        if others and self.then is None:
            raise TypeError(f"{len(others)} operands were given after c, but no epilogue to take them")
        total = np.zeros_like(acc) if self.alpha is None else _scaled(self.alpha, acc, c)
        if self.beta is not None:
            total = total + _scaled(self.beta, c.astype(promote(c.dtype, acc.dtype)), c)
        return total if self.then is None else self.then(total, *others)


def _scaled(factor: Any, x: Any, c: Any) -> Any:
    return x & (factor != 0) if x.dtype == c.dtype == bool else factor * x
