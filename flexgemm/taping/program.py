"""Programs: calls, and the sums and views that a framework takes between them. A hole stands for each array."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from ..lang.dtypes import DType
from .calls import Call, Hole, made


class Library(NamedTuple):
    """What programs need of a framework."""

    total: Callable[[Any, tuple[int, ...], DType], Any]  # along these axes, which are kept
    converted: Callable[[Any, DType], Any]
    interleaved: Callable[..., Any]  # of arrays, and then an axis
    zeros_like: Callable[[Any], Any]
    broadcast: Callable[[Any, tuple[int, ...]], Any]
    conjugates: bool  # its gradients of complex numbers
    picked: Callable[[Any, Any], Any] = lambda x, key: x[key]
    flipped: Callable[[Any], Any] = lambda x: x.mT
    conjugate: Callable[[Any], Any] = lambda x: x.conj()


class _Round(NamedTuple):
    steps: list[tuple[Callable[..., Any], tuple[int, ...], tuple[Any, ...]]]
    call: Callable[[Sequence[Any]], Call] | None  # it comes after them
    results: int = 0  # of the call


@attrs.define(eq=False)
class Program:
    """Its values are numbered: first its inputs, and then each result in turn."""

    library: Library
    count: int
    reads: set[int] = attrs.Factory(set)
    rounds: list[_Round] = attrs.Factory(lambda: [_Round([], None)])

    def _new(self) -> Hole:
        self.count += 1
        return Hole(self.count - 1)

    def step(self, function: Callable[..., Any], *arrays: Hole, static: tuple[Any, ...] = ()) -> Hole:
        self.rounds[-1].steps.append((function, numbers := tuple(x.number for x in arrays), static))
        self.reads.update(numbers)
        return self._new()

    def picked(self, x: Hole, *key: Any) -> Hole:
        return self.step(self.library.picked, x, static=(key,))

    def calls(self, call: Call, results: int) -> list[Hole]:
        self.rounds[-1:] = self.rounds[-1]._replace(call=call.filler(), results=results), _Round([], None)
        self.reads.update(call.holes)
        return [self._new() for _ in range(results)]

    def call(self, call: Call) -> Hole:
        return self.calls(call, 1)[0]


def run(programs: Sequence[Program], values: Sequence[list[Any]]) -> None:
    """Add to each one's values. They go side by side, so that their calls can be made in groups."""
    for rounds in itertools.zip_longest(*(x.rounds for x in programs), fillvalue=_Round([], None)):
        calls, waiting = [], []
        for (steps, call, _), own in zip(rounds, values, strict=True):
            for function, numbers, static in steps:
                own.append(function(*map(own.__getitem__, numbers), *static))
            if call is not None:
                calls.append(call(own))
                waiting.append(own)
        for own, result in zip(waiting, made(calls), strict=True):
            own += result if type(result) is tuple else (result,)
