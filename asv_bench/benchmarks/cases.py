"""The one list of cases. Nothing here touches a GPU, or imports a framework, until a case's `build` is called."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

from .case import OURS, Case, Trial
from .fusion import fused, paper

TYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f64": "float64"}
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


def _error(a: Any, b: Any) -> Callable[[Any], float]:
    """The worst element, against a product in a wider type, in units of one rounding of the result and of its sum."""
    import torch

    half = a.element_size() == 2
    product = functools.cache(lambda: a.float() @ b.float() if half else a.double() @ b.double())

    def error(result: Any) -> float:
        unit = torch.finfo(a.dtype).eps * (product().abs() + math.sqrt(a.shape[1]) * (1 if half else 256))
        return float(((result - product()).abs() / unit).max())

    return error


def _operands(m: int, n: int, k: int, dtype: str, transposes: str) -> tuple[Any, Any]:
    import torch

    def draw(rows: int, columns: int, transposed: bool) -> Any:
        shape = (columns, rows) if transposed else (rows, columns)
        x = torch.randn(shape, device="cuda", dtype=getattr(torch, TYPES[dtype]))
        return x.T if transposed else x

    return draw(m, k, transposes[0] == "T"), draw(k, n, transposes[1] == "T")


def product(
    family: str, label: str, m: int, n: int, k: int, dtype: str, transposes: str, clock: str = "device"
) -> Case:
    def build() -> Trial:
        import torch

        import flexgemm as fg

        a, b = _operands(m, n, k, dtype, transposes)
        return Trial({OURS: lambda: fg.matmul(a, b), "cuBLAS": lambda: torch.matmul(a, b)}, _error(a, b))

    size = int(dtype[-2:]) // 8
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


def wide(draw: random.Random | None) -> Iterator[Case]:
    """float32 and float64, on the scalar core."""
    for dtype, n in itertools.product(("f32", "f64"), (draw.randrange(512, 4097),) if draw else (1024, 4096)):
        yield product("wide", dtype, n, n, n, dtype, "NN")


def _structured(kind: str, n: int) -> Trial:
    import torch

    import flexgemm as fg

    a, b = _operands(n, n, n, "bf16", "NN")
    if kind == "triangular":
        spec, layout = fg.Gemm(), fg.layouts.Triangular(a)
        return Trial({OURS: lambda: spec(layout, b), "cuBLAS": lambda: a @ b}, _error(a.tril(), b), _error(a, b))
    diagonal, copy = fg.layouts.Diagonal(a[0]), torch.empty_like(b)
    contenders = {OURS: lambda: fg.matmul(diagonal, b), "copy": lambda: copy.copy_(b)}
    return Trial(
        contenders,
        lambda x: 0.0 if torch.equal(x, a[0, :, None] * b) else math.inf,
        lambda x: float((x - b).abs().max()),
    )


def structured(draw: random.Random | None) -> Iterator[Case]:
    """A triangular A against cuBLAS's dense product, and a diagonal one against a copy of B."""
    n = draw.randrange(4096, 12288, 8) if draw else 8192
    for kind, operations in (("triangular", n**3), ("diagonal", n**2)):
        build = functools.partial(_structured, kind, n)
        yield Case("structured", f"{kind} {n} x {n} x {n}", "bf16 NN", build, operations, 4 * n**2)


def _min_plus(dtype: str, n: int) -> Trial:
    import torch

    import flexgemm as fg

    a, b = torch.randint(1, 10_000, (2, n, n), device="cuda").to(getattr(torch, dtype))
    spec, rows = fg.Gemm(operator=fg.operators.MinPlus()), torch.randperm(n, device="cuda")[:64]
    x, y = _operands(n, n, n, "f32", "NN")

    def error(result: Any) -> float:
        return 0.0 if all(torch.equal(result[i], (a[i, :, None] + b).amin(0)) for i in rows) else math.inf

    return Trial({OURS: lambda: spec(a, b), "cuBLAS": lambda: x @ y}, error, _error(x, y))


def semirings(draw: random.Random | None) -> Iterator[Case]:
    """Min-plus. No vendor library has it, so the yardstick is cuBLAS's ordinary float32 product."""
    n = draw.randrange(2048, 6144) if draw else 4096
    for dtype in ("float32", "int32", "int16"):
        build = functools.partial(_min_plus, dtype, n)
        yield Case("semirings", f"min-plus, {dtype} {n} x {n} x {n}", "NN", build, 2 * n**3, 12 * n**2)


def host(draw: random.Random | None) -> Iterator[Case]:
    """The time that a warm call takes to return, with the GPU keeping up."""
    n = 8 * draw.randrange(8, 64) if draw else 256
    yield product("host", "one launch", n, n, n, "bf16", "NN", clock="host")
    yield product("host", "two launches", n + 1, n + 1, 1025, "bf16", "NN", clock="host")


FAMILIES = {
    family.__name__: family for family in (squares, llama, odd, mixed, wide, fused, paper, structured, semirings, host)
}


def cases(families: list[str] | None = None, seed: int | None = None) -> list[Case]:
    """The standard cases or, given a seed, fresh shapes of the same kinds."""
    draws = {name: None if seed is None else random.Random(f"{name} {seed}") for name in families or FAMILIES}
    return [case for name, draw in draws.items() for case in FAMILIES[name](draw)]
