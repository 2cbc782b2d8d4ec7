"""Every feature through every array library, by the clock, beside what that library's user would otherwise call."""

import contextlib
import functools
import itertools
import math
import os
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .case import OURS, Case, Trial
from .data import TYPES
from .features import FEATURES, Draw, Feature

Contenders = dict[str, Callable[[], Any]]
SMALL, LARGE = 256, 4096
# Those that also run at ten times the large size's work, with the power of the size that their work grows as.
TENFOLD = [
    ("NumPy", "matmul f32", 3),
    ("PyTorch", "matmul f16", 3),
    ("PyTorch", "ij,ij->i", 2),
    ("CuPy", "sparse x sparse", 2),
    ("JAX jit", "bias and ReLU", 3),
]


def _each(function: Callable[[Any], Any], x: Any) -> Any:
    return [_each(function, item) for item in x] if isinstance(x, list | tuple) else function(x)


def _is_sparse(x: Any) -> bool:
    return hasattr(x, "indptr") or getattr(x, "is_sparse_csr", False)


def _on_host(x: Any) -> Any:
    """A tensor as NumPy's or SciPy's own."""
    import scipy.sparse

    if not _is_sparse(x):
        return x.cpu().numpy().copy()
    return scipy.sparse.csr_matrix(tuple(_each(_on_host, (x.values(), x.col_indices(), x.crow_indices()))), x.shape)


def _sent(x: Any) -> Any:
    import cupy
    import cupyx.scipy.sparse

    return cupyx.scipy.sparse.csr_matrix(x) if _is_sparse(x) else cupy.asarray(x)


def _numpy(feature: Feature, fg: Any, arrays: Any) -> Contenders:
    import cupy

    def fetched(x: Any) -> Any:
        return x.get() if _is_sparse(x) else cupy.asnumpy(x)

    arrays = _each(_on_host, arrays)
    return {
        OURS: lambda: feature.ours(fg, *arrays),
        "CuPy round trip": lambda: _each(fetched, feature.peer(cupy, *_each(_sent, arrays))),
    }


def _torch(feature: Feature, fg: Any, arrays: Any) -> Contenders:
    import torch

    return {OURS: lambda: feature.ours(fg, *arrays), "PyTorch": lambda: feature.peer(torch, *arrays)}


def _cupy(feature: Feature, fg: Any, arrays: Any) -> Contenders:
    import cupy

    arrays = _each(lambda x: _sent(_on_host(x)) if _is_sparse(x) else cupy.from_dlpack(x), arrays)
    return {OURS: lambda: feature.ours(fg, *arrays), "CuPy": lambda: feature.peer(cupy, *arrays)}


def _jax(feature: Feature, fg: Any, arrays: Any, *, jit: bool) -> Contenders:
    """Each call is waited for, since the clock's own wait cannot see what JAX has yet to launch."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # it shares the GPU
    import jax

    setting = {
        "f16": contextlib.nullcontext,
        "f32": functools.partial(jax.default_matmul_precision, "highest"),  # by default it rounds to tf32
        "f64": functools.partial(jax.enable_x64, True),
    }[feature.dtype]
    with setting():
        arrays = _each(jax.dlpack.from_dlpack, arrays)

    def waited(function: Callable[..., Any]) -> Any:
        with setting():
            return jax.block_until_ready(function(*arrays))

    both = {OURS: functools.partial(feature.ours, fg), "JAX": functools.partial(feature.peer, jax.numpy)}
    return {name: functools.partial(waited, jax.jit(x) if jit else x) for name, x in both.items()}


INTERFACES = {
    "NumPy": _numpy,
    "PyTorch": _torch,
    "CuPy": _cupy,
    "JAX eager": functools.partial(_jax, jit=False),
    "JAX jit": functools.partial(_jax, jit=True),
}


def _checker(feature: Feature, arrays: Any, n: int, draw: Draw) -> Callable[[Any], float]:
    """Against PyTorch in float64 or, for a sparse result, SciPy. The unit is that of `data.product_error`."""
    import torch

    eps, slack = torch.finfo(draw.dtype).eps, math.sqrt(feature.depth(n)) * (1 if feature.dtype == "f16" else 256)

    def sparse_error(result: Any) -> float:
        result = _on_host(result) if torch.is_tensor(result) else result.get() if hasattr(result, "get") else result
        return float(abs(result - exact).max()) / (eps * slack)

    def error(result: Any, exact: Any) -> float:
        result = torch.as_tensor(result) if isinstance(result, np.ndarray | np.generic) else torch.from_dlpack(result)
        if (result.shape, result.dtype) != (exact.shape, draw.dtype):
            return math.inf
        return float(((result.to(exact.device) - exact).abs() / (eps * (exact.abs() + slack))).max())

    if all(map(_is_sparse, arrays)):
        exact = feature.peer(np, *_each(_on_host, arrays))
        return sparse_error
    exact = feature.peer(torch, *_each(lambda x: x.double() if x.is_floating_point() else x, arrays))
    if isinstance(exact, list):
        return lambda results: float(np.max(list(itertools.starmap(error, zip(results, exact, strict=True)))))
    return functools.partial(error, exact=exact)


def trial(interface: str, name: str, n: int, device: str = "cuda") -> Trial:
    import torch

    import flexgemm as fg

    feature = FEATURES[name]
    arrays = feature.arrays(draw := Draw(getattr(torch, TYPES[feature.dtype]), device), n)
    return Trial(INTERFACES[interface](feature, fg, arrays), _checker(feature, arrays, n, draw))


def pairings() -> list[tuple[str, str]]:
    """flexgemm takes none of JAX's sparse matrices."""
    return [(x, y) for x in INTERFACES for y in FEATURES if not (x.startswith("JAX") and FEATURES[y].is_sparse)]


def interfaces(draw: random.Random | None) -> Iterator[Case]:
    small, large = (draw.randrange(128, 385, 16), draw.randrange(3584, 4609, 16)) if draw else (SMALL, LARGE)
    listed = [(*pairing, n, "") for pairing in pairings() for n in (small, large)] + [("NumPy", "matmul f32", 8192, "")]
    listed += [(x, y, 16 * round(large * 10 ** (1 / power) / 16), ", ten times the work") for x, y, power in TENFOLD]
    for interface, name, n, note in listed:
        build = functools.partial(trial, interface, name, n)
        yield Case("interfaces", f"{interface}: {name}, {n}{note}", "", build, 0, 0, clock="wall")
