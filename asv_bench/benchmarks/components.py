"""The families for the stock layouts and operators."""

import functools
import math
import random
from collections.abc import Iterator
from typing import Any

from .case import OURS, Case, Trial
from .data import operands, product_error


def _structured(kind: str, n: int) -> Trial:
    import torch

    import flexgemm as fg

    a, b = operands(n, n, n, "bf16", "NN")
    if kind == "triangular":
        spec, layout = fg.Gemm(), fg.layouts.Triangular(a)
        return Trial(
            {OURS: lambda: spec(layout, b), "cuBLAS": lambda: a @ b}, product_error(a.tril(), b), product_error(a, b)
        )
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
    x, y = operands(n, n, n, "f32", "NN")

    def error(result: Any) -> float:
        return 0.0 if all(torch.equal(result[i], (a[i, :, None] + b).amin(0)) for i in rows) else math.inf

    return Trial({OURS: lambda: spec(a, b), "cuBLAS": lambda: x @ y}, error, product_error(x, y))


def semirings(draw: random.Random | None) -> Iterator[Case]:
    """Min-plus. No vendor library has it, so the yardstick is cuBLAS's ordinary float32 product."""
    n = draw.randrange(2048, 6144) if draw else 4096
    for dtype in ("float32", "int32", "int16"):
        build = functools.partial(_min_plus, dtype, n)
        yield Case("semirings", f"min-plus, {dtype} {n} x {n} x {n}", "NN", build, 2 * n**3, 12 * n**2)


def _pairs(kind: str, products: int, n: int) -> Trial:
    import torch

    import flexgemm as fg

    (a, b), (c, d) = (operands(n, n, n, "f16", "NN") for _ in range(2))  # the first parts, and the second
    layout = {
        "planar": fg.layouts.Planar,
        "interleaved": lambda *parts: fg.layouts.Interleaved(torch.stack(parts, -1)),
        "dual": fg.layouts.Dual,
    }[kind]
    left, right = layout(a, c), layout(b, d)
    first = product_error(a, b) if kind == "dual" else product_error(torch.cat([a, -c], 1), torch.cat([b, d]))
    second = product_error(torch.cat([a, c], 1), torch.cat([d, b]))

    def error(result: Any) -> float:
        parts = (result.value, result.tangent) if kind == "dual" else (result.real, result.imag)
        return max(first(parts[0]), second(parts[1]))

    def repeated(matmul: Any) -> Any:
        return [matmul(*factors) for factors in [(a, d), (c, b), (c, d), (a, b)][-products:]][-1]

    peers = {"real": lambda: repeated(fg.matmul), "cuBLAS": lambda: repeated(torch.matmul)}
    return Trial({OURS: lambda: fg.matmul(left, right), **peers}, error, product_error(a, b))


def pairs(draw: random.Random | None) -> Iterator[Case]:
    """Complex and dual float16, against as many real products: flexgemm's own, and cuBLAS's."""
    for n in (64 * draw.randrange(48, 128),) if draw else (4096, 8192):
        for kind, products in (("planar", 4), ("interleaved", 4), ("dual", 3)):
            build = functools.partial(_pairs, kind, products, n)
            yield Case("pairs", f"{kind} {n} x {n} x {n}", "f16 NN", build, 2 * products * n**3, 16 * n**2)
