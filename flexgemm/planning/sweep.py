"""One pass over the product, as a `Problem`: from an operator's planes, and what is to be stored."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import TraceError, ceil_div
from ..lang.dtypes import i64
from ..lang.formula import Formula, Node
from ..lang.monoids import Monoid
from ..lang.reductions import Derived
from ..lang.symbol import Symbol
from ..operators.combination import Combination
from .factors import Codes, Factors
from .problem import Matrix, Problem, Reduction, Source

DEEPEST_STAGE = 256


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


@attrs.frozen(eq=False)
class Side:
    """All that the operator gets of one operand, by name. See `Factors`."""

    planes: dict[Any, list[Symbol]]
    scalars: dict[Any, Symbol]
    coarse: dict[Any, Symbol]

    def picked(self, rows: Sequence[Symbol | None]) -> "Side":
        """As the matrices of a `Combination`: one for each vector of rows, or for None, the whole."""

        def at(x: Symbol, chosen: Symbol | None) -> Symbol:
            if chosen is None or not x.ndim:
                return x
            *batch, _, k = x.graph.indices(shape := (*x.shape[:-2], len(chosen), x.shape[-1]))
            return x.at([*batch, chosen[:, None], k], shape)

        def each(named: dict[Any, Any], function: Any = at) -> dict[Any, Any]:
            return {(which, name): function(x, y) for which, y in enumerate(rows) for name, x in named.items()}

        return Side(each(self.planes, lambda xs, y: [at(x, y) for x in xs]), each(self.scalars), each(self.coarse))

    def matrix(self, codes: Codes | None) -> Matrix:
        first, *others = planes = [x for rounds in self.planes.values() for x in rounds]
        graph, shape = first.graph, first.shape
        matrix = Matrix.of(graph.formula(*planes), shape, len(planes) // len(self.planes))
        if self.coarse:
            return attrs.evolve(matrix, coarse=_coarse(list(self.coarse.values())))
        if codes is None or others or codes.elements.shape[-2:] != shape[-2:]:
            return matrix
        words = codes.words.broadcast_to((*shape[:-1], codes.words.shape[-1]))
        view = graph.formula(words).view(words.shape)
        if view is None or codes.elements.broadcast_to(shape).node != first.node:
            return matrix
        parameters = _coarse([x.broadcast_to(shape) for x in codes.parameters])
        return attrs.evolve(matrix, codes=Source(view, bits=codes.bits), coarse=parameters)


def _coarse(planes: Sequence[Symbol]) -> Matrix:
    """With one column for each run of K over which they are constant, cut so that runs and stages nest."""
    graph, (*rows, depth) = planes[0].graph, planes[0].shape
    block = graph.formula(*planes).block(-1) or 2**30  # any K will do
    block = block if block % DEEPEST_STAGE == 0 else math.gcd(block, DEEPEST_STAGE)

    def thinned(node: Node) -> Node:
        if node.op != "floor_divide" or node.args[0] != graph.coordinate(-1) or block == 1:
            return node
        ratio = int(np.frombuffer(graph.nodes[node.args[1]].detail, i64)[0]) // block
        return (
            graph.nodes[node.args[0]] if ratio == 1 else node._replace(args=(node.args[0], graph.constant(ratio, i64)))
        )

    matrix = Matrix.of(graph.formula(*(x.rewritten(thinned) for x in planes)), (*rows, ceil_div(depth, block)))
    return attrs.evolve(matrix, block=block)


def _formulas(named: dict[Any, Symbol]) -> tuple[tuple[Any, Formula], ...]:
    return tuple((name, x.graph.formula(x)) for name, x in named.items())


def sweep(factors: Factors, stores: list[Store]) -> Problem:
    graph, operator, (m, n, _) = factors.a.graph, factors.operator, factors.sizes
    a, b = map(Side, factors.planes, factors.scalars, factors.coarse)
    ranges = [graph.formula(*ends) if ends else None for ends in factors.ranges]
    as_matrices: Any = factors.matrices.stored
    groups, slices, first = factors.matrices.groups, factors.matrices.slices, as_matrices(stores[0].terms[0])
    if first is None or first.shape[:-1] != (*factors.batch, m):
        raise ValueError(
            f"acc has shape {factors.shown}, and is used in one of shape {stores[0].shape}: "
            "only its columns, the axis that comes from b, may change"
        )
    stores = sorted(stores, key=lambda store: store.monoid is not None)
    terms = [factors.inlined(as_matrices(term)) for store in stores for term in store.terms]
    shape, columns = terms[0].shape, _columns(terms)

    if shape[-1] != n or (n > 1 and columns != [graph.coordinate(-1)]):
        a, b = a.picked([None]), b.picked([Symbol(graph, column, shape[-1:]) for column in columns])
        ranges[1] = None  # it is for B's own columns
        operator = Combination(operator, tuple(((0, which, 1),) for which in range(len(columns))))
    elif len(columns) > 1:  # there is one column, spelled in several ways
        columns = []

    def numbered(node: Node) -> Node:
        if node.op != "accumulator" or not columns:
            return node
        return node._replace(detail=columns.index(node.args[-1]) * factors.results + node.detail)

    places = [(store, as_matrices(store.place)) for store in stores]
    return Problem(
        a=a.matrix(None if slices or groups is not None else factors.codes[0]),
        b=b.matrix(None if slices else factors.codes[1]),
        planes=(tuple(a.planes), tuple(b.planes)),
        scalars=(_formulas(a.scalars), _formulas(b.scalars)),
        scale_names=(tuple(a.coarse), tuple(b.coarse)),
        operator=operator,
        identity=factors.identity,
        types=factors.types,
        sums=len(factors.sums) * (1 if operator is factors.operator else len(columns)),
        k_ranges=(ranges[0], ranges[1]),
        condition=None if factors.condition is None else graph.formula(factors.condition),
        epilogue=graph.formula(*(term.rewritten(numbered) for term in terms)),
        results=tuple(Matrix.of(graph.formula(place), shape) for store, place in places if store.monoid is None),
        reductions=tuple(
            Reduction(store.monoid, tuple(term.dtype for term in store.terms), graph.formula(place), place.shape)
            for store, place in places
            if store.monoid is not None
        ),
        groups=None if groups is None else graph.formula(groups),
        slices=graph.formula(*slices) if slices else None,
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
