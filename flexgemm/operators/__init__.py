"""Operators say how tiles are multiplied."""

from ..plugins import finder
from .base import Accumulator, Core, Operator, Stage, Types
from .product import Product
from .semiring import MaxMin, OrAnd, Semiring
from .split import Split
from .tropical import MaxPlus, MinPlus

__all__ = [
    "Accumulator",
    "Core",
    "MaxMin",
    "MaxPlus",
    "MinPlus",
    "Operator",
    "OrAnd",
    "Product",
    "Semiring",
    "Split",
    "Stage",
    "Types",
]
__getattr__ = finder(__name__)
