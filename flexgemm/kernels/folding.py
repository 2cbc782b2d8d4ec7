"""The folding kernel: it reduces a formula over some axes, in a fixed order, and stores the results.

It merges the partial results of an epilogue's reductions. With no axes to reduce, it just writes a formula out.
"""

import math
from typing import Any

import attrs
import numpy as np

from .. import lang
from ..lang import Size, Value, arange, ceil_div, loop, stack, variable, when
from ..lang.formula import Formula
from ..lang.isa import memory
from ..lang.isa.threads import WARP
from ..lang.monoids import Monoid, State, across, along, chained
from .group import counted, unravel

AT_ONCE = 8  # terms that a thread loads before it folds them


@attrs.frozen
class Folding:
    terms: Formula  # the monoid's states, or with no monoid, values to store side by side
    monoid: Monoid | None
    place: Formula  # a read of where the result goes
    kept: tuple[Any, ...]  # for each axis, its extent in the result, or None if it is reduced
    reduced: tuple[Any, ...]  # the extents of the reduced axes
    results: Any
    count: Any  # of terms in each result
    sharers: int  # threads that work on one result
    abreast: int  # results that neighbouring threads take, before the next of each one's sharers
    run: int  # if nothing is reduced, the neighbours along the last axis that count as one result

    @classmethod
    def of(
        cls, terms: Formula, monoid: Monoid | None, place: Formula, shape: tuple[int, ...], into: tuple[int, ...]
    ) -> "Folding":
        run = run_length(place, into) if monoid is None and len(terms.outputs) == 1 else 1
        kept = [Size(n) if n == m else None for n, m in zip(shape, into, strict=True)]
        kept[-1:] = [Size(into[-1] // run)] if run > 1 else kept[-1:]
        reduced = tuple(Size(n) for n, extent in zip(shape, kept, strict=True) if extent is None)
        results, count = math.prod(into) // run, math.prod(reduced)
        # Neighbouring threads should read neighbouring terms, and there should be threads enough to fill the GPU.
        nearest = terms.nearest_axis(range(-len(shape), 0))
        across_terms = nearest is None or kept[nearest] is not None
        alone = count <= WARP or (results >= 8192 and count <= 1024 and across_terms)
        sharers = 1 if alone else WARP if count <= 4096 or results >= 256 else 1024
        abreast = WARP if sharers == WARP and across_terms and results >= 256 else 1
        return cls(terms, monoid, place, tuple(kept), reduced, counted(results), counted(count), sharers, abreast, run)

    @property
    def threads(self) -> int:
        return max(self.sharers * self.abreast, 128)

    @property
    def blocks(self) -> int:
        return int(ceil_div(self.results * self.sharers, self.threads))

    def coordinates(self, result: Value, term: Any = None) -> list[Any]:
        kept = iter(unravel(result, tuple(extent for extent in self.kept if extent is not None)))
        reduced = iter([0] * len(self.reduced) if term is None else unravel(term, self.reduced))
        return [next(reduced if extent is None else kept) for extent in self.kept]


def fold(job: Folding, condition: Formula | None, hopper: bool) -> None:
    lang.configure(threads=job.threads)
    if hopper:
        lang.start_early()
    thread, first = lang.thread_index(), lang.block_index().astype(job.results.dtype) * (job.threads // job.sharers)
    result, rank = first + thread // job.sharers, thread % job.sharers
    with when(True if condition is None else condition(())[0]):
        if job.abreast > 1:  # each warp reads a row of terms, and then takes over one result
            assert job.monoid
            state = [_transposed(x) for x in _folded(job, job.monoid, first + rank, thread // WARP)]
        with when(result < job.results):
            index = job.coordinates(result)
            if job.monoid:
                state = state if job.abreast > 1 else list(_folded(job, job.monoid, result, rank))
                sharers = across(job.sharers - 1) if job.sharers <= WARP else _across_block
                values = stack([job.monoid.finish(job.monoid.fold(state, sharers))])
            elif job.run > 1:
                index[-1] = index[-1] * job.run
                (values,) = job.terms([*index[:-1], index[-1] + arange(job.run)], run=(-1, job.run))
            else:
                values = stack(job.terms(index))
            store_run(job.place, index, values, rank)


def run_length(place: Formula, shape: tuple[int, ...]) -> int:
    """How many neighbours along the last axis can be stored as one vector."""
    view = place.view(shape)
    return 16 // view.dtype.itemsize if view is not None and view.whole and view.strides[-1] == 1 else 1


def store_run(place: Formula, index: list[Any], values: Value, rank: Any = 0) -> None:
    """Store a vector of neighbours, from `index` on. Of threads that share it, the one of `rank` 0 does."""
    tensor, position = place.location(index)
    count, size = values.shape[0], tensor.dtype.itemsize
    vector = math.gcd(count, 16 // size)
    addresses = tensor.address(position) + np.arange(0, count, vector, dtype=np.uint64) * size
    vectors = values.astype(tensor.dtype).reshape(-1, vector)
    memory.store("global", addresses, vectors, (rank == 0) & tensor.contains(position))


def _folded(job: Folding, monoid: Monoid, result: Value, rank: Value) -> State:
    """This thread's share of a result's terms."""
    identity = monoid.identity(job.terms.dtypes)
    state = [variable(x, dtype, name="state") for x, dtype in zip(identity, job.terms.dtypes, strict=True)]
    for first in loop(rank, job.count, job.sharers * AT_ONCE, name="first"):
        term = first + job.sharers * arange(AT_ONCE)
        terms = [x.broadcast_to(term.shape) for x in job.terms(job.coordinates(result, term))]
        present = [
            np.where(term < job.count, x, np.asarray(none, x.dtype)) for x, none in zip(terms, identity, strict=True)
        ]
        folded = monoid.fold(present, along(0))
        for old, new in zip(state, monoid.merge(state, [x[0] for x in folded]), strict=True):
            old[...] = new
    return state


def _transposed(x: Value) -> Value:
    """In a block of 32 warps, lane i of warp j gets what lane j of warp i has."""
    size, warp, lane = x.dtype.itemsize, lang.thread_index() // WARP, lang.lane_index()
    cells = lang.allocate(WARP * (WARP + 1) * size, 16)
    memory.store("shared", cells + (warp * (WARP + 1) + lane) * size, x[None])
    lang.sync_block()
    return memory.load("shared", cells + (lane * (WARP + 1) + warp) * size, x.dtype)[0]


def _across_block(ufunc: np.ufunc, x: Value) -> Value:
    """Over a block of 32 warps."""

    def exchange(ufunc: np.ufunc, x: Value) -> Value:
        cells, size = lang.allocate(WARP * x.dtype.itemsize, 16), x.dtype.itemsize
        memory.store("shared", cells + lang.thread_index() // WARP * size, x[None], lang.lane_index() == 0)
        lang.sync_block()
        return memory.load("shared", cells + lang.lane_index() * size, x.dtype)[0]

    return chained(across(WARP - 1), exchange, across(WARP - 1))(ufunc, x)
