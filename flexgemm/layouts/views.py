"""Layouts that rearrange another array or layout."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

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


def _listed(rows: Any) -> Any:
    """A list is no place to write to, but these are only read."""
    return np.asarray(rows) if isinstance(rows, list) else rows


@attrs.frozen
class Scatter(Layout):
    """As an `out`, it sends row i of the result to `matrix[rows[i]]`. Rows that `matrix` does not have are dropped.

    Of the sources of a repeated row the last wins. With `combine`, each in turn is instead combined with what the row
    holds, as `combine.at(matrix, rows, result)` would, except that the row is rounded only once.
    """

    matrix: Array
    rows: Array = attrs.field(converter=_listed)
    combine: Callable[[Any, Any], Any] | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.is_callable())
    )

    @property
    def shape(self) -> tuple[int, ...]:
        matrix, rows = (tuple(map(int, x.shape)) for x in (self.matrix, self.rows))
        if not matrix or len(rows) != 1:
            raise ValueError(f"Scatter needs an array and a vector of its rows, not the shapes {matrix} and {rows}")
        return (*rows, *matrix[1:])

    def address(self, *index: Any) -> tuple[Any, tuple[Any, ...]]:
        if self.rows.dtype.kind not in "iu":
            raise TypeError(f"Scatter's rows must be integers, not {self.rows.dtype}")
        return self.matrix, (self.rows[index[0]], *index[1:])
