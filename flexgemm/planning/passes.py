"""Arranging what a call must store into steps: passes over the product, and folds.

A reduction's result must be whole before anything reads it, so what depends on one waits for a later step. The product
is computed again for each pass that needs it, and never stored.
"""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import TraceError
from ..lang.dtypes import i64
from ..lang.formula import Formula, Node
from ..lang.monoids import Monoid
from ..lang.reductions import Derived
from ..lang.symbol import Symbol
from ..operators.combination import Combination
from .factors import Factors
from .problem import Fold, Matrix, Problem, Reduction, Step


@attrs.frozen(eq=False)
class Store:
    """`terms`, folded by a monoid if there is one, go where `place` would read them from."""

    terms: tuple[Symbol, ...]
    place: Symbol
    monoid: Monoid | None = None
    makes: Derived | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.terms[0].shape


def pieces(value: Symbol, place: Symbol) -> list[tuple[Symbol, Symbol]]:
    """What to store, and where: the value whole, or a part at a time if the place has its parts apart."""
    value = value.astype(place.dtype)
    if place.graph.nodes[place.node].op != "pair":
        return [(value, place)]
    return list(zip(value.parts, place.parts, strict=True))


def arrange(variants: Sequence[Factors], results: Sequence[Store]) -> list[Step]:
    graph, inputs = variants[0].a.graph, [symbol for factors in variants for symbol in factors.symbols]
    results = [attrs.evolve(store, terms=tuple(map(variants[0].inlined, store.terms))) for store in results]

    def needs(store: Store) -> set[Derived]:
        return graph.derived_in(*store.terms, *inputs * graph.uses_accumulator(*store.terms))

    waiting: dict[Store, set[Derived]] = {}
    makers: dict[Derived, Store] = {}
    queue = list(results)
    for store in queue:
        waiting[store] = needs(store)
        for derived in sorted(waiting[store] - makers.keys(), key=graph.derived.index):
            place = graph.symbol(derived.tensor)
            place = place if derived.monoid else place[..., :: len(derived.terms)]
            makers[derived] = Store(tuple(map(variants[0].inlined, derived.terms)), place, derived.monoid, derived)
            queue.append(makers[derived])
    for derived, maker in makers.items():
        user, *others = (store for store, needed in waiting.items() if derived in needed)
        if derived.monoid and not others and user in results and (direct := _redirected(user, derived)) is not None:
            del waiting[user]
            waiting[attrs.evolve(maker, place=direct)] = waiting.pop(maker)

    steps: list[Step] = []
    while waiting:
        ready = [store for store, needed in waiting.items() if not needed]
        passes: dict[tuple[int, ...], list[Store]] = {}
        for store in ready:
            if graph.uses_accumulator(*store.terms):
                passes.setdefault(store.shape, []).append(store)
            else:
                formulas = graph.formula(*store.terms), store.monoid, graph.formula(store.place)
                steps.append(Fold(*formulas, store.shape, store.place.shape))
        steps += [step for stores in passes.values() for way in variants for step in _passes(way, stores)]
        made = {store.makes for store in ready}
        waiting = {store: needed - made for store, needed in waiting.items() if store not in ready}
    return steps


def _redirected(result: Store, reduction: Derived) -> Symbol | None:
    """If a result is just this reduction, the result's place in the reduction's shape: it needs no step of its own."""
    graph, (value,), tensor = result.place.graph, result.terms, reduction.tensor
    axes = [axis for axis, extent in enumerate(tensor.shape) if extent != 1]
    if [tensor.shape[axis] for axis in axes] != [extent for extent in value.shape if extent != 1]:
        return None

    def reshaped(x: Symbol) -> Symbol:
        squeezed = x[tuple(0 if extent == 1 else slice(None) for extent in x.shape)]
        return squeezed[tuple(slice(None) if axis in axes else None for axis in range(tensor.ndim))]

    mine, whole = (graph.formula(reshaped(x)).view(tensor.shape) for x in (value, graph.symbol(tensor)))
    return reshaped(result.place) if mine == whole else None


def _passes(factors: Factors, stores: list[Store]) -> list[Problem]:
    """One pass; or one that also watches its sums, and its retry. It watches every part, so that passes agree."""
    graph, shape, dtype = factors.a.graph, stores[0].shape, factors.types.accumulator
    if factors.retry is None or 0 in shape:
        return [_pass(factors, stores)]
    uses = [x.args for x in graph.nodes_in(*(y for store in stores for y in store.terms)) if x.op == "accumulator"]
    sums = (
        Node("accumulator", dtype, index, part) for index in dict.fromkeys(uses) for part in range(len(factors.sums))
    )
    magnitudes: Any = functools.reduce(np.maximum, (abs(Symbol(graph, graph.add(node), shape)) for node in sums))
    largest = graph.symbol(graph.scratch(dtype, [1] * len(shape)))  # cheaper to find than testing each sum
    watching = [*stores, Store((magnitudes,), largest, Monoid(np.maximum))]
    alarm: Any = ~np.isfinite(largest[(0,) * len(shape)])
    retry = attrs.evolve(factors.retry, condition=alarm if factors.condition is None else alarm & factors.condition)
    return [_pass(factors, watching), _pass(retry, stores, is_retry=True)]


