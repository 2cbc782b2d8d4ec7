"""Layouts say where an element lives. A plain array is the strided layout, and needs no wrapping."""

from ..plugins import finder
from .base import Layout
from .structured import Banded, Diagonal, Symmetric, Triangular, Zero
from .views import Gather, Transposed

__all__ = ["Banded", "Diagonal", "Gather", "Layout", "Symmetric", "Transposed", "Triangular", "Zero"]
__getattr__ = finder(__name__)
