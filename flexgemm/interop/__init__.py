"""Each framework's arrays, streams and allocator. No framework is imported until the user passes one of its arrays."""

import importlib

from ..memo import memoised
from .base import UNREADY, ArrayInfo, Framework

__all__ = ["UNREADY", "ArrayInfo", "Framework", "framework_of"]

# The module here that serves each framework's array class, by that class's module and name.
_MODULES = {
    ("numpy", "ndarray"): "numpy",
    ("torch", "Tensor"): "torch",
    ("cupy", "ndarray"): "cupy",
    ("flexgemm", "Mirror"): "mirror",
}


@memoised
def framework_of(cls: type) -> Framework | None:
    for base in cls.__mro__:
        if module := _MODULES.get((base.__module__.partition(".")[0], base.__name__)):
            framework: Framework = importlib.import_module(f".{module}", __name__).FRAMEWORK
            return framework
    return None
