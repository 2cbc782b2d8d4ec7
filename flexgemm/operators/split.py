"""float32 on the tensor cores, as sums of products of 16-bit pieces.

An instruction truncates relative to the largest term so far, so the small products go first.
"""

from typing import Any, ClassVar

import attrs
import numpy as np

from ..lang.dtypes import DType, bf16, f16, f32
from ..lang.functions import promote
from ..lang.traced import call
from .base import Operator, Types
from .product import Product
from .promoted import Promoted

TINY = 2.0**-100  # below this, a number's last bfloat16 piece may underflow


@attrs.frozen
class Split(Promoted):
    """Each element is the exact sum of three bfloat16 pieces. Of their nine products, three are negligible.

    What pieces cannot hold (Inf, NaN, and numbers at either end of the range) makes a NaN, and so a retry.
    """

    terms: ClassVar[tuple[tuple[str, str], ...]] = (
        *(("high", "low"), ("low", "high"), ("middle", "middle")),
        *(("high", "middle"), ("middle", "high")),
        ("high", "high"),
    )

    @property
    def retry(self) -> Operator:
        return Promoted(compensated=True) if self.compensated else Product()

    def types(self, a: DType, b: DType) -> Types:
        if promote(a, b, f32) != f32:
            raise TypeError(f"{type(self).__name__} takes types that float32 holds exactly, not {a} and {b}")
        return Types(f32, f32, f32)

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        x = x.astype(f32)
        high = x.astype(bf16)
        middle = (x - high).astype(bf16)
        low = np.where((abs(x) < TINY) & (x != 0), np.nan, x - high - middle).astype(bf16)
        return {"high": high, "middle": middle, "low": low}


@attrs.frozen
class ScaledSplit(Split):
    """Two float16 pieces and three products. Elements within 2**17 of their row's largest keep 22 bits or more."""

    terms: ClassVar[tuple[tuple[str, str], ...]] = ("high", "low"), ("low", "high"), ("high", "high")

    def exponents(self, x: Any) -> Any:
        """Each row's largest goes to the top of float16's range."""
        return call("logb", np.maximum(abs(x).max(-1, keepdims=True), np.finfo(f32).smallest_subnormal)) - 14

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        high = x.astype(f16)
        return {"high": high, "low": (x - high).astype(f16)}
