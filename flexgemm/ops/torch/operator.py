"""`flexgemm::products`: a bundle as one operator, for whatever watches PyTorch's dispatcher."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch

from ...interop.torch import torch_type
from ...lang import dtypes
from ...taping.calls import arrays_in
from ...taping.frozen import Frozen
from ...taping.labelling import Labelling
from ..bundle import Bundle, assembled, vmapped
from .autograd import backward, save
from .tensors import LIBRARY, outlines, result_shapes, wanted


@attrs.frozen(eq=False)
class _Registered:
    bundle: Bundle  # its calls are frozen
    frozen: list[Frozen]
    is_tensor: list[bool]

    def leaves(self, tensors: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
        sources = iter(scalars), iter(tensors)
        return [next(sources[x]) for x in self.is_tensor]


_registered: dict[str, _Registered] = {}
_keys: dict[Any, str] = {}  # of those that last
_serial = itertools.count()


def through_operator(bundle: Bundle, leaves: Sequence[Any]) -> list[Any]:
    places = {x.device: name for x, name in zip(leaves, bundle.names, strict=True) if isinstance(x, torch.Tensor)}
    if len(places) > 1:
        raise ValueError(", but ".join(f"{name} is on the device {device}" for device, name in places.items()))
    is_recorded = bool(torch._C._len_torch_dispatch_stack())  # a graph may then hold the key
    key, tensors, scalars = operator_arguments(bundle, leaves, lasting=is_recorded)
    try:
        return assembled(_registered[key].frozen, products(key, tensors, scalars))
    finally:
        if not is_recorded:
            del _registered[key]


def operator_arguments(bundle: Bundle, leaves: Sequence[Any], *, lasting: bool = True) -> tuple[str, Any, Any]:
    """The key stands for the frozen calls, in this process."""
    frozen, is_tensor = bundle.frozen(outlines(bundle, leaves)), [isinstance(x, torch.Tensor) for x in leaves]
    identity = (*(x.identity for x in frozen), bundle.batching)
    if not lasting or (key := _keys.get(identity)) is None:
        key = f"{next(_serial)}: {' '.join(map(_described, frozen))}" if lasting else str(next(_serial))
        _registered[key] = _Registered(attrs.evolve(bundle, calls=[x.call for x in frozen]), frozen, is_tensor)
        _keys.update({identity: key} if lasting else {})
    scalars = [x.item() if isinstance(x, np.generic | np.ndarray) else x for x in leaves if not torch.is_tensor(x)]
    return key, list(itertools.compress(leaves, is_tensor)), scalars


def _described(frozen: Frozen) -> str:
    """The results' types, sizes, and where those come from. A cache of compiled graphs outlives a process."""
    labelling = Labelling.of(frozen)
    return " ".join(
        f"{dtypes.name(x.dtype)}{x.shape}{list(map(labelling.source, labels))}"
        for x, labels in zip(frozen.results, labelling.results, strict=True)
    )


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "flexgemm::products", mutates_args=(), schema="(str key, Tensor[] tensors, Scalar[] scalars) -> Tensor[]"
)
def products(key: str, tensors: list[Any], scalars: list[Any]) -> list[Any]:
    registered = _registered[key]
    with torch.no_grad(), torch._C._DisableAutocast():
        return arrays_in(tuple(registered.bundle.made(registered.leaves(tensors, scalars))))


@products.register_fake  # type: ignore[untyped-decorator]
def _shaped(key: str, tensors: list[Any], scalars: list[Any]) -> list[Any]:
    registered, results = _registered[key], []
    for frozen, leaves in zip(
        registered.frozen, registered.bundle.each(registered.leaves(tensors, scalars)), strict=True
    ):
        for shape, outline in zip(result_shapes(frozen, Labelling.of(frozen), leaves), frozen.results, strict=True):
            results.append(tensors[0].new_empty(shape, dtype=torch_type(outline.dtype)))
    return results


def _setup_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Any]) -> None:
    key, tensors, scalars = inputs
    ctx.registered = registered = _registered[key]
    leaves = registered.leaves(tensors, scalars)
    gradients = registered.bundle.gradients(outlines(registered.bundle, leaves), wanted(leaves), LIBRARY, saves=False)
    save(ctx, gradients, leaves, output, ())


def _operator_backward(ctx: Any, seeds: Sequence[Any]) -> tuple[Any, ...]:
    is_tensor = ctx.registered.is_tensor
    return None, list(itertools.compress(backward(ctx, seeds), is_tensor)), None if not all(is_tensor) else []


products.register_autograd(_operator_backward, setup_context=_setup_operator)


@products.register_vmap  # type: ignore[untyped-decorator]
def _vmapped(info: Any, axes: tuple[Any, ...], key: str, tensors: list[Any], scalars: list[Any]) -> tuple[Any, ...]:
    registered, size = _registered[key], info.batch_size
    leaves = registered.leaves(
        [x if at is None else x.movedim(at, 0) for x, at in zip(tensors, axes[1], strict=True)], scalars
    )
    mapped = registered.leaves([at is not None for at in axes[1]], [False] * len(scalars))
    if (arrays := vmapped(registered.bundle, registered.frozen, leaves, mapped, size, LIBRARY)) is None:
        items = ([x[at] if moves else x for x, moves in zip(leaves, mapped, strict=True)] for at in range(size))
        each = (arrays_in(tuple(registered.bundle.made(item))) for item in items)
        arrays = list(map(torch.stack, zip(*each, strict=True)))
    return arrays, [0] * len(arrays)
