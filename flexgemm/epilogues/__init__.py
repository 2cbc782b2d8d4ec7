"""Epilogues say what happens to the product on the way out."""

from ..plugins import finder
from .base import Chain, Epilogue
from .linear import Linear
from .stock import GELU, Bias, Gated, Quantise, ReLU, Residual, Scale, SiLU

__all__ = ["GELU", "Bias", "Chain", "Epilogue", "Gated", "Linear", "Quantise", "ReLU", "Residual", "Scale", "SiLU"]
__getattr__ = finder(__name__)
