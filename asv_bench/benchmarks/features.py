"""Each feature as a user writes it with flexgemm and without, for any array library. `interfaces.py` times them."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from . import matrices

GROUPS = 8


@attrs.frozen
class Draw:
    """Makes PyTorch's arrays, which each interface then takes as its own."""

    dtype: Any
    device: str

    def __call__(self, *shape: int) -> Any:
        import torch

        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def integers(self, values: Sequence[int]) -> Any:
        import torch

        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def stencil(self, side: int) -> Any:
        return matrices.mesh(side, 2, corners=True, device=self.device)


@attrs.frozen
class Feature:
    dtype: str
    arrays: Callable[[Draw, int], tuple[Any, ...]]  # for a size, which is a multiple of 16
    depth: Callable[[int], int]  # the terms in each sum
    ours: Callable[..., Any]  # of flexgemm and the arrays
    peer: Callable[..., Any]  # of their library and the arrays
    is_sparse: bool = False


def _product(dtype: str, arrays: Callable[..., Any], depth: Callable[[int], int], *, sparse: bool = False) -> Feature:
    return Feature(dtype, arrays, depth, lambda fg, a, b: fg.matmul(a, b), lambda xp, a, b: a @ b, sparse)


def _einsum(subscripts: str, dtype: str, shape: Callable[[int], tuple[int, ...]], depth: Any, peer: Any) -> Feature:
    def arrays(draw: Draw, n: int) -> tuple[Any, ...]:
        return tuple(draw(*shape(n)) for _ in subscripts.split(","))

    peer = peer or (lambda xp, *arrays: xp.einsum(subscripts, *arrays))
    return Feature(dtype, arrays, depth, lambda fg, *arrays: fg.einsum(subscripts, *arrays), peer)


def _bias_relu(acc: Any, bias: Any) -> Any:
    return np.maximum(acc + bias, 0)


def _unfused(xp: Any, a: Any, b: Any, bias: Any) -> Any:
    return xp.addmm(bias, a, b).relu_() if hasattr(xp, "addmm") else xp.maximum(a @ b + bias, 0)


def _ends(rows: int) -> list[int]:
    """Of groups that grow from the first to the last."""
    return [rows * at * at // GROUPS**2 for at in range(GROUPS + 1)]


def _each_group(xp: Any, x: Any, w: Any, sizes: Any) -> Any:
    """It has the sizes on the host."""
    return xp.concatenate([x[start:stop] @ w[at] for at, (start, stop) in enumerate(itertools.pairwise(_ends(len(x))))])


FEATURES = {
    **{f"matmul {x}": _product(x, lambda draw, n: (draw(n, n), draw(n, n)), int) for x in ("f16", "f32", "f64")},
    "bias and ReLU": Feature(
        "f16",
        lambda draw, n: (draw(n, n), draw(n, n), draw(n)),
        int,
        lambda fg, a, b, bias: fg.matmul(a, b, bias, epilogue=_bias_relu),
        _unfused,
    ),
    "batched": _product("f16", lambda draw, n: (draw(n // 16, n // 2, 64), draw(n // 16, 64, 64)), lambda n: 64),
    "abk,cbk->ac": _einsum("abk,cbk->ac", "f16", lambda n: (n, n // 8, 8), int, None),
    "ij,ij->i": _einsum("ij,ij->i", "f32", lambda n: (n, n), int, None),
    "i,i->": _einsum("i,i->", "f32", lambda n: (n * n,), lambda n: n * n, lambda xp, a, b: xp.dot(a, b)),
    "ij->j": _einsum("ij->j", "f32", lambda n: (n, n), int, lambda xp, a: a.sum(0)),
    "grouped": Feature(
        "f16",
        lambda draw, n: ([draw(n * at // GROUPS, n) for at in range(1, GROUPS + 1)], [draw(n, 128)] * GROUPS),
        int,
        lambda fg, lefts, rights: fg.grouped_matmul(lefts, rights),
        lambda xp, lefts, rights: [a @ b for a, b in zip(lefts, rights, strict=True)],
    ),
    "ragged": Feature(
        "f16",
        lambda draw, n: (draw(4 * n, n // 2), draw(GROUPS, n // 2, n // 2), draw.integers(np.diff(_ends(4 * n)))),
        lambda n: n // 2,
        lambda fg, x, w, sizes: fg.ragged_matmul(x, w, sizes),
        _each_group,
    ),
    "Gather": Feature(
        "f16",
        lambda draw, n: (draw(n, n), draw.integers(np.random.default_rng(n).permutation(n)), draw(n, n)),
        int,
        lambda fg, a, rows, b: fg.matmul(fg.layouts.Gather(a, rows), b),
        lambda xp, a, rows, b: a[rows] @ b,
    ),
    "sparse x sparse": Feature(
        "f64",
        lambda draw, n: (draw.stencil(n // 8), draw.stencil(n // 8)),
        lambda n: 9,
        lambda fg, a, b: fg.spgemm(a, b),
        lambda xp, a, b: a @ b,
        is_sparse=True,
    ),
    "sparse x dense": _product(
        "f64", lambda draw, n: (draw.stencil(n // 8), draw((n // 8) ** 2, 32)), lambda n: 9, sparse=True
    ),
}
