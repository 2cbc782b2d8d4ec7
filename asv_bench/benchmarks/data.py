"""Random operands, and how far a result may be from their product."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

TYPES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
    "e4m3": "float8_e4m3fn",
}


def itemsize(dtype: str) -> int:
    """Of a type that is named by its bits."""
    return int(dtype.lstrip("bfc")) // 8


def product_error(
    a: Any, b: Any, slack: float = 1, dtype: Any = None, product: Any = operator.matmul, k: int = 0
) -> Callable[[Any], float]:
    """The worst element, against a product in a wider type, in units of one rounding of the result and of its sum.

    `dtype` is the result's, if not `a`'s. `slack` widens the sum's part, for a method that is meant to be coarser.
    """
    import torch

    limits = torch.finfo(dtype or a.dtype)
    half = limits.bits == 16
    wide = torch.float32 if half else torch.promote_types(a.dtype, torch.float64)
    slack *= 4 if wide == a.dtype else 1  # there is no wider type, so the product has errors of its own
    exact = functools.cache(lambda: product(a.to(wide), b.to(wide)))

    def error(result: Any) -> float:
        unit = limits.eps * (exact().abs() + slack * math.sqrt(k or a.shape[-1]) * (1 if half else 256))
        return float(((result - exact()).abs() / unit).max())

    return error


def with_tf32(a: Any, b: Any) -> Any:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        return a @ b
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def operands(m: int, n: int, k: int, dtype: str, transposes: str, *batch: int) -> tuple[Any, Any]:
    import torch

    def draw(rows: int, columns: int, transposed: bool) -> Any:
        shape = (columns, rows) if transposed else (rows, columns)
        x = torch.randn(*batch, *shape, device="cuda", dtype=getattr(torch, TYPES[dtype]))
        return x.mT if transposed else x

    return draw(m, k, transposes[0] == "T"), draw(k, n, transposes[1] == "T")
