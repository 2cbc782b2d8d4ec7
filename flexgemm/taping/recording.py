"""One of the user's functions, made to record itself while a call is posed."""

from collections.abc import Callable
from typing import Any

import attrs

from ..component import Role, map_arguments
from ..layouts import Layout
from ..planning.ragged import PerGroup, per_group
from ..planning.tracing import returned
from .calls import Hole
from .recorder import Recorder
from .tape import Tape, TapedTransform


@attrs.frozen
class _Whole:
    """A layout, hidden from `map_arguments`."""

    layout: Layout


@attrs.define(eq=False)
class Recording:
    function: Any  # in it and in `operands`, a hole stands for one of `items`
    operands: tuple[Any, ...]
    items: list[Any]  # the call's own holes, and its layouts, that were in those
    then: Callable[["Recording"], None]
    recorder: Recorder = attrs.field(init=False)
    results: list[int] = attrs.field(init=False)
    several: bool = attrs.field(init=False)
    count: int = attrs.field(init=False)  # of the steps that the function itself made

    @classmethod
    def of(cls, function: Any, operands: tuple[Any, ...], then: Callable[["Recording"], None]) -> "Recording":
        items: list[Any] = []

        def hidden(old: Any, new: Any, role: Role) -> Any:
            is_array = role is not Role.STATIC and isinstance(old, Layout) and type(old) is not PerGroup
            return _Whole(old) if is_array else new

        def taken(x: Any, role: Role, name: str) -> Hole:
            items.append(x.layout if type(x) is _Whole else x)
            return Hole(len(items) - 1)

        def hoisted(x: Any, role: Role) -> Any:
            return map_arguments(taken, map_arguments(lambda y, role, name: y, x, role, "", hidden), role, "")

        return cls(hoisted(function, Role.STATIC), hoisted(operands, Role.OPERAND), items, then)

    @property
    def block(self) -> int | None:
        return getattr(self.function, "block", None)

    @property
    def firsts(self) -> int:
        """The inputs that come before `items`: one, or a block's."""
        return self.block or 1

    @property
    def tape(self) -> Tape:
        return self.recorder.tape(self.results, several=self.several)

    def as_transform(self, tape: Callable[..., Any]) -> TapedTransform:
        return TapedTransform(tape, tuple(self.items), self.block, getattr(self.function, "axis", -1))

    def record(self, *inputs: Any) -> Any:
        """It takes and gives symbols, as its tape will."""
        recorder = self.recorder = Recorder(inputs)
        given = [x.copy() for x in recorder.inputs]

        def grouped(old: Any, new: Any, role: Role) -> Any:
            return per_group(new.values) if type(new) is PerGroup else new

        def filled(x: Any, role: Role) -> Any:
            return map_arguments(lambda hole, role, name: given[self.firsts + hole.number], x, role, "", grouped)

        first = tuple(given[: self.block]) if self.block else given[0]
        result = filled(self.function, Role.STATIC)(first, *filled(self.operands, Role.OPERAND))
        self.several = isinstance(result, tuple) or bool(self.block)
        values = list(result) if self.several else [result]
        symbols = [returned(inputs[0].graph, getattr(x, "symbol", x), "the function") for x in values]
        self.results, self.count = [recorder.value(x).number for x in values], len(recorder.steps)
        self.then(self)
        return tuple(symbols) if self.several else symbols[0]
