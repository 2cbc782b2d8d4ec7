"""Random operands, and how far a result may be from their product."""

import functools
import math
from collections.abc import Callable
from typing import Any

TYPES = {
    "bf16": "bfloat16",
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "c64": "complex64",
    "c128": "complex128",
}


def product_error(a: Any, b: Any) -> Callable[[Any], float]:
    """The worst element, against a product in a wider type, in units of one rounding of the result and of its sum."""
    import torch

    half = a.element_size() == 2
    wide = torch.float32 if half else torch.promote_types(a.dtype, torch.float64)
    product = functools.cache(lambda: a.to(wide) @ b.to(wide))

    def error(result: Any) -> float:
        unit = torch.finfo(a.dtype).eps * (product().abs() + math.sqrt(a.shape[1]) * (1 if half else 256))
        return float(((result - product()).abs() / unit).max())

    return error


def operands(m: int, n: int, k: int, dtype: str, transposes: str) -> tuple[Any, Any]:
    import torch

    def draw(rows: int, columns: int, transposed: bool) -> Any:
        shape = (columns, rows) if transposed else (rows, columns)
        x = torch.randn(shape, device="cuda", dtype=getattr(torch, TYPES[dtype]))
        return x.T if transposed else x

    return draw(m, k, transposes[0] == "T"), draw(k, n, transposes[1] == "T")
