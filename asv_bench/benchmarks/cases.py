"""The one list of cases. Nothing here touches a GPU, or imports a framework, until a case's `build` is called."""

import itertools
import math
import random
from collections.abc import Iterator

from . import sparse
from .case import Case
from .components import pairs, semirings, structured
from .contractions import contractions
from .fusion import fused, paper
from .groups import engines, group_calls, grouped, inception
from .interfaces import interfaces
from .many import batched, gradients, middling, ragged
from .number_types import dgemm, double, fp8, int8, single, weights
from .products import TRANSPOSES, product
from .schedules import ampere, decode, deep, derivation, mixed, thin, wide
from .training import training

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


def host(draw: random.Random | None) -> Iterator[Case]:
    """The time that a warm call takes to return, with the GPU keeping up."""
    n = 8 * draw.randrange(8, 64) if draw else 256
    yield product("host", "one launch", n, n, n, "bf16", "NN", clock="host")
    yield product("host", "two launches", n + 1, n + 1, 1025, "bf16", "NN", clock="host")
    yield from group_calls(draw)


SCHEDULES = mixed, wide, decode, thin, deep, ampere, derivation
NUMBERS = single, double, dgemm, int8, fp8, weights
MANY = batched, middling, grouped, engines, inception, ragged, gradients, contractions
FAMILIES = {
    family.__name__: family
    for family in (
        squares,
        llama,
        odd,
        *SCHEDULES,
        fused,
        paper,
        structured,
        pairs,
        semirings,
        *NUMBERS,
        *MANY,
        *sparse.FAMILIES,
        training,
        host,
        interfaces,
    )
}


def cases(families: list[str] | None = None, seed: int | None = None) -> list[Case]:
    """The standard cases or, given a seed, fresh shapes of the same kinds."""
    draws = {name: None if seed is None else random.Random(f"{name} {seed}") for name in families or FAMILIES}
    return [case for name, draw in draws.items() for case in FAMILIES[name](draw)]
