"""A bundle's gradients as a node of PyTorch's graph."""

from collections.abc import Sequence
from typing import Any

import torch

from ..bundle import Gradients, assembled


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    """It returns the results, and then what is saved."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradients: Gradients, *leaves: Any) -> tuple[Any, ...]:
        results, saved = gradients.forward(leaves)
        return *results, *saved

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        count = inputs[0].result_count
        ctx.mark_non_differentiable(*output[count:])
        ctx.set_materialize_grads(False)
        save(ctx, inputs[0], inputs[1:], output[:count], output[count:])

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> tuple[Any, ...]:
        return None, *backward(ctx, seeds)


_apply = super(torch.autograd.Function, _Differentiable).apply  # the public one takes 20 us to inspect `forward`


def with_gradients(gradients: Gradients, leaves: Sequence[Any]) -> list[Any]:
    apply = _Differentiable.apply if torch._C._are_functorch_transforms_active() else _apply
    return assembled(gradients.frozen, apply(gradients, *leaves))


def save(ctx: Any, gradients: Gradients, leaves: Sequence[Any], results: Sequence[Any], saved: Sequence[Any]) -> None:
    kept = [leaves[at] for at in gradients.kept]
    ctx.gradients, ctx.scalars = gradients, [None if isinstance(x, torch.Tensor) else x for x in kept]
    ctx.results = [(x.shape, x.dtype, x.device) for x in results]
    ctx.save_for_backward(*[x if y is None else None for x, y in zip(kept, ctx.scalars, strict=True)], *saved)


def backward(ctx: Any, seeds: Sequence[Any]) -> list[Any]:
    tensors = ctx.saved_tensors
    kept = [scalar if x is None else x for x, scalar in zip(tensors, ctx.scalars, strict=False)]
    return pulled(ctx.gradients, kept, tensors[len(kept) :], filled(seeds, ctx.results))


def filled(seeds: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    """With zeros for the results that were not used."""
    return [
        torch.zeros((), dtype=dtype, device=device).expand(shape) if x is None else x
        for x, (shape, dtype, device) in zip(seeds, results, strict=False)
    ]


def pulled(gradients: Gradients, kept: Sequence[Any], saved: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
    gradients, saved = (gradients.unsaved, ()) if torch.is_grad_enabled() else (gradients, saved)
    with torch._C._DisableAutocast():
        return list(gradients.backward(kept, saved, seeds))
