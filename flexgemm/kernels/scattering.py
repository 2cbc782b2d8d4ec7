"""The kernels behind `Scatter`: one sorts the rows, and one combines each row's sources in that order.

A key is a target row above the number of the source that goes there, so keys are distinct, and their order is stable.
"""

import math
from typing import Any

import attrs
import numpy as np

from .. import lang
from ..lang import Size, Tensor, arange, ceil_div, loop_while, variable, when
from ..lang.dtypes import DType, i32
from ..lang.formula import Formula
from ..lang.monoids import along
from .counting import counted, unravel
from .folding import run_length, store_run

THREADS = 128
WAYS = 32  # runs that one launch merges into one
SOURCE_BITS = 31


def unpacked(key: Any) -> tuple[Any, Any]:
    """The target row and the source."""
    return key >> SOURCE_BITS, key & 2**SOURCE_BITS - 1


def _item(hopper: bool, dtype: DType = i32) -> Any:
    lang.configure(threads=THREADS)
    if hopper:
        lang.start_early()
    return lang.block_index().astype(dtype) * THREADS + lang.thread_index()


def merge(keys: Formula, merged: Tensor, length: Any, hopper: bool) -> None:
    """`keys` are sorted in runs of `length`, a power of two. A thread finds its key's rank by searching every run."""
    position, (count,) = _item(hopper), merged.shape
    with when(position < count):
        (key,) = keys((position,))
        runs = position // length // WAYS * WAYS + arange(WAYS)
        starts = np.minimum(runs, ceil_div(count, length)) * length
        smaller, step = variable(0, shape=(WAYS,), name="smaller"), variable(length, name="step")
        for _ in loop_while(lambda: step > 0):
            probe = smaller + step - 1
            (others,) = keys((starts + probe,))
            smaller += np.where((probe < length) & (starts + probe < count) & (others < key), step, 0)
            step[...] = step >> 1
        merged[starts[0] + along(0)(np.add, smaller)[0]] = key


@attrs.frozen
class Combining:
    """A running total, with an output for each of its parts, is the accumulator of `step` and `finish`."""

    keys: Tensor
    start: Formula  # at the target row
    step: Formula  # at a source
    finish: Formula  # an output for each of the `places`
    places: tuple[Formula, ...]
    grid: tuple[Any, ...]  # the keys, and then the other axes, the last in runs
    items: Any
    run: int

    @classmethod
    def of(
        cls, keys: Tensor, start: Formula, step: Formula, finish: Formula, places: tuple[Formula, ...], shape: Any
    ) -> "Combining":
        run = min(run_length(place, shape) for place in places) if len(shape) > 1 else 1
        sizes = [len(keys), *shape[1:]]
        sizes[-1] //= run
        return cls(keys, start, step, finish, places, tuple(map(Size, sizes)), counted(math.prod(sizes)), run)

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return self.start, self.step, self.finish, *self.places


def combine(job: Combining, hopper: bool) -> None:
    """The threads at a row's first key do all of that row's work."""
    item, keys, run = _item(hopper, job.items.dtype), job.keys, (-1, job.run)
    with when(item < job.items):
        first, *others = unravel(item, job.grid)
        row = unpacked(keys[first])[0]

        def index(row: Any, offsets: Any) -> list[Any]:
            return [row, *others[:-1], others[-1] * job.run + offsets] if others else [row + offsets]

        with when((first == 0) | (unpacked(keys[first - 1])[0] != row)):
            total = [variable(part, name="total") for part in job.start(index(row, arange(job.run)), run=run)]
            position = variable(first, name="position")
            for _ in loop_while(lambda: (position < job.grid[0]) & (unpacked(keys[position])[0] == row)):
                source = unpacked(keys[position])[1]
                combined = [part.copy() for part in job.step(index(source, arange(job.run)), total, run)]
                for part, new in zip(total, combined, strict=True):
                    part[...] = new
                position[...] = position + 1
            for place, values in zip(job.places, job.finish(index(row, arange(job.run)), total), strict=True):
                store_run(place, index(row, 0), values)
