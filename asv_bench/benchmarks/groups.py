"""Products of different sizes, as in "A coordinated tiling and batching framework for efficient GEMM on GPUs"."""

import collections
import ctypes
import functools
import itertools
import pathlib
import random
import runpy
from collections.abc import Callable, Iterator
from typing import Any

from .case import OURS, Case, Trial
from .data import TYPES, itemsize, product_error

Sizes = list[tuple[int, int, int]]  # M, N and K

# The side of each module's image, its channels, and its filters: 1x1, 3x3 reduce, 3x3, 5x5 reduce, 5x5 and projection.
GOOGLENET = {
    "3a": (28, 192, (64, 96, 128, 16, 32, 32)),
    "3b": (28, 256, (128, 128, 192, 32, 96, 64)),
    "4a": (14, 480, (192, 96, 208, 16, 48, 64)),
    "4b": (14, 512, (160, 112, 224, 24, 64, 64)),
    "4c": (14, 512, (128, 128, 256, 24, 64, 64)),
    "4d": (14, 512, (112, 144, 288, 32, 64, 64)),
    "4e": (14, 528, (256, 160, 320, 32, 128, 128)),
    "5a": (7, 832, (256, 160, 320, 32, 128, 128)),
    "5b": (7, 832, (384, 192, 384, 48, 128, 128)),
}
CUDA_TYPES, COMPUTE_32F = {"f32": 0, "bf16": 14}, 68


def _grouped_cublas(sizes: Sizes, dtype: str, arrays: list[list[Any]]) -> Callable[[], Any]:
    """Products of one size form one of its groups. It is column-major, so it computes the transposes."""
    import torch

    groups = collections.Counter(sorted(sizes))
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    pointers = [torch.tensor([side[at].data_ptr() for at in order], device="cuda") for side in arrays]
    a, b, d = (ctypes.c_void_p(x.data_ptr()) for x in pointers)

    def listed(values: Any, kind: Any = ctypes.c_int) -> Any:
        return (kind * len(groups))(*values)

    (m, n, k), plain = map(listed, zip(*groups, strict=True)), listed([0] * len(groups))
    alpha, beta = (listed([x] * len(groups), ctypes.c_float) for x in (1, 0))
    kind, function = CUDA_TYPES[dtype], ctypes.CDLL("libcublas.so.13").cublasGemmGroupedBatchedEx
    arguments = (
        plain,
        plain,
        n,
        m,
        k,
        alpha,
        b,
        kind,
        n,
        a,
        kind,
        k,
        beta,
        d,
        kind,
        n,
        len(groups),
        listed(groups.values()),
    )

    def run(kept: Any = pointers) -> Any:
        if status := function(ctypes.c_void_p(torch.cuda.current_blas_handle()), *arguments, COMPUTE_32F):
            raise RuntimeError(f"cublasGemmGroupedBatchedEx gave status {status}")
        return arrays[2]

    return run


def _group(sizes: Sizes, dtype: str, bind: Any = None, **options: Any) -> Trial:
    import torch

    import flexgemm as fg

    def drawn(shapes: Iterator[tuple[int, int]]) -> list[Any]:
        return [torch.randn(shape, device="cuda", dtype=getattr(torch, TYPES[dtype])) for shape in shapes]

    lefts, rights = drawn((m, k) for m, _, k in sizes), drawn((k, n) for _, n, k in sizes)
    outs = drawn((m, n) for m, n, _ in sizes)
    errors = list(map(product_error, lefts, rights))
    contenders = {
        OURS: bind(lefts, rights) if bind else lambda: fg.grouped_matmul(lefts, rights, **options),
        "cuBLAS, grouped": _grouped_cublas(sizes, dtype, [lefts, rights, outs]),
        "cuBLAS, singly": lambda: list(map(torch.mm, lefts, rights)),
    }
    return Trial(contenders, lambda results: max(error(x) for error, x in zip(errors, results, strict=True)))


def group(family: str, label: str, variant: str, sizes: Sizes, dtype: str, build: Any = _group, **options: Any) -> Case:
    moved = sum(m * k + k * n + m * n for m, n, k in sizes) * itemsize(dtype)
    operations, build = sum(2 * m * n * k for m, n, k in sizes), functools.partial(build, sizes, dtype)
    return Case(
        family, f"{dtype} {label}", variant, build, operations, moved, **{"cold": False, "calls": len(sizes)} | options
    )


def _powers(least: int, most: int) -> list[int]:
    return [2**x for x in range(least.bit_length() - 1, most.bit_length())]


def paper_sizes(draw: random.Random, count: int, cap: int, k: int) -> Sizes:
    return [(*draw.choices(_powers(16, cap), k=2), k) for _ in range(count)]


