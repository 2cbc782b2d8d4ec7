"""Results that go to rows which may repeat. The rows are sorted first, so the outcome never depends on timing."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..kernels.scattering import SOURCE_BITS, Combining, unpacked
from ..lang import Long, TraceError, dtypes, pairs
from ..lang.dtypes import FLOATS, i64
from ..lang.functions import promote
from ..lang.symbol import Symbol
from ..layouts import Scatter
from .passes import pieces
from .problem import Fold, Sort, Step
from .tracing import returned

# The steps before the product, what it stores and where, and the steps after it.
Scattered = tuple[list[Step], list[tuple[Symbol, Symbol]], list[Step]]


def scattered(layout: Scatter, value: Symbol) -> Scattered:
    graph, count, height = value.graph, len(layout.rows), Long(len(layout.matrix))
    (position,), rows = graph.indices((count,)), layout.rows.converted(i64)
    keys = np.where((rows >= 0) & (rows < height), rows, height) << SOURCE_BITS | position
    sort = Sort(graph.formula(keys), graph.scratch(i64, (count,)))
    if layout.combine is None:
        return _last_wins(layout.matrix, value, sort)
    return _combined(layout.matrix, layout.combine, value, sort)


def _last_wins(matrix: Symbol, value: Symbol, sort: Sort) -> Scattered:
    """The product's own stores go to the rows, but for those of a source that a later one would overwrite."""
    graph, keys = value.graph, value.graph.symbol(sort.into)
    (position,), targets = graph.indices(keys.shape), graph.symbol(graph.scratch(i64, keys.shape))
    row, source = unpacked(keys)
    is_last = (position + 1 == Long(len(keys))) | (unpacked(keys[position + 1])[0] != row)
    choose = Fold(
        graph.formula(row.apply("where", is_last, row, -1)), None, graph.formula(targets[source]), *[keys.shape] * 2
    )
    first, *others = graph.indices(value.shape)
    return [sort, choose], pieces(value, matrix[(targets[first], *others)].broadcast_to(value.shape)), []


def _combined(matrix: Symbol, combine: Callable[..., Any], value: Symbol, sort: Sort) -> Scattered:
    """The product goes to the workspace unrounded. Each row then takes in its sources, and is rounded once."""
    graph = value.graph
    value = value if dtypes.part(matrix.dtype) in FLOATS else value.astype(matrix.dtype)  # integers wrap first
    dtype = dtypes.working(promote(value.dtype, matrix.dtype))
    kept = pairs.each(lambda part: graph.symbol(graph.scratch(part.dtype, value.shape)), value)
    total = graph.accumulator(dtype, value.shape, 0)
    combined = returned(graph, combine(total.copy(), kept.converted(dtype)), "combine", value.shape)
    uses = {node for node in graph.nodes_in(combined) if node.op == "accumulator"}
    if graph.derived_in(combined) or not uses <= set(graph.nodes_in(total)):
        raise TraceError("combine must work element by element, with no reduction and no indexing")
    rounded, places = zip(*pieces(total, matrix), strict=True)
    combining = Combining.of(
        sort.into,
        graph.formula(*matrix.converted(dtype).parts),
        graph.formula(*combined.converted(dtype).parts),
        graph.formula(*rounded),
        tuple(map(graph.formula, places)),
        matrix.shape,
    )
    return [sort], pieces(value, kept), [combining]
