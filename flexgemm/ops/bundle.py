"""What the frameworks' operations share: one call or a group of them, as holes and a flat list of what fills them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import attrs
import numpy as np

from ..calling.groups.group import Group
from ..calling.groups.sorting import blaming
from ..component import Role
from ..taping import program
from ..taping.batching import batched
from ..taping.calls import Call, arrays_in, made
from ..taping.frozen import Frozen, Outline, remembered
from ..taping.gradient import Gradient
from ..taping.program import Library


@attrs.frozen(eq=False)
class Bundle:
    calls: Sequence[Call]
    counts: Sequence[int]  # of each one's leaves
    batching: str | None
    is_group: bool

    @classmethod
    def of(cls, calls: Sequence[Call], group: Group | None = None) -> tuple["Bundle", list[Any]]:
        """And its leaves. Lists, and scalars that stand for arrays, become NumPy's."""

        def leaf(x: Any, role: Role, name: str) -> Any:
            return np.asarray(x) if type(x) is list or (role is Role.ARRAY and np.isscalar(x)) else x

        emptied = [call.emptied(leaf) for call in calls]
        batching = None if group is None else group.batching
        bundle = cls([x for x, _ in emptied], [len(x) for _, x in emptied], batching, group is not None)
        return bundle, [leaf for _, leaves in emptied for leaf in leaves]

    def each(self, items: Sequence[Any]) -> list[Sequence[Any]]:
        return cut(items, self.counts)

    def _analysed(self, make: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        found = []
        for at, row in enumerate(zip(self.calls, *columns, strict=True)):
            with blaming(at) if self.is_group else contextlib.nullcontext():
                found.append(remembered(make, *row))
        return found

    def frozen(self, outlines: Sequence[Outline]) -> list[Frozen]:
        return self._analysed(Frozen.of, self.each(tuple(outlines)))

    def gradients(
        self, outlines: Sequence[Outline], wanted: Sequence[bool], library: Library, *, saves: bool
    ) -> "Gradients":
        holes = [frozenset(itertools.compress(itertools.count(), x)) for x in self.each(wanted)]
        shared = ([x] * len(holes) for x in (library, saves))
        return Gradients(self, self._analysed(Gradient.of, self.each(tuple(outlines)), holes, *shared))

    def made(self, leaves: Sequence[Any], outs: Sequence[Any] | None = None) -> list[Any]:
        return made(list(map(Call.filled, self.calls, self.each(leaves))), outs, self.batching)

    def outlines(self, leaves: Sequence[Any], outline: Callable[[Any], Outline | None]) -> list[Outline]:
        """`outline` gives None for what is not an array."""
        found = [outline(x) or Outline.of_scalar(x) for x in leaves]
        if None in found:
            name, x = self.names[at := found.index(None)], leaves[at]
            raise TypeError(f"{name} must be a scalar, or an array of the same framework as the rest, not {x!r:.60}")
        return [x for x in found if x]

    @property
    def names(self) -> list[str]:
        return [name for call in self.calls for name in call.holes.values()]


@attrs.frozen(eq=False)
class Gradients:
    """A bundle's forward and backward passes, on flat lists."""

    bundle: Bundle
    each: Sequence[Gradient]

    @functools.cached_property
    def frozen(self) -> list[Frozen]:
        return [x.frozen for x in self.each]

    @functools.cached_property
    def result_count(self) -> int:
        return sum(len(x.results) for x in self.frozen)

    @functools.cached_property
    def kept(self) -> list[int]:
        """The leaves that `backward` needs."""
        starts = itertools.accumulate(self.bundle.counts, initial=0)
        return [start + at for x, start in zip(self.each, starts, strict=False) for at in x.kept]

    @property
    def unsaved(self) -> "Gradients":
        """It takes the same `kept` leaves, and nothing saved. Its backward pass can be differentiated again."""
        return Gradients(self.bundle, [x.unsaved for x in self.each])

    def forward(self, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The results' arrays, and those that are saved."""
        calls = [x.forward(own) for x, own in zip(self.each, self.bundle.each(leaves), strict=True)]
        results, saved = list[Any](), list[Any]()
        for frozen, own in zip(self.frozen, map(arrays_in, made(calls, None, self.bundle.batching)), strict=True):
            results += own[: len(frozen.results)]
            saved += own[len(frozen.results) :]
        return results, saved

    def backward(self, kept: Iterable[Any], saved: Iterable[Any], seeds: Iterable[Any]) -> list[Any]:
        """For each leaf, its gradient or None."""
        kept, saved, seeds, values = iter(kept), iter(saved), iter(seeds), []
        for x in self.each:
            own = [next(kept) if at in x.kept else None for at in range(len(x.found))]
            values.append([*own, *islice(saved, x.saved_count), *islice(seeds, len(x.frozen.results))])
        program.run([x.backward for x in self.each], values)
        return [None if at is None else own[at] for x, own in zip(self.each, values, strict=True) for at in x.found]


def cut(items: Sequence[Any], counts: Sequence[int]) -> list[Sequence[Any]]:
    if len(counts) == 1:
        return [items[: counts[0]]]
    return [items[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def assembled(frozen: Sequence[Frozen], arrays: Sequence[Any]) -> list[Any]:
    """What each call returns."""
    return [x.assembled(own) for x, own in zip(frozen, cut(arrays, [len(x.results) for x in frozen]), strict=True)]


def vmapped(
    bundle: Bundle, frozen: Sequence[Frozen], leaves: Sequence[Any], mapped: Sequence[bool], size: int, library: Library
) -> list[Any] | None:
    """The results' arrays for a batch, which the `mapped` leaves have as a first axis. None if it takes a loop."""
    rows = zip(frozen, bundle.each(leaves), bundle.each(mapped), strict=True)
    calls = [batched(x, own, moves, size, library) for x, own, moves in rows]
    if any(call is None for call in calls):
        return None
    arrays = arrays_in(tuple(made([call for call in calls if call])))
    shapes = ((size, *(y.shape or ())) for x in frozen for y in x.results)
    return list(map(library.broadcast, arrays, shapes))


def members(group: Group) -> Iterator[tuple[Call, Any]]:
    """Each product's call and `out`."""
    for a, b, operands, fields, out in map(group.product, range(len(group))):
        yield Call(a, b, operands, fields), out
