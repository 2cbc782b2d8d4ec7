"""Tapes: a user's function as the list of NumPy operations that it made, on whole arrays.

A tape has no sizes but those that the function asked for, and it counts axes from the end. So it holds for other sizes,
and for arrays with more axes in front.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from ..calling.fingerprint import Immutable
from ..component import Operand
from ..lang import Long
from ..lang.reductions import FUNCTIONS
from ..lang.symbol import Symbol
from ..planning.ragged import per_group
from ..transforms import Transform


class Step(NamedTuple):
    """`op` is "input", an elementwise function of the IR, or one of `OPERATIONS`, which gets `static` after `args`."""

    op: str
    args: tuple[int, ...] = ()
    static: tuple[Any, ...] = ()

    @property
    def values(self) -> tuple[int, ...]:
        """Those of `args` whose elements it uses, and not just their shape."""
        return self.args[self.op in _SHAPED_BY_FIRST :]


class Part(NamedTuple):
    """Of an axis of this extent, an index or a range."""

    picked: int | range
    extent: int


Key = tuple[Part | str | None, ...]  # for the last axes: a part, WHOLE, or None for a new one
WHOLE = ":"


def numpy_key(key: Key) -> tuple[Any, ...]:
    def item(x: Part | str | None) -> Any:
        if not isinstance(x, Part):
            return x and slice(None)
        run = x.picked
        return run if isinstance(run, int) else slice(run.start, None if run.stop < 0 else run.stop, run.step)

    return ..., *map(item, key)


def has_axis(item: Part | str | None) -> bool:
    """Whether it leaves one in what is picked."""
    return not isinstance(item, Part) or isinstance(item.picked, range)


def _placed(x: Symbol, key: Key) -> Any:
    """The zeros that have `x` where `key` picks it."""
    key, extents = (WHOLE,) * (x.ndim - sum(map(has_axis, key))) + key, iter(x.extents)
    owns = [next(extents) if has_axis(item) else 1 for item in key]
    shape = [item.extent if isinstance(item, Part) else own for item, own in zip(key, owns, strict=True) if item]
    coordinates, index, hits = iter(x.graph.indices(shape)), list[Any](), list[Any]()
    for item in key:
        if not isinstance(item, Part):
            index.append(next(coordinates) if item else x.constant(0))
        elif isinstance(run := item.picked, int):
            hits.append(next(coordinates) == run)
        else:
            offset = next(coordinates) - Long(run.start)
            index.append(offset if run.step == 1 else offset // run.step)
            hits += [offset % run.step == 0] * (run.step != 1)
    found: Any = x[tuple(index)] if index else x
    for hit in hits:
        found = np.where(hit, found, 0)
    return found.broadcast_to(shape)


def _reduced(x: Symbol, name: str, axes: Any, keepdims: bool, dtype: Any) -> Any:
    return FUNCTIONS[name](x, axes, keepdims=keepdims, **({} if dtype is None else {"dtype": dtype}))


OPERATIONS: dict[str, Callable[..., Any]] = {
    "astype": Symbol.astype,
    "converted": Symbol.converted,
    "conjugate": Symbol.conjugate,
    "part": getattr,
    "paired": lambda x, y, dtype: x.graph.paired(dtype, x, y),
    "digit": lambda x, digit: x.graph.digit(x, digit),
    "times": lambda x, y, either: np.where((x == 0) | (y == 0) if either else x == 0, 0, x * y),  # 0 * inf is 0
    "like": lambda like, x: x.broadcast_to(np.broadcast_shapes(like.extents, x.extents)),
    "stretched": lambda x, shape: x.broadcast_to(np.broadcast_shapes(shape, x.extents)),
    "coordinate": lambda like, axis: like.indices()[axis],
    "extent": lambda like, axis: like.graph.symbol(Long(like.extents[axis])),
    "picked": lambda x, key: x[numpy_key(key)],
    "placed": _placed,
    "gathered": lambda x, *index: x[index],
    "transposed": lambda x, order: x.transpose(*range(x.ndim - len(order)), *order),
    "reduced": _reduced,
    "per_group": per_group,
}
_SHAPED_BY_FIRST = ("like", "coordinate", "extent")


def performed(step: Step, args: Sequence[Symbol]) -> Symbol:
    if step.op in OPERATIONS:
        result: Symbol = OPERATIONS[step.op](*args, *step.static)
        return result
    return args[0].apply(step.op, *args)


@attrs.frozen(cache_hash=True, repr=False)
class Tape(Immutable):
    """It is called as the function was, with any arrays that were in the function's fields after the others."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    several: bool = True

    def __call__(self, *inputs: Any) -> Any:
        values: list[Any] = []
        for step in self.steps:
            args = [values[at] for at in step.args]
            if step.op == "input":
                values.append(inputs[step.static[0]])
            elif step.op == "constant":
                values.append(inputs[0].constant(step.static[0]))
            else:  # it may be on its way to another tape
                values.append(performed(step, args) if isinstance(args[0], Symbol) else args[0].graph.add(step, args))
        return tuple(values[at] for at in self.outputs) if self.several else values[self.outputs[0]]


@attrs.frozen
class TapedTransform(Transform):
    tape: Callable[..., Any]
    arrays: Operand
    block: int | None
    axis: int

    def __call__(self, x: Any) -> Any:
        return self.tape(*(x if self.block else [x]), *self.arrays)


def upstream(
    steps: Sequence[Step], roots: Iterable[int], known: Iterable[int] = (), *, by_value: bool = False
) -> list[int]:
    """The steps that `roots` depend on, themselves included, in order. It does not look behind the `known`."""
    live, stops = set(roots), set(known)
    for number in range(max(live, default=-1), -1, -1):
        if number in live and number not in stops:
            live.update(steps[number].values if by_value else steps[number].args)
    return sorted(live)


def downstream(steps: Sequence[Step], sources: Iterable[int]) -> set[int]:
    """The steps whose values depend on those of `sources`, themselves included."""
    found = set(sources)
    for number, step in enumerate(steps):
        if not found.isdisjoint(step.values):
            found.add(number)
    return found
