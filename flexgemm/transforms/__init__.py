"""Transforms say what happens to an operand's elements on the way in."""

from ..plugins import finder
from .base import Transform
from .stock import Hadamard, Rotary, Scale

__all__ = ["Hadamard", "Rotary", "Scale", "Transform"]
__getattr__ = finder(__name__)
