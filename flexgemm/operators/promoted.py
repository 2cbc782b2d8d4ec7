"""Sums in two levels. The tensor cores truncate as they add, and a long chain of any additions loses accuracy."""

import functools
from collections.abc import Iterator
from typing import Any, ClassVar

import attrs
import numpy as np

from ..lang import Value, variable, when
from ..lang.dtypes import FLOATS, DType, f32, f64
from .base import Accumulator, Core, Operator, Stage, Terms, Types


@attrs.frozen
class Promoted(Operator):
    """The ordinary product of floats, in which each stage is summed apart, and only then joins the total.

    That is also when a stage's "scale" on either side is applied. If `compensated`, what each addition to the total
    loses is carried to the next, so that the error does not grow with K. In float64, stages are summed
    together until they have `length` terms, since joining the total stalls the tensor cores.
    """

    compensated: bool = attrs.field(default=False, kw_only=True)
    length: int = attrs.field(default=0, kw_only=True, validator=attrs.validators.in_(range(2**20)))

    is_product: ClassVar[bool] = True
    scratch: ClassVar[int] = 1
    terms: ClassVar[tuple[tuple[str, str], ...]] = (("value", "value"),)  # the planes of A and B in each product

    @property
    def accumulators(self) -> int:
        return 1 + self.compensated

    @property
    def products(self) -> int:
        return len(self.terms)

    def types(self, a: DType, b: DType) -> Types:
        types = Operator.types(self, a, b)
        if types.accumulator not in FLOATS:
            raise TypeError(f"Promoted is for floats; sums of {a} and {b} are exact")
        return types

    def start(self, core: Core) -> Any:
        dtype, names = core.dtype if core.dtype in FLOATS else f32, ("total", "lost")[: self.accumulators]
        run = (core.accumulator(), variable(0, name="terms")) if self.length and dtype == f64 else None
        return core, run, *(variable(0, dtype, shape=core.placement.held, name=name) for name in names)

    def step(self, state: Any, stage: Stage) -> None:
        core, run, total, *lost = state
        scales = [side["scale"] for side in (stage.a, stage.b) if "scale" in side]
        terms = [(stage.a[left], stage.b[right]) for left, right in self.terms]
        for rows, part in self._runs(run[0], run[1], terms, stage) if run else core.pieces(terms, stage.release):
            part = part.astype(total.dtype)
            if scales:
                part = part * functools.reduce(np.multiply, (x.broadcast_to(total.shape)[rows] for x in scales))
            if lost:
                part = part + lost[0][rows]
                error = total[rows] - (total[rows] + part) + part
                lost[0][rows] = np.where(np.isfinite(error), error, 0)
            total[rows] += part

    def _runs(self, part: Accumulator, count: Value, terms: Terms, stage: Stage) -> Iterator[tuple[slice, Value]]:
        """As `Core.pieces`, but only in the stages that end a run."""
        for a, b in terms:
            part.add_product(a, b)
        stage.release()
        count += terms[0][0].layout.shape[1]
        with when(count >= self.length):
            yield slice(None), part.read()
            part.clear()
            count[...] = 0

    def finish(self, state: Any) -> Any:
        _, run, total, *_ = state
        return total + run[0].read() if run else total
