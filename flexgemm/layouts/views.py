"""Layouts that rearrange another array or layout."""

from typing import Any

import attrs

from ..component import Array
from .base import Layout


@attrs.frozen
class Transposed(Layout):
    """An array or a layout with its last two axes exchanged."""

    matrix: Array

    @property
    def shape(self) -> tuple[int, ...]:
        if len(self.matrix.shape) < 2:
            raise ValueError(f"Transposed needs a matrix, not an array of shape {self.matrix.shape}")
        *batch, rows, columns = self.matrix.shape
        return (*batch, columns, rows)

    def address(self, *index: Any) -> tuple[Any, tuple[Any, ...]]:
        *batch, i, j = index
        return self.matrix, (*batch, j, i)
