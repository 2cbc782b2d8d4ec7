"""The two operands as an operator's planes, and what is done about their absent elements."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import ceil_div, dtypes, pairs
from ..lang.dtypes import FLOATS, PARTS, DType, boolean
from ..lang.formula import Node
from ..lang.functions import promote
from ..lang.symbol import Symbol
from ..operators import Operator, OrAnd, Product, Semiring, Split, Types
from ..operators.combination import Combination, Term


@attrs.frozen(eq=False)
class Pattern:
    """Which of an operand's elements exist."""

    layout: str
    present: Symbol
    k_range: tuple[Symbol, ...]  # the first and last k, from a tile's first and last row or column; or nothing

    @property
    def is_diagonal(self) -> bool:
        forms = self.present.graph.formula(*self.k_range).affine_forms(2)
        return [None if form is None else form.tolist() for form in forms] == [[1, 0, 0], [0, 1, 0]]


@attrs.define(eq=False)
class Factors:
    a: Symbol
    b: Symbol
    batch: tuple[int, ...]
    operator: Operator
    identity: object
    types: Types
    ranges: Sequence[tuple[Symbol, ...]] = ((), ())
    condition: Symbol | None = None  # the product is computed this way only if this holds
    retry: "Factors | None" = None  # what runs next if a sum is not finite
    product: Symbol | None = None  # if it takes no sum, and so no pass
    planes: list[dict[Any, Symbol]] = attrs.Factory(list)  # of A as M x K, and of B as N x K
    scalars: list[dict[Any, Symbol]] = attrs.Factory(list)

    @property
    def sums(self) -> tuple[tuple[Term, ...], ...]:
        """For each part of the product, the products of parts that make it. A real operand has only one part."""
        left, right = len(self.a.parts), len(self.b.parts)
        table = pairs.products(self.a.dtype if left > 1 else self.b.dtype)
        return tuple(tuple(term for term in terms if term[0] < left and term[1] < right) for terms in table)

    @property
    def results(self) -> int:
        """How many arrays the operator finishes with."""
        return len(self.sums) + len(self.operator.extras)

    def split(self, masks: Sequence[Symbol | None] = (None, None)) -> "Factors":
        """Fill in the planes: the operator's for each part, and for each mask, one called "present"."""
        self.planes, self.scalars = [], []
        for side, (operand, mask) in enumerate(zip((self.a, self.b), masks, strict=True)):
            x = _rows_by_k(operand, side)
            planes: dict[Any, Symbol] = {
                (which, name): x.graph.symbol(plane)
                for which, part in enumerate(x.parts)
                for name, plane in self.operator.planes(part, self.types).items()
            }
            planes |= {} if mask is None else {(None, "present"): _rows_by_k(mask, side)}
            planes = planes if len(self.sums) > 1 else {name: y for (_, name), y in planes.items()}
            shape = (*self.batch, x.shape[-2], ceil_div(x.shape[-1], self.operator.group))
            self.planes.append({name: y.broadcast_to(shape) for name, y in planes.items() if y.ndim})
            self.scalars.append({name: y for name, y in planes.items() if not y.ndim})
        self.operator = Combination(self.operator, self.sums) if len(self.sums) > 1 else self.operator
        return self

    @property
    def symbols(self) -> list[Symbol]:
        planes = (x for group in (*self.planes, *self.scalars) for x in group.values())
        optional = [*([] if self.condition is None else [self.condition]), *(self.retry.symbols if self.retry else [])]
        return [*planes, *self.ranges[0], *self.ranges[1], *optional]

    def inlined(self, x: Symbol) -> Symbol:
        """With the product written into it, if each of its sums has only one term."""
        graph, product = x.graph, self.product

        def replaced(node: Node) -> Node:
            if product is None or node.op != "accumulator":
                return node
            part: Symbol = product.parts[node.detail]
            return graph.nodes[part.at([Symbol(graph, arg, ()) for arg in node.args], ()).node]

        return x if product is None else x.rewritten(replaced)

    def as_matrices(self, x: Symbol) -> Symbol:
        """With the axes that a vector's product lacks."""
        return x[..., slice(None) if self.a.ndim > 1 else None, slice(None) if self.b.ndim > 1 else None]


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


