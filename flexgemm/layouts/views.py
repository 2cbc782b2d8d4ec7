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


@attrs.frozen
class Gather(Layout):
    """`matrix[rows]`. A row that `matrix` does not have reads as zeros."""

    matrix: Array
    rows: Array

    @property
    def shape(self) -> tuple[int, ...]:
        if len(self.matrix.shape) != 2:
            raise ValueError(f"Gather needs a matrix, not an array of shape {self.matrix.shape}")
        return (*self.rows.shape, self.matrix.shape[1])

    def element(self, *index: Any) -> Any:
        return self.matrix[self.rows[index[:-1]], index[-1]]
