"""Arranging what a call must store into steps: passes over the product, and folds.

A reduction's result must be whole before anything reads it, so what depends on one waits for a later step. The product
is computed again for each pass that needs it, and never stored.
"""

from collections.abc import Sequence
from typing import Any

import attrs

from ..lang.dtypes import boolean
from ..lang.monoids import Monoid
from ..lang.reductions import Derived
from ..lang.symbol import Symbol
from .factors import Factors
from .problem import Fold, Step
from .sparse import sparse_pass
from .sweep import Store, sweep


def pieces(value: Symbol, place: Symbol) -> list[tuple[Symbol, Symbol]]:
    """What to store, and where: the value whole, or a part at a time if the place has its parts apart."""
    value = value.astype(place.dtype)
    if place.graph.nodes[place.node].op != "pair":
        return [(value, place)]
    return list(zip(value.parts, place.parts, strict=True))


def arrange(variants: Sequence[Factors], results: Sequence[Store]) -> list[Step]:
    graph, inputs = variants[0].a.graph, [symbol for factors in variants for symbol in factors.symbols]
    inlined = (lambda x: x) if variants[0].planes else variants[0].inlined
    results = [attrs.evolve(store, terms=tuple(map(inlined, store.terms))) for store in results]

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
            makers[derived] = Store(tuple(map(inlined, derived.terms)), place, derived.monoid, derived)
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
    if (node := graph.nodes[value.node]).op == "cast" and _is_stored_whole(reduction):
        value = Symbol(graph, node.args[0], value.extents)  # a store casts too
    axes = [axis for axis, extent in enumerate(tensor.shape) if extent != 1]
    if [tensor.shape[axis] for axis in axes] != [extent for extent in value.shape if extent != 1]:
        return None

    def reshaped(x: Symbol) -> Symbol:
        squeezed = x[tuple(0 if extent == 1 else slice(None) for extent in x.shape)]
        return squeezed[tuple(slice(None) if axis in axes else None for axis in range(tensor.ndim))]

    mine, whole = (graph.formula(reshaped(x)).view(tensor.shape) for x in (value, graph.symbol(tensor)))
    return reshaped(result.place) if mine == whole else None


def _is_stored_whole(reduction: Derived) -> bool:
    """Whether its array has the type of its terms, and so rounds nothing."""
    return type(reduction.monoid) is Monoid and reduction.tensor.dtype == reduction.terms[0].dtype


def _passes(factors: Factors, stores: list[Store]) -> list[Step]:
    """One pass; or one that also watches its sums, and its retry."""
    graph = factors.a.graph
    if factors.entries:
        return sparse_pass(factors, stores)
    if factors.retry is None or 0 in stores[0].shape:
        return [sweep(factors, stores)]
    alarm = graph.scratch(boolean, (1, 16)) if factors.failure is None else None  # packing clears whole vectors
    raised: Any = factors.failure if alarm is None else graph.symbol(alarm)[0, 0]
    retry = attrs.evolve(factors.retry, condition=raised if factors.condition is None else raised & factors.condition)
    return [attrs.evolve(sweep(factors, stores), alarm=alarm), attrs.evolve(sweep(retry, stores), is_retry=True)]
