"""JAX: a custom gradient, round a custom `vmap`, round a callback that launches on XLA's own buffers and stream."""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from ..backends.cuda import driver
from ..backends.cuda.gpu import gpu
from ..calling.groups.group import Group
from ..interop import ArrayInfo
from ..interop.mirror import Mirror, on_stream
from ..lang import dtypes
from ..lang.dtypes import NARROW_FLOATS
from ..lang.tensor import row_major
from ..taping.calls import Call, arrays_in
from ..taping.frozen import Frozen, Outline
from ..taping.program import Library
from .bundle import Bundle, Gradients, assembled, members, vmapped

MAX_OPERATIONS = 1024
_held = jax.dtypes.canonicalize_dtype  # 64-bit types become 32-bit ones, unless they are enabled
LIBRARY = Library(
    total=lambda x, axes, dtype: x.sum(axes, _held(dtype), keepdims=True),
    converted=lambda x, dtype: x.astype(_held(dtype)),
    interleaved=lambda *args: jax.lax.collapse(jnp.stack(args[:-1], args[-1] + 1), args[-1], args[-1] + 2),
    broadcast=jnp.broadcast_to,
    zeros_like=jnp.zeros_like,
    conjugates=False,
)
_operations: dict[Any, Callable[..., Any]] = {}


def call(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any], out: Any, stream: Any) -> Any:
    return _run([(Call(a, b, operands, fields), out)], None, stream)[0]


def call_group(group: Group, stream: Any) -> list[Any]:
    return _run(list(members(group)), group, stream)


def _run(calls: Sequence[tuple[Call, Any]], group: Group | None, stream: Any) -> list[Any]:
    if any(out is not None for _, out in calls):
        raise TypeError("with JAX's arrays nothing is written in place, so there is no out; an epilogue can add to acc")
    if stream is not None:
        raise TypeError("with JAX's arrays XLA chooses the stream")
    bundle, leaves = Bundle.of([call for call, _ in calls], group)
    leaves = [jnp.asarray(x) if isinstance(x, np.ndarray) and x.ndim else x for x in leaves]
    frozen = bundle.frozen(bundle.outlines(leaves, _outline))
    scalars = tuple(None if isinstance(x, jax.Array) else np.asarray(x).item() for x in leaves)
    if (key := (*(x.identity for x in frozen), bundle.batching, repr(scalars))) not in _operations:
        if len(_operations) >= MAX_OPERATIONS:
            _operations.clear()
        _operations[key] = _Operation(attrs.evolve(bundle, calls=[x.call for x in frozen]), frozen, scalars).compiled()
    return assembled(frozen, _operations[key](*(x for x in leaves if isinstance(x, jax.Array))))


def _outline(x: Any) -> Outline | None:
    return Outline(dtypes.supported(x.dtype, "an array"), tuple(x.shape)) if isinstance(x, jax.Array) else None


