"""The ordinary matrix product."""

from typing import ClassVar

import attrs

from .base import Operator


@attrs.frozen
class Product(Operator):
    """Sums of products: on the tensor cores for 16-bit floats and fp8, and by fused multiply-add for the rest."""

    is_product: ClassVar[bool] = True
