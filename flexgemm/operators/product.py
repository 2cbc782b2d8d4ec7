"""The ordinary matrix product."""

from typing import ClassVar

import attrs

from .base import Operator


@attrs.frozen
class Product(Operator):
    """Sums of products. As a spec's operator it leaves the method to the planner, which goes by `precision`."""

    is_product: ClassVar[bool] = True
