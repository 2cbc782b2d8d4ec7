"""Tensor contractions, against `torch.einsum`. Everyone's result is contiguous."""

import functools
import json
import math
import pathlib
import random
from collections.abc import Iterable, Iterator

from .case import OURS, Case, Trial
from .data import TYPES, product_error

# How many axes only the first operand has, only the second, and both; and their extents.
KINDS = {
    (2, 1, 1): (360, 32, 360),
    (3, 1, 1): (80, 40, 80),
    (1, 1, 2): (360, 360, 280),
    (2, 2, 2): (64, 56, 64),
    (3, 3, 1): (20, 20, 32),
}


def _contraction(subscripts: str, extents: dict[str, int], dtype: str, k: int) -> Trial:
    import torch

    import flexgemm as fg

    shapes = ([extents[x] for x in term] for term in subscripts.partition("->")[0].split(","))
    a, b = (torch.randn(shape, device="cuda", dtype=getattr(torch, TYPES[dtype])) for shape in shapes)
    contenders = {
        OURS: lambda: fg.einsum(subscripts, a, b),
        "PyTorch": lambda: torch.einsum(subscripts, a, b).contiguous(),
    }
    return Trial(contenders, product_error(a, b, product=functools.partial(torch.einsum, subscripts), k=k))


def _cases(family: str, listed: Iterable[tuple[str, dict[str, int]]], dtype: str) -> Iterator[Case]:
    for subscripts, extents in listed:
        terms = subscripts.replace("->", ",").split(",")
        k, sizes = (
            math.prod(n for x, n in extents.items() if x not in terms[2]),
            [math.prod(map(extents.get, x)) for x in terms],
        )
        build, label = functools.partial(_contraction, subscripts, extents, dtype, k), f"{subscripts} {sizes[2]} x {k}"
        yield Case(family, f"{dtype} {label}", "", build, 2 * sizes[2] * k, sum(sizes) * int(dtype[1:]) // 8)


def contractions(draw: random.Random | None) -> Iterator[Case]:
    """Three of each kind, with every array's axes in a drawn order. Extents are multiples of 8."""
    draw, listed = draw or random.Random(0), []
    for counts, typical in [*KINDS.items()] * 3:
        letters = iter("abcdefg")
        m, n, k = ([next(letters) for _ in range(count)] for count in counts)
        extents = {
            x: 8 * round(size * draw.uniform(0.8, 1.2) / 8)
            for axes, size in zip((m, n, k), typical, strict=True)
            for x in axes
        }
        listed.append(("{},{}->{}".format(*("".join(draw.sample(x, len(x))) for x in (m + k, n + k, m + n))), extents))
    for dtype in ("f16", "f64"):
        yield from _cases("contractions", listed, dtype)


def tccg(path: str, dtype: str) -> list[Case]:
    """From a JSON list of the TCCG benchmark's contractions, each with its `einsum_row_major` and its `extents`."""
    entries = json.loads(pathlib.Path(path).read_bytes())
    return list(_cases("tccg", ((x["einsum_row_major"], x["extents"]) for x in entries), dtype))
