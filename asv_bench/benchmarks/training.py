"""Forward and backward passes in PyTorch, in bfloat16. They are timed by the clock, so the host's time counts."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .case import OURS, Case, Trial

TOLERANCE = 2**-6  # of each gradient's norm


def quick_gelu(acc: Any, bias: Any) -> Any:
    z = acc + bias
    return z / (1 + np.exp(-1.702 * z))


def star_relu(acc: Any, bias: Any) -> Any:
    return 0.8944 * np.maximum(acc + bias, 0) ** 2 - 0.4472


ACTIVATIONS = {  # and each in PyTorch
    "QuickGELU": (quick_gelu, lambda z: z * (1.702 * z).sigmoid()),
    "StarReLU": (star_relu, lambda z: 0.8944 * z.relu() ** 2 - 0.4472),
}


def _trial(ours: Callable[..., Any], theirs: Callable[..., Any], shapes: list[tuple[int, ...]], *others: Any) -> Trial:
    """Against the same function in PyTorch, eager and compiled. In float32 it is also the reference."""
    import torch

    scales = [1, *(shape[-1] ** -0.5 for shape in shapes[1:])]
    arrays = [
        (torch.randn(x, device="cuda") * y).bfloat16().requires_grad_() for x, y in zip(shapes, scales, strict=True)
    ]
    with torch.no_grad():
        seed = torch.randn_like(theirs(*arrays, *others))

    def step(function: Callable[..., Any], arrays: list[Any] = arrays) -> Any:
        result = function(*arrays, *others)
        return result, *torch.autograd.grad(result, arrays, seed.to(result.dtype))

    def error(found: Any) -> float:
        exact = step(theirs, [x.detach().float().requires_grad_() for x in arrays])
        return max(((x - y).norm() / y.norm()).item() for x, y in zip(found, exact, strict=True)) / TOLERANCE

    functions = {OURS: ours, "eager": theirs, "compiled": torch.compile(theirs, dynamic=False)}
    return Trial({name: functools.partial(step, function) for name, function in functions.items()}, error)


def mlp(name: str, tokens: int, width: int, hidden: int) -> Trial:
    from torch.nn.functional import linear

    import flexgemm as fg

    epilogue, activation = ACTIVATIONS[name]

    def ours(x: Any, up: Any, up_bias: Any, down: Any, down_bias: Any) -> Any:
        return fg.matmul(fg.matmul(x, up.T, up_bias, epilogue=epilogue), down.T, down_bias, epilogue=np.add)

    def theirs(x: Any, up: Any, up_bias: Any, down: Any, down_bias: Any) -> Any:
        return linear(activation(linear(x, up, up_bias)), down, down_bias)

    return _trial(ours, theirs, [(tokens, width), (hidden, width), (hidden,), (width, hidden), (width,)])


def _cross_entropy(logits: Any, labels: Any) -> Any:
    import flexgemm as fg

    chosen = np.where(fg.indices(logits)[1] == labels[:, None], logits, 0)
    return np.logaddexp.reduce(logits, axis=1) - chosen.sum(1)


def cross_entropy(tokens: int, width: int, words: int) -> Trial:
    import torch

    import flexgemm as fg

    return _trial(
        lambda x, w, labels: fg.matmul(x, w.T, labels, epilogue=_cross_entropy),
        lambda x, w, labels: torch.nn.functional.cross_entropy(x @ w.T, labels, reduction="none"),
        [(tokens, width), (words, width)],
        torch.randint(words, (tokens,), device="cuda"),
    )


def training(draw: random.Random | None) -> Iterator[Case]:
    tokens = 8 * draw.randrange(512, 2048) if draw else 8192
    for name in ACTIVATIONS:
        build = functools.partial(mlp, name, tokens, 1024, 4096)
        yield Case("training", f"MLP with {name}, {tokens} x 1024 to 4096", "", build, 0, 0, clock="wall")
    build = functools.partial(cross_entropy, tokens, 768, 50304)
    yield Case("training", f"cross-entropy, {tokens} x 768 to 50304", "", build, 0, 0, clock="wall")