def _pass(factors: Factors, stores: list[Store], *, is_retry: bool = False) -> Problem:
    graph, operator = factors.a.graph, factors.operator
    a, b = factors.planes
    ranges = [graph.formula(*ends) if ends else None for ends in factors.ranges]
    scalars = [{name: graph.formula(x) for name, x in side.items()} for side in factors.scalars]
    (*_, m, k), n = next(iter(a.values())).shape, next(iter(b.values())).shape[-2]
    rank = len(factors.batch) + (factors.a.ndim > 1) + (factors.b.ndim > 1)
    if len(stores[0].shape) != rank or factors.as_matrices(stores[0].terms[0]).shape[:-1] != (*factors.batch, m):
        whole = (*factors.batch, *[m][: factors.a.ndim - 1], *[n][: factors.b.ndim - 1])
        raise ValueError(
            f"acc has shape {whole}, and is used in one of shape {stores[0].shape}: only a matrix's columns may change"
        )
    stores = sorted(stores, key=lambda store: store.monoid is not None)
    terms = [factors.as_matrices(term) for store in stores for term in store.terms]
    shape, columns = terms[0].shape, _columns(terms)

    planes = b
    if shape[-1] != n or (n > 1 and columns != [graph.coordinate(-1)]):
        picked = [Symbol(graph, column, shape[-1:])[:, None] for column in columns]
        *batch, _, depth = graph.indices((*factors.batch, shape[-1], k))
        planes = {
            (which, name): plane.at([*batch, column, depth], (*factors.batch, shape[-1], k))
            for which, column in enumerate(picked)
            for name, plane in b.items()
        }
        a = {(0, name): x for name, x in a.items()}
        scalars[0] = {(0, name): x for name, x in scalars[0].items()}
        scalars[1] = {(which, name): x for which in range(len(columns)) for name, x in scalars[1].items()}
        ranges[1] = None  # it is for B's own columns
        operator = Combination(operator, tuple(((0, which, 1),) for which in range(len(columns))))
    elif len(columns) > 1:  # there is one column, spelled in several ways
        columns = []

    def numbered(node: Node) -> Node:
        if node.op != "accumulator" or not columns:
            return node
        return node._replace(detail=columns.index(node.args[-1]) * factors.results + node.detail)

    epilogue: Formula = graph.formula(*(term.rewritten(numbered) for term in terms))
    places = [(store, factors.as_matrices(store.place)) for store in stores]
    return Problem(
        Matrix.of(graph.formula(*a.values()), (*factors.batch, m, k)),
        Matrix.of(graph.formula(*planes.values()), (*factors.batch, shape[-1], k)),
        (tuple(a), tuple(planes)),
        (tuple(scalars[0].items()), tuple(scalars[1].items())),
        operator,
        factors.identity,
        factors.types.accumulator,
        (ranges[0], ranges[1]),
        None if factors.condition is None else graph.formula(factors.condition),
        is_retry,
        epilogue,
        tuple(Matrix.of(graph.formula(place), shape) for store, place in places if store.monoid is None),
        tuple(
            Reduction(store.monoid, tuple(term.dtype for term in store.terms), graph.formula(place), place.shape)
            for store, place in places
            if store.monoid is not None
        ),
    )


def _columns(terms: Sequence[Symbol]) -> list[int]:
    """The nodes that pick which columns of the product an element uses. Its batch and row must be its own."""
    graph, shape = terms[0].graph, terms[0].shape
    uses = [node for node in graph.nodes_in(*terms) if node.op == "accumulator"]
    for *rows, column in (use.args for use in uses):
        own = all(
            n == 1 or row == graph.coordinate(axis)
            for axis, (row, n) in enumerate(zip(rows, shape, strict=False), -len(shape))
        )
        inputs = [
            node for node in graph.nodes_in(Symbol(graph, column, ())) if node.op in ("coordinate", "accumulator")
        ]
        if not own or any(node != Node("coordinate", i64, (), -1) for node in inputs):
            raise TraceError(
                "an epilogue can combine columns of acc, as in acc[..., 0::2] * acc[..., 1::2], but not rows"
            )
    return list(dict.fromkeys(use.args[-1] for use in uses))
