"""Epilogues say what happens to the product on the way out."""

from .base import Epilogue
from .linear import Linear

__all__ = ["Epilogue", "Linear"]
