"""Whether the results of a group's products share memory with any of its other arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...lang import Slot, Tensor
from ...planning.aliasing import Hazard
from .kinds import Arrays, Sorted


class Overlaps:
    """`slots` has, for each kind, the call's words for its members' own."""

    def __init__(self, kinds: Sequence[Sorted], slots: Sequence[Any]) -> None:
        self._arrays: list[tuple[Arrays, int]] = []
        columns = []
        for kind, words in zip(kinds, slots, strict=True):
            written = [x for x in kind.arrays if x.slot in {y.pointer.index for y in kind.posed.written}]
            for x in kind.arrays:
                ends, is_written = (x.shapes - 1) * x.strides * x.dtype.itemsize, any(x is y for y in written)
                low, high = np.minimum(ends, 0).sum(1), np.maximum(ends, 0).sum(1) + x.dtype.itemsize
                # A template's epilogue reads an element just before it writes the same one.
                in_step = not is_written and bool(kind.numbers) and x.slot > 1 and _are_alike(x, written[0])
                twins = np.where(in_step, words[:, written[0].slot], -1)
                row = words[:, x.slot], low, np.where(x.shapes.all(1), high, low), kind.members, is_written, twins
                columns.append(np.array(np.broadcast_arrays(*row)))
                self._arrays += [(x, at) for at in range(len(words))]
        self._words, self._low, self._high, self._owners, written, self._twins = np.concatenate(columns, 1)
        self._written, self._indices = written.astype(bool), self._words.tolist()

    def within_products(self, words: Sequence[Any]) -> bool:
        """Whether a result overlaps an input of its own product. Raises if it overlaps another's array."""
        pointers = np.array([words[at] for at in self._indices], np.int64)
        twins = np.array([words[at] if at >= 0 else -1 for at in self._twins.tolist()], np.int64)
        live = np.flatnonzero((self._high > self._low) & (pointers != twins))
        live = live[(pointers + self._low)[live].argsort()]
        starts, stops = (pointers[live] + x[live] for x in (self._low, self._high))
        written = self._written[live]
        reach = (np.maximum.accumulate(x)[:-1] for x in (stops, stops * written))
        found = False
        for at in np.flatnonzero(starts[1:] < np.where(written[1:], *reach)) + 1:
            for other in live[:at][(stops[:at] > starts[at]) & (written[:at] | written[at])]:
                pair = (live[at], other) if written[at] else (other, live[at])
                if Hazard(self._tensor(pair[0]), self._tensor(pair[1])).strikes(words):
                    mine, theirs = self._owners[list(pair)]
                    if mine != theirs:
                        raise ValueError(
                            f"out[{mine}] shares its memory with an array of product {theirs}, "
                            "but the products run in no order"
                        )
                    found = True
        return found

    def _tensor(self, number: int) -> Tensor:
        x, at = self._arrays[number]
        return Tensor.of(Slot(self._indices[number]), x.dtype, x.shapes[at].tolist(), x.strides[at].tolist())


def _are_alike(x: Arrays, y: Arrays) -> Any:
    if x.shapes.shape != y.shapes.shape or x.dtype.itemsize != y.dtype.itemsize:
        return False
    return ((x.shapes == y.shapes) & (x.strides == y.strides)).all(1)
