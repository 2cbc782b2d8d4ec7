"""The form of `einsum`. Nothing is permuted in memory: a matrix's coordinate is taken apart into its modes' indices."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
import numpy as np

from ..lang import Size
from ..lang.dtypes import DType, i64
from ..lang.formula import Node
from ..lang.symbol import Symbol
from .forms import Form, Matrices, product_sizes
from .subscripts import Labels, Subscripts

LONG_ENOUGH = 64  # elements, from which modes that lie together fill a tile, and the others join the batch


@attrs.frozen
class Modes:
    """The labels that make up each axis of the matrices, outermost first. Those of size 1 are in none."""

    terms: Sequence[Labels]  # of a, b and the result
    sizes: dict[str, int]
    batch: list[Labels]
    m: Labels
    n: Labels
    k: Labels

    @classmethod
    def of(cls, subscripts: Subscripts, a: Sequence[int], b: Sequence[int], *, merged: bool) -> "Modes":
        (*terms, result), sizes = subscripts.resolved([a, b])
        left, right = (
            [x for x, n in zip(term, shape, strict=True) if n != 1] for term, shape in zip(terms, (a, b), strict=True)
        )
        kept = [x for x in result if sizes[x] != 1]

        def free(own: list[str], other: list[str]) -> Labels:
            modes = "".join(x for x in kept if x not in other)
            runs = (modes[at:] for at in range(len(modes) + 1))
            run = next(x for x in runs if x in "".join(own) and x in "".join(kept))
            return modes[-1:] if not merged else run if math.prod(map(sizes.get, run)) >= LONG_ENOUGH else modes  # type: ignore[arg-type]

        m, n = free(left, right), free(right, left)
        k = "".join(dict.fromkeys(x for x in left + right if x not in result))
        return cls((*terms, result), sizes, [x for x in kept if x not in m + n], m, n, k)

    def axes(self, term: int) -> list[Labels]:
        return [*self.batch, *[(self.m, self.k), (self.k, self.n), (self.m, self.n)][term]]

    def index(self, term: int, shape: Sequence[int], indices: Any, digit: Any) -> tuple[list[Any], list[int]]:
        """Where a matrices' element lies in an array of a term's labels; and their shape. Batches broadcast."""
        own = {x: n for x, n in zip(self.terms[term], shape, strict=True) if n != 1}
        sizes = own if term == 2 else self.sizes | dict.fromkeys(set(self.batch) - own.keys(), 1)
        extents = [[sizes.get(x, 1) for x in axis] for axis in self.axes(term)]
        whole = [math.prod(each) for each in extents]
        found = {
            x: digit(coordinate, max(math.prod(each[at + 1 :]), 1), each[at]) if len(axis) > 1 else coordinate
            for axis, each, coordinate in zip(self.axes(term), extents, indices(whole), strict=True)
            for at, x in enumerate(axis)
        }
        return [found[x] if n != 1 else 0 for x, n in zip(self.terms[term], shape, strict=True)], whole


@attrs.frozen
class Contraction(Form):
    subscripts: Subscripts

    def tracing(self, a: Symbol, b: Symbol) -> AbstractContextManager[None]:
        self.subscripts.resolved([a.shape, b.shape])
        return nullcontext()

    def accumulator(self, a: Symbol, b: Symbol, dtype: DType, number: int) -> Symbol:
        (*_, result), sizes = self.subscripts.resolved([a.shape, b.shape])
        return a.graph.accumulator(dtype, [sizes[x] for x in result], number)

    def matrices(self, a: Symbol, b: Symbol, elementwise: bool) -> Matrices:
        graph, modes = a.graph, Modes.of(self.subscripts, a.shape, b.shape, merged=elementwise)
        result, zero = modes.terms[2], graph.constant(0, i64)
        size = functools.cache(lambda n, whose: graph.symbol(Size(n)).node)

        def digit(coordinate: Symbol, step: int, count: int) -> Symbol:
            numbers = (size(n, (coordinate.node, step, at)) for at, n in enumerate((step, count)))
            return Symbol(graph, graph.add(Node("digit", i64, (coordinate.node, *numbers))), coordinate.shape)

        def matricised(term: int, x: Symbol) -> Symbol:
            index, shape = modes.index(term, x.shape, graph.indices, digit)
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

        return Matrices(functools.partial(matricised, 0), functools.partial(matricised, 1), stored)

    def reference(self, a: Any, b: Any) -> tuple[Callable[[Any], Any], ...]:
        modes = Modes.of(self.subscripts, a.shape, b.shape, merged=False)
        result = modes.terms[2]

        def matricised(term: int, x: Any) -> Any:
            indices = functools.partial(np.indices, sparse=True)
            index, shape = modes.index(term, x.shape, indices, lambda at, step, count: at // step % max(count, 1))
            return x[None][np.zeros(shape, int), *index]

        def shown(x: Any) -> Any:
            index = dict(zip(result, np.indices([modes.sizes[y] for y in result], sparse=True), strict=True))
            anchor = np.zeros([modes.sizes[y] for y in result], int)
            return x[None][anchor, *(index[axis] if axis else 0 for axis in modes.axes(2))]

        return functools.partial(matricised, 0), functools.partial(matricised, 1), shown
