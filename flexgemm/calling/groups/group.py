"""The arguments of a `grouped_matmul`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs

from ...planning.grouping.engines import BATCHINGS
from ..arguments import Arguments
from ..fingerprint import Volatile
from ..keys import READERS, read_static

_LISTS = list, tuple


class Reading(NamedTuple):
    words: list[Any]  # the fields', and then each column's
    shared_words: int
    shared: Any  # the fields' key, or None if anything has none
    keys: tuple[tuple[Any, ...], ...]  # by column and product


@attrs.define(eq=False)
class Group:
    """A call's arguments: lefts, rights, each operand and any outs, as columns with an item for each product."""

    columns: list[Sequence[Any]]
    has_out: bool
    fields: dict[str, Any]
    batching: str | None

    @classmethod
    def of(
        cls, lefts: Any, rights: Any, operands: Sequence[Any], out: Any, fields: dict[str, Any], batching: Any
    ) -> "Group":
        if batching is not None and batching not in BATCHINGS:
            raise ValueError(f"batching is {batching!r:.60}; it must be None or one of {', '.join(BATCHINGS)}")
        columns = [_column(lefts, "lefts", lefts), _column(rights, "rights", lefts)]
        for at, x in enumerate(operands):
            columns.append(_column(x, f"operands[{at}]", lefts) if isinstance(x, _LISTS) else [x] * len(lefts))
        if out is not None:
            columns.append(_column(out, "out", lefts))
            if type(None) in (kinds := list(map(type, out))):
                raise TypeError(f"out[{kinds.index(type(None))}] is None, but out must have a place for every product")
        return cls(columns, out is not None, fields, batching)

    def __len__(self) -> int:
        return len(self.columns[0])

    def product(self, at: int) -> tuple[Any, Any, tuple[Any, ...], dict[str, Any], Any]:
        """What `call` takes."""
        a, b, *rest = (column[at] for column in self.columns)
        out = rest.pop() if self.has_out else None
        return a, b, tuple(rest), self.fields, out

    @property
    def arguments(self) -> Arguments:
        """All of them at once, which takes much longer to go through."""
        lefts, rights, *rest = map(tuple, self.columns)
        values = Arguments.of(
            None, None, tuple(rest[: len(rest) - self.has_out]), self.fields, rest[-1] if self.has_out else None
        ).values
        return Arguments(
            {"lefts": lefts, "rights": rights} | {name: x for name, x in values.items() if name not in ("a", "b")}
        )

    @property
    def in_order(self) -> Arguments:
        """`arguments`, in the order of a reading's words."""
        values = self.arguments.values
        return Arguments({name: values[name] for name in self.fields} | values)

    def replaced(self, arguments: Arguments) -> "Group":
        fields = dict(arguments.values)
        lefts, rights, operands, out = map(fields.pop, ("lefts", "rights", "operands", "out"))
        return Group.of(lefts, rights, operands, out, fields, self.batching)

    def read(self) -> Reading:
        words: list[Any] = []
        try:
            shared = tuple([(name, read_static(x, words)) for name, x in self.fields.items()]) if self.fields else ()
            count, keys = len(words), [[READERS[type(x)](x, words) for x in column] for column in self.columns]
        except Volatile:
            words = Arguments.of(None, None, (), self.fields, None).words()
            shared, count, keys = None, len(words), [[read_item(x, words) for x in column] for column in self.columns]
        return Reading(words, count, shared, tuple(map(tuple, keys)))


def _column(x: Any, name: str, lefts: Any) -> Sequence[Any]:
    if not isinstance(x, _LISTS):
        raise TypeError(f"{name} must be a list, with an item for each product, not {type(x).__name__}")
    if len(x) != len(lefts):
        missing = f"{name if len(x) < len(lefts) else 'lefts'}[{min(len(x), len(lefts))}]"
        raise ValueError(f"lefts has {len(lefts)} items, but {name} has {len(x)}: there is no {missing}")
    return x


def read_item(x: Any, words: list[Any]) -> object:
    """Its words, and its key. If it has none, that is equal to no other."""
    words += Arguments.of(None, None, (x,), {}, None).words()
    try:
        return READERS[type(x)](x, [])
    except Volatile:
        return object()
