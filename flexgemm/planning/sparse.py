"""A product with a `Compressed` operand. That is traced as an array whose element is an entry's value."""

import math
from collections.abc import Sequence
from typing import Any

import attrs

from ..kernels.folding import run_length
from ..kernels.row_sums import THREADS, RowSums
from ..lang import Size, ceil_div, pairs
from ..lang.dtypes import INTEGERS, boolean, i32, i64
from ..lang.symbol import Symbol
from ..operators.termwise import Termwise
from .factors import Entries, Factors, product_type
from .problem import Fold, Step
from .sweep import Store

MOST_LANES, MOST_RUNS = 8, 2
LONGEST = 64, 128  # the bounds on a short row's entries, for each of its sharers
SEEKERS = 256  # that fill a GPU


def entry_values(layout: Any, shape: tuple[int, ...], side: int, entries: list[Entries]) -> Symbol:
    """For a layout with symbols in its fields. Its arrays join `entries`."""
    if layout.by_columns != bool(side):
        raise TypeError("a Compressed operand must be by rows on the left of a product, and by columns on its right")
    if layout.pointers.dtype not in INTEGERS or layout.indices.dtype not in INTEGERS:
        raise TypeError(
            f"Compressed needs integer pointers and indices, not {layout.pointers.dtype} and {layout.indices.dtype}"
        )
    entries.append(Entries(side, layout.pointers, layout.indices, layout.values))
    graph, dtype = entries[-1].values.graph, layout.values.dtype
    if len(shape) == 1:
        return graph.accumulator(dtype, (*shape, 1), 0)[:, 0] if side else graph.accumulator(dtype, (1, *shape), 0)[0]
    return graph.accumulator(dtype, shape, 0)


def with_entries(plain: Factors, entries: Sequence[Entries], present: Symbol | None) -> Factors:
    if len(entries) > 1:
        raise TypeError("both operands are sparse; that is a product for fg.spgemm")
    if plain.batch:
        raise ValueError(f"a sparse matrix takes a matrix or a vector, but not a batch of {plain.batch}")
    stored, graph = (plain.a, plain.b)[entries[0].side], plain.a.graph
    if stored.ndim == 1:
        stored = stored[:, None] if entries[0].side else stored[None]
        plain = attrs.evolve(plain, b=stored) if entries[0].side else attrs.evolve(plain, a=stored)
    if not _is_elementwise([stored]) or any(graph.uses_accumulator(*x.terms) for x in graph.derived_in(stored)):
        raise TypeError("a sparse operand's transform sees only its entries, and so must work element by element")
    planes = [{"value": [x]} for x in (plain.a, plain.b)]
    return attrs.evolve(plain, planes=planes, entries=attrs.evolve(entries[0], present=present))


def _is_elementwise(values: Sequence[Symbol]) -> bool:
    """For matrices: whether each element takes only its own of the accumulator's."""
    graph, shape = values[0].graph, values[0].shape
    uses = (node.args for node in graph.nodes_in(*values) if node.op == "accumulator")
    return all(x == graph.coordinate(at) or shape[at] == 1 for args in uses for at, x in enumerate(args, -2))


def sparse_pass(factors: Factors, stores: Sequence[Store]) -> list[Step]:
    """An epilogue that is not elementwise gets the sums from the workspace."""
    graph, shape = factors.a.graph, factors.sizes[:2]
    if all(x.monoid is None and len(x.terms) == 1 and x.shape == factors.shown for x in stores):
        values: list[Any] = [factors.matrices.stored(x.terms[0]) for x in stores]
        places = [factors.matrices.stored(x.place) for x in stores]
        if _is_elementwise(values):
            return [_row_sums(factors, values, places)]
    dtype = product_type(factors.operator, factors.a, factors.b, factors.types.accumulator)
    sums = graph.accumulator(dtype, shape, 0)
    kept = pairs.each(lambda part: graph.symbol(graph.scratch(part.dtype, shape)), sums)
    inlined = attrs.evolve(factors, product=kept).inlined
    folds = (
        Fold(graph.formula(*map(inlined, x.terms)), x.monoid, graph.formula(x.place), x.shape, x.place.shape)
        for x in stores
    )
    return [_row_sums(factors, sums.parts, kept.parts), *folds]


def _row_sums(factors: Factors, values: Sequence[Any], places: Sequence[Any]) -> RowSums:
    """With the sparse operand on the right, it is the transposed product."""
    entries, graph, operator = factors.entries, factors.a.graph, factors.operator
    assert entries is not None

    def oriented(x: Symbol) -> Symbol:
        return x[:, None] if x.ndim == 1 else x.mT if entries.side else x

    left, right = map(oriented, (factors.a, factors.b)[:: -1 if entries.side else 1])
    (m, k), n, count = left.shape, right.shape[1], len(entries.values)
    dtype = product_type(operator, left, right, factors.types.accumulator)
    run = min(16 // max(right.itemsize, dtype.itemsize // 2), _power(n))
    lanes = min(_power(ceil_div(n, run * MOST_RUNS)), MOST_LANES)
    sharers = min(max(MOST_LANES // lanes, 1) * 2 if lanes < 4 else 1, _power(count // max(4 * m, 1)))
    longest = sharers * min(max(4 * count // max(m * sharers, 1), LONGEST[0]), LONGEST[1])
    formulas = [graph.formula(oriented(x)) for x in places]
    return RowSums(
        graph.formula(*map(oriented, values)),
        tuple(formulas),
        graph.formula(_signed(entries.pointers)),
        graph.formula(_signed(entries.indices), *entries.values.parts),
        graph.formula(*left.parts),
        graph.formula(*right.parts),
        None if entries.present is None else graph.formula(oriented(entries.present).converted(boolean)),
        Termwise(operator, factors.identity, factors.types, dtype, is_transposed=bool(entries.side)),
        (Size(m), Size(n), Size(k), Size(count)),
        lanes,
        sharers,
        run,
        min(MOST_RUNS, max(ceil_div(n, run * lanes), 1)),
        tuple(math.gcd(run, run_length(x, (m, n))) for x in formulas),
        Size(longest),
        Size(_seekers(m, count, longest, THREADS // (lanes * sharers))),
    )


def _seekers(rows: int, entries: int, longest: int, rows_in_block: int) -> int:
    """Enough to see every row. They outnumber the blocks that short rows need only if many rows may be long.

    Rows are dealt to them in turn, so their number is a prime, and not one beside a power of two: a recursive graph's
    long rows are those with few bits set, which would all fall to a few of them.
    """
    if entries <= longest:
        return 0
    wanted = SEEKERS if 2 * entries > rows * longest else min(SEEKERS, ceil_div(rows, rows_in_block))
    count = max(wanted, ceil_div(rows, THREADS))
    while count > 3 and not _deals_evenly(count):
        count += 1
    return min(count, rows)


def _deals_evenly(count: int) -> bool:
    is_prime = all(count % divisor for divisor in range(2, math.isqrt(count) + 1))
    return is_prime and (count - 1).bit_count() > 1 and (count + 1).bit_count() > 1


def _signed(x: Symbol) -> Symbol:
    return x if x.dtype == i32 else x.converted(i64)


def _power(x: int) -> int:
    """The least power of two that is not under it."""
    return 1 << max(x - 1, 0).bit_length()
