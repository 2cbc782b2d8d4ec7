"""Sums in two levels. The tensor cores truncate as they add, and a long chain of any additions loses accuracy."""

import functools
from typing import Any, ClassVar

import attrs
import numpy as np

from ..lang import variable
from ..lang.dtypes import FLOATS, DType, f32
from .base import Core, Operator, Stage, Types


@attrs.frozen
class Promoted(Operator):
    """The ordinary product of floats, in which each stage is summed apart, and only then joins the total.

    That is also when a stage's "scale" on either side is applied. If `compensated`, what each addition to the total
    loses is carried to the next, so that the error does not grow with K.
    """

    compensated: bool = attrs.field(default=False, kw_only=True)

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
        return core, *(variable(0, dtype, shape=core.placement.held, name=name) for name in names)

    def step(self, state: Any, stage: Stage) -> None:
        core, total, *lost = state
        scales = [side["scale"] for side in (stage.a, stage.b) if "scale" in side]
        for rows, part in core.pieces([(stage.a[left], stage.b[right]) for left, right in self.terms], stage.release):
            part = part.astype(total.dtype)
            if scales:
                part = part * functools.reduce(np.multiply, (x.broadcast_to(total.shape)[rows] for x in scales))
            if lost:
                part = part + lost[0][rows]
                error = total[rows] - (total[rows] + part) + part
                lost[0][rows] = np.where(np.isfinite(error), error, 0)
            total[rows] += part

    def finish(self, state: Any) -> Any:
        return state[1]
