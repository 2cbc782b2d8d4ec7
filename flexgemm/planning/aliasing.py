"""Results that share memory with inputs. The plan is the same; an input that would be overwritten is copied first."""

import math
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..lang import Tensor
from ..lang.arguments import WORKSPACE
from ..lang.formula import Formula
from ..lang.tensor import span
from .problem import Fold, Job, Problem


def _phantom(tensor: Tensor, address: int) -> np.ndarray:
    """A NumPy array at a device address, for asking about overlap. It must never be read."""
    size = tensor.dtype.itemsize
    shape, strides = tuple(map(int, tensor.shape)), tuple(stride * size for stride in tensor.strides)
    interface = {"version": 3, "typestr": f"|V{size}", "shape": shape, "strides": strides, "data": (address, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(x: np.ndarray, y: np.ndarray) -> bool:
    return bool(np.may_share_memory(x, y, max_work=10_000))  # type: ignore[arg-type]


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether two indices reach one element: for some axis, a first slice against the rest, with earlier axes fixed."""
    array = _phantom(tensor, 2**62)
    return math.prod(tensor.shape) > 0 and any(
        _share(array[(0,) * axis][:1], array[(0,) * axis][1:]) for axis in range(tensor.ndim)
    )


def check_out(written: Sequence[Tensor]) -> None:
    if any(map(_overlaps_itself, written)):
        raise ValueError("out has elements that share their memory, as a broadcast array does")


class Hazard:
    """An array that is written, and another that is used in the same call.

    `in_step`: at the same address, each element of the other is read just before it is overwritten, and never after.
    """

    def __init__(self, written: Tensor, other: Tensor, in_step: bool = False) -> None:
        self.written, self.other, self.in_step = written, other, in_step
        (low, high), self.span = (span(x.shape, x.strides, x.dtype.itemsize) for x in (written, other))
        self._here, self._there = written.pointer.index, other.pointer.index
        self._least, self._most = low - self.span[1], high - self.span[0]

    def strikes(self, words: Sequence[Any]) -> bool:
        distance = words[self._there] - words[self._here]
        if not self._least < distance < self._most or (self.in_step and distance == 0):
            return False
        return _share(_phantom(self.written, 2**62), _phantom(self.other, 2**62 + distance))


def _reads(formula: Formula) -> Iterator[tuple[Tensor, Formula]]:
    for number, node in enumerate(formula.nodes):
        if node.op == "read":
            yield formula.tensor(number), formula.giving(number)


def _pattern(view: Tensor | None) -> object:
    if view is None:
        return object()
    return view.pointer.offset, view.dtype.itemsize, [s for n, s in zip(view.shape, view.strides, strict=True) if n > 1]


def hazards(job: Job, written: Sequence[Tensor]) -> list[Hazard]:
    """Each array that is written, against each read of an input."""
    found = []
    alone = job.steps[0] if len(job.steps) == 1 and isinstance(job.steps[0], Problem | Fold) else None
    for formula in (formula for step in job.steps for formula in step.formulas):
        for other, read in _reads(formula):
            if other not in written and other.pointer.index != WORKSPACE.index:
                in_step = alone is not None and formula is alone.formulas[0]
                pattern = _pattern(read.view(alone.shape)) if alone and in_step else object()
                found += [Hazard(tensor, other, pattern in _store_patterns(alone, tensor)) for tensor in written]
    return found


def _store_patterns(step: Problem | Fold | None, tensor: Tensor) -> list[object]:
    if step is None or (isinstance(step, Fold) and step.monoid):
        return []
    places = [step.place] if isinstance(step, Fold) else [result.formula for result in step.results]
    return [_pattern(place.view(step.shape)) for place in places if tensor in place.arguments]
