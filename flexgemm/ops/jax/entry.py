"""A call with JAX's arrays finds its operation. A warm one does so by its key, and takes its arrays from its words."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import jax
import jax.numpy as jnp
import numpy as np

from ...calling.arguments import Arguments
from ...calling.groups.group import Group, Reading
from ...calling.keys import words_of
from ...component import Role
from ...lang import dtypes
from ...memo import Bounded
from ...planning.spec import Spec
from ...taping.calls import Call
from ...taping.frozen import Outline
from ..bundle import Bundle, members
from .operation import Operation, held

_operations = Bounded[Operation](1024)


def call(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any], out: Any, stream: Any) -> Any:
    return _run([(Call(a, b, operands, fields), out)], None, stream)[0]


def call_group(group: Group, stream: Any) -> list[Any]:
    return _run(list(members(group)), group, stream)


def shortcut(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any]) -> Callable[..., Any] | None:
    """For later calls with this one's key, a function of their words and what gives their arguments."""
    words = Arguments.of(a, b, operands, fields, None).words()
    warm = _Warm.of([Call(a, b, operands, fields)], words, range(len(words)))
    return None if warm is None else (lambda words, given: warm.run(words, lambda: _found([Call(*given())], None))[0])


def group_shortcut(group: Group, reading: Reading) -> Callable[..., Any] | None:
    """Likewise, a function of a group's words and the group."""
    places: Iterator[int] = itertools.count(reading.shared_words)
    columns = [[[next(places) for _ in words_of(x)] for x in column] for column in group.columns]
    order = [at for own in zip(*columns, strict=True) for at in itertools.chain(*own, range(reading.shared_words))]
    warm = _Warm.of(_calls(group), reading.words, order)
    return None if warm is None else (lambda words, group: warm.run(words, lambda: _found(_calls(group), group)))


def _calls(group: Group) -> list[Call]:
    return [call for call, _ in members(group)]


@attrs.frozen
class _Warm:
    """The operations of the calls with one key, which leaves out scalars' values and whether types have 64 bits."""

    arrays: list[int]  # among the words, in the order of the operation's arguments
    scalars: list[int]
    operations: Bounded[Operation] = attrs.field(factory=lambda: Bounded(64))

    @classmethod
    def of(cls, calls: Sequence[Call], words: Sequence[Any], order: Sequence[int]) -> "_Warm | None":
        """None if any array is not JAX's."""
        if not all(isinstance(x, jax.Array) or np.isscalar(x) for x in Bundle.of(calls)[1]):
            return None
        scalars = [at for at, x in enumerate(words) if not isinstance(x, jax.Array)]
        return cls([at for at in order if isinstance(words[at], jax.Array)], scalars)

    def run(self, words: Sequence[Any], find: Callable[[], tuple[Operation, Any]]) -> list[Any]:
        key = jax.config.jax_enable_x64, *map(words.__getitem__, self.scalars)
        if (operation := self.operations.get(key)) is None:
            operation = self.operations[key] = find()[0]
        return operation.assembled(operation.compiled(*map(words.__getitem__, self.arrays)))


def _run(calls: Sequence[tuple[Call, Any]], group: Group | None, stream: Any) -> list[Any]:
    if any(out is not None for _, out in calls):
        raise TypeError("with JAX's arrays nothing is written in place, so there is no out; an epilogue can add to acc")
    if stream is not None:
        raise TypeError("with JAX's arrays XLA chooses the stream")
    operation, arrays = _found([call for call, _ in calls], group)
    return operation.assembled(operation.compiled(*arrays))


def _found(calls: Sequence[Call], group: Group | None) -> tuple[Operation, list[Any]]:
    """And its arguments."""
    bundle, leaves = Bundle.of([_narrowed(x.map(_as_array)) for x in calls], group)
    leaves = [jnp.asarray(x) if isinstance(x, np.ndarray) and x.ndim else x for x in leaves]
    frozen = bundle.frozen(bundle.outlines(leaves, _outline))
    scalars = tuple(None if isinstance(x, jax.Array) else np.asarray(x).item() for x in leaves)
    key = *(x.identity for x in frozen), bundle.batching, repr(scalars)
    if (operation := _operations.get(key)) is None:
        operation = _operations[key] = Operation(attrs.evolve(bundle, calls=[x.call for x in frozen]), frozen, scalars)
    return operation, [x for x in leaves if isinstance(x, jax.Array)]


def _as_array(x: Any, role: Role, name: str) -> Any:
    """A factor with no axes is in memory, as any other is."""
    return jnp.asarray(np.asarray(x)) if role is Role.ARRAY and Outline.of_scalar(x) else x


def _outline(x: Any) -> Outline | None:
    return Outline(dtypes.supported(x.dtype, "an array"), tuple(x.shape)) if isinstance(x, jax.Array) else None


def _narrowed(call: Call) -> Call:
    """With the types that JAX will hold its results in."""
    wanted = Spec(out_dtype=call.fields.get("out_dtype")).out_dtype
    return call if wanted is None else call.having(out_dtype=jax.tree.map(held, wanted))
