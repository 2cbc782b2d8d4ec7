"""JAX: a custom gradient, round a custom `vmap`, round a callback that launches on XLA's own buffers and stream."""

import contextlib
import functools
import itertools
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
from ..memo import Bounded
from ..planning.spec import Spec
from ..taping.calls import Call, arrays_in
from ..taping.derivatives import NoGradient, is_inexact
from ..taping.frozen import Frozen, Outline
from ..taping.program import Library
from .bundle import Bundle, Gradients, assembled, members, vmapped

_held = jax.dtypes.canonicalize_dtype  # 64-bit types become 32-bit ones, unless they are enabled
LIBRARY = Library(
    total=lambda x, axes, dtype: x.sum(axes, _held(dtype), keepdims=True),
    converted=lambda x, dtype: x.astype(_held(dtype)),
    interleaved=lambda *args: jax.lax.collapse(jnp.stack(args[:-1], args[-1] + 1), args[-1], args[-1] + 2),
    broadcast=jnp.broadcast_to,
    zeros_like=jnp.zeros_like,
    conjugates=False,
)
_operations = Bounded[Callable[..., Any]](1024)


def call(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any], out: Any, stream: Any) -> Any:
    return _run([(Call(a, b, operands, fields), out)], None, stream)[0]


def call_group(group: Group, stream: Any) -> list[Any]:
    return _run(list(members(group)), group, stream)


def _run(calls: Sequence[tuple[Call, Any]], group: Group | None, stream: Any) -> list[Any]:
    if any(out is not None for _, out in calls):
        raise TypeError("with JAX's arrays nothing is written in place, so there is no out; an epilogue can add to acc")
    if stream is not None:
        raise TypeError("with JAX's arrays XLA chooses the stream")
    bundle, leaves = Bundle.of([_narrowed(call) for call, _ in calls], group)
    leaves = [jnp.asarray(x) if isinstance(x, np.ndarray) and x.ndim else x for x in leaves]
    frozen = bundle.frozen(bundle.outlines(leaves, _outline))
    scalars = tuple(None if isinstance(x, jax.Array) else np.asarray(x).item() for x in leaves)
    key = *(x.identity for x in frozen), bundle.batching, repr(scalars)
    if (operation := _operations.get(key)) is None:
        taped = attrs.evolve(bundle, calls=[x.call for x in frozen])
        operation = _operations[key] = _Operation(taped, frozen, scalars).compiled()
    return assembled(frozen, operation(*(x for x in leaves if isinstance(x, jax.Array))))


def _outline(x: Any) -> Outline | None:
    return Outline(dtypes.supported(x.dtype, "an array"), tuple(x.shape)) if isinstance(x, jax.Array) else None


@attrs.frozen(eq=False)
class _Operation:
    """Its functions take and give flat lists of arrays. Scalars are compiled in."""

    bundle: Bundle
    frozen: list[Frozen]
    scalars: tuple[Any, ...]  # by leaf; None for an array

    def compiled(self) -> Callable[..., Any]:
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

    @property
    def _outlines(self) -> list[Outline]:
        return [outline for x in self.frozen for outline in x.outlines]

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

    def _gradients(self, wanted: Sequence[bool]) -> Gradients:
        return self.bundle.gradients(self._outlines, wanted, LIBRARY, saves=True)

    @functools.cached_property
    def _all_gradients(self) -> Gradients:
        """JAX keeps one form of what is saved, whichever gradients are asked for. XLA drops those that are not."""
        floats = [x is None and is_inexact(y.dtype) for x, y in zip(self.scalars, self._outlines, strict=True)]
        with contextlib.suppress(NoGradient):
            return self._gradients(floats)
        for at in itertools.compress(range(len(floats)), floats):
            try:
                self._gradients([other == at for other in range(len(floats))])
            except NoGradient:
                floats[at] = False
        return self._gradients(floats)

    def _forward(self, *primals: Any) -> tuple[list[Any], Any]:
        asked = [x.perturbed and jnp.issubdtype(x.value.dtype, jnp.inexact) for x in primals]
        self._gradients(self._leaves(asked, [False] * len(self.scalars)))  # it raises for any that has none
        leaves, gradients = self._leaves([x.value for x in primals]), self._all_gradients
        results, saved = gradients.forward(leaves)
        return results, ([leaves[at] for at in gradients.kept if self.scalars[at] is None], saved)

    def _backward(self, residuals: Any, seeds: Sequence[Any]) -> tuple[Any, ...]:
        arrays, gradients = iter(residuals[0]), self._all_gradients
        kept = [next(arrays) if self.scalars[at] is None else self.scalars[at] for at in gradients.kept]
        seeds = [
            jnp.zeros(result.shape, result.dtype) if isinstance(x, SymbolicZero) else x
            for x, result in zip(seeds, self._results, strict=True)
        ]
        found = gradients.backward(kept, residuals[1], seeds)
        return tuple(x for x, scalar in zip(found, self.scalars, strict=True) if scalar is None)


def _narrowed(call: Call) -> Call:
    """With the types that JAX will hold its results in."""
    wanted = Spec(out_dtype=call.fields.get("out_dtype")).out_dtype
    return call if wanted is None else call.having(out_dtype=jax.tree.map(_held, wanted))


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
