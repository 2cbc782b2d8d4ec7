"""From a group's keys to its launches. What is done for each product is done for all at once, in NumPy."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...backends import Target
from ...interop import framework_of
from ...lang import round_up
from ...planning.grouping.tables import Kind, lower_kinds
from ...planning.precision import member
from ..arguments import Arguments
from ..keys import scalar_type
from .group import Group, Reading, read_item
from .kinds import LARGE, Arrays, Sorted, Templates, posed_singly


@contextlib.contextmanager
def blaming(product: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = (f"product {product}: {error}",)
        raise


def alike(group: Group, reading: Reading) -> list[list[int]]:
    """The products, in sets that differ only in their arrays' sizes, strides and addresses."""
    columns = (
        [
            (len(key[0]), key[3:]) if framework_of(type(x)) and type(key) is tuple and len(key) > 3 else key
            for x, key in zip(*pair, strict=True)
        ]
        for pair in zip(group.columns, reading.keys, strict=True)
    )
    return _sets(range(len(group)), zip(*columns, strict=True))


def _sets(members: Any, keys: Any) -> list[list[int]]:
    found = collections.defaultdict(list)
    for at, key in zip(members, keys, strict=True):
        found[key].append(at)
    return list(found.values())


class Sorting:
    """`kinds` has every product once. Those with no `bodies` are `alone`, and the rest are in `launches`."""

    def __init__(self, group: Group, reading: Reading, sets: Sequence[list[int]], target: Target) -> None:
        self.group, self.reading, self.target = group, reading, target
        described = [self._arrays(members) for members in sets]
        m, n, k = np.hstack([self._sizes(*pair) for pair in zip(sets, described, strict=True)])
        self.operations = int(round_up(np.array([m, n, np.maximum(k, 1)]), 32).prod(0).sum())
        self.form = member(*((x * (m * n * k < LARGE)).sum() for x in (m * n, m * n * k)))
        self.kinds = [kind for pair in zip(sets, described, strict=True) for kind in self._kinds(*pair)]
        self.alone = sorted(at for kind in self.kinds if kind.bodies is None for at in kind.members.tolist())
        self.slots = self._slots()
        pairs = zip(self.kinds, self.slots, strict=True)
        joined = [Kind(x.bodies, x.members, slots, x.numbers) for x, slots in pairs if x.bodies]
        self.launches = lower_kinds(joined, target, group.batching)

    def _arrays(self, members: list[int]) -> list[Arrays] | None:
        """If they are plain matrices, with plain operands and results. Their keys have all that is needed."""
        items, arrays, fields = [column[members[0]] for column in self.group.columns], [], self.reading.shared_words
        if Arguments.of(None, None, (), self.group.fields, None).arrays():
            return None
        for at, (x, keys) in enumerate(zip(items, self.reading.keys, strict=True)):
            is_out = self.group.has_out and at == len(items) - 1
            if (framework := framework_of(type(x))) is None and scalar_type(x) is not None:
                continue
            if framework is None or framework.is_conjugated(x) or not 2 * (at < 2 or is_out) <= len(x.shape) <= 2:
                return None
            parts = itertools.islice(zip(*(keys[y] for y in members), strict=True), 3)
            shapes, strides, residues = (np.array(part, int) for part in parts)
            dtype, unit = framework.info(x).dtype, x.itemsize if framework.has_byte_strides else 1
            if (strides % unit).any() or (residues % dtype.itemsize).any():
                return None
            arrays.append(Arrays(at + fields * is_out, dtype, shapes, strides // unit, residues))
        return arrays

    def _sizes(self, members: list[int], arrays: list[Arrays] | None) -> Any:
        """M, N and K, near enough to choose a method by."""
        if arrays:
            return np.array([arrays[0].shapes[:, 0], arrays[1].shapes[:, 1], arrays[0].shapes[:, 1]], float)
        sizes = []
        for at in members:
            with blaming(at):
                a, b = ((1, 1, *column[at].shape) for column in self.group.columns[:2])
            sizes.append((math.prod(a[:-1]), b[-1] if len(b) > 3 else 1, a[-1]))
        return np.array(sizes, float).T

    def _kinds(self, members: list[int], arrays: list[Arrays] | None) -> Iterator[Sorted]:
        group, keys, left = self.group, self.reading.keys, set(members)
        if arrays:
            types = tuple(x[members[0]][3:] if type(x[members[0]]) is tuple else x[members[0]] for x in keys)
            key = object() if self.reading.shared is None else (self.reading.shared, types, group.has_out)
            templates = Templates(Arguments.of(*group.product(members[0])), key, self.target, self.form)
            for kind in templates.sorted(np.array(members), arrays):
                left.difference_update(kind.members.tolist())
                yield kind
        for same in _sets(rest := sorted(left), (tuple(x[at] for x in keys) for at in rest)):
            with blaming(same[0]):
                yield posed_singly(
                    Arguments.of(*group.product(same[0])).checked(), np.array(same), self.target, self.form
                )

    def _slots(self) -> list[Any]:
        """For each kind, the call's words for each member's own. New results come last, in the products' order."""
        group, shared = self.group, self.reading.shared_words
        counts = np.zeros((len(group.columns) + 1, len(group)), int)
        for kind in self.kinds:
            own = [_words(column[kind.members[0]]) for column in group.columns]
            counts[:, kind.members] = np.c_[
                [*own, len(kind.posed.written) * (kind.bodies is not None and not group.has_out)]
            ]
        starts, slots = shared + counts.cumsum().reshape(counts.shape) - counts, []
        for kind in self.kinds:
            parts = [x[kind.members, None] + np.arange(n[kind.members[0]]) for x, n in zip(starts, counts, strict=True)]
            parts.insert(-1 - group.has_out, np.broadcast_to(np.arange(shared), (len(kind.members), shared)))
            slots.append(np.hstack(parts))
        return slots


def _words(x: Any) -> int:
    words: list[Any] = []
    read_item(x, words)
    return len(words)
