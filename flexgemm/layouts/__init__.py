"""Layouts say where an element lives. A plain array is the strided layout, and needs no wrapping."""

from ..lang import Padded, Swizzled
from ..plugins import finder
from .base import Layout
from .convolution import Im2col
from .pairs import Dual, Interleaved, Planar
from .quantised import Quantised, Scaled
from .sparse import Compressed
from .structured import Banded, Diagonal, Symmetric, Triangular, Zero
from .views import Gather, Scatter, Transposed

__all__ = [
    "Banded",
    "Compressed",
    "Diagonal",
    "Dual",
    "Gather",
    "Im2col",
    "Interleaved",
    "Layout",
    "Padded",
    "Planar",
    "Quantised",
    "Scaled",
    "Scatter",
    "Swizzled",
    "Symmetric",
    "Transposed",
    "Triangular",
    "Zero",
]
__getattr__ = finder(__name__)
