"""The forms of `ragged_matmul`. Each is a batch with a product for each group, of which only a part is computed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import attrs
import numpy as np

from ..component import Array, Component
from ..lang import Long, Tensor
from ..lang.dtypes import INTEGERS, DType, i32, i64, u64
from ..lang.formula import Node
from ..lang.symbol import Symbol
from ..lang.traced import Traced
from ..layouts import Layout
from .forms import Form, Matrices, product_sizes

# While a ragged product is traced: each row's group, as a column, and the number of groups.
_GROUPS: ContextVar[tuple[Symbol, int]] = ContextVar("groups")


@attrs.frozen
class PerGroup(Layout):
    values: Array

    @property
    def shape(self) -> tuple[int, ...]:
        if (groups := _GROUPS.get(None)) is None:
            raise TypeError("per_group is for epilogues and transforms, in a ragged_matmul of groups of rows")
        if len(shape := tuple(map(int, self.values.shape))) not in (1, 2) or shape[0] != groups[1]:
            raise ValueError(f"per_group needs a value or a row for each of {groups[1]} groups, not the shape {shape}")
        return len(groups[0]), (*shape, 1)[1]

    def element(self, i: Any, j: Any) -> Any:
        return self.values[(_GROUPS.get()[0], j)[: self.values.ndim]]


def per_group(x: Any) -> Any:
    """In `ragged_matmul`, for each row, its group's value or row of `x`. Use it on an operand, or in an epilogue."""
    layout = PerGroup(x)
    if isinstance(x, Symbol):
        return layout.element(*x.graph.indices(layout.shape)).broadcast_to(layout.shape)
    return x.apply("per_group", x) if isinstance(x, Traced) else layout


@attrs.frozen
class _Ragged(Form, Component):
    sizes: Array

    def _check(self, a: Symbol, b: Symbol, fits: bool) -> None:
        if not fits or a.ndim != 2 or self.sizes.ndim != 1:
            shapes = ", ".join(str(tuple(map(int, x.shape))) for x in (a, b, self.sizes))
            raise ValueError(
                f"ragged_matmul needs (T, K), (G, K, N) with G > 0, or (M, T), (T, N); and (G,) sizes; not {shapes}"
            )
        if self.sizes.dtype not in INTEGERS:
            raise TypeError(f"group_sizes must be integers, not {self.sizes.dtype}")
        product_sizes(a.shape, b.shape)

    def _clamped(self, total: int) -> Any:
        return np.clip(self.sizes.converted(u64 if self.sizes.dtype == u64 else i64), 0, Long(total)).converted(i64)

    def reference(self, a: Any, b: Any) -> tuple[Callable[[Any], Any], ...]:
        raise TypeError("a ragged product has no reference; take that of each group")


def _before(sizes: Symbol) -> Any:
    """For each group, the sum of the earlier ones' sizes. Like any reduction, it is made only if a step reads it."""
    later, earlier = sizes.graph.indices(sizes.shape * 2)
    return np.where(earlier < later, sizes, 0).sum(1)


def _keeps_rows(value: Symbol, by_row: Sequence[Tensor], rows: int) -> bool:
    """`by_row` are the reductions of the product."""
    graph = value.graph
    reads = (x for x in graph.nodes_in(value) if x.op == "read" and graph.arguments[x.detail] in by_row)
    firsts = {x.args[0] for x in reads}
    return not firsts or (value.shape[:1] == (rows,) and (rows == 1 or firsts == {graph.coordinate(-value.ndim)}))


@attrs.frozen
class RaggedRows(_Ragged):
    def terms(self, a: Sequence[int], b: Sequence[int]) -> list[str]:
        return ["tk", "gkn", "tn"]

    @contextlib.contextmanager
    def tracing(self, a: Symbol, b: Symbol) -> Iterator[None]:
        self._check(a, b, b.ndim == 3 and self.sizes.shape == b.shape[:1] != (0,))
        sizes, (row, _) = self._clamped(len(a)), a.graph.indices(a.shape)
        token = _GROUPS.set(((_before(sizes) + sizes <= row).sum(1, keepdims=True), len(b)))
        try:
            yield
        finally:
            _GROUPS.reset(token)

    def accumulator(self, a: Symbol, b: Symbol, dtype: DType, number: int) -> Symbol:
        return a.graph.accumulator(dtype, (len(a), b.shape[-1]), number)

    def finished(self, values: Sequence[Symbol]) -> list[Symbol]:
        """Rows past the last group become zeros. In a main loop, a row's group is just its tile's."""
        (groups, count), results = _GROUPS.get(), []
        graph, rows = groups.graph, len(groups)
        by_row = graph.derived_in(groups)  # and the reductions of whatever depends on the product, or on those
        for derived in graph.derived:
            if graph.uses_accumulator(*derived.terms) or graph.derived_in(*derived.terms) & by_row:
                by_row.add(derived)
        if any(x.tensor.shape[:1] != (rows,) for x in by_row):
            raise ValueError("the epilogue of ragged_matmul can reduce along each row, but not across rows")
        slow, fast = graph.nodes[groups.broadcast_to((rows, 2)).node], Node("coordinate", i64, (), -3)
        for value in values:
            if not _keeps_rows(value, [x.tensor for x in by_row], rows):
                raise ValueError(
                    "each result of ragged_matmul must have the product's rows as its first axis, in order"
                )
            if value.shape[:1] == (rows,) and (value.ndim > 1 or graph.derived_in(value) & by_row):
                inside = groups[:, 0][:, *[None] * (value.ndim - 1)] < Long(count)
                value, final = value.apply("where", inside, value, np.zeros_like(value)), value.final
                value = value.rewritten(lambda x: fast if x == slow else x) if graph.uses_accumulator(value) else value
                value.final = final
            results.append(value)
        return results

    def matrices(self, a: Symbol, b: Symbol, place: Symbol | None, ordered_k: bool) -> Matrices:
        def own(node: Node) -> Node:
            return node._replace(args=(a.graph.coordinate(-3), *node.args)) if node.op == "accumulator" else node

        def stored(x: Symbol) -> Symbol | None:
            return Symbol(a.graph, x.rewritten(own).node, (len(b), *x.shape)) if x.ndim == 2 else None

        return Matrices(lambda x: x[None], lambda x: x, stored, groups=self._clamped(len(a)))


@attrs.frozen
class RaggedDepth(_Ragged):
    def terms(self, a: Sequence[int], b: Sequence[int]) -> list[str]:
        return ["mt", "tn", "gmn"]

    def tracing(self, a: Symbol, b: Symbol) -> contextlib.AbstractContextManager[None]:
        self._check(a, b, b.ndim == 2)
        return contextlib.nullcontext()

    def accumulator(self, a: Symbol, b: Symbol, dtype: DType, number: int) -> Symbol:
        if number:
            raise TypeError("with groups along K, an operator cannot return more than its sums, such as a witness")
        return a.graph.accumulator(dtype, (len(self.sizes), len(a), b.shape[-1]), number)

    def matrices(self, a: Symbol, b: Symbol, place: Symbol | None, ordered_k: bool) -> Matrices:
        starts, batch = _before(sizes := self._clamped(len(b))), (len(self.sizes), *a.shape)
        ends = tuple(np.minimum(x, Long(len(b))).converted(i32) for x in (starts, starts + sizes))
        return Matrices(lambda x: x.broadcast_to(batch), lambda x: x, lambda x: x if x.ndim == 3 else None, slices=ends)
