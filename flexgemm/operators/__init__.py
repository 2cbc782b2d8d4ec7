"""Operators say how tiles are multiplied."""

from ..plugins import finder
from .base import Accumulator, Core, Operator, Stage, Types
from .ozaki import Ozaki
from .product import Product
from .promoted import Promoted
from .semiring import MaxMin, OrAnd, Semiring
from .split import ScaledSplit, Split
from .tropical import MaxPlus, MinPlus

__all__ = [
    "Accumulator",
    "Core",
    "MaxMin",
    "MaxPlus",
    "MinPlus",
    "Operator",
    "OrAnd",
    "Ozaki",
    "Product",
    "Promoted",
    "ScaledSplit",
    "Semiring",
    "Split",
    "Stage",
    "Types",
]
__getattr__ = finder(__name__)
