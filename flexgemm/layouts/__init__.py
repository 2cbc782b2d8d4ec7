"""Layouts say where an element lives. A plain array is the strided layout, and needs no wrapping."""

from .base import Layout
from .views import Transposed

__all__ = ["Layout", "Transposed"]
