"""Products in other arithmetic: any way to combine two elements, and any way to combine the results."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from ..lang import Value, variable
from ..lang.dtypes import FLOATS, DType, boolean, i32
from ..lang.graph import Graph
from .base import Core, Operator, Stage, Types


@attrs.frozen
class Sums:
    core: Core
    best: Value
    witness: Value | None


@attrs.frozen
class Semiring(Operator):
    """`add` over k of `multiply(a[i, k], b[k, j])`, starting from `zero`. Both are NumPy functions of two arrays.

    `multiply` may be any pairwise term, and gets values widened to the accumulator's type. For integers an infinite
    `zero` stands for the type's limit. If `add` selects one of its arguments, `witness=True` also returns the k of
    the term that it selected: the lowest on ties, and -1 if none beat `zero`.
    """

    add: Callable[[Any, Any], Any]
    multiply: Callable[[Any, Any], Any]
    zero: Any
    witness: bool = attrs.field(default=False, kw_only=True)

    tensor_cores: ClassVar[bool] = False

    @property
    def accumulators(self) -> int:
        return 1 + self.witness

    @property
    def extras(self) -> tuple[DType, ...]:
        return (i32,) * self.witness

    def types(self, a: DType, b: DType) -> Types:
        """As for the ordinary product, unless the functions make floats of integers."""
        types = Operator.types(self, a, b)
        one = np.ones(1, types.accumulator)
        symbol = Graph().array("accumulator", types.accumulator, (1,), 0)
        self.add(symbol.copy(), self.multiply(symbol.copy(), symbol.copy()))  # a graph refuses too many operations
        with np.errstate(all="ignore"):
            dtype = self.add(one, self.multiply(one, one)).dtype
        return Types(dtype, dtype, dtype) if dtype in FLOATS and one.dtype not in FLOATS else types

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        return {"value": x}

    def identity(self, dtype: DType) -> Any:
        """`zero`, as a number of that type."""
        if dtype in FLOATS or np.isfinite(self.zero):
            return self.zero
        low, high = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return high if self.zero > 0 else low

    def term(self, x: Any, y: Any) -> Any:
        """`multiply` in a kernel, for any two widened elements."""
        return self.multiply(x, y)

    def _added(self, best: Any, witness: Any, term: Any, k: Any, present: Sequence[Any]) -> tuple[Any, Any]:
        total = self.add(best, term).astype(best.dtype)
        for mask in present:
            total = np.where(mask, total, best)
        return total, None if witness is None else np.where((total != best) & (best == best), k, witness)

    def start(self, core: Core) -> Any:
        best = variable(self.identity(core.dtype), core.dtype, shape=core.placement.held, name="acc")
        return Sums(core, best, variable(-1, shape=best.shape, name="witness") if self.witness else None)

    def step(self, state: Any, stage: Stage) -> None:
        self.accumulate(state, stage, self.multiply)

    def accumulate(
        self, sums: Sums, stage: Stage, multiply: Callable[[Any, Any], Any], *, compact: bool = False
    ) -> None:
        a, b = ([side[name] for name in ("value", "present") if name in side] for side in (stage.a, stage.b))
        for (x, *x_present), (y, *y_present), k in sums.core.terms(
            a, b, stage.depth, compact=compact or len(a + b) > 2
        ):
            best, witness = self._added(sums.best, sums.witness, multiply(x, y), stage.start + k, x_present + y_present)
            if sums.witness is not None:
                sums.witness[...] = witness
            sums.best[...] = best

    def finish(self, state: Any) -> Any:
        return (state.best, state.witness) if self.witness else state.best

    def result(self, acc: Any, types: Types) -> Any:
        """An integer infinity becomes that of the result's type, and the rest saturates."""
        if acc.dtype in FLOATS or types.result in (boolean, acc.dtype) or np.isfinite(self.zero):
            return acc
        finite = acc
        if types.result not in FLOATS:
            ours, theirs = np.iinfo(acc.dtype), np.iinfo(types.result)
            finite = np.clip(acc, max(ours.min, theirs.min), min(ours.max, theirs.max))
        dtype = types.result if types.result.itemsize >= acc.itemsize or types.result in FLOATS else acc.dtype
        return np.where(
            acc == self.identity(acc.dtype), np.asarray(self.identity(types.result), dtype), finite.astype(dtype)
        )

    def reference(self, a: np.ndarray, b: np.ndarray, present: tuple[Any, Any] = (True, True)) -> Any:
        shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        best = np.full(shape, self.identity(a.dtype), a.dtype)
        witness = np.full(shape, -1, i32) if self.witness else None
        in_a, in_b = np.broadcast_to(present[0], a.shape), np.broadcast_to(present[1], b.shape)
        for k in range(a.shape[-1]):
            column, row = np.s_[..., k, None], np.s_[..., None, k, :]
            best, witness = self._added(best, witness, self.multiply(a[column], b[row]), k, [in_a[column], in_b[row]])
        return (best, witness) if self.witness else best


@attrs.frozen
class MaxMin(Semiring):
    """The widest path: the largest over k of the smaller of two elements."""

    add: Callable[[Any, Any], Any] = attrs.field(default=np.maximum, init=False)
    multiply: Callable[[Any, Any], Any] = attrs.field(default=np.minimum, init=False)
    zero: Any = attrs.field(default=-np.inf, init=False)

    def result(self, acc: Any, types: Types) -> Any:
        return acc > 0 if types.result == boolean else super().result(acc, types)


@attrs.frozen
class OrAnd(Operator):
    """Whether any k has both elements nonzero. It counts them on the tensor cores."""

    def types(self, a: DType, b: DType) -> Types:
        return Types(boolean, i32, boolean)

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        return {"value": x if x.dtype == boolean else x != 0}

    def reference(self, a: np.ndarray, b: np.ndarray) -> Any:
        return (a != 0).astype(float) @ (b != 0)
