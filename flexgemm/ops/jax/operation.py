"""A bundle as a jitted function: a custom gradient, round a custom `vmap`, round a custom call."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ...taping.calls import arrays_in
from ...taping.derivatives import NoGradient, is_inexact
from ...taping.frozen import Frozen, Outline
from ...taping.program import Library
from ..bundle import Bundle, Gradients, assembled, vmapped
from .custom_call import custom_call
from .launching import Launching

held = jax.dtypes.canonicalize_dtype  # 64-bit types become 32-bit ones, unless they are enabled
LIBRARY = Library(
    total=lambda x, axes, dtype: x.sum(axes, held(dtype), keepdims=True),
    converted=lambda x, dtype: x.astype(held(dtype)),
    interleaved=lambda *args: jax.lax.collapse(jnp.stack(args[:-1], args[-1] + 1), args[-1], args[-1] + 2),
    broadcast=jnp.broadcast_to,
    zeros_like=jnp.zeros_like,
    conjugates=False,
)


@attrs.frozen(eq=False)
class Operation:
    """Its functions take and give flat lists of arrays. Scalars are compiled in."""

    bundle: Bundle
    frozen: list[Frozen]
    scalars: tuple[Any, ...]  # by leaf; None for an array
    _targets: dict[Any, Launching] = attrs.field(init=False, factory=dict)  # by types, which `jax_enable_x64` changes

    @functools.cached_property
    def compiled(self) -> Callable[..., Any]:
        launched = jax.custom_batching.custom_vmap(self._launched)
        launched.def_vmap(self._vmapped)
        differentiable = jax.custom_vjp(lambda *arrays: launched(*arrays))
        differentiable.defvjp(self._forward, self._backward, symbolic_zeros=True)
        compiled: Callable[..., Any] = jax.jit(differentiable)
        return compiled

    @functools.cached_property
    def assembled(self) -> Callable[[Sequence[Any]], list[Any]]:
        """From the results of `compiled`, what each call returns."""
        whole = functools.partial(assembled, self.frozen)
        return list if whole(marks := [object() for _ in self._results]) == marks else whole

    def _leaves(self, items: Sequence[Any], others: Sequence[Any] | None = None) -> list[Any]:
        rest = iter(items)
        return [next(rest) if x is None else y for x, y in zip(self.scalars, others or self.scalars, strict=True)]

    @property
    def _results(self) -> list[Any]:
        return [jax.ShapeDtypeStruct(y.shape, held(y.dtype)) for x in self.frozen for y in x.results]

    @property
    def _outlines(self) -> list[Outline]:
        return [outline for x in self.frozen for outline in x.outlines]

    def _launched(self, *arrays: Any) -> list[Any]:
        """A target is never freed, so it gets a copy of this with nothing compiled."""
        buffers = [*arrays, *(results := self._results)]
        if (types := tuple(x.dtype for x in buffers)) not in self._targets:
            self._targets[types] = Launching(attrs.evolve(self)._make, buffers)
        return custom_call(self._targets[types], results, arrays)

    def _make(self, buffers: list[Any]) -> None:
        count = self.scalars.count(None)
        self.bundle.made(self._leaves(buffers[:count]), assembled(self.frozen, buffers[count:]))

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
