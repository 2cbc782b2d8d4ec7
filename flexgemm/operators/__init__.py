"""Operators say how tiles are multiplied."""

from .base import Accumulator, Core, Operator, Stage, Types
from .product import Product

__all__ = ["Accumulator", "Core", "Operator", "Product", "Stage", "Types"]
