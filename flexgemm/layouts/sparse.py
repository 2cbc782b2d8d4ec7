"""A sparse matrix, as an operand of a product with a dense one."""

from typing import Any

import attrs
import numpy as np

from ..component import Array, Scalar
from .base import Layout


@attrs.frozen
class Compressed(Layout):
    """The arrays of CSR, for a left operand with `extent` columns; or `by_columns`, of CSC, for a right one.

    Nothing is checked, so a call never waits. Pointers are clamped to the arrays, an entry whose index is out of range
    is absent, and one that is repeated is a further term.
    """

    pointers: Array
    indices: Array
    values: Array
    extent: Scalar
    by_columns: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        pointers, indices, values = (tuple(map(int, x.shape)) for x in (self.pointers, self.indices, self.values))
        if len(pointers) != 1 or pointers == (0,) or len(indices) != 1 or indices != values:
            raise ValueError(
                "Compressed needs a vector of pointers, and vectors of as many indices as values, "
                f"not the shapes {pointers}, {indices} and {values}"
            )
        return (pointers[0] - 1, self.extent)[:: -1 if self.by_columns else 1]

    def _written_out(self, values: Any) -> Any:
        if not isinstance(values, np.ndarray):
            raise TypeError("Compressed can only be an operand of matmul or gemm, and not inside another layout")
        ends, indices = np.clip(np.asarray(self.pointers), 0, len(values)), np.asarray(self.indices)
        dense = np.zeros((len(ends) - 1, self.extent), values.dtype)
        for row, start, stop in zip(dense, ends, ends[1:], strict=False):
            inside = (indices[start:stop] >= 0) & (indices[start:stop] < self.extent)
            np.add.at(row, indices[start:stop][inside], np.asarray(values)[start:stop][inside])
        return dense.T if self.by_columns else dense

    def element(self, *index: Any) -> Any:
        return self._written_out(self.values)[index]

    def stored(self, *index: Any) -> Any:
        return self._written_out(np.ones_like(self.values, bool))[index]


@attrs.frozen
class CompressedVector(Compressed):
    """One row or column, less that axis."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.extent,)

    def _written_out(self, values: Any) -> Any:
        return super()._written_out(values).ravel()
