"""Transforms say what happens to an operand's elements on the way in."""

from .base import Transform
from .stock import Hadamard, Rotary, Scale

__all__ = ["Hadamard", "Rotary", "Scale", "Transform"]
