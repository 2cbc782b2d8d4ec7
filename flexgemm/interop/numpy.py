"""NumPy's arrays, which are always on the host."""

from typing import Any

import numpy as np

from .base import Framework


class NumPy(Framework):
    name = "NumPy"

    def check(self, x: Any, name: str, *, written: bool) -> None:
        if hasattr(x, "mask"):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(...)")
        if written and not x.flags.writeable:
            raise ValueError(f"{name} is read-only")

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def from_numpy(self, x: np.ndarray) -> Any:
        return x if x.ndim else x[()]


FRAMEWORK = NumPy()
