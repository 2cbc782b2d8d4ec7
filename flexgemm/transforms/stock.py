"""The stock transforms."""

import math
from typing import Any, ClassVar

import attrs

from ..component import Array, Operand
from .base import Transform


@attrs.frozen
class Scale(Transform):
    """`x * factor`, for a scalar or an array that broadcasts against the operand."""

    factor: Operand

    def __call__(self, x: Any) -> Any:
        return x * self.factor


@attrs.frozen
class Rotary(Transform):
    """Turns each pair of neighbours along `axis`. `cos` and `sin` broadcast against the array of pairs."""

    cos: Array
    sin: Array
    axis: int = -1
    block: ClassVar[int] = 2

    def __call__(self, x: Any) -> Any:
        even, odd = x
        return even * self.cos - odd * self.sin, even * self.sin + odd * self.cos


@attrs.frozen
class Hadamard(Transform):
    """The orthonormal Walsh-Hadamard transform of each `block` elements along `axis`, in Sylvester's order."""

    block: int = attrs.field(validator=attrs.validators.in_([2**power for power in range(1, 8)]))
    axis: int = -1

    def __call__(self, x: Any) -> Any:
        for bit in (2**power for power in range(self.block.bit_length() - 1)):
            x = [x[at ^ bit] - x[at] if at & bit else x[at] + x[at ^ bit] for at in range(self.block)]
        return [part * (1 / math.sqrt(self.block)) for part in x]
