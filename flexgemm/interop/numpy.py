"""NumPy's arrays, which are always on the host."""

from typing import Any

import numpy as np

from ..backends import device_for_host_arrays
from ..lang import dtypes
from .base import UNREADY, Framework


class NumPy(Framework):
    name = "NumPy"

    def read(self, x: Any, words: list[Any]) -> object:
        words.append(np.asarray(x))
        key = type(x), x.shape, x.strides, x.dtype, x.flags.writeable, x.ctypes.data & 15
        return (key, device_for_host_arrays()) if x.ndim else UNREADY  # a 0-d array may stand for a scalar

    def check(self, x: Any, name: str) -> None:
        dtypes.supported(x.dtype, name)
        if hasattr(x, "mask"):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")

    def check_writable(self, x: Any, name: str) -> None:
        if not x.flags.writeable:
            raise ValueError(f"{name} is read-only")

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, x: np.ndarray) -> Any:
        return x if x.ndim else x[()]


FRAMEWORK = NumPy()
