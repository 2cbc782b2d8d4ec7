"""A bundle's gradients as a node of PyTorch's graph."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from ..bundle import Gradients
from .tensors import LIBRARY


class Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """It returns the results, and then what is saved."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradients: Gradients, *leaves: Any) -> tuple[Any, ...]:
        return tuple(itertools.chain(*gradients.forward(leaves)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        gradients, *leaves = inputs
        saved = output[sum(len(x.results) for x in gradients.frozen) :]
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)
        save(ctx, gradients, leaves, output[: len(output) - len(saved)], saved)

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        return None, *backward(ctx, seeds)


def save(ctx: Any, gradients: Gradients, leaves: Sequence[Any], results: Sequence[Any], saved: Sequence[Any]) -> None:
    kept = gradients.kept(leaves)
    ctx.gradients, ctx.scalars = gradients, [None if isinstance(x, torch.Tensor) else x for x in kept]
    ctx.results = [(x.shape, x.dtype, x.device) for x in results]
    ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in kept), *saved)


def backward(ctx: Any, seeds: Sequence[Any]) -> list[Any]:
    tensors, gradients = ctx.saved_tensors, ctx.gradients
    kept = [scalar if x is None else x for x, scalar in zip(tensors, ctx.scalars, strict=False)]
    seeds = [
        torch.zeros((), dtype=dtype, device=device).expand(shape) if x is None else x
        for x, (shape, dtype, device) in zip(seeds, ctx.results, strict=False)
    ]
    gradients, saved = (gradients.unsaved, ()) if torch.is_grad_enabled() else (gradients, tensors[len(kept) :])
    with torch._C._DisableAutocast():
        return list(gradients.backward(kept, saved, seeds, LIBRARY))
