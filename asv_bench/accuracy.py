"""`python -m asv_bench.accuracy`: each type's and precision's error beside the vendor's, for docs/precision.md."""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from .benchmarks.data import TYPES, with_tf32

DATA = ("normal", "cancelling", "positive", "wide")
SIZES = (4096, 4096, 4096), (256, 256, 256), (128, 128, 2**20)
SAMPLED_TERMS = 2**24  # the exact product is taken on the host, for a corner of the result


@attrs.frozen
class Errors:
    """The largest, in units of the result's roundoff, relative to abs(A) @ abs(B)."""

    ours: float
    vendor: float
    rows: float  # the largest of K times the row's and the column's largest elements, relative to abs(A) @ abs(B)


@attrs.frozen
class Mode:
    dtype: str
    precision: str
    bound: Callable[[Errors], float]


def _as_vendor(found: Errors) -> float:
    """Two sums in different orders have different errors, and the largest of a sample varies by this much."""
    return max(1.25 * found.vendor, 4)


MODES = [
    *(Mode(dtype, "highest", _as_vendor) for dtype in ("f32", "c64", "f64", "c128", "f16", "bf16", "e4m3")),
    *(Mode(dtype, "high", lambda found: max(_as_vendor(found), found.rows)) for dtype in ("f32", "f64")),
    Mode("f32", "tf32", _as_vendor),
]


def _draw(data: str, dtype: str, m: int, n: int, k: int) -> tuple[Any, Any]:
    import torch

    torch.manual_seed(0)
    kind = getattr(torch, TYPES[dtype])
    draw = functools.partial(torch.rand if data == "positive" else torch.randn, device="cuda")
    a, b = (draw(rows, k, dtype=kind if kind.itemsize > 2 else torch.float32) for rows in (m, n))
    if data == "cancelling":  # the second half of each sum all but undoes the first
        a[:, k // 2 :], b[:, k // 2 :] = a[:, : k // 2], -b[:, : k // 2] * (1 + 2**-12)
    if data == "wide":
        a, b = (x * torch.exp((4 if kind.itemsize > 2 else 1) * draw(x.shape)) for x in (a, b))
    a, b = ({1: x.clamp(-448, 448), 2: x / 8}[kind.itemsize].to(kind) if kind.itemsize <= 2 else x for x in (a, b))
    return a, b.T


def errors(mode: Mode, data: str, m: int, n: int, k: int) -> Errors:
    import torch

    import flexgemm as fg

    a, b = _draw(data, mode.dtype, m, n, k)
    if a.element_size() == 1:
        one = torch.ones((), device="cuda")
        theirs = torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)
    else:
        theirs = with_tf32(a, b) if mode.precision == "tf32" else a @ b
    side = min(m, n, int((SAMPLED_TERMS / k) ** 0.5))

    def host(x: Any) -> np.ndarray:
        wide = x.to(torch.complex128 if x.is_complex() else torch.float64).cpu().numpy()
        return wide.astype(np.clongdouble if x.is_complex() else np.longdouble)

    left, right = host(a[:side]), host(b.T[:side])
    exact = np.stack([(row * right).sum(1) for row in left])  # NumPy sums in pairs
    left, right = abs(left).astype(float), abs(right).astype(float)
    sizes, unit = left @ right.T, torch.finfo(theirs.dtype).eps / 2
    ours, vendor = (
        float((abs(host(x[:side, :side]) - exact) / sizes).max() / unit)
        for x in (fg.matmul(a, b, precision=mode.precision), theirs)
    )
    return Errors(ours, vendor, float((k * np.outer(left.max(1), right.max(1)) / sizes).max()))


def main() -> None:
    from tabulate import tabulate

    for sizes in SIZES:
        found = {mode: [errors(mode, data, *sizes) for data in DATA] for mode in MODES}
        rows = [[x.dtype, x.precision, *(f"{y.ours:.3g} / {y.vendor:.3g}" for y in each)] for x, each in found.items()]
        print(
            tabulate(rows, [" x ".join(map(str, sizes)), "precision", *DATA], tablefmt="github"), end="\n\n", flush=True
        )


if __name__ == "__main__":
    main()
