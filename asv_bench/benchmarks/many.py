"""Many products in one launch: batches of small matrices, and mixtures of experts."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator, Sequence

from .case import OURS, Case, Trial
from .data import itemsize, operands, product_error
from .products import TRANSPOSES

BATCH_BYTES = 2**26


def _batch(dtype: str, count: int, m: int, n: int, k: int, transposes: str = "NN") -> Trial:
    import torch

    import flexgemm as fg

    a, b = operands(m, n, k, dtype, transposes, count)
    return Trial({OURS: lambda: fg.matmul(a, b), "cuBLAS": lambda: torch.bmm(a, b)}, product_error(a, b))


def batched(draw: random.Random | None) -> Iterator[Case]:
    """As many matrices as make 64 MiB with their products, up to 2^18."""
    for dtype, size in itertools.product(("bf16", "f32", "f64"), (4, 8, 16, 32, 64, 128)):
        n = draw.randint(size // 2 + 1, size) if draw else size
        each = 3 * n * n * itemsize(dtype)
        count = min(BATCH_BYTES // each, 2**18)
        build, group = functools.partial(_batch, dtype, count, n, n, n), f"{dtype} {count} of {n} x {n} x {n}"
        yield Case("batched", group, "NN", build, 2 * count * n**3, count * each, cold=True)


def middling(draw: random.Random | None) -> Iterator[Case]:
    """64 MiB of matrices, each side of which is any number from 20 to 320."""
    draw = draw or random.Random(0)
    for dtype, _ in itertools.product(("bf16", "f32", "f64", "c64", "c128"), range(10)):
        (m, n, k), transposes = (int(20 * 16 ** draw.random()) for _ in "mnk"), draw.choice(TRANSPOSES)
        each = (m * k + k * n + m * n) * itemsize(dtype)
        count = BATCH_BYTES // each
        build, variant = functools.partial(_batch, dtype, count, m, n, k, transposes), f"{m} x {n} x {k} {transposes}"
        yield Case("middling", dtype, variant, build, 2 * count * m * n * k, count * each, cold=True)


def _experts(sizes: list[int], n: int, k: int) -> Trial:
    import torch

    import flexgemm as fg

    x = torch.randn(sum(sizes), k, device="cuda", dtype=torch.bfloat16)
    w = torch.randn(len(sizes), n, k, device="cuda", dtype=torch.bfloat16).mT
    counts = torch.tensor(sizes, device="cuda", dtype=torch.int32)
    ends = counts.cumsum(0, dtype=torch.int32)

    def error(result: torch.Tensor) -> float:
        groups = zip(x.split(sizes), w, result.split(sizes), strict=True)
        return max(product_error(a, b)(d) for a, b, d in groups if len(a))

    contenders = {OURS: lambda: fg.ragged_matmul(x, w, counts), "PyTorch": lambda: torch._grouped_mm(x, w, ends)}
    return Trial(contenders, error)


def _gradient(sizes: list[int], n: int, k: int) -> Trial:
    import torch

    import flexgemm as fg

    x, dy = (torch.randn(sum(sizes), width, device="cuda", dtype=torch.bfloat16) for width in (k, n))
    counts = torch.tensor(sizes, device="cuda", dtype=torch.int32)
    ends = counts.cumsum(0, dtype=torch.int32)

    def error(result: torch.Tensor) -> float:
        groups = zip(x.split(sizes), dy.split(sizes), result, strict=True)
        return max(product_error(a.T, b)(d) for a, b, d in groups if len(a))

    contenders = {OURS: lambda: fg.ragged_matmul(x.T, dy, counts), "PyTorch": lambda: torch._grouped_mm(x.T, dy, ends)}
    return Trial(contenders, error)


def _layers(
    family: str, build: Callable[..., Trial], tokens: Sequence[int], draw: random.Random, unit: int = 1
) -> Iterator[Case]:
    """The load of each expert is in inverse proportion to its rank."""
    for (experts, n, k), rows in itertools.product(((8, 14336, 4096), (32, 4096, 2048), (128, 1536, 2048)), tokens):
        chosen = draw.choices(
            draw.sample(range(experts), experts), [1 / (1 + x) for x in range(experts)], k=rows // unit
        )
        sizes = [unit * chosen.count(expert) for expert in range(experts)]
        moved = 2 * (rows * (n + k) + (sum(map(bool, sizes)) if build is _experts else experts) * n * k)
        yield Case(
            family,
            f"{experts} experts, {rows} x {n} x {k}",
            "",
            functools.partial(build, sizes, n, k),
            2 * rows * n * k,
            moved,
        )


def ragged(draw: random.Random | None) -> Iterator[Case]:
    tokens = [draw.randrange(x // 2, 2 * x) if draw else x for x in (512, 4096, 16384)]
    return _layers("ragged", _experts, tokens, draw or random.Random(0))


def gradients(draw: random.Random | None) -> Iterator[Case]:
    """Of the same layers' weights. The groups' sizes are multiples of 8, as the peer asks."""
    tokens = [draw.randrange(x // 2, 2 * x, 8) if draw else x for x in (4096, 16384)]
    return _layers("gradients", _gradient, tokens, draw or random.Random(0), 8)
