"""The form of `einsum`. Nothing is permuted in memory: a matrix's coordinate is taken apart into its modes' indices."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
import numpy as np

from ..lang.dtypes import DType, i64
from ..lang.formula import Node
from ..lang.symbol import Symbol
from ..lang.tensor import row_major
from .forms import Form, Matrices, product_sizes
from .modes import Modes, Strides
from .subscripts import Labels, Subscripts


def _strides(x: Symbol, term: Labels) -> Strides:
    """Those of the first array of its full size that it reads; failing that, as if it were contiguous."""
    formula = x.graph.formula(x)
    views = (attrs.evolve(formula, outputs=(number,)).view(x.shape) for number in formula.free_reads)
    whole = (
        view.strides
        for view in views
        if view is not None and all(s or n == 1 for n, s in zip(x.shape, view.strides, strict=True))
    )
    strides: Strides = {}
    for label, extent, stride in zip(term, x.shape, next(whole, row_major(x.shape)), strict=True):
        if extent != 1:
            strides[label] = strides.get(label, 0) + stride
    return strides


@attrs.frozen
class Contraction(Form):
    subscripts: Subscripts

    def tracing(self, a: Symbol, b: Symbol) -> AbstractContextManager[None]:
        self.subscripts.resolved([a.shape, b.shape])
        return nullcontext()

    def accumulator(self, a: Symbol, b: Symbol, dtype: DType, number: int) -> Symbol:
        (*_, result), sizes = self.subscripts.resolved([a.shape, b.shape])
        return a.graph.accumulator(dtype, [sizes[x] for x in result], number)

    def terms(self, a: Sequence[int], b: Sequence[int]) -> list[Labels]:
        return self.subscripts.resolved([a, b])[0]

    def _modes(self, a: Symbol, b: Symbol, place: Symbol | None, ordered_k: bool) -> tuple[Modes, Labels]:
        """And the order that the result is staged in, if it is."""
        modes = Modes.of(self.subscripts, a.shape, b.shape)
        if place is None:
            return modes.single, ""
        strides = list(map(_strides, (a, b, place), modes.terms))
        if staged := modes.staging(strides):
            strides[2] = dict(zip(staged, row_major([modes.sizes[x] for x in staged]), strict=True))
        return modes.fitted(strides, ordered_k), staged

    def matrices(self, a: Symbol, b: Symbol, place: Symbol | None, ordered_k: bool) -> Matrices:
        graph, (modes, staged) = a.graph, self._modes(a, b, place, ordered_k)
        result, zero = modes.terms[2], graph.constant(0, i64)

        def matricised(term: int, x: Symbol) -> Symbol:
            index, shape = modes.index(term, x.shape, graph.indices)
            product_sizes([*shape, 1], [1])  # which refuses an axis that is too long
            return x.at(list(map(graph.symbol, index)), shape)

        def own(node: Node) -> Node:
            """An accumulator's index, by the matrices' axes."""
            if node.op != "accumulator":
                return node
            index = (
                graph.coordinate(at) if len(axis) > 1 else node.args[result.index(axis)] if axis else zero
                for at, axis in enumerate(modes.axes(2), -2 - len(modes.batch))
            )
            return node._replace(args=tuple(index))

        def stored(x: Symbol) -> Symbol | None:
            fits = x.ndim == len(result) and all(
                modes.sizes[y] != 1 or n == 1 for y, n in zip(result, x.shape, strict=True)
            )
            return matricised(2, x).rewritten(own) if fits else None

        def spread(x: Symbol, term: Labels) -> Symbol:
            labels = [*result, *modes.k]
            index = dict(zip(labels, graph.indices(shape := [modes.sizes[y] for y in labels]), strict=True))
            return x.at([graph.symbol(0) if n == 1 else index[y] for y, n in zip(term, x.shape, strict=True)], shape)

        def factors() -> tuple[Symbol, Symbol]:
            return spread(a, modes.terms[0]), spread(b, modes.terms[1])

        order = tuple(sorted(range(len(result)), key=lambda at: staged.find(result[at]))) if staged else ()
        left, right = (functools.partial(matricised, side) for side in (0, 1))
        if 0 in modes.sizes.values():
            return Matrices(left, right, stored, staged=order)
        return Matrices(left, right, stored, spread=factors, summed=len(modes.k), staged=order if modes.k else ())

    def reference(self, a: Any, b: Any) -> tuple[Callable[[Any], Any], ...]:
        modes = Modes.of(self.subscripts, a.shape, b.shape).single
        result = modes.terms[2]

        def matricised(term: int, x: Any) -> Any:
            index, shape = modes.index(term, x.shape, functools.partial(np.indices, sparse=True))
            return x[None][np.zeros(shape, int), *index]

        def shown(x: Any) -> Any:
            index = dict(zip(result, np.indices([modes.sizes[y] for y in result], sparse=True), strict=True))
            anchor = np.zeros([modes.sizes[y] for y in result], int)
            return x[None][anchor, *(index[axis] if axis else 0 for axis in modes.axes(2))]

        return functools.partial(matricised, 0), functools.partial(matricised, 1), shown