@attrs.frozen(eq=False)
class _Operation:
    """Its functions take and give flat lists of arrays. Scalars are compiled in."""

    bundle: Bundle
    frozen: list[Frozen]
    scalars: tuple[Any, ...]  # by leaf; None for an array

    def compiled(self) -> Callable[..., Any]:
        for frozen in self.frozen:
            for dtype in np.atleast_1d(np.array(frozen.spec.out_dtype, object)):
                if dtype is not None and _held(dtype) != dtype:
                    raise TypeError(f"out_dtype is {dtype}, which JAX has only with jax_enable_x64")
        launched = jax.custom_batching.custom_vmap(self._launched)
        launched.def_vmap(self._vmapped)
        differentiable = jax.custom_vjp(lambda *arrays: launched(*arrays))
        differentiable.defvjp(self._forward, self._backward, symbolic_zeros=True)
        compiled: Callable[..., Any] = jax.jit(differentiable)
        return compiled

    def _leaves(self, items: Sequence[Any], others: Sequence[Any] | None = None) -> list[Any]:
        rest = iter(items)
        return [next(rest) if x is None else y for x, y in zip(self.scalars, others or self.scalars, strict=True)]

    @property
    def _results(self) -> list[Any]:
        return [jax.ShapeDtypeStruct(y.shape, _held(y.dtype)) for x in self.frozen for y in x.results]

    def _launched(self, *arrays: Any) -> list[Any]:
        """Narrow floats cross as integers, since a buffer cannot describe them all."""
        types, results = [x.dtype for x in arrays], self._results
        carried = [jax.ShapeDtypeStruct(x.shape, _carrier(x.dtype)) for x in results]
        callback = buffer_callback(functools.partial(self._launch, types, [x.dtype for x in results]), carried)
        found = callback(*(x.view(_carrier(x.dtype)) for x in arrays))
        return [x.view(result.dtype) for x, result in zip(found, results, strict=True)]

    def _launch(self, types: Sequence[Any], out_types: Sequence[Any], context: Any, outs: Any, *buffers: Any) -> None:
        stream = _stream(context)
        view = _on_host if stream is None else _on_gpu
        with on_stream(stream or 0):
            leaves = self._leaves(list(map(view, buffers, types)))
            self.bundle.made(leaves, assembled(self.frozen, list(map(view, outs, out_types))))

    def _vmapped(self, size: int, mapped: Sequence[bool], *arrays: Any) -> tuple[list[Any], list[bool]]:
        def item(at: Any) -> list[Any]:
            own = [x[at] if moves else x for x, moves in zip(arrays, mapped, strict=True)]
            return arrays_in(tuple(self.bundle.made(self._leaves(own))))

        leaves, moves = self._leaves(arrays), self._leaves(mapped, [False] * len(self.scalars))
        found = vmapped(self.bundle, self.frozen, leaves, moves, size, LIBRARY) or jax.lax.map(item, jnp.arange(size))
        return found, [True] * len(found)

    def _forward(self, *primals: Any) -> tuple[list[Any], Any]:
        leaves = self._leaves([x.value for x in primals])
        wanted = self._leaves(
            [x.perturbed and jnp.issubdtype(x.value.dtype, jnp.inexact) for x in primals], [False] * len(leaves)
        )
        gradients = self.bundle.gradients(self.bundle.outlines(leaves, _outline), wanted, LIBRARY, saves=True)
        results, saved = gradients.forward(leaves)
        kept = [leaves[at] for at in gradients.kept]
        static = _Static(gradients, [None if isinstance(x, jax.Array) else x for x in kept])
        return results, (static, [x if isinstance(x, jax.Array) else None for x in kept], saved)

    def _backward(self, residuals: Any, seeds: Sequence[Any]) -> tuple[Any, ...]:
        static, arrays, saved = residuals
        kept = [scalar if x is None else x for x, scalar in zip(arrays, static.scalars, strict=True)]
        zeros = (jnp.zeros(x.shape, x.dtype) for x in self._results)
        seeds = [zero if isinstance(x, SymbolicZero) else x for x, zero in zip(seeds, zeros, strict=True)]
        found = static.gradients.backward(kept, saved, seeds)
        return tuple(x for x, scalar in zip(found, self.scalars, strict=True) if scalar is None)


@jax.tree_util.register_static
@attrs.frozen(eq=False)
class _Static:
    gradients: Gradients
    scalars: list[Any]


def _carrier(dtype: Any) -> Any:
    return dtypes.unsigned(dtype.itemsize) if dtype in NARROW_FLOATS else dtype


def _stream(context: Any) -> int | None:
    """None on a CPU."""
    try:
        return int(context.stream)
    except RuntimeError:
        return None


def _on_host(buffer: Any, dtype: Any) -> Any:
    return np.asarray(buffer).view(dtype)


def _on_gpu(buffer: Any, dtype: Any) -> Mirror:
    pointer, shape = buffer.__cuda_array_interface__["data"][0], tuple(buffer.shape)
    device = gpu(driver.current_ordinal())  # XLA has made it current
    return Mirror(device, ArrayInfo(dtype, shape, row_major(shape)), SimpleNamespace(pointer=pointer))
