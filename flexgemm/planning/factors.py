"""The two operands as an operator's planes."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import ceil_div, dtypes, pairs
from ..lang.dtypes import PARTS, DType
from ..lang.formula import Node
from ..lang.functions import promote
from ..lang.symbol import Symbol
from ..lang.traced import call
from ..operators import Operator, Types
from ..operators.combination import Combination, Term
from .forms import Matrices


@attrs.frozen(eq=False)
class Codes:
    """An operand that is a `Quantised` along K, with everything seen as rows by K."""

    elements: Symbol
    words: Symbol
    bits: int
    parameters: tuple[Symbol, ...]


@attrs.frozen(eq=False)
class Entries:
    """An operand that is `Compressed`."""

    side: int
    pointers: Symbol
    indices: Symbol
    values: Symbol
    present: Symbol | None = None  # which of the other operand's elements are


@attrs.define(eq=False)
class Factors:
    a: Symbol
    b: Symbol
    batch: tuple[int, ...]
    shown: tuple[int, ...]  # the product's shape, to the epilogue
    matrices: Matrices
    operator: Operator
    identity: object
    types: Types
    codes: Sequence[Codes | None] = (None, None)
    entries: Entries | None = None
    scales: Sequence[Symbol | None] = (None, None)  # that `a` and `b` lack, as rows by K
    ranges: Sequence[tuple[Symbol, ...]] = ((), ())
    condition: Symbol | None = None  # the product is computed this way only if this holds
    retry: "Factors | None" = None  # what runs next if a sum is not finite
    # Filled in by `split`. A diagonal's product takes no sum, and so has no planes.
    product: Symbol | None = None  # as a function of the operator's sums, if it is not just those
    planes: list[dict[Any, list[Symbol]]] = attrs.Factory(list)  # of A as M x K and B as N x K, for each round
    scalars: list[dict[Any, Symbol]] = attrs.Factory(list)
    coarse: list[dict[Any, Symbol]] = attrs.Factory(list)  # the scales that vary along K
    failure: Symbol | None = None  # what calls for the retry, if the sums themselves cannot

    @property
    def sums(self) -> tuple[tuple[Term, ...], ...]:
        """For each part of the product, the products of parts that make it. A real operand has only one part."""
        left, right = len(self.a.parts), len(self.b.parts)
        table = pairs.products(self.a.dtype if left > 1 else self.b.dtype)
        return tuple(tuple(term for term in terms if term[0] < left and term[1] < right) for terms in table)

    @property
    def results(self) -> int:
        """How many arrays the operator finishes with."""
        return len(self.sums) * self.operator.rounds + len(self.operator.extras)

    @property
    def sizes(self) -> tuple[int, int, int]:
        (m, k), n = (1, *self.a.shape)[-2:], self.b.shape[-1] if self.b.ndim > 1 else 1
        return m, n, k

    def split(self, masks: Sequence[Symbol | None] = (None, None)) -> "Factors":
        """Fill in the planes: the operator's for each part, and for each mask, one called "present"."""
        if self.operator.rounds > 1 and len(self.sums) > 1:
            raise TypeError(f"{type(self.operator).__name__} has rounds, and so takes only real numbers")
        self.planes, self.scalars, self.coarse = [], [], []
        operands = rows_by_k(self.a, 0), rows_by_k(self.b, 1)
        by_parts = len(self.sums) > 1 and not self.operator.takes_pairs
        exponents = [self._exponents(x) for x in operands]
        for side, (x, exponent, mask, scale) in enumerate(zip(operands, exponents, masks, self.scales, strict=True)):
            wide = (part.converted(self.types.accumulator) for part in x.parts)
            parts = x.parts if exponent is None else [call("scalb", part, -exponent) for part in wide]
            parts = [x] if self.operator.takes_pairs else parts
            planes: dict[Any, list[Symbol]] = {
                (which, name): list(map(x.graph.symbol, plane if isinstance(plane, list) else [plane]))
                for which, part in enumerate(parts)
                for name, plane in self.operator.planes(part, self.types).items()
            }
            planes |= {} if mask is None else {(None, "present"): [rows_by_k(mask, side)]}
            planes = planes if by_parts else {name: y for (_, name), y in planes.items()}
            shape = (*self.batch, x.shape[-2], ceil_div(x.shape[-1], self.operator.group))
            self.planes.append({name: [z.broadcast_to(shape) for z in y] for name, y in planes.items() if y[0].ndim})
            self.scalars.append({name: y[0] for name, y in planes.items() if not y[0].ndim})
            self.coarse.append({"scale": scale.broadcast_to(shape)} if scale is not None and k_block(scale) else {})
        self._restore(exponents)
        self.operator = Combination(self.operator, self.sums) if by_parts else self.operator
        return self

    def _exponents(self, x: Symbol) -> Any:
        """The parts of a pair are added to each other, and so must share theirs."""
        if type(self.operator).exponents is Operator.exponents:
            return None
        wide = (abs(part.converted(self.types.accumulator)) for part in x.parts)
        return self.operator.exponents(functools.reduce(np.maximum, wide)) if x.shape[-1] else None

    def _restore(self, exponents: Sequence[Any]) -> None:
        """Set `product`: the rounds are combined, and what was taken out of the rows and columns is put back."""
        graph, rounds, shape = self.a.graph, self.operator.rounds, (*self.batch, *self.sizes[:2])
        gains: list[Any] = [
            x[..., :1].mT if side else x[..., :1]
            for side, x in enumerate(self.scales)
            if x is not None and not k_block(x)
        ]
        if rounds == 1 and exponents[0] is None and not gains:
            return
        dtype = self.types.factor if rounds > 1 else self.types.accumulator
        parts: list[Any] = [graph.accumulator(dtype, shape, at) for at in range(len(self.sums) * rounds)]
        parts = [self.operator.combined(parts)] if rounds > 1 else parts
        if exponents[0] is not None:
            parts = [call("scalb", part, exponents[0] + exponents[1].mT) for part in parts]
            self.failure = ~(np.isfinite(exponents[0]).all() & np.isfinite(exponents[1]).all()) if rounds > 1 else None
        if gains:  # together, for a large one alone might overflow the sum
            gain = functools.reduce(np.multiply, gains)
            parts = [part.converted(gain.dtype) * gain for part in parts]
        kind = product_type(self.operator, self.a, self.b, parts[0].dtype)
        self.product = graph.paired(kind, *parts) if kind in PARTS else parts[0]

    @property
    def symbols(self) -> list[Symbol]:
        """All that its passes read."""
        planes = (x for side in self.planes for rounds in side.values() for x in rounds)
        values = (x for side in (*self.scalars, *self.coarse) for x in side.values())
        optional = (x for x in (self.condition, self.product, self.failure) if x is not None)
        retry = self.retry.symbols if self.retry else []
        return [*planes, *values, *self.ranges[0], *self.ranges[1], *self.matrices.slices, *optional, *retry]

    def inlined(self, x: Symbol) -> Symbol:
        """With `product` in place of the accumulator."""
        graph = x.graph
        parts: tuple[Symbol, ...] = () if self.product is None else self.product.parts

        def replaced(node: Node) -> Node:
            if node.op != "accumulator" or node.detail >= len(parts):
                return node
            part: Symbol = parts[node.detail]
            return graph.nodes[part.at([Symbol(graph, arg, ()) for arg in node.args], ()).node]

        return x.rewritten(replaced) if parts else x


def product_type(operator: Operator, a: Any, b: Any, parts: DType) -> DType:
    """`parts`, as complex or dual numbers if either operand has those."""
    if not (kinds := [x.dtype for x in (a, b) if x.dtype in PARTS]):
        return parts
    if not operator.is_product:
        raise TypeError(
            f"{type(operator).__name__} cannot multiply {dtypes.name(kinds[0])} numbers, as it is not the ordinary "
            "product; a transform can make them real"
        )
    return dtypes.like(promote(*kinds), parts)


def rows_by_k(x: Symbol, side: int) -> Symbol:
    return x[None] if x.ndim == 1 else x.mT if side else x


def k_block(x: Symbol) -> int:
    """For an array of rows by K, see `Formula.block`."""
    return x.graph.formula(x).block(-1)
