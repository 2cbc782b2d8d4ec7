"""The one list of cases. Nothing here touches a GPU, or imports a framework, until a case's `build` is called."""

import itertools
import math
import random
from collections.abc import Iterator

from .case import OURS, Case, Trial
from .components import pairs, semirings, structured
from .data import operands, product_error
from .fusion import fused, paper
from .number_types import dgemm, double, fp8, int8, single, weights

TRANSPOSES = ("NN", "NT", "TN", "TT")  # of row-major A and B; a linear layer is NT

# (N, K) of each projection, with the query, key and value fused, and the gate and up likewise.
LLAMA = {
    "8B qkv": (6144, 4096),
    "8B out": (4096, 4096),
    "8B gate+up": (28672, 4096),
    "8B down": (4096, 14336),
    "70B qkv": (10240, 8192),
    "70B out": (8192, 8192),
    "70B gate+up": (57344, 8192),
    "70B down": (8192, 28672),
}


def product(
    family: str, label: str, m: int, n: int, k: int, dtype: str, transposes: str, clock: str = "device"
) -> Case:
    def build() -> Trial:
        import torch

        import flexgemm as fg

        a, b = operands(m, n, k, dtype, transposes)
        return Trial({OURS: lambda: fg.matmul(a, b), "cuBLAS": lambda: torch.matmul(a, b)}, product_error(a, b))

    size = int(dtype.lstrip("bf")) // 8
    group = f"{label} {m} x {n} x {k}".strip()
    return Case(
        family, group, f"{dtype} {transposes}", build, 2 * m * n * k, size * (m * k + k * n + m * n), clock=clock
    )


def _halves(family: str, label: str, m: int, n: int, k: int) -> Iterator[Case]:
    for dtype, transposes in itertools.product(("bf16", "f16"), TRANSPOSES):
        yield product(family, label, m, n, k, dtype, transposes)


def squares(draw: random.Random | None) -> Iterator[Case]:
    for n in sorted(draw.sample(range(2048, 8193, 64), 7)) if draw else range(2048, 8193, 1024):
        yield from _halves("squares", "", n, n, n)


def llama(draw: random.Random | None) -> Iterator[Case]:
    tokens = draw.randrange(2048, 8193, 8) if draw else 4096
    for label, (n, k) in LLAMA.items():
        yield from _halves("llama", label, tokens, n, k)


def odd(draw: random.Random | None) -> Iterator[Case]:
    """No leading dimension is a multiple of 16 bytes, so both operands are packed, and that time is counted."""
    yield from _halves("odd", "", 4095, 4097, 4099)
    draw = draw or random.Random(0)
    for _ in range(12):
        sizes = (int(math.exp(draw.uniform(math.log(1000), math.log(8000)))) | 1 for _ in "mnk")
        yield from _halves("odd", "", *sizes)


def mixed(draw: random.Random | None) -> Iterator[Case]:
    """Aligned shapes of every proportion."""
    draw = draw or random.Random(0)
    for _ in range(30):
        sizes = (8 * round(2 ** draw.uniform(3, 11)) for _ in "mnk")
        yield product("mixed", "", *sizes, "bf16", draw.choice(TRANSPOSES))


def deep(draw: random.Random | None) -> Iterator[Case]:
    """A long K and a small result, which fill the GPU only if K is split."""
    shapes = [(64, 64, 4096), (128, 128, 65536), (256, 1024, 8192), (512, 512, 16384)]
    for dtype, shape in itertools.product(("bf16", "f32", "f64"), shapes):
        yield product("deep", dtype, *(8 * draw.randrange(n // 12, n // 6) if draw else n for n in shape), dtype, "NN")


def host(draw: random.Random | None) -> Iterator[Case]:
    """The time that a warm call takes to return, with the GPU keeping up."""
    n = 8 * draw.randrange(8, 64) if draw else 256
    yield product("host", "one launch", n, n, n, "bf16", "NN", clock="host")
    yield product("host", "two launches", n + 1, n + 1, 1025, "bf16", "NN", clock="host")


NUMBERS = single, double, dgemm, int8, fp8, weights
FAMILIES = {
    family.__name__: family
    for family in (squares, llama, odd, mixed, deep, fused, paper, structured, pairs, semirings, *NUMBERS, host)
}


def cases(families: list[str] | None = None, seed: int | None = None) -> list[Case]:
    """The standard cases or, given a seed, fresh shapes of the same kinds."""
    draws = {name: None if seed is None else random.Random(f"{name} {seed}") for name in families or FAMILIES}
    return [case for name, draw in draws.items() for case in FAMILIES[name](draw)]
