"""A call on tensors that need a gradient, autocast, or the dispatcher."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...calling.groups.group import Group
from ...interop.base import stream_handle
from ...interop.torch import FRAMEWORK, autocast_type, is_opaque
from ...lang import dtypes
from ...taping.calls import Call, arrays_in
from ...taping.labelling import Labelling
from ..bundle import Bundle, members
from .autograd import with_gradients
from .operator import through_operator
from .replayed import Passes
from .tensors import LIBRARY, outlines, tie, wanted


def call(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any], out: Any, stream: Any) -> Any:
    return run([(Call(a, b, operands, fields), out)], None, stream, _dispatched)[0]


def call_group(group: Group, stream: Any) -> list[Any]:
    return run(list(members(group)), group, stream, _dispatched)


def group_shortcut(*arguments: Any) -> None:
    """A group's gradients are found anew."""


def shortcut(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any]) -> Callable[..., Any] | None:
    """For later calls with this one's key, a function of their words and what gives their arguments."""
    bundle, leaves = Bundle.of([_cast(Call(a, b, operands, fields))])
    is_plain = all(not is_opaque(x) if isinstance(x, torch.Tensor) else np.isscalar(x) for x in leaves)
    if not is_plain or not torch.is_grad_enabled() or not any(wanted(leaves)):
        return None
    gradients = bundle.gradients(outlines(bundle, leaves), wanted(leaves), LIBRARY, saves=True)
    is_flat = bundle.calls[0].is_flat
    is_on_device = all(FRAMEWORK.device(x) is not None for x in leaves if isinstance(x, torch.Tensor))
    passes = Passes(gradients, leaves) if is_on_device else None

    def recorded(words: Any, arguments: Callable[[], Any]) -> Any:
        a, b, operands, fields = arguments()
        replayed = None if torch._C._are_functorch_transforms_active() else passes
        if replayed and is_flat and not torch._C._is_any_autocast_enabled():
            return replayed((a, b, *operands))
        call = _cast(Call(a, b, operands, fields))
        leaves = (*call.factors, *call.operands) if is_flat else Bundle.of([call])[1]
        with torch._C._DisableAutocast():
            return replayed(leaves) if replayed else with_gradients(gradients, leaves)[0]

    return recorded


def run(calls: Sequence[tuple[Call, Any]], group: Group | None, stream: Any, then: Any) -> list[Any]:
    """`then(bundle, leaves)` makes the results. An `out` is copied to afterwards, which PyTorch can follow."""
    with contextlib.nullcontext() if stream is None else _on_stream(stream, [x for x, _ in calls]):
        bundle, leaves = Bundle.of([_cast(x) if out is None else _typed(x, out) for x, out in calls], group)
        outs = [x for _, out in calls if out is not None for x in arrays_in(out)]
        with torch._C._DisableAutocast():
            results = then(bundle, [_own(x, outs) for x in leaves])
            return [x if out is None else _copied(x, out) for x, (_, out) in zip(results, calls, strict=True)]


def _on_stream(stream: Any, calls: Sequence[Call]) -> contextlib.AbstractContextManager[Any]:
    tensors = [x for x in Bundle.of(calls)[1] if isinstance(x, torch.Tensor) and x.is_cuda]
    if any(map(is_opaque, tensors)):
        raise TypeError("stream cannot be given under torch.compile or torch.func, or for DTensors")
    return FRAMEWORK.stream_setter(tensors[0])(stream_handle(stream)) if tensors else contextlib.nullcontext()


def _own(x: Any, outs: Sequence[Any]) -> Any:
    """A copy, if the backward pass might otherwise find it changed."""
    if isinstance(x, np.ndarray) and x.ndim:
        return FRAMEWORK.from_numpy(np.array(x, dtypes.supported(x.dtype, "an array"), order="C"))
    is_overwritten = isinstance(x, torch.Tensor) and any(torch._C._is_alias_of(x, out) for out in outs)
    return x.clone() if is_overwritten and torch.is_grad_enabled() else x


def _cast(call: Call) -> Call:
    """As autocast does for `torch.matmul`."""
    if not torch._C._is_any_autocast_enabled() or not getattr(call.fields.get("operator"), "is_product", True):
        return call
    a, b = (x.to(cast) if isinstance(x, torch.Tensor) and (cast := autocast_type(x)) else x for x in call[:2])
    return call._replace(a=a, b=b)


def _typed(call: Call, out: Any) -> Call:
    outs = out if type(out) is tuple else (out,)
    if wrong := [x for x in outs if not isinstance(x, torch.Tensor)]:
        raise TypeError(
            f"with gradients or torch.compile, out must be a tensor, not {type(wrong[0]).__name__}; "
            "index_add and the like can place the result"
        )
    are_booleans = all(getattr(x, "dtype", None) is torch.bool for x in call.factors)  # they would be counted
    if call.fields.get("out_dtype") is not None or are_booleans:
        return call
    return call.having(out_dtype=tuple(x.dtype if x.is_floating_point() or x.is_complex() else None for x in outs))


def _copied(result: Any, out: Any) -> Any:
    arrays, outs = arrays_in(result), out if type(out) is tuple else (out,)
    if len(arrays) != len(outs):
        raise ValueError(f"out has {len(outs)} entries, but the epilogue returns {len(arrays)}")
    for x, place in zip(arrays, outs, strict=True):
        if x.shape != place.shape:
            raise ValueError(f"out has shape {tuple(place.shape)}, but the result has shape {tuple(x.shape)}")
        if not torch.can_cast(x.dtype, place.dtype):
            raise TypeError(f"out has type {place.dtype}, which cannot hold a {x.dtype} result")
    for x, place in zip(arrays, outs, strict=True):
        place.copy_(x)
    return out


def _dispatched(bundle: Bundle, leaves: list[Any]) -> list[Any]:
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    is_watched = any(map(is_opaque, tensors))
    if torch.is_grad_enabled() and any(wanted(tensors)):
        gradients = bundle.gradients(outlines(bundle, leaves), wanted(leaves), LIBRARY, saves=True)
        for frozen, own in zip(gradients.frozen, bundle.each(leaves), strict=True) if is_watched else ():
            tie(Labelling.of(frozen), own)  # the operator will see only tapes, with these sizes as constants
        return with_gradients(gradients, leaves)
    return through_operator(bundle, leaves) if is_watched else bundle.made(leaves)
