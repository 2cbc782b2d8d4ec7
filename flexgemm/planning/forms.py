"""Forms: how a call's two arrays, and its result, are seen as a batch of matrix products."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import attrs
import numpy as np

from ..lang.dtypes import DType
from ..lang.symbol import Symbol
from .subscripts import Labels, Subscripts

MAX_EXTENT = 2**31 - 2**16  # sizes are int32 in kernels, with room for a tile's overhang


@attrs.frozen(eq=False)
class Matrices:
    """What main loops compute. `left` and `right` take arrays of the operands' shapes, and `stored` the result's."""

    left: Callable[[Symbol], Symbol]
    right: Callable[[Symbol], Symbol]
    stored: Callable[[Symbol], Symbol | None]  # None if it has not the result's axes
    in_order: bool = False  # the result's axes are theirs, and all of it is computed
    groups: Symbol | None = None  # see `Problem` for these two
    slices: tuple[Symbol, ...] = ()
    member: "Member | None" = None
    spread: Callable[[], tuple[Symbol, Symbol]] | None = None  # the terms' factors: the accumulator's axes, then K's
    summed: int = 1  # how many axes K has there
    staged: tuple[int, ...] = ()  # if given, the result is first stored in the workspace, with its axes in this order


@attrs.frozen
class Form:
    """That of `numpy.matmul`."""

    def tracing(self, a: Symbol, b: Symbol) -> AbstractContextManager[None]:
        """Refuses shapes that do not fit. The user's functions are then called within it."""
        product_sizes(a.shape, b.shape)
        return nullcontext()

    def finished(self, values: Sequence[Symbol]) -> list[Symbol]:
        """What is stored, given the epilogue's results."""
        return list(values)

    def accumulator(self, a: Symbol, b: Symbol, dtype: DType, number: int) -> Symbol:
        """As the epilogue sees it. A vector is a matrix to the kernel, but not to the caller."""
        batch, m, n, _ = product_sizes(a.shape, b.shape)
        return a.graph.accumulator(dtype, (*batch, m, n), number)[self._kept(a, b, 0)]

    def matrices(self, a: Symbol, b: Symbol, place: Symbol | None, ordered_k: bool) -> Matrices:
        """`place` is where the first result goes; or None if the epilogue reduces the product, or combines columns.

        `ordered_k` says that the operator may tell which k a term has, so that the order of K is not free.
        """
        rank, in_order = len(product_sizes(a.shape, b.shape)[0]) + (a.ndim > 1) + (b.ndim > 1), min(a.ndim, b.ndim) > 1

        def stored(x: Symbol) -> Symbol | None:
            return None if x.ndim != rank else x if in_order else x[self._kept(a, b, None)]

        def spread() -> tuple[Symbol, Symbol]:
            return (a if a.ndim > 1 else a[None])[..., None, :], (b.mT if b.ndim > 1 else b[None])[..., None, :, :]

        return Matrices(_same, _same, stored, in_order, spread=spread)

    def reference(self, a: Any, b: Any) -> tuple[Callable[[Any], Any], ...]:
        """In NumPy: functions that make matrices of the two operands, and the result of their product."""
        product_sizes(a.shape, b.shape)
        return _same, _same, lambda x: x[self._kept(a, b, 0)]

    def terms(self, a: Sequence[int], b: Sequence[int]) -> list[Labels]:
        """For operands of these shapes: a label for each axis of a, of b and of acc."""
        left, right = "...m" * (len(a) > 1), "n" * (len(b) > 1)
        subscripts = Subscripts((f"{left}k", f"...k{right}"), f"...{left[3:]}{right}")
        return subscripts.resolved([a, b])[0]

    def _kept(self, a: Any, b: Any, otherwise: int | None) -> tuple[Any, ...]:
        return ..., *(slice(None) if x.ndim > 1 else otherwise for x in (a, b))


@attrs.frozen
class Member(Form):
    """A product of a `grouped_matmul`. Its method depends on the whole group, and must take one pass."""

    has_few_results: bool
    repays_splitting: bool

    def matrices(self, a: Symbol, b: Symbol, place: Symbol | None, ordered_k: bool) -> Matrices:
        return attrs.evolve(Form.matrices(self, a, b, place, ordered_k), member=self, spread=None)


def _same(x: Any) -> Any:
    return x


def product_sizes(a: Sequence[int], b: Sequence[int]) -> tuple[tuple[int, ...], int, int, int]:
    """The batch, M, N and K of a product of these shapes, by the rules of `numpy.matmul`."""
    a, b = tuple(map(int, a)), tuple(map(int, b))
    for shape, name in ((a, "a"), (b, "b")):
        if not shape:
            raise ValueError(f"{name} is a scalar, but a matrix product needs at least one axis")
        if max(shape) > MAX_EXTENT:
            raise ValueError(f"{name} has shape {shape}, but no axis may be longer than {MAX_EXTENT}")
    (m, k), (depth, n) = (1, *a)[-2:], b[-2:] if len(b) > 1 else (*b, 1)
    if k != depth:
        raise ValueError(f"a has shape {a} and b has shape {b}, but their inner sizes differ: {k} and {depth}")
    try:
        return np.broadcast_shapes(a[:-2], b[:-2]), m, n, k
    except ValueError:
        raise ValueError(f"a has shape {a} and b has shape {b}, but their batches do not broadcast") from None
