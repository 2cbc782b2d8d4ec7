"""Transforms say what happens to an operand's elements on the way in."""

from .base import Transform

__all__ = ["Transform"]
