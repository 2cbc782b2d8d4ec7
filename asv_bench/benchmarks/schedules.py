"""The families that try the choice of a schedule: shapes of every proportion, and the steps of a derivation."""

import itertools
import math
import random
from collections.abc import Iterator

import attrs

from .case import Case
from .products import TRANSPOSES, product

HALVES = ("bf16", "f16")


def _near(sizes: tuple[int, ...], draw: random.Random | None) -> list[int]:
    return [8 * max(1, round(n * draw.uniform(0.7, 1.3) / 8)) if draw else n for n in sizes]


def mixed(draw: random.Random | None) -> Iterator[Case]:
    """Each size is log-uniform from 64 to 16384, and a multiple of 8."""
    draw = draw or random.Random(0)
    for _ in range(100):
        sizes = [8 * round(2 ** draw.uniform(3, 11)) for _ in "mnk"]
        yield product("mixed", "", *sizes, draw.choice(HALVES), draw.choice(TRANSPOSES))


def wide(draw: random.Random | None) -> Iterator[Case]:
    """In the wider types, each size is log-uniform from 32 to 4096, and is any number."""
    draw = draw or random.Random(0)
    for dtype, _ in itertools.product(("f32", "f64", "c64", "c128"), range(15)):
        m, n, k = (round(2 ** draw.uniform(5, 12)) for _ in "mnk")
        case = product("wide", "", m, n, k, dtype, transposes := draw.choice(TRANSPOSES))
        yield attrs.evolve(case, group=dtype, variant=f"{case.group} {transposes}")


def decode(draw: random.Random | None) -> Iterator[Case]:
    """A few tokens through a linear layer."""
    layers = (4096, 4096), (6144, 4096), (4096, 14336), (8192, 8192), (28672, 4096), (8192, 28672)
    for (sizes, m), dtype in zip(itertools.product(layers, (1, 16, 64, 128)), itertools.cycle(HALVES)):
        rows = draw.randint(math.ceil(m / 2), m) if draw else m
        yield product("decode", "", rows, *_near(sizes, draw), dtype, "NT", cold=True)


def thin(draw: random.Random | None) -> Iterator[Case]:
    """A tall matrix times a small one."""
    shapes = (262144, 16, 64), (262144, 64, 64), (131072, 32, 512), (65536, 128, 256), (32768, 64, 2048)
    for sizes, (dtype, transposes) in itertools.product(shapes, zip(HALVES, ("NN", "NT"), strict=True)):
        yield product("thin", "", *_near(sizes, draw), dtype, transposes, cold=True)


def deep(draw: random.Random | None) -> Iterator[Case]:
    """A long K and a small result, which fill the GPU only if K is split."""
    shapes = (64, 64, 4096), (128, 128, 65536), (256, 1024, 8192), (512, 512, 16384)
    for dtype, sizes in itertools.product(("bf16", "f32", "f64"), shapes):
        yield product("deep", dtype, *_near(sizes, draw), dtype, "NN", cold=True)


def ampere(draw: random.Random | None) -> Iterator[Case]:
    """With the schedule that an A100 would get."""
    import flexgemm as fg

    for transposes in TRANSPOSES:
        sizes = _near((4096,) * 3, draw)
        yield product("ampere", "", *sizes, "bf16", transposes, lambda a, b: fg.Gemm().plan(a, b, arch="A100").schedule)


def derivation(draw: random.Random | None) -> Iterator[Case]:
    """From the naive product to the one that an H100 gets, a rule at a time."""
    import numpy as np

    import flexgemm as fg

    n = 256 * draw.randrange(10, 16) if draw else 4096
    x = np.empty((n, n), np.float16)
    steps = fg.rules.derivation(fg.Gemm().plan(x, x, arch="H100").schedule)
    for rule, schedule in [("NAIVE", fg.rules.NAIVE), *steps]:
        yield product("derivation", f"{rule}:", n, n, n, "bf16", "NN", lambda a, b, schedule=schedule: schedule)
