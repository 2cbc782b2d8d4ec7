"""Each framework's arrays, streams and allocator. No framework is imported until the user passes one of its arrays."""

import importlib
from typing import Any

import numpy as np

from ..memo import memoised
from .base import UNREADY, ArrayInfo, Framework

__all__ = ["UNREADY", "ArrayInfo", "Framework", "framework_for", "framework_of"]

# The module here that serves each framework's array class, by that class's module and name.
_MODULES = {
    ("numpy", "ndarray"): "numpy",
    ("torch", "Tensor"): "torch",
    ("cupy", "ndarray"): "cupy",
    ("jax", "Array"): "jax",
    ("jax", "Tracer"): "jax",
    ("jaxlib", "ArrayImpl"): "jax",
    ("flexgemm", "Mirror"): "mirror",
}


@memoised
def framework_of(cls: type) -> Framework | None:
    for base in cls.__mro__:
        if module := _MODULES.get((base.__module__.partition(".")[0], base.__name__)):
            return _framework(module)
    return _framework("foreign") if _has_protocol(cls) and not issubclass(cls, np.generic) else None


def framework_for(x: Any) -> Framework | None:
    """An object may also have a protocol that its class lacks, as many do the CUDA array interface."""
    if (framework := framework_of(type(x))) or isinstance(x, np.generic):
        return framework
    return _framework("foreign") if _has_protocol(x) else None


def _has_protocol(x: Any) -> bool:
    return hasattr(x, "__dlpack__") or hasattr(x, "__cuda_array_interface__")


@memoised
def _framework(module: str) -> Framework:
    framework: Framework = importlib.import_module(f".{module}", __name__).FRAMEWORK
    return framework
