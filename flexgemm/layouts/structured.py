"""Matrices with structure. Only the elements that the structure needs are used from their storage."""

from typing import Any

import attrs
import numpy as np

from ..component import Array, Scalar
from ..lang import dtypes
from .base import Layout


def _square(matrix: Any, name: str) -> tuple[int, ...]:
    shape = tuple(map(int, matrix.shape))
    if len(shape) < 2 or shape[-1] != shape[-2]:
        raise ValueError(f"{name} needs square matrices, not an array of shape {shape}")
    return shape


class _Band(Layout):
    """The elements from `below` diagonals under the main one to `above` diagonals over it."""

    __slots__ = ()

    @property
    def widths(self) -> tuple[Any, Any]:
        raise NotImplementedError

    def stored(self, *index: Any) -> Any:
        *_, i, j = index
        below, above = self.widths
        return (i - j <= below) & (j - i <= above)

    def columns_of(self, first: Any, last: Any) -> tuple[Any, Any]:
        return first - self.widths[0], last + self.widths[1]

    def rows_of(self, first: Any, last: Any) -> tuple[Any, Any]:
        return first - self.widths[1], last + self.widths[0]


@attrs.frozen
class Diagonal(_Band):
    """The square matrices whose diagonals are the last axis of `values`."""

    values: Array

    @property
    def shape(self) -> tuple[int, ...]:
        if not self.values.shape:
            raise ValueError("Diagonal needs a vector, not a scalar")
        return (*self.values.shape, self.values.shape[-1])

    @property
    def widths(self) -> tuple[int, int]:
        return 0, 0

    def element(self, *index: Any) -> Any:
        return self.values[index[:-1]]


@attrs.frozen
class Triangular(_Band):
    """The lower triangle of `matrix`, or the upper, with the diagonal."""

    matrix: Array
    lower: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        if len(shape := tuple(map(int, self.matrix.shape))) < 2:
            raise ValueError(f"Triangular needs a matrix, not an array of shape {shape}")
        return shape

    @property
    def widths(self) -> tuple[int, int]:
        return (2**31, 0) if self.lower else (0, 2**31)

    def stored(self, *index: Any) -> Any:
        *_, i, j = index
        return j <= i if self.lower else j >= i

    def element(self, *index: Any) -> Any:
        return self.matrix[index]


@attrs.frozen
class Banded(_Band):
    """A square band matrix, stored as LAPACK does: element (i, j) is `bands[above + i - j, j]`."""

    bands: Array
    below: Scalar
    above: Scalar

    @property
    def shape(self) -> tuple[int, ...]:
        if len(shape := tuple(map(int, self.bands.shape))) != 2:
            raise ValueError(f"Banded needs a matrix of bands, not an array of shape {shape}")
        count, n = shape
        if min(self.below, self.above) < 0 or count != self.below + self.above + 1:
            raise ValueError(f"Banded has {count} bands, not {self.below} below, {self.above} above and the diagonal")
        return n, n

    @property
    def widths(self) -> tuple[Any, Any]:
        return self.below, self.above

    def element(self, *index: Any) -> Any:
        i, j = index
        return self.bands[self.above + i - j, j]


@attrs.frozen
class Symmetric(Layout):
    """The lower triangle of `matrix`, or the upper, and its mirror image."""

    matrix: Array
    lower: bool = True

    @property
    def shape(self) -> tuple[int, ...]:
        return _square(self.matrix, "Symmetric")

    def element(self, *index: Any) -> Any:
        *batch, i, j = index
        i, j = np.maximum(i, j), np.minimum(i, j)
        return self.matrix[(*batch, i, j) if self.lower else (*batch, j, i)]


def _dtype(dtype: Any) -> dtypes.DType:
    return dtypes.supported(dtype, "Zero's dtype")


@attrs.frozen
class Zero(Layout):
    """A matrix with no elements at all."""

    rows: Scalar
    columns: Scalar
    dtype: Any = attrs.field(default="float32", converter=_dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.columns

    def element(self, *index: Any) -> Any:
        return np.zeros_like(index[0], self.dtype)

    def stored(self, *index: Any) -> Any:
        return np.False_

    def columns_of(self, first: Any, last: Any) -> tuple[Any, Any]:
        return 0, -1

    rows_of = columns_of
