"""The folding kernel: it reduces a formula over some axes, in a fixed order, and stores the results.

It merges the partial results of an epilogue's reductions. With no axes to reduce, it just writes a formula out. A fold
with many terms and few results is cut into parts, whose states a second launch folds.
"""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from .. import lang
from ..lang import Size, Value, arange, ceil_div, loop, stack, variable, when
from ..lang.formula import Formula
from ..lang.isa import memory
from ..lang.isa.threads import WARP
from ..lang.monoids import Monoid, State, across, along, chained
from .counting import counted, unravel

AT_ONCE = 8  # terms, or runs of them, that a thread loads before it folds them
LONGEST_RUN = 8
IN_FLIGHT, MOST_THREADS = 2**23, 2**18  # the bytes being loaded, or else the threads, that keep the memory busy
LEAST_LOADS = 16  # for a thread of a fold that is cut into parts


@attrs.frozen
class Folding:
    terms: Formula  # the monoid's states, or with no monoid, values to store side by side
    monoid: Monoid | None
    places: tuple[Formula, ...]  # a read of where the result goes; for parts, one for each array of their states
    kept: tuple[Any, ...]  # for each axis, its extent in the result, or None if it is reduced
    reduced: tuple[Any, ...]  # the extents of the reduced axes
    results: Any
    count: Any  # of terms in each result
    sharers: int  # threads that work on one result
    abreast: int  # results that neighbouring threads take, before the next of each one's sharers
    run: int  # the neighbours along the last axis that count as one result or, if it is reduced, as one term
    parts: Any = None  # if there are any, they are the first axis, and take turns at the terms

    @classmethod
    def of(
        cls, terms: Formula, monoid: Monoid | None, place: Formula, shape: tuple[int, ...], into: tuple[int, ...]
    ) -> "Folding":
        run = run_length(place, into) if monoid is None and len(terms.outputs) == 1 else 1
        job = cls._in_runs(terms, monoid, place, shape, into, run)
        results, count = int(job.results), int(job.count)
        # Neighbouring threads should read neighbouring terms, and there should be threads enough to fill the GPU.
        nearest = terms.nearest_axis(range(-len(shape), 0))
        across_terms = nearest is None or job.kept[nearest] is not None
        alone = count <= WARP or (results >= 8192 and count <= 1024 and across_terms)
        sharers = 1 if alone else WARP if count <= 4096 or results >= 256 else 1024
        abreast = WARP if sharers == WARP and across_terms and results >= 256 else 1
        return attrs.evolve(job, sharers=sharers, abreast=abreast)

    @classmethod
    def streaming(
        cls, terms: Formula, monoid: Monoid, place: Formula, shape: tuple[int, ...], into: tuple[int, ...]
    ) -> tuple["Folding", int]:
        """For a fold that is bound by memory, and whose terms lie along the last axis; and the parts that it needs."""
        is_kept, (run, size) = shape[-1] == into[-1], _loaded_run(terms, shape[-1])
        run = 1 if is_kept and run_length(place, into) == 1 else run
        job = cls._in_runs(terms, monoid, place, shape, into, run)
        sharers = 1 if is_kept else min(WARP, 1 << (ceil_div(int(job.count), AT_ONCE) - 1).bit_length())
        threads = min(IN_FLIGHT // (AT_ONCE * run * size), MOST_THREADS)
        parts = min(threads // int(job.results), int(job.count) // LEAST_LOADS) // sharers
        return attrs.evolve(job, sharers=sharers), parts

    @classmethod
    def _in_runs(
        cls,
        terms: Formula,
        monoid: Monoid | None,
        place: Formula,
        shape: tuple[int, ...],
        into: tuple[int, ...],
        run: int,
    ) -> "Folding":
        extents = [Size(n // run if axis == -1 else n) for axis, n in enumerate(shape, -len(shape))]
        kept = tuple(extent if n == m else None for extent, n, m in zip(extents, shape, into, strict=True))
        reduced = tuple(n for n, extent in zip(extents, kept, strict=True) if extent is None)
        results, count = math.prod(n for n in kept if n is not None), math.prod(reduced)
        return cls(terms, monoid, (place,), kept, reduced, counted(results), counted(count), 1, 1, run)

    def in_parts(self, parts: int, places: Sequence[Formula]) -> "Folding":
        kept, results = (Size(parts), *self.kept), counted(parts * int(self.results))
        return attrs.evolve(self, places=tuple(places), kept=kept, results=results, parts=Size(parts))

    @property
    def threads(self) -> int:
        return max(self.sharers * self.abreast, 128)

    @property
    def blocks(self) -> int:
        return int(ceil_div(self.results * self.sharers, self.threads))

    @property
    def width(self) -> int:
        """The elements of a result."""
        return 1 if self.run == 1 or self.kept[-1] is None else self.run

    def coordinates(self, result: Value, term: Any = None) -> list[Any]:
        """Of the first of a run."""
        kept = iter(unravel(result, tuple(extent for extent in self.kept if extent is not None)))
        reduced = iter([0] * len(self.reduced) if term is None else unravel(term, self.reduced))
        index: list[Any] = [next(reduced if extent is None else kept) for extent in self.kept]
        return [*index[:-1], index[-1] * self.run] if self.run > 1 else index

    def runs(self, index: Sequence[Any]) -> list[Value]:
        """The terms from these coordinates on, along their values' last axis."""
        return self.terms([*index[:-1], index[-1] + arange(self.run)], run=(-1, self.run))


def fold(job: Folding, condition: Formula | None, hopper: bool) -> None:
    lang.configure(threads=job.threads)
    if hopper:
        lang.start_early()
    thread, first = lang.thread_index(), lang.block_index().astype(job.results.dtype) * (job.threads // job.sharers)
    result, rank = first + thread // job.sharers, thread % job.sharers
    shares_warp = 1 < job.sharers < WARP  # then the last warp's idle lanes shuffle too
    with when(True if condition is None else condition(())[0]):
        if job.abreast > 1:  # each warp reads a row of terms, and then takes over one result
            assert job.monoid
            state = [_transposed(x) for x in _folded(job, job.monoid, first + rank, thread // WARP)]
        with when((result - lang.lane_index() // job.sharers if shares_warp else result) < job.results):
            index = job.coordinates(result)
            if job.monoid:
                state = state if job.abreast > 1 else list(_folded(job, job.monoid, result, rank))
                state = list(job.monoid.fold(state, across(job.sharers - 1) if job.sharers <= WARP else _across_block))
                stored = [job.monoid.finish(state)] if job.parts is None else state
                stored = [x.reshape(job.width) for x in stored]
            else:
                stored = job.runs(index) if job.run > 1 else [stack(job.terms(index))]
            for place, values in zip(job.places, stored, strict=True):
                store_run(place, index, values, np.where(result < job.results, rank, 1) if shares_warp else rank)


def _loaded_run(terms: Formula, extent: int) -> tuple[int, int]:
    """How many neighbours along the last axis can be loaded as one vector from the largest array; and their size."""
    if not (reads := [node for node in terms.nodes if node.op == "read"]):
        return 1, 1
    read = max(reads, key=lambda node: terms.arguments[node.detail].size)
    tensor, size = terms.arguments[read.detail], read.dtype.itemsize
    inner = [terms.nodes[arg] for axis, arg in enumerate(read.args) if tensor.is_contiguous_along(axis)]
    is_run = tensor.whole and inner[0].is_coordinate(-1)
    return math.gcd(16 // size, LONGEST_RUN, extent) if is_run else 1, size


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
    identity, shape = monoid.identity(job.terms.dtypes), (job.width,) * (job.width > 1)
    state = [variable(x, dtype, shape=shape, name="state") for x, dtype in zip(identity, job.terms.dtypes, strict=True)]
    step, rank = job.sharers, rank.astype(job.count.dtype)
    if job.parts is not None:
        step, rank = step * job.parts, rank + step * job.coordinates(result)[0]
    for first in loop(rank, job.count, step * AT_ONCE, name="first"):
        term = (first + step * arange(AT_ONCE))[:, None]
        index = job.coordinates(result, term)
        terms = [x.broadcast_to((AT_ONCE, job.run)) for x in (job.runs if job.run > 1 else job.terms)(index)]
        present = [
            np.where(term < job.count, x, np.asarray(none, x.dtype)) for x, none in zip(terms, identity, strict=True)
        ]
        folded = monoid.fold(present, along(0) if shape else along(0, 1))
        for old, new in zip(state, monoid.merge(state, [x[0] if shape else x[0, 0] for x in folded]), strict=True):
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
