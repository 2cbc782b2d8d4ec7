"""An index taken apart into digits, as `np.unravel_index` does. The sizes reach a kernel at run time."""

import math
from collections.abc import Sequence
from typing import Any

import attrs

from .arguments import Size
from .dtypes import u32, u64
from .value import Value


@attrs.frozen
class Divisor:
    """It divides numbers under 2^31 by a product and a shift, in three instructions where a division takes twenty."""

    multiplier: Any
    shift: Any

    @classmethod
    def of(cls, divisor: int) -> "Divisor":
        shift = (divisor - 1).bit_length()
        return cls(Size(-(-(2 ** (31 + shift)) // divisor) - 2**32), Size(shift))

    def quotient(self, x: Value) -> Any:
        product = (x << 1).astype(u64) * self.multiplier.view(u32).astype(u64)
        return (product >> 32).astype(u32) >> (self.shift.view(u32) & 31)


@attrs.frozen
class Digit:
    """`x // step % count`. The lowest digit needs no division, and the highest no remainder."""

    step: Any
    count: Any
    below: Divisor | None
    above: Divisor | None

    @classmethod
    def of(cls, counts: Sequence[int], at: int) -> "Digit":
        step, count = max(math.prod(counts[at + 1 :]), 1), max(counts[at], 1)
        below, above = Divisor.of(step) if at + 1 < len(counts) else None, Divisor.of(step * count) if at else None
        return cls(Size(step), Size(count), below, above)

    def __call__(self, x: Value) -> Any:
        quotient = self.below.quotient(x) if self.below else x
        return quotient - self.above.quotient(x) * self.count.view(u32) if self.above else quotient


def digits(index: Any, counts: Sequence[int]) -> list[Any]:
    """The digits of an in-range index, traced or not, the highest first. Their counts' product must be under 2^31.

    The planner knows that the lowest counts up in runs, and so loads and stores vectors along it.
    """
    counts = list(map(int, counts))
    if math.prod(counts) >= 2**31:
        raise ValueError(f"an axis of {' x '.join(map(str, counts))} is too long; it must be under 2^31")
    if len(counts) < 2:
        return [index] * len(counts)
    each = [Digit.of(counts, at) for at in range(len(counts))]
    if hasattr(index, "graph"):
        return [index.graph.digit(index, digit) for digit in each]
    return [index // int(digit.step) % int(digit.count) for digit in each]
