"""float32 on the tensor cores, as accurately as by plain multiply-add."""

from typing import Any, ClassVar

import attrs
import numpy as np

from ..lang import variable
from ..lang.dtypes import DType, bf16, f32
from ..lang.functions import promote
from .base import Core, Operator, Stage, Types
from .product import Product

# An instruction truncates relative to the largest term so far, so the small products go first. The three that are left
# out are below 2**-25 of the whole.
TERMS = ("high", "low"), ("low", "high"), ("middle", "middle"), ("high", "middle"), ("middle", "high"), ("high", "high")
TINY = 2.0**-100  # below this, a number's last piece may underflow


@attrs.frozen
class Split(Operator):
    """Each element is the exact sum of three bfloat16 pieces, and six products of pieces make the product.

    What pieces cannot hold (Inf, NaN, and numbers at either end of the range) makes a NaN, and so a retry.
    """

    is_product: ClassVar[bool] = True
    scratch: ClassVar[int] = 1

    @property
    def accumulators(self) -> int:
        return 2

    @property
    def products(self) -> int:
        return len(TERMS)

    @property
    def retry(self) -> Operator:
        return Product()

    def types(self, a: DType, b: DType) -> Types:
        if promote(a, b, f32) != f32:
            raise TypeError(f"Split takes types that float32 holds exactly, not {a} and {b}")
        return Types(f32, f32, f32)

    def planes(self, x: Any, types: Types) -> dict[str, Any]:
        x = x.astype(f32)
        high = x.astype(bf16)
        middle = (x - high).astype(bf16)
        low = np.where((abs(x) < TINY) & (x != 0), np.nan, x - high - middle).astype(bf16)
        return {"high": high, "middle": middle, "low": low}

    def start(self, core: Core) -> Any:
        return variable(0, f32, shape=core.placement.held, name="total"), core.scratch

    def step(self, state: Any, stage: Stage) -> None:
        """The tensor cores truncate as they add, so each stage's sum joins the total outside them."""
        total, part = state
        part.clear()
        for left, right in TERMS:
            part.add_product(stage.a[left], stage.b[right])
        stage.release()
        total += part.read()

    def finish(self, state: Any) -> Any:
        return state[0]