def _rows_by_k(x: Symbol, side: int) -> Symbol:
    return x[None] if x.ndim == 1 else x.mT if side else x


def variants(plain: Factors, patterns: Sequence[Pattern | None], capability: int) -> list[Factors]:
    """The ways to compute the product. Which of them runs is decided on the device."""
    if any(patterns):
        return _with_absent_elements(plain, patterns)
    shortcut = plain.operator.shortcut(_rows_by_k(plain.a, 0), _rows_by_k(plain.b, 1), capability)
    if shortcut is None:
        return [_with_retry(plain, plain.operator.retry)]
    condition, faster = plain.a.graph.symbol(shortcut[0]).converted(boolean), shortcut[1]
    if condition.ndim:
        raise TypeError(f"a shortcut's condition must be one value, not of shape {condition.shape}; use np.all")
    ways = attrs.evolve(plain, operator=faster, condition=condition), attrs.evolve(plain, condition=~condition)
    return [_with_retry(way, way.operator.retry) for way in ways]


def _with_retry(first: Factors, retry: Operator | None, masks: Sequence[Symbol | None] = (None, None)) -> Factors:
    first.retry = None if retry is None else attrs.evolve(first, operator=retry).split(masks)
    return first.split()


def _with_absent_elements(plain: Factors, patterns: Sequence[Pattern | None]) -> list[Factors]:
    """A semiring tests each term for absence. In the ordinary product a zero will do, unless it meets an Inf or a NaN.

    So only if a sum is not finite is the product run again, as a semiring.
    """
    operator, masks = plain.operator, [None if pattern is None else pattern.present for pattern in patterns]
    a, b = (
        x if mask is None else x.apply("where", mask, x, np.zeros((), dtypes.part(x.dtype)))
        for x, mask in zip((plain.a, plain.b), masks, strict=True)
    )
    zeroed = attrs.evolve(plain, a=a, b=b, ranges=[() if pattern is None else pattern.k_range for pattern in patterns])
    if isinstance(operator, Semiring):
        return [zeroed.split(masks)]
    if (not operator.is_product and type(operator) is not OrAnd) or operator.group > 1:
        name = next(pattern.layout for pattern in patterns if pattern)
        raise TypeError(f"{name} cannot be used with {type(operator).__name__}, which has no rule for absent elements")
    for side, pattern in enumerate(patterns):
        if pattern and pattern.is_diagonal and type(operator) in (Product, Split) and min(a.ndim, b.ndim) > 1:
            product = _single_terms(a, b, masks, side, plain.batch, plain.types.accumulator)
            return [attrs.evolve(zeroed, product=product)]
    facing = [dtypes.part(x.dtype) for x, other in zip((b, a), patterns, strict=True) if other]
    may_fail = operator.retry is not None or (operator.is_product and any(dtype in FLOATS for dtype in facing))
    return [_with_retry(zeroed, Semiring(np.add, np.multiply, 0) if may_fail else None, masks)]


def _single_terms(
    a: Symbol, b: Symbol, masks: Sequence[Symbol | None], side: int, batch: tuple[int, ...], dtype: DType
) -> Symbol:
    """The product when the operand on `side` is diagonal, so that k is the row, or the column."""
    *problem, i, j = a.graph.indices((*batch, a.shape[-2], b.shape[-1]))
    k = (i, j)[side]

    def at(x: Symbol, row: Symbol, column: Symbol) -> Symbol:
        return x.broadcast_to((*batch, *x.shape[-2:]))[(*problem, row, column)]

    a, b = (x.converted(dtypes.like(x.dtype, dtype)) for x in (a, b))
    product: Symbol = at(a, i, k) * at(b, k, j)
    for mask, index in zip(masks, ((i, k), (k, j)), strict=True):
        product = product if mask is None else product.apply("where", at(mask, *index), product, 0)
    return product
