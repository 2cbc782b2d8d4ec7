"""Calls as data. With a hole in place of each array and scalar, one stands for all calls like it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import attrs

from ..calling.dispatch import call
from ..calling.fingerprint import Immutable
from ..calling.groups.dispatch import call_group
from ..calling.groups.group import Group
from ..component import Component, Role, map_arguments
from ..layouts import Zero
from ..planning.forms import Form
from .tape import Tape, TapedTransform

_NOTHING = Zero(1, 1)


@attrs.frozen(cache_hash=True)
class Hole(Immutable):
    number: int


class Call(NamedTuple):
    a: Any
    b: Any
    operands: tuple[Any, ...]
    fields: dict[str, Any]

    @classmethod
    def without_product(cls, function: Callable[..., Any], arrays: Iterable[Any], dtypes: Any) -> "Call":
        """It evaluates an epilogue that does not use `acc`."""
        return cls(_NOTHING, _NOTHING, tuple(arrays), {"epilogue": function, "out_dtype": dtypes})

    def map(self, function: Callable[[Any, Role, str], Any]) -> "Call":
        return Call(
            map_arguments(function, self.a, Role.ARRAY, "a"),
            map_arguments(function, self.b, Role.ARRAY, "b"),
            map_arguments(function, self.operands, Role.OPERAND, "operands"),
            {name: map_arguments(function, x, Role.STATIC, name) for name, x in self.fields.items()},
        )

    def emptied(self, leaf: Callable[[Any, Role, str], Any]) -> tuple["Call", list[Any]]:
        """With holes, and what `leaf` makes of what was in them. A layout's sizes stay."""
        leaves: list[Any] = []

        def hole(x: Any, role: Role, name: str) -> Any:
            if role is Role.SIZE and not isinstance(x, float):  # a call's key does not have a float's value
                return int(x) if hasattr(x, "__index__") else x
            leaves.append(leaf(x, role, name))
            return Hole(len(leaves) - 1)

        return self.map(hole), leaves

    def filled(self, leaves: Sequence[Any]) -> "Call":
        return self.map(lambda x, role, name: leaves[x.number] if type(x) is Hole else x)

    @property
    def is_flat(self) -> bool:
        """Whether its holes are just a, b and the operands."""
        flat = self.a, self.b, *self.operands
        return all(type(x) is Hole for x in flat) and not Call(None, None, (), self.fields).holes

    def filler(self) -> Callable[[Sequence[Any]], "Call"]:
        """`filled`, made ready for many calls."""
        if self.a is _NOTHING and all(type(x) is Hole for x in self.operands):
            numbers = [x.number for x in self.operands]
            return lambda leaves: Call(self.a, self.b, tuple(map(leaves.__getitem__, numbers)), self.fields)
        if not self.is_flat:
            return self.filled
        a, b, *numbers = (x.number for x in (self.a, self.b, *self.operands))
        return lambda leaves: Call(leaves[a], leaves[b], tuple(map(leaves.__getitem__, numbers)), self.fields)

    @property
    def holes(self) -> dict[int, str]:
        """Their numbers and names."""
        found: dict[int, str] = {}
        self.map(lambda x, role, name: found.setdefault(x.number, name) if type(x) is Hole else None)
        return found

    @property
    def factors(self) -> tuple[Any, Any]:
        return self.a, self.b

    def with_epilogue_of(self, other: "Call") -> "Call":
        return Call(self.a, self.b, other.operands, self.fields | other.fields)

    def having(self, **fields: Any) -> "Call":
        return self._replace(fields=self.fields | fields)


def arrays_in(result: Any) -> list[Any]:
    if type(result) is not tuple and not isinstance(result, Component):
        return [result]
    arrays: list[Any] = []
    map_arguments(lambda x, role, name: arrays.append(x), result, Role.ARRAY, "")
    return arrays


def made(calls: Sequence[Call], outs: Sequence[Any] | None = None, batching: str | None = None) -> list[Any]:
    """Their results. Plain products with the same fields are made as one group."""
    if len(calls) == 1:
        return [call(*calls[0], outs and outs[0], None)]
    results: list[Any] = list(outs or [None] * len(calls))
    alike: dict[Any, list[int]] = {}
    for at, each in enumerate(calls):
        alike.setdefault(_kind(each), []).append(at)
    for places in alike.values():
        if len(places) == 1:
            results[places[0]] = call(*calls[places[0]], results[places[0]], None)
            continue
        lefts, rights, operands, fields = zip(*(calls[at] for at in places), strict=True)
        given = [results[at] for at in places] if outs else None
        group = Group.of(lefts, rights, list(zip(*operands, strict=True)), given, fields[0], batching)
        for at, result in zip(places, call_group(group, None), strict=True):
            results[at] = result
    return results


def _kind(each: Call) -> object:
    if each.a is _NOTHING or type(each.fields.get("form", Form())) is not Form:
        return object()

    def key(x: Any) -> object:
        if isinstance(x, TapedTransform):
            return x.tape, *map(id, x.arrays)
        return x if isinstance(x, Tape | tuple | str) else id(x)

    return len(each.operands), *((name, key(x)) for name, x in each.fields.items())
