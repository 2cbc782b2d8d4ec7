"""Tensors as frozen calls see them. Their sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any

import torch

from ...interop.torch import torch_type
from ...planning.spec import named_dtype
from ...taping.frozen import Frozen, Outline
from ...taping.labelling import Labelling
from ...taping.program import Library
from ..bundle import Bundle

LIBRARY = Library(
    total=lambda x, axes, dtype: x.sum(axes, keepdim=True, dtype=torch_type(dtype)),
    converted=lambda x, dtype: x.to(torch_type(dtype)),
    interleaved=lambda *args: torch.stack(args[:-1], args[-1] + 1).flatten(args[-1], args[-1] + 1),
    broadcast=torch.broadcast_to,
    zeros_like=torch.zeros_like,
    conjugates=True,
)


def wanted(leaves: Sequence[Any]) -> list[bool]:
    return [isinstance(x, torch.Tensor) and _requires_grad(x) for x in leaves]


def _requires_grad(x: Any) -> bool:
    """At any level: a wrapper of `torch.vmap` or `torch.func.grad` does not speak for the tensor inside it."""
    while not x.requires_grad and torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return bool(x.requires_grad)


def _example(x: Any) -> Any:
    """The value that a symbolic size has in the call being traced. Asking this way ties nothing to it."""
    return x.node.hint if isinstance(x, torch.SymInt) else x


def outlines(bundle: Bundle, leaves: Sequence[Any]) -> list[Outline]:
    def outline(x: Any) -> Outline | None:
        if not isinstance(x, torch.Tensor):
            return None
        shape, strides = tuple(map(_example, x.shape)), tuple(map(_example, x.stride()[-2:]))
        return Outline(named_dtype(x.dtype, "a tensor"), shape, len(shape) > 1 and strides[0] == 1 < strides[1])

    return bundle.outlines(leaves, outline)


def tie(labelling: Labelling, leaves: Sequence[Any]) -> None:
    """Make a compiled graph depend on those symbolic sizes that the tapes depend on."""
    for hole, labels in labelling.holes.items():
        for at in (at for at, label in enumerate(labels) if labelling.axes.is_fixed(label)):
            int(leaves[hole].shape[at])


def result_shapes(frozen: Frozen, labelling: Labelling, leaves: Sequence[Any]) -> list[list[Any]]:
    """In terms of the leaves' sizes, which may be symbolic."""
    tie(labelling, leaves)
    shapes = []
    for labels, outline in zip(labelling.results, frozen.results, strict=True):
        sources = zip(map(labelling.source, labels), outline.shape or (), strict=True)
        shapes.append([extent if source is None else leaves[source[0]].shape[source[1]] for source, extent in sources])
    return shapes
