"""The families in which flexgemm fuses something into a bfloat16 product."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from .case import OURS, Case, Trial

UNIT = 2**-7  # of bfloat16


def _normal(*shape: int, scale: float = 1.0) -> Any:
    import torch

    return (torch.randn(shape, device="cuda") * scale).bfloat16()


def _distance(reference: Callable[[], Any], floor: float = 1.0) -> Callable[[Any], float]:
    exact = functools.cache(reference)
    return lambda result: float(((result - exact()).abs() / (UNIT * (exact().abs() + floor))).max())


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)


def _trial(ours: Callable[[], Any], theirs: Callable[..., Any], *inputs: Any, floor: float = 1.0) -> Trial:
    """Against the same function in PyTorch, eager and compiled. In float32 it is also the reference."""
    contenders = {OURS: ours, "eager": lambda: theirs(*inputs), "compiled": lambda: _compiled(theirs)(*inputs)}
    return Trial(contenders, _distance(lambda: theirs(*(x.float() for x in inputs)), floor))


def _gelu_layer(x: Any, w: Any, bias: Any, skip: Any = None) -> Any:
    import torch

    y = torch.nn.functional.gelu(torch.nn.functional.linear(x, w, bias), approximate="tanh")
    return y if skip is None else y + skip


def gelu_layer(m: int, n: int, k: int, *, residual: bool) -> Trial:
    import torch

    import flexgemm as fg
    from flexgemm.epilogues import GELU, Bias, Residual

    x, w, bias, skip = _normal(m, k), _normal(n, k, scale=k**-0.5), _normal(n), _normal(m, n)
    layer = Bias(bias) | GELU(tanh=True)
    spec = fg.Gemm(epilogue=layer | Residual(skip) if residual else layer)

    def vendor() -> Any:
        y = torch._addmm_activation(bias, x, w.T, use_gelu=True)
        return y.add_(skip) if residual else y

    trial = _trial(lambda: spec(x, w.T), _gelu_layer, x, w, bias, *[skip] * residual)
    peers = trial.contenders if residual else {OURS: trial.contenders[OURS]}
    return attrs.evolve(trial, contenders=peers | {"cuBLASLt": vendor})


def _rbf(x: Any, y: Any, xx: Any, yy: Any) -> Any:
    return (-0.5 * (xx + yy - 2 * (x @ y.T))).exp().to(x.dtype)


def rbf(m: int, n: int, k: int) -> Trial:
    import flexgemm as fg

    x, y = (_normal(rows, k, scale=k**-0.5) for rows in (m, n))
    xx, yy = x.float().square().sum(1, keepdim=True), y.float().square().sum(1)
    spec = fg.Gemm(epilogue=lambda acc, xx, yy: np.exp(-0.5 * (xx + yy - 2 * acc)))
    return _trial(lambda: spec(x, y.T, xx, yy), _rbf, x, y, xx, yy, floor=0)


def _nearest(x: Any, centroids: Any, norms: Any) -> Any:
    return (norms - 2 * (x @ centroids.T)).argmin(1)


def nearest(m: int, n: int, k: int) -> Trial:
    import flexgemm as fg

    x, centroids = (_normal(rows, k, scale=k**-0.5) for rows in (m, n))
    norms = centroids.float().square().sum(1)
    spec = fg.Gemm(epilogue=lambda acc, norms: (norms - 2 * acc).argmin(axis=1))

    def error(chosen: Any) -> float:
        """How much farther the chosen centroid is than the nearest."""
        distances = norms - 2 * x.float() @ centroids.float().T
        return float((distances.gather(1, chosen[:, None])[:, 0] - distances.amin(1)).max()) / (UNIT / 8)

    return attrs.evolve(_trial(lambda: spec(x, centroids.T, norms), _nearest, x, centroids, norms), error=error)


def _log_sum_exp(x: Any, w: Any) -> Any:
    return (x @ w.T).logsumexp(1)


def log_sum_exp(m: int, n: int, k: int) -> Trial:
    import flexgemm as fg

    x, w = _normal(m, k), _normal(n, k, scale=k**-0.5)
    spec = fg.Gemm(epilogue=lambda acc: np.logaddexp.reduce(acc, axis=1))
    return _trial(lambda: spec(x, w.T), _log_sum_exp, x, w)


def fused(draw: random.Random | None) -> Iterator[Case]:
    """Against the fastest of eager PyTorch, `torch.compile` and, where it has the epilogue, cuBLASLt."""
    for label, build, (m, n, k), outputs in [
        ("bias + GELU + residual", functools.partial(gelu_layer, residual=True), (8192, 4096, 1024), 2),
        ("RBF kernel matrix", rbf, (8192, 8192, 128), 1),
        ("nearest centroid", nearest, (65536, 4096, 256), 0),
        ("log-sum-exp of logits", log_sum_exp, (8192, 50304, 768), 0),
        ("bias + GELU, against cuBLASLt", functools.partial(gelu_layer, residual=False), (8192, 4096, 1024), 1),
    ]:
        m, n = (draw.randrange(size // 16, size // 4) * 8 for size in (m, n)) if draw else (m, n)
        traffic = 2 * (m * k + n * k + outputs * m * n)
        yield Case(
            "fused", f"{label} {m} x {n} x {k}", "bf16 NT", functools.partial(build, m, n, k), 2 * m * n * k, traffic
        )


def _paper_case(name: str, n: int) -> Trial:
    import flexgemm as fg

    @attrs.frozen
    class Toeplitz(fg.Layout):
        diagonals: fg.Array
        n: fg.Scalar

        @property
        def shape(self) -> tuple[int, int]:
            return self.n, self.n

        def element(self, i: Any, j: Any) -> Any:
            return self.diagonals[i - j + self.n - 1]

    a, b, c, bias, v = _normal(n, n), _normal(n, n, scale=n**-0.5), _normal(n, n), _normal(n), _normal(2 * n - 1)

    def relu(x: Any) -> Any:
        return np.maximum(x, 0)

    def product(left: Any = a, right: Any = b) -> Any:
        return left.float() @ right.float()

    everything = {"epilogue": lambda acc, c, bias: relu(acc + relu(c) + bias)}
    left, fields, reference = {
        "plain": (a, {"epilogue": lambda acc, c, bias: acc + c}, lambda: product() + c),
        "ReLU on D": (a, {"epilogue": lambda acc, c, bias: relu(acc + c)}, lambda: (product() + c).relu()),
        "bias": (a, {"epilogue": lambda acc, c, bias: acc + c + bias}, lambda: product() + c + bias),
        "bias and ReLU": (
            a,
            {"epilogue": lambda acc, c, bias: relu(acc + c + bias)},
            lambda: (product() + c + bias).relu(),
        ),
        "and ReLU on C": (a, everything, lambda: (product() + c.relu() + bias).relu()),
        "and transforms on A and B": (
            a,
            everything | {"transform_a": relu, "transform_b": lambda x: x * 2},
            lambda: (product(a.relu(), b * 2) + c.relu() + bias).relu(),
        ),
        "a plugin layout": (
            Toeplitz(v, n),
            {"epilogue": lambda acc, c, bias: acc},
            lambda: product(v.unfold(0, n, 1).flip(1)),
        ),
    }[name]
    spec, ours, plain = fg.Gemm(**fields), _distance(reference), _distance(product)
    return Trial({OURS: lambda: spec(left, b, c, bias), "cuBLAS": lambda: a @ b}, ours, plain)


def paper(draw: random.Random | None) -> Iterator[Case]:
    """The fusions of "Flexible Performant GEMM Kernels on GPUs", on A @ B + C, against cuBLAS doing A @ B alone."""
    n = 64 * draw.randrange(48, 96) if draw else 4096
    for name in (
        "plain",
        "ReLU on D",
        "bias",
        "bias and ReLU",
        "and ReLU on C",
        "and transforms on A and B",
        "a plugin layout",
    ):
        yield Case(
            "paper", f"{name} {n} x {n} x {n}", "bf16 NN", functools.partial(_paper_case, name, n), 2 * n**3, 8 * n**2
        )
