"""Numbers with two real parts: complex numbers, and dual ones, which are a value and its derivative.

Arithmetic on them is written out in their parts while tracing. Kernels only load and store complex numbers whole, and
never see a dual one.
"""

from .arithmetic import DualArray, apply, as_complex, as_dual, cast_type, converted, each, paired, parts, products

__all__ = [
    "DualArray",
    "apply",
    "as_complex",
    "as_dual",
    "cast_type",
    "converted",
    "each",
    "paired",
    "parts",
    "products",
]