def grouped(draw: random.Random | None) -> Iterator[Case]:
    """The paper's grid; sizes of any parity, each with its own K; and each GoogLeNet module's four 1x1 convolutions."""
    draw = draw or random.Random(0)
    for dtype in CUDA_TYPES:
        for cap, count, k in itertools.product(_powers(128, 1024), _powers(4, 256), _powers(16, 1024)):
            yield group(
                "grouped", f"powers of two up to {cap}", f"{count}, K = {k}", paper_sizes(draw, count, cap, k), dtype
            )
        for unit, cap, count in itertools.product((8, 1), _powers(128, 1024), (4, 16, 64, 256)):
            sizes = [tuple(draw.randrange(16, cap + 1, unit) for _ in "mnk") for _ in range(count)]
            yield group(
                "grouped",
                "any sizes" if unit == 1 else "multiples of 8",
                f"{count} up to {cap}, from {sizes[0]}",
                sizes,
                dtype,
            )
        for name, (side, channels, filters) in GOOGLENET.items():
            yield group("grouped", "GoogLeNet", name, [(side**2, filters[at], channels) for at in (0, 1, 3, 5)], dtype)


def engines(draw: random.Random | None) -> Iterator[Case]:
    """The paper's steps, on the same groups: one tile for all, the tiling engine, and both engines."""
    draw, settings = draw or random.Random(0), itertools.product((4, 32, 256), (128, 1024), (16, 128, 1024))
    groups = {f"{count} up to {cap}, K = {k}": paper_sizes(draw, count, cap, k) for count, cap, k in settings}

    def build(tile: bool, batching: str | None, sizes: Sizes, dtype: str) -> Trial:
        import flexgemm as fg

        return _group(sizes, dtype, schedule=fg.Schedule(tile=(64, 64, 32)) if tile else None, batching=batching)

    steps = {"one tile, 64 x 64": (True, "none"), "tiling": (False, "none"), "tiling and batching": (False, None)}
    for dtype, (step, options), (name, sizes) in itertools.product(CUDA_TYPES, steps.items(), groups.items()):
        yield group("engines", step, f"{name}, from {sizes[0]}", sizes, dtype, functools.partial(build, *options))


def _planned(sizes: Sizes, dtype: str) -> Trial:
    import flexgemm as fg

    def bound(lefts: Any, rights: Any) -> Any:
        return fg.Gemm().plan(lefts, rights, out=fg.grouped_matmul(lefts, rights))

    return _group(sizes, dtype, bound)


def group_calls(draw: random.Random | None) -> Iterator[Case]:
    """The host's time for a warm call, and for a plan that is bound to its inputs and outputs."""
    draw = draw or random.Random(0)
    for (label, build), count in itertools.product({"call": _group, "bound plan": _planned}.items(), (4, 16, 64, 256)):
        sizes = [tuple(draw.randrange(16, 129, 8) for _ in "mnk") for _ in range(count)]
        yield group("host", f"grouped {label} of {count}", f"from {sizes[0]}", sizes, "bf16", build, clock="host")


def _module(*sizes: Any) -> Trial:
    import torch

    example = runpy.run_path(str(pathlib.Path(__file__).parents[2] / "docs/examples/inception.py"))
    x, layers = example["drawn"](*sizes, dtype=torch.float16, device="cuda")
    expected = example["in_pytorch"](x.double(), [(weight.double(), bias.double()) for weight, bias in layers])
    torch.backends.cudnn.benchmark = True

    def fused(x: Any, weight: Any, bias: Any) -> Any:
        return torch.cudnn_convolution_relu(x, weight, bias, (1, 1), (weight.shape[-1] // 2,) * 2, (1, 1), 1)

    contenders = {
        OURS: lambda: example["inception"](x, layers),
        "cuDNN": lambda: example["in_pytorch"](x, layers),
        "cuDNN, fused": lambda: example["in_pytorch"](x, layers, fused),
    }
    return Trial(contenders, lambda result: float(((result - expected).abs() / (1 + expected)).max()) * 2**8)


def inception(draw: random.Random | None) -> Iterator[Case]:
    """Whole modules in float16 on one image, with the channels last for everyone."""
    for name, (side, channels, filters) in GOOGLENET.items():
        side = draw.randint(side, 2 * side) if draw else side
        depths = channels, channels, 9 * filters[1], channels, 25 * filters[3], channels
        weights, build = sum(map(int.__mul__, filters, depths)), functools.partial(_module, side, channels, filters)
        yield Case(
            "inception", f"{name}, {side} x {side}", "", build, 2 * weights * side**2, 2 * weights, cold=False, calls=12
        )
