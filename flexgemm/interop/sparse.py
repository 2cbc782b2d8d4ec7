"""Each framework's sparse matrices, as the dense arrays that they are made of."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..lang.dtypes import DType
from ..memo import memoised

_ARRAYS = {"csr": ("indptr", "indices"), "csc": ("indptr", "indices"), "coo": ("row", "col")}


class Stored(NamedTuple):
    format: str  # "csr", "csc" or "coo"
    indices: tuple[Any, Any]  # the pointers and the indices; or the rows and the columns
    values: Any
    converted_from: str | None = None  # another format, whose own values are in another order or shape


def _entries(x: Any) -> tuple[Any, Any, Any]:
    """Their rows, columns and values."""
    coo = x.tocoo()
    return coo.row, coo.col, coo.data


def _block_entries(x: Any) -> tuple[Any, Any, Any]:
    """`tocoo` trusts the indices, and `check_format` misses some broken pointers."""
    starts, stops = x.indptr[:-1], x.indptr[1:]
    broken = (stops < starts) | (stops > len(x.indices))
    broken[:1] |= starts[:1] != 0
    if broken.any():
        at = broken.argmax()
        raise ValueError(
            f"it has a broken row pointer: block row {at} runs from {starts[at]} to {stops[at]}. "
            f"They must start at 0, never fall, and end within the {len(x.indices)} blocks"
        )
    (sound := x.copy()).check_format()
    rows, columns, values = _entries(sound)
    index = np.promote_types(rows.dtype, x.indices.dtype)
    return rows.astype(index, copy=False), columns.astype(index, copy=False), values


def _diagonal_entries(x: Any) -> tuple[Any, Any, Any]:
    """All that `nnz` counts. `tocoo` drops zeros, and so its pattern would depend on the values."""
    values = x.data[:, : x.shape[1]]
    columns = np.arange(values.shape[1], dtype=x.offsets.dtype, like=values)
    rows = columns - x.offsets[:, None]
    inside = (rows >= 0) & (rows < x.shape[0])
    return rows[inside], np.broadcast_to(columns, rows.shape)[inside], values[inside]


_ENTRIES = {"bsr": _block_entries, "dia": _diagonal_entries}


class SciPy:
    types = "?bBhHiIlLqQfdFD"
    ranks: tuple[int, ...] = (1, 2)  # a vector is stored as a row
    flat: Callable[[Any], Any] = staticmethod(lambda x: x)  # one of its arrays, as `Workshop.vector` takes it

    def is_sparse(self, x: Any) -> bool:
        return True

    def stored(self, x: Any, name: str) -> Stored:
        if x.format not in _ARRAYS:
            return self._converted(x, name)
        first, second = _ARRAYS[x.format]
        return Stored(x.format, (self.flat(getattr(x, first)), self.flat(getattr(x, second))), self.flat(x.data))

    def compressed(self, x: Any, side: int) -> tuple[Any, Any, Any] | None:
        """Its arrays just as they are, if it is CSR on side 0 or CSC on side 1."""
        return (x.indptr, x.indices, x.data) if x.format == ("csr", "csc")[side] else None

    def _converted(self, x: Any, name: str) -> Stored:
        try:
            rows, columns, values = _ENTRIES.get(x.format, _entries)(x)
        except ValueError as error:
            raise ValueError(f"{name} is not a sound {x.format.upper()} matrix: {error}") from None
        return Stored("coo", (self.flat(rows), self.flat(columns)), self.flat(values), x.format)

    def holds(self, dtype: DType) -> bool:
        return dtype.char in self.types and dtype.type.__module__ == "numpy"

    def csr(self, like: type, shape: tuple[int, int], pointers: Any, columns: Any, values: Any) -> Any:
        matrix = _csr_class(like)((values, columns, pointers), shape=shape)
        matrix.indptr, matrix.indices = pointers, columns  # a `csr_matrix` narrows them if it can
        matrix.has_canonical_format = True
        return matrix


class CuPy(SciPy):
    types, ranks = "?fdFD", (2,)

    def __init__(self) -> None:
        self.flat = importlib.import_module("cupy").ascontiguousarray

    def csr(self, like: type, shape: tuple[int, int], pointers: Any, columns: Any, values: Any) -> Any:
        """The public constructor would wait for the GPU, and look through the indices."""
        return _csr_class(like)._from_parts(values, columns, pointers, shape, has_canonical_format=True)


@memoised
def _csr_class(like: type) -> Any:
    """An array for an array, and a matrix for a matrix."""
    base = next(x for x in like.__mro__ if x.__name__ in ("sparray", "spmatrix"))
    package = importlib.import_module(base.__module__.rpartition(".")[0])
    return package.csr_array if base.__name__ == "sparray" else package.csr_matrix


class Torch(SciPy):
    ranks = (2,)

    def __init__(self) -> None:
        self.torch: Any = importlib.import_module("torch")

    def is_sparse(self, x: Any) -> bool:
        return x.layout is not self.torch.strided

    def stored(self, x: Any, name: str) -> Stored:
        layout = x.layout
        if arrays := self.compressed(x, side := layout is self.torch.sparse_csc):
            stored = Stored(("csr", "csc")[side], arrays[:2], arrays[2])
        elif layout is self.torch.sparse_coo and not x.dense_dim():
            stored = Stored("coo", tuple(x._indices()), x._values().detach().requires_grad_(x.requires_grad))
        else:
            raise TypeError(f"{name} must be a CSR, CSC or COO tensor with no dense axes, not {layout}")
        return Stored(
            stored.format, (self.flat(stored.indices[0]), self.flat(stored.indices[1])), self.flat(stored.values)
        )

    def compressed(self, x: Any, side: int) -> tuple[Any, Any, Any] | None:
        if side:
            return (x.ccol_indices(), x.row_indices(), x.values()) if x.layout is self.torch.sparse_csc else None
        return (x.crow_indices(), x.col_indices(), x.values()) if x.layout is self.torch.sparse_csr else None

    def flat(self, x: Any) -> Any:
        return x.contiguous().resolve_conj().resolve_neg()

    def holds(self, dtype: DType) -> bool:
        return hasattr(self.torch, dtype.name)

    def csr(self, like: type, shape: tuple[int, int], pointers: Any, columns: Any, values: Any) -> Any:
        return self.torch.sparse_csr_tensor(pointers, columns, values, shape, check_invariants=False)


_KINDS = {("scipy", "_spbase"): SciPy, ("cupyx", "_spbase"): CuPy, ("torch", "Tensor"): Torch}


@memoised
def _kind(cls: type) -> SciPy | None:
    kinds = (_KINDS.get((base.__module__.partition(".")[0], base.__name__)) for base in cls.__mro__)
    return next((kind() for kind in kinds if kind), None)


def sparse_kind(x: Any) -> SciPy | None:
    kind = _kind(type(x))
    return kind if kind and kind.is_sparse(x) else None
