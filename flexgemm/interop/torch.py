"""PyTorch's tensors, on the host or a GPU."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from ..backends import Device
from ..backends.cuda.gpu import gpu
from ..lang import dtypes
from ..lang.dtypes import DType, c128, i8, i16, i32, i64
from ..lang.tensor import row_major
from .base import UNREADY, ArrayInfo, Framework
from .numpy import FRAMEWORK as NUMPY

_TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in dtypes.ALL if hasattr(torch, dtype.name)}
_NUMPY_TYPES = {theirs: ours for ours, theirs in _TORCH_TYPES.items()}
_CARRIERS = {dtype.itemsize: dtype for dtype in (i8, i16, i32, i64, c128)}  # types that both libraries can view
_STRIDED = torch.strided
_any_autocast, _modes = torch._C._is_any_autocast_enabled, torch._C._len_torch_dispatch_stack
_is_grad_enabled, _empty = torch.is_grad_enabled, torch._C._dynamo.guards._empty_strided_cuda


def torch_type(dtype: DType) -> Any:
    if dtype not in _TORCH_TYPES:
        raise TypeError(f"PyTorch has no {dtype}; choose another out_dtype, or pass a Planar or Interleaved `out`")
    return _TORCH_TYPES[dtype]


def _geometry(shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(shape), (shape[1] or 1, 1) if len(shape) == 2 else row_major([extent or 1 for extent in shape])


def _has_tangent(x: Any) -> bool:
    return forward_ad.unpack_dual(x).tangent is not None


def _is_wrapped(x: Any) -> bool:
    intercepted = type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    functorch = torch._C._functorch
    return bool(intercepted or functorch.is_functorch_wrapped_tensor(x) or functorch.is_legacy_batchedtensor(x))


def is_opaque(x: Any) -> bool:
    """Whether only PyTorch's dispatcher may use it: it has no memory of its own, or something is watching."""
    return bool(_is_wrapped(x) or x.is_meta or _modes())


def autocast_type(x: Any) -> Any:
    """What autocast would turn it into, if anything."""
    kind = "cuda" if x.is_cuda else "cpu"
    wanted = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return x.dtype in (torch.float32, torch.float16, torch.bfloat16) and x.dtype is not wanted and wanted


class Torch(Framework):
    name = "PyTorch"
    out_of_memory = torch.cuda.OutOfMemoryError
    pointer = staticmethod(torch.Tensor.data_ptr)

    def read(self, x: Any, words: list[Any]) -> object:
        # A sparse tensor's `data_ptr` would raise, which is slow.
        if x.layout is not _STRIDED or x.is_neg() or x._is_zerotensor() or _modes():
            return UNREADY
        if forward_ad._current_level >= 0 and _has_tangent(x):
            return UNREADY
        state = x.is_conj(), x.requires_grad and _is_grad_enabled(), _any_autocast() and autocast_type(x)
        try:
            if x.is_cuda:
                words.append(address := x.data_ptr())
                return x.shape, x.stride(), address & 15, type(x), x.dtype, x.get_device(), state
            return (type(x), NUMPY.read(self.to_numpy(x), words), state) if x.is_cpu else UNREADY
        except (RuntimeError, TypeError, KeyError):  # no plain storage, or no supported type, as `check` will say
            return UNREADY

    def operation(self, x: Any, name: str) -> str | None:
        if x.layout is not torch.strided or x.is_nested or _has_tangent(x):
            return None  # `check` refuses it
        if type(x).__name__ == "DTensor":
            return "torch.dtensor"
        is_cast = _any_autocast() and name.partition("[")[0] in ("a", "b", "lefts", "rights") and autocast_type(x)
        return "torch.plain" if (x.requires_grad and _is_grad_enabled()) or is_opaque(x) or is_cast else None

    def is_at_hand(self, x: Any) -> bool:
        return bool(x.is_cpu) and not is_opaque(x)

    def check(self, x: Any, name: str) -> None:
        if _has_tangent(x):
            raise ValueError(f"{name} has a tangent, but forward-mode derivatives take fg.layouts.Dual(value, tangent)")
        if x.requires_grad and _is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but this call has no gradient. "
                f"Pass {name}.detach(), or call under torch.no_grad()"
            )
        if _is_wrapped(x) or x.layout is not torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a plain dense tensor, not a sparse, nested or wrapped {type(x).__name__}")
        if not (x.is_cuda or x.is_cpu):
            raise ValueError(f"{name} is on the device {x.device}; it must be on the CPU or a CUDA device")
        if (x.is_neg() or x.is_conj()) and name.startswith("out"):
            raise ValueError(f"{name} is a negated or conjugated view, which cannot be written to")
        dtypes.supported(_NUMPY_TYPES.get(x.dtype, x.dtype), name)

    def device(self, x: Any) -> Device | None:
        return gpu(x.get_device()) if x.is_cuda else None

    def resolved(self, x: Any) -> Any:
        """Some gradients, such as that of `torch.sgn`, are zeros with no memory."""
        return x.clone() if x._is_zerotensor() else x.resolve_neg()

    def to_numpy(self, x: Any) -> np.ndarray:
        dtype = _NUMPY_TYPES[x.dtype]
        bits = self.resolved(x.detach()).cpu().resolve_conj().view(_TORCH_TYPES[_CARRIERS[dtype.itemsize]])
        array: np.ndarray = bits.numpy().view(dtype)
        return array

    def beside(self, like: Any, x: np.ndarray) -> Any:
        return self.from_numpy(x).to(like.device)

    def written(self, x: Any) -> None:
        torch.autograd.graph.increment_version(x)  # so that autograd refuses a stale copy that it saved

    def from_numpy(self, x: np.ndarray) -> Any:
        return torch.from_numpy(x.view(_CARRIERS[x.itemsize])).view(torch_type(x.dtype))

    def info(self, x: Any) -> ArrayInfo:
        return ArrayInfo(_NUMPY_TYPES[x.dtype], tuple(x.shape), x.stride())

    def is_conjugated(self, x: Any) -> bool:
        return bool(x.is_conj())

    def allocator(self, like: Any, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        """The allocator that PyTorch's own compiled code calls. It takes 1.3 us, where `torch.empty` takes 4."""
        empty = functools.partial(_empty, *_geometry(shape), torch_type(dtype))
        ordinal, current = like.get_device(), torch._C._cuda_getDevice

        def allocate() -> Any:
            if current() == ordinal:
                return empty()
            with torch.cuda.device(ordinal):
                return empty()

        return allocate

    def list_allocator(
        self, like: Any, shapes: Sequence[Sequence[int]], dtypes: Sequence[DType]
    ) -> Callable[[], list[Any]]:
        calls, ordinal = (
            [(*_geometry(x), torch_type(y)) for x, y in zip(shapes, dtypes, strict=True)],
            like.get_device(),
        )

        def allocate() -> list[Any]:
            if torch._C._cuda_getDevice() == ordinal:
                return list(itertools.starmap(_empty, calls))
            with torch.cuda.device(ordinal):
                return allocate()

        return allocate

    def stream_getter(self, like: Any) -> Callable[[], int]:
        return functools.partial(torch._C._cuda_getCurrentRawStream, like.get_device())

    def stream_setter(self, like: Any) -> Callable[[int], AbstractContextManager[Any]]:
        cuda, device = torch.cuda, like.device
        return lambda handle: cuda.stream(
            cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device)
        )


FRAMEWORK = Torch()
