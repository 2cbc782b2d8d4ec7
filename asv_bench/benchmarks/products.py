"""A plain product against cuBLAS, as a case."""

from collections.abc import Callable
from typing import Any

from .case import OURS, Case, Trial
from .data import itemsize, operands, product_error

TRANSPOSES = ("NN", "NT", "TN", "TT")  # of row-major A and B; a linear layer is NT


def product(
    family: str,
    label: str,
    m: int,
    n: int,
    k: int,
    dtype: str,
    transposes: str,
    schedule: Callable[[Any, Any], Any] | None = None,
    **options: Any,
) -> Case:
    """`schedule` gives one for the operands. `options` are those of a `Case`."""

    def build() -> Trial:
        import torch

        import flexgemm as fg

        a, b = operands(m, n, k, dtype, transposes)
        fields = {"schedule": schedule(a, b)} if schedule else {}
        contenders = {OURS: lambda: fg.matmul(a, b, **fields), "cuBLAS": lambda: torch.matmul(a, b)}
        return Trial(contenders, product_error(a, b), tune=lambda: fg.Gemm(**fields).tune(a, b))

    size, group = itemsize(dtype), f"{label} {m} x {n} x {k}".strip()
    return Case(family, group, f"{dtype} {transposes}", build, 2 * m * n * k, size * (m * k + k * n + m * n), **options)
