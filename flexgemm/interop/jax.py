"""JAX's arrays. Only XLA may touch their memory, so every call with one is an operation of JAX's: see `ops.jax`."""

from typing import Any

import jax
import numpy as np

from ..lang import dtypes
from .base import Framework


class Jax(Framework):
    name = "JAX"

    def read(self, x: Any, words: list[Any]) -> object:
        words.append(x)
        return (aval := x.aval).shape, aval.dtype

    def operation(self, x: Any, name: str) -> str:
        return "jax.entry"

    def is_at_hand(self, x: Any) -> bool:
        return not isinstance(x, jax.core.Tracer) and all(device.platform == "cpu" for device in x.devices())

    def check(self, x: Any, name: str) -> None:
        dtypes.supported(x.dtype, name)

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, x: np.ndarray) -> Any:
        return jax.numpy.asarray(x)


FRAMEWORK = Jax()
