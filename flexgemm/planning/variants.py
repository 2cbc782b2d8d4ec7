"""The ways to compute one product: shortcuts, retries, and what is done about absent elements."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from ..lang import dtypes
from ..lang.dtypes import FLOATS, DType, boolean
from ..lang.symbol import Symbol
from ..operators import Operator, OrAnd, Ozaki, Product, Promoted, Semiring
from .factors import Factors, rows_by_k

TINY_TERMS, TINY_DEPTH, TINY_BATCH = 128, 8, 256
DOTS_FROM = 2**12  # terms in all


@attrs.frozen(eq=False)
class Pattern:
    """Which of an operand's elements exist."""

    layout: str
    present: Symbol
    k_range: tuple[Symbol, ...]  # the first and last k, from a tile's first and last row or column; or nothing

    @property
    def is_diagonal(self) -> bool:
        ends = self.present.graph.formula(*self.k_range)
        return ends.affine_forms(2, ends.outputs) == [[1, 0, 0], [0, 1, 0]]


def written_out(plain: Factors) -> list[Factors]:
    """Where a tile would be nearly empty, each element as a formula.

    That is if matrices are tiny, if nothing is summed, or if no element is used twice: then the sums are a fold's.
    """
    (m, n, k), dtype, matrices = plain.sizes, plain.types.accumulator, plain.matrices
    if type(plain.operator) is not Product:
        return []

    def wide(x: Symbol) -> Symbol:
        return x.converted(dtypes.like(x.dtype, dtype))

    if 0 < m * n * k <= TINY_TERMS and k <= TINY_DEPTH and math.prod(plain.batch) >= TINY_BATCH and matrices.in_order:
        terms = [wide(plain.a)[..., at, None] * wide(plain.b)[..., None, at, :] for at in range(k)]
        return [attrs.evolve(plain, product=sum(terms[1:], terms[0]).broadcast_to((*plain.batch, m, n)))]
    is_reused = any(uses > 1 and not _is_uniform(x) for x, uses in ((plain.a, n), (plain.b, m)))
    is_folded = not is_reused and math.prod((*plain.batch, m, n, k)) >= DOTS_FROM
    if matrices.spread is None or (matrices.summed and not is_folded):
        return []
    a, b = map(wide, matrices.spread())
    product = a * b
    axes = tuple(range(-matrices.summed, 0))
    return [attrs.evolve(plain, product=product.sum(axes, product.dtype) if axes else product)]


def _is_uniform(x: Symbol) -> bool:
    return all(node.op != "coordinate" for node in x.graph.nodes_in(x))


def variants(plain: Factors, patterns: Sequence[Pattern | None], capability: int) -> list[Factors]:
    """The ways to compute the product. Which of them runs is decided on the device."""
    if any(patterns):
        return _with_absent_elements(plain, patterns)
    shortcut = plain.operator.shortcut(rows_by_k(plain.a, 0), rows_by_k(plain.b, 1), capability)
    if shortcut is None or plain.matrices.member:
        return [_with_retry(plain, plain.operator.retry)]
    condition, faster = plain.a.graph.symbol(shortcut[0]).converted(boolean), shortcut[1]
    if condition.ndim:
        raise TypeError(f"a shortcut's condition must be one value, not of shape {condition.shape}; use np.all")
    ways = attrs.evolve(plain, operator=faster, condition=condition), attrs.evolve(plain, condition=~condition)
    return [_with_retry(way, way.operator.retry) for way in ways]


def _with_retry(first: Factors, retry: Operator | None, masks: Sequence[Symbol | None] = (None, None)) -> Factors:
    types = attrs.evolve(first.types, partial=None)
    first.retry = None if retry is None else attrs.evolve(first, operator=retry, types=types).split(masks)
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
        if (
            pattern
            and pattern.is_diagonal
            and isinstance(operator, Product | Promoted | Ozaki)
            and plain.matrices.in_order
        ):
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
