"""The families for the number types, and their precisions."""

import functools
import math
import random
from collections.abc import Iterator
from typing import Any

from .case import OURS, Case, Trial
from .data import operands, product_error, with_tf32


def _floats(dtype: str, n: int, transposes: str, precision: str, schedule: dict[str, Any]) -> Trial:
    import flexgemm as fg

    a, b = operands(n, n, n, dtype, transposes)
    spec = fg.Gemm(precision=precision, schedule=fg.Schedule(**schedule))
    peer = functools.partial(with_tf32, a, b) if precision == "tf32" else lambda: a @ b
    return Trial(
        {OURS: lambda: spec(a, b), "cuBLAS": peer}, product_error(a, b, 2**13 / 32 if precision == "tf32" else 1)
    )


def _float_cases(family: str, dtype: str, precision: str, sizes: Any, draw: random.Random | None) -> Iterator[Case]:
    for size in sizes:
        n = 8 * draw.randrange(size // 8, size * 5 // 32) if draw else size
        for transposes in ("NN", "NT") if size < 16384 else ("NN",):
            build = functools.partial(_floats, dtype, n, transposes, precision, {})
            operations, size_of = (8 if dtype[0] == "c" else 2) * n**3, int(dtype[1:]) // 8
            yield Case(
                family,
                f"{dtype} {precision} {n} x {n} x {n}",
                transposes,
                build,
                operations,
                3 * size_of * n**2,
                cold=False,
            )


def single(draw: random.Random | None) -> Iterator[Case]:
    """float32 and complex64."""
    yield from _float_cases("single", "f32", "highest", (256, 512, 1024, 2048, 4096, 8192), draw)
    yield from _float_cases("single", "c64", "highest", (256, 512, 2048, 4096), draw)
    for precision in ("high", "tf32", "native"):
        yield from _float_cases("single", "f32", precision, (4096, 8192), draw)


def double(draw: random.Random | None) -> Iterator[Case]:
    """float64 and complex128."""
    yield from _float_cases("double", "f64", "highest", (1024, 2048, 4096, 8192), draw)
    yield from _float_cases("double", "c128", "highest", (1024, 4096), draw)
    yield from _float_cases("double", "f64", "high", (4096, 8192, 16384), draw)


# The steps of "Fast implementation of DGEMM on Fermi GPU". Each changes the schedule that the one before it left.
STEPS: dict[str, dict[str, Any]] = {
    "small blocks": {"core": "scalar", "loop": "multistage", "tile": (32, 32, 16), "warps": (2, 2), "stages": 2},
    "blocking": {"tile": (128, 64, 16), "warps": (4, 2)},
    "tensor cores": {"core": "dmma", "tile": (128, 128, 16)},
    "128-bit copies": {"vector": 16},
    "a warp that loads, 4 stages ahead": {"loop": "specialised", "stages": 4},
    "deeper stages": {"tile": (128, 128, 32), "stages": 3},
}


def dgemm(draw: random.Random | None) -> Iterator[Case]:
    """What each step buys."""
    n = 128 * draw.randrange(17, 32) if draw else 2048
    schedule = {"swap": False, "cluster": (1, 1), "split": 1, "stream": 0, "vector": 8}
    for name, change in STEPS.items():
        build = functools.partial(_floats, "f64", n, "NN", "highest", schedule := schedule | change)
        yield Case("dgemm", f"{name} {n} x {n} x {n}", "NN", build, 2 * n**3, 24 * n**2, cold=False)


def _integers(n: int) -> Trial:
    import torch

    import flexgemm as fg

    a, b = torch.randint(-128, 128, (2, n, n), device="cuda", dtype=torch.int8)
    contenders = {OURS: lambda: fg.matmul(a, b.T), "cuBLAS": lambda: torch._int_mm(a, b.T)}
    return Trial(contenders, lambda x: 0.0 if torch.equal(x.double(), a.double() @ b.T.double()) else math.inf)


def int8(draw: random.Random | None) -> Iterator[Case]:
    """Against `torch._int_mm`, in the one order that it is fast in."""
    for n in sorted(draw.sample(range(2048, 8193, 64), 4)) if draw else (2048, 3072, 4096, 6144, 8192):
        yield Case("int8", f"{n} x {n} x {n}", "NT", functools.partial(_integers, n), 2 * n**3, 6 * n**2)


def _scaled(scaling: str, precision: str, m: int, n: int, k: int) -> Trial:
    import torch

    import flexgemm as fg

    a, b = (x.to(torch.float8_e4m3fn) for x in operands(m, n, k, "f32", "NT"))
    shapes = {"tensor": ((), ()), "row": ((m, 1), (1, n)), "block": ((k // 128, m), (n // 128, k // 128))}[scaling]
    sa, sb = (0.5 + torch.rand(shape, device="cuda") for shape in shapes)
    if scaling == "block":  # in the orders that the peer needs
        sa, sb, blocks = sa.T, sb.T, ((1, 128), (128, 128))
        wide = sa.repeat_interleave(128, 1), sb.repeat_interleave(128, 0).repeat_interleave(128, 1)
    else:
        blocks, wide = (None, None), (sa, sb)
    left, right = map(fg.layouts.Scaled, (a, b), (sa, sb), blocks)
    spec, fast = fg.Gemm(precision=precision, out_dtype=torch.bfloat16), precision == "native"
    contenders = {
        OURS: lambda: spec(left, right),
        "cuBLAS": lambda: torch._scaled_mm(a, b, sa, sb, out_dtype=torch.bfloat16, use_fast_accum=fast),
    }
    error = product_error(a.float() * wide[0], b.float() * wide[1], 8 if fast else 1, torch.bfloat16)
    return Trial(contenders, error)


def fp8(draw: random.Random | None) -> Iterator[Case]:
    """e4m3 to bfloat16, against `torch._scaled_mm` with the same scales and the same way of summing."""
    for shape in (
        [[128 * draw.randrange(16, 64) for _ in "mn"] + [512 * draw.randrange(4, 16)]]
        if draw
        else [(4096, 4096, 7168), (8192,) * 3]
    ):
        m, n, k = shape
        for scaling, precision in [
            *((x, "highest") for x in ("tensor", "row", "block")),
            ("tensor", "native"),
            ("row", "native"),
        ]:
            build = functools.partial(_scaled, scaling, precision, m, n, k)
            yield Case(
                "fp8", f"{scaling} {precision} {m} x {n} x {k}", "NT", build, 2 * m * n * k, (m + n) * k + 2 * m * n
            )


@functools.lru_cache(maxsize=1)
def _quantised(bits: int, n: int) -> tuple[Any, Any]:
    """Weights, and what they stand for."""
    import torch

    import flexgemm as fg

    q = fg.quantise(torch.randn(n, n, device="cuda", dtype=torch.bfloat16), bits, axis=-1).T
    k = torch.arange(n, device="cuda")
    word, shift = fg.layouts.quantised.code_place(k, bits)
    codes = (q.words[:, word] >> shift.int() & 2**bits - 1) - q.zeros[k // q.group].T
    return q, (codes.bfloat16() * q.scales[k // q.group].T).contiguous().T


def _weights(bits: int, m: int, n: int) -> Trial:
    import attrs
    import torch

    import flexgemm as fg

    q, w = _quantised(bits, n)
    q, w = attrs.evolve(q, words=q.words.clone(), scales=q.scales.clone(), zeros=q.zeros.clone()), w.clone()
    x = torch.randn(m, n, device="cuda", dtype=torch.bfloat16)
    return Trial({OURS: lambda: fg.matmul(x, q), "cuBLAS": lambda: x @ w}, product_error(x, w))


def weights(draw: random.Random | None) -> Iterator[Case]:
    """Weights in groups of 128 against bfloat16 activations. The peer has the same weights in bfloat16."""
    n = 128 * draw.randrange(40, 96) if draw else 8192
    for bits, rows in ((4, (1, 16, 64, 256, 4096)), (8, (1, 64, 4096))):
        for m in rows:
            build = functools.partial(_weights, bits, m, n)
            yield Case(
                "weights",
                f"int{bits} {m} x {n} x {n}",
                "bf16",
                build,
                2 * m * n * n,
                n * n * bits / 8 + 4 * m * n,
                cold=True,
            )
