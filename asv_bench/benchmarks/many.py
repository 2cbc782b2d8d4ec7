"""Many products in one launch: batches of small matrices, and mixtures of experts."""

import functools
import itertools
import random
from collections.abc import Iterator

from .case import OURS, Case, Trial
from .data import TYPES, product_error

BATCH_BYTES = 2**26


def _batch(dtype: str, count: int, n: int) -> Trial:
    import torch

    import flexgemm as fg

    a, b = torch.randn(2, count, n, n, device="cuda", dtype=getattr(torch, TYPES[dtype]))
    return Trial({OURS: lambda: fg.matmul(a, b), "cuBLAS": lambda: torch.bmm(a, b)}, product_error(a, b))


def batched(draw: random.Random | None) -> Iterator[Case]:
    """As many matrices as make 64 MiB with their products, up to 2^18."""
    for dtype, size in itertools.product(("bf16", "f32", "f64"), (4, 8, 16, 32, 64, 128)):
        n = draw.randint(size // 2 + 1, size) if draw else size
        each = 3 * n * n * int(dtype.lstrip("bf")) // 8
        count = min(BATCH_BYTES // each, 2**18)
        build, group = functools.partial(_batch, dtype, count, n), f"{dtype} {count} of {n} x {n} x {n}"
        yield Case("batched", group, "NN", build, 2 * count * n**3, count * each, cold=True)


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


def ragged(draw: random.Random | None) -> Iterator[Case]:
    """The load of each expert is in inverse proportion to its rank."""
    tokens = (draw.randrange(256, 1024), draw.randrange(8192, 32768)) if draw else (512, 16384)
    draw = draw or random.Random(0)
    for (experts, n, k), rows in itertools.product(((8, 14336, 4096), (32, 4096, 2048), (128, 1536, 2048)), tokens):
        chosen = draw.choices(draw.sample(range(experts), experts), [1 / (1 + x) for x in range(experts)], k=rows)
        sizes = [chosen.count(expert) for expert in range(experts)]
        build, moved = functools.partial(_experts, sizes, n, k), 2 * (rows * (n + k) + sum(map(bool, sizes)) * n * k)
        yield Case("ragged", f"{experts} experts, {rows} x {n} x {k}", "NT", build, 2 * rows * n * k, moved)
