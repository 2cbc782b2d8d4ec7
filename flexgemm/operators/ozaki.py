"""float64 on the int8 tensor cores, by the second scheme of Ozaki, Uchino and Imamura.

Each row is scaled and rounded to integers, so that every sum is less than half the product P of some small moduli. The
integer matrices are multiplied modulo each of those in turn, exactly. The Chinese remainder theorem then gives the sum.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from ..lang import variable
from ..lang.dtypes import DType, f64, i8, i32, i64, u8, u32, u64
from ..lang.functions import promote
from ..lang.traced import call
from .base import Core, Operator, Stage, Types
from .product import Product

MODULI = 256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193  # no two share a factor
MAX_DEPTH = 2**16 - 1  # so that a round's sum lies within 2**30 of zero, with room for one modulus
LIMB = 21  # bits; an integer's three limbs, each times a residue, sum within 31


@attrs.frozen
class Ozaki(Operator):
    """Each modulus adds almost four bits. With 14, an element is rounded at about 2**-55 of its row's norm."""

    moduli: int = attrs.field(default=14, validator=attrs.validators.in_(range(4, len(MODULI) + 1)))

    is_product: ClassVar[bool] = True

    @property
    def rounds(self) -> int:
        return self.moduli

    @property
    def retry(self) -> Operator:
        return Product()

    def types(self, a: DType, b: DType) -> Types:
        return Types(i8, promote(a, b, f64), f64, partial=i32)

    def exponents(self, x: Any) -> Any:
        """Each row's norm goes to just under sqrt(P / 2), which by Cauchy and Schwarz keeps every sum in range."""
        if x.shape[-1] > MAX_DEPTH:
            raise ValueError(f"Ozaki takes a K of at most {MAX_DEPTH:,}, not {x.shape[-1]:,}")
        room = math.sqrt(math.prod(MODULI[: self.moduli]) / 2) * (1 - 2**-20) - math.sqrt(MAX_DEPTH) / 2  # for rounding
        fraction, power = math.frexp(room)
        norms = np.maximum(np.hypot.reduce(x, -1, keepdims=True), np.finfo(f64).tiny)
        return call("logb", norms * (1 / fraction)) + (1 - power)

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        whole = np.rint(x).astype(i64)
        low, middle = ((whole >> shift & 2**LIMB - 1).astype(i32) for shift in (0, LIMB))
        high = (whole >> 2 * LIMB).astype(i32)

        def residue(p: int) -> Any:
            congruent = low + middle * (2**LIMB % p) + high * (4**LIMB % p) + (p * 2**LIMB + p // 2)
            return (congruent.astype(u32) % p - p // 2).astype(i8)

        return {"value": [residue(p) for p in MODULI[: self.moduli]]}

    def start(self, core: Core) -> Any:
        return core.accumulator(), variable(0, name="round")

    def step(self, state: Any, stage: Stage) -> None:
        total, turn = state
        turn[...] = stage.round
        total.add_product(stage.a["value"], stage.b["value"])

    def finish(self, state: Any) -> Any:
        """The sum's residue, as an unsigned byte. Below 2**31, the quotient by multiplication is exact."""
        total, turn = state

        def chosen(numbers: Sequence[int]) -> Any:
            return functools.reduce(np.add, (np.where(turn == at, np.uint32(x), 0) for at, x in enumerate(numbers)))

        moduli = MODULI[: self.moduli]
        positive = total.read().view(u32) + chosen([2**30 // p * p for p in moduli])
        quotient = (positive.astype(u64) * chosen([-(-(2**39) // p) for p in moduli]) >> 39).astype(u32)
        return (positive - quotient * chosen(moduli)).astype(i8)

    def combined(self, sums: Sequence[Any]) -> Any:
        """Weights are cut in two at one place, so high that the upper parts' sum, and its reduction, are exact."""
        moduli = MODULI[: self.moduli]
        whole = math.prod(moduli)
        unit = 2 ** max(0, (whole * sum(moduli)).bit_length() - 53)
        weights = [whole // p * pow(whole // p, -1, p) for p in moduli]
        terms = [(x.astype(u8).astype(f64), weight) for x, weight in zip(sums, weights, strict=True)]
        upper = functools.reduce(np.add, (x * float(weight // unit * unit) for x, weight in terms))
        lower = functools.reduce(np.add, (x * float(weight % unit) for x, weight in terms))
        laps = np.rint(upper * (1 / whole))
        return (upper - laps * float(whole // unit * unit)) + (lower - laps * float(whole % unit))
