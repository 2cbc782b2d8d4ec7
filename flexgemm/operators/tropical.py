"""Min-plus and max-plus products.

For integers, the type's largest value (for max-plus, its smallest) is infinity, and sums saturate. Doing that for each
term takes five instructions. So an operand whose finite elements are all small has its infinity moved to half the
range, where a plain sum cannot wrap and one DPX instruction does a whole term. Which holds is decided on the device.
"""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ..lang import otherwise, variable, when
from ..lang.dtypes import FLOATS, DType, boolean, f32, i32, i64, u32, u64, unsigned
from .base import Core, Operator, Stage, Types
from .doubled import Halves, Unsigned
from .semiring import Semiring

LARGE = 2**31  # terms, from which a shortcut repays the launches that check whether it applies


@attrs.frozen
class Tropical(Semiring):
    def types(self, a: DType, b: DType) -> Types:
        types = Operator.types(self, a, b)
        if types.result == u64:
            raise TypeError(f"{type(self).__name__} does not take uint64; use int64")
        return {u32: Types(i64, i64, u32), boolean: Types(i32, i32, i32)}.get(types.result, types)

    def shortcut(self, a: Any, b: Any, capability: int) -> tuple[Any, Operator] | None:
        if self.witness or capability != 90 or max(a.size * b.shape[-2], b.size * a.shape[-2]) < LARGE:
            return None
        sign, dtype = int(np.sign(self.zero)), self.types(a.dtype, b.dtype).accumulator
        if dtype == f32 and a.dtype in FLOATS and b.dtype in FLOATS:
            return Unsigned(sign).applies(a, b), Unsigned(sign)
        if dtype == i32 and max(a.itemsize, b.itemsize) <= 2:
            return Halves(sign, self).applies(a, b), Halves(sign, self)
        return None

    def widened(self, x: Any, dtype: DType) -> Any:
        if x.dtype in (*FLOATS, boolean) or (x.dtype.kind == "u" and self.zero < 0):  # it has no infinity to move
            return x.astype(dtype)
        return np.where(x == self.identity(x.dtype), self.identity(dtype), x.astype(dtype))

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        dtype = types.accumulator
        if dtype in FLOATS:
            return {"value": x if x.dtype in FLOATS else self.widened(x, dtype)}
        wide, infinity, limit = self.widened(x, dtype), self.identity(dtype), np.iinfo(dtype).max // 8
        small = (
            np.all((wide == infinity) | ((wide >= -limit) & (wide <= limit))) if x.itemsize >= dtype.itemsize else True
        )
        marker = x.apply("where", small, np.asarray(infinity // 2, dtype), np.asarray(infinity, dtype))
        return {"value": np.where(wide == infinity, marker, wide), "infinity": marker}

    def term(self, x: Any, y: Any) -> Any:
        infinity = self.identity(x.dtype)
        return x + y if x.dtype in FLOATS else _exact_sum(x, y, (infinity, infinity), infinity)

    def start(self, core: Core) -> Any:
        return super().start(core), variable(False, name="small")

    def step(self, state: Any, stage: Stage) -> None:
        sums, small = state
        if "infinity" not in stage.a:
            return self.accumulate(sums, stage, np.add)
        infinity, markers = self.identity(sums.best.dtype), (stage.a["infinity"], stage.b["infinity"])
        small[...] = (markers[0] != infinity) & (markers[1] != infinity)
        with when(small):
            self.accumulate(sums, stage, np.add)
        with otherwise():
            self.accumulate(sums, stage, lambda x, y: _exact_sum(x, y, markers, infinity), compact=True)

    def finish(self, state: Any) -> Any:
        sums, small = state
        if sums.best.dtype not in FLOATS:  # two small elements reach a quarter of the range, at most
            infinity = self.identity(sums.best.dtype)
            infinite = small & (sums.best > infinity // 4 if infinity > 0 else sums.best < infinity // 4)
            sums.best[...] = np.where(infinite, infinity, sums.best)
            if sums.witness is not None:
                sums.witness[...] = np.where(infinite, -1, sums.witness)
        return super().finish(sums)

    def reference(self, a: np.ndarray, b: np.ndarray, present: tuple[Any, Any] = (True, True)) -> Any:
        if a.dtype in FLOATS:
            return super().reference(a, b, present)
        limits, infinity = np.iinfo(a.dtype), self.identity(a.dtype)

        def total(x: np.ndarray, y: np.ndarray) -> Any:
            exact = np.clip(x.astype(object) + y.astype(object), limits.min, limits.max).astype(a.dtype)
            return np.where((x == infinity) | (y == infinity), infinity, exact)

        return Semiring(self.add, total, self.zero, witness=self.witness).reference(a, b, present)


def _exact_sum(x: Any, y: Any, markers: tuple[Any, Any], infinity: int) -> Any:
    limits, bits = np.iinfo(x.dtype), unsigned(x.dtype.itemsize)
    total = (x.view(bits) + y.view(bits)).view(x.dtype)
    limit = x.apply("where", x < 0, np.asarray(limits.min, x.dtype), np.asarray(limits.max, x.dtype))
    return np.where(
        (x == markers[0]) | (y == markers[1]), infinity, np.where((x ^ total) & (y ^ total) < 0, limit, total)
    )


@attrs.frozen
class MinPlus(Tropical):
    """The shortest path: the smallest over k of the sum of two elements."""

    add: Callable[[Any, Any], Any] = attrs.field(default=np.minimum, init=False)
    multiply: Callable[[Any, Any], Any] = attrs.field(default=np.add, init=False)
    zero: Any = attrs.field(default=np.inf, init=False)


@attrs.frozen
class MaxPlus(Tropical):
    """The longest path: the largest over k of the sum of two elements."""

    add: Callable[[Any, Any], Any] = attrs.field(default=np.maximum, init=False)
    multiply: Callable[[Any, Any], Any] = attrs.field(default=np.add, init=False)
    zero: Any = attrs.field(default=-np.inf, init=False)
