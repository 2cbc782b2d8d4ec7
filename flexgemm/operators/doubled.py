"""Shortcuts for min-plus that take two terms to an instruction. With a `sign` of -1 they do max-plus, as its mirror."""

from typing import Any, ClassVar

import attrs
import numpy as np

from ..lang import Long, variable
from ..lang.dtypes import f32, i32, u16
from ..lang.isa.dpx import min_plus_halves, minimum_of_three
from ..lang.symbol import indices
from .base import Core, Operator, Stage, Types

HALF_INFINITY = 2**15 - 1  # twice this still fits 16 bits
BEYOND = 2**17  # every 16-bit integer


def _alternate(x: Any, padding: Any) -> list[Any]:
    """The elements of even k, and those of odd k."""
    *problem, k = indices(x[..., ::2])
    return [np.where(at < Long(x.shape[-1]), x[(*problem, at)], padding) for at in (2 * k, 2 * k + 1)]


@attrs.frozen
class Doubled(Operator):
    sign: int

    tensor_cores: ClassVar[bool] = False
    group: ClassVar[int] = 2


@attrs.frozen
class Unsigned(Doubled):
    """Floats that are not negative are in the order of their bits, and integers have a minimum of three."""

    def applies(self, a: Any, b: Any) -> Any:
        return np.all(self.sign * a >= 0) & np.all(self.sign * b >= 0)

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        return dict(zip(("even", "odd"), _alternate(abs(x.astype(f32)), np.inf), strict=True))

    def start(self, core: Core) -> Any:
        return core, variable(np.float32(np.inf).view(i32), shape=core.placement.held, name="acc")

    def step(self, state: Any, stage: Stage) -> None:
        core, best = state
        for x, y, _ in core.terms(list(stage.a.values()), list(stage.b.values()), stage.depth):
            best[...] = minimum_of_three((x[0] + y[0]).view(i32), (x[1] + y[1]).view(i32), best)

    def finish(self, state: Any) -> Any:
        best = state[1].view(f32)
        return best if self.sign > 0 else 0 - best


@attrs.frozen
class Halves(Doubled):
    """Integers of up to 16 bits, as distances from their operand's least, two to a word."""

    tropical: Any  # the operator that this stands for

    @property
    def infinity(self) -> int:
        return int(self.tropical.identity(i32))

    def _extent(self, x: Any) -> tuple[Any, Any, Any]:
        """The elements, with infinity still the largest; their least; and how far the finite ones reach from it."""
        wide = self.tropical.widened(x, i32)
        finite, values = wide != self.infinity, np.where(wide == self.infinity, BEYOND, self.sign * wide)
        least = values.min()
        return values, least, np.maximum(np.where(finite, values, -BEYOND).max() - least, 0)

    def applies(self, a: Any, b: Any) -> Any:
        return self._extent(a)[2] + self._extent(b)[2] < HALF_INFINITY

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        values, least, _ = self._extent(x)
        low, high = _alternate(np.where(values == BEYOND, HALF_INFINITY, values - least), HALF_INFINITY)
        return {"words": (high << 16 | low).astype(i32), "least": least}

    def start(self, core: Core) -> Any:
        return core, variable(HALF_INFINITY * 0x10001, shape=core.placement.held, name="acc"), variable(0, name="least")

    def step(self, state: Any, stage: Stage) -> None:
        core, best, least = state
        least[...] = stage.a["least"] + stage.b["least"]
        for x, y, _ in core.terms(stage.a["words"], stage.b["words"], stage.depth):
            best[...] = min_plus_halves(x, y, best)

    def finish(self, state: Any) -> Any:
        _, words, least = state
        halves = words.view(u16)
        best = np.minimum(halves[:, 0::2], halves[:, 1::2]).astype(i32)
        return np.where(best == HALF_INFINITY, self.infinity, self.sign * (best + least))
