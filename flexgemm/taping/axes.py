"""Which axes of a call's arrays are one axis, and along which of those its elements are independent.

That says how it can be sharded, and what shape its results have at other sizes.
"""

from collections.abc import Hashable, Iterable, Sequence

import attrs

from .recorder import Recorder
from .tape import Key, Part, has_axis

Label = Hashable  # None for an axis of one element, which may be stretched
Labels = tuple[Label, ...]


@attrs.define
class Axes:
    _same: dict[Label, Label] = attrs.Factory(dict)
    _mixed: set[Label] = attrs.Factory(set)  # elements along it meet each other, or know where they are
    _fixed: set[Label] = attrs.Factory(set)  # and a tape depends on its size

    def __getitem__(self, label: Label) -> Label:
        """The one label that stands for all that are the same axis."""
        while label in self._same:
            label = self._same[label]
        return label

    def joined(self, labels: Iterable[Label]) -> Label:
        first, *others = [*dict.fromkeys(self[x] for x in labels if x is not None)] or [None]
        self._same |= dict.fromkeys(others, first)
        return first

    def mix(self, labels: Iterable[Label]) -> None:
        self._mixed.update(labels)

    def fix(self, labels: Iterable[Label]) -> None:
        self._fixed.update(labels)

    def is_fixed(self, label: Label) -> bool:
        return label is None or self[label] in map(self.__getitem__, self._fixed)

    def is_independent(self, label: Label) -> bool:
        return not self.is_fixed(label) and self[label] not in map(self.__getitem__, self._mixed)

    def new(self, shape: Sequence[int]) -> Labels:
        """For an array whose sizes are just what they are."""
        self.fix(labels := tuple(None if extent == 1 else object() for extent in shape))
        return labels

    def broadcast(self, each: Sequence[Labels]) -> Labels:
        rank = max(map(len, each))
        return tuple(self.joined(x[at] for x in each if len(x) >= -at) for at in range(-rank, 0))

    def follow(self, recorder: Recorder, count: int, inputs: Sequence[Labels], rows: Label = None) -> list[Labels]:
        """The labels of the first `count` steps. `rows` is the axis that a ragged product has its groups along."""
        labels: list[Labels] = []
        for (op, args, static), symbol in zip(recorder.steps[:count], recorder.symbols, strict=False):
            x, *others = [labels[at] for at in args] or [()]
            if op == "input":
                x = inputs[static[0]]
            elif op == "transposed":
                x = (*x[: len(x) - len(static[0])], *(x[at] for at in static[0]))
            elif op in ("coordinate", "extent"):
                self.mix([x[static[0]]])
                x = tuple(y if at == static[0] else None for at, y in enumerate(x, -len(x))) if symbol.ndim else ()
            elif op == "reduced":
                along = range(-len(x), 0) if static[1] is None else static[1:2] if type(static[1]) is int else static[1]
                self.mix(x[at] for at in along)
                x = tuple(None if at in along else y for at, y in enumerate(x, -len(x)) if static[2] or at not in along)
            elif op in ("picked", "placed"):
                x = self._picked(x, static[0], symbol.extents, inverse=op == "placed")
            elif op == "per_group":
                self.mix(x[:1])
                x = rows, (*x, None)[1]
            elif op == "gathered":
                self.fix(x)
                x = self.broadcast(others)
            else:
                x = self.broadcast([x, *others, *[self.new(shape) for shape in static if op == "stretched"]])
            labels.append(x)
        self.fix(labels[number][axis] for number, axis in recorder.measured if number < count)
        return labels

    def _picked(self, x: Labels, key: Key, shape: Sequence[int], *, inverse: bool) -> Labels:
        old, new = list(x), list[Label]()
        for item in reversed(key):
            sides = item is not None, has_axis(item)
            had, has = sides[::-1] if inverse else sides
            label = old.pop() if had else None
            if isinstance(item, Part):
                self.fix([label])
                label = self.new([shape[-1 - len(new)]])[0] if has else None
            new += [label] * has
        return *old, *new[::-1]
