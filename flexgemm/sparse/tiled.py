"""The tiled format, as a public type."""

from typing import Any

import attrs
import numpy as np

from ..interop.sparse import sparse_kind
from ..lang.dtypes import DType
from .by_tiles import Placing
from .kernels.matrices import SIDE, Csr, Tiles
from .operands import Operand, Source, make_canonical, stored_parts
from .workshop import Workshop


@attrs.define(eq=False)
class Origin:
    """The kind of matrix that a caller has, and where."""

    kind: Any
    cls: type
    like: Any  # one of its dense arrays

    def check_type(self, dtype: DType) -> None:
        if not self.kind.holds(dtype):
            raise TypeError(f"a {self.cls.__name__} cannot hold {dtype}; choose another out_dtype")

    def exported(self, work: Workshop, x: Csr) -> Any:
        return self.kind.csr(self.cls, (x.rows, x.width), *map(work.exported, (x.pointers, x.columns, x.values)))


class Tiled:
    """A sparse matrix in tiles of 16 x 16, on the device. It is a copy, and never changes.

    `fg.spgemm` of two gives another, so a chain of products converts only at its ends.
    """

    def __init__(self, matrix: Any, *, stream: Any = None) -> None:
        given = Given(matrix, "the matrix")
        with Workshop(given.origin.like, stream) as work:
            source = given.source(work)
            make_canonical(work, [operand := Operand(work, source, deterministic=True)])
            self._hold(work, operand.cut(work), source.shape, given.origin, source.index)

    @classmethod
    def _of(cls, *parts: Any) -> "Tiled":
        (tiled := cls.__new__(cls))._hold(*parts)
        return tiled

    def _hold(self, work: Workshop, tiles: Tiles, shape: tuple[int, int], origin: Origin, index: DType) -> None:
        like = work.theirs.from_numpy(np.empty(0)) if work.is_mirrored else tiles.values.owner
        self._tiles, self._shape, self._origin, self._index = tiles, shape, Origin(origin.kind, origin.cls, like), index
        self._home = work.framework, work.device

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def dtype(self) -> DType:
        dtype: DType = self._tiles.values.dtype
        return dtype

    @property
    def nnz(self) -> int:
        return int(self._tiles.values.length)

    @property
    def tiles(self) -> int:
        """How many have entries."""
        return int(self._tiles.grid.entries)

    def __repr__(self) -> str:
        return f"Tiled({self.shape[0]} x {self.shape[1]}, {self.dtype}, {self.nnz} entries in {self.tiles} tiles)"

    def tocsr(self, *, stream: Any = None) -> Any:
        """Canonical CSR, of the kind that it came from."""
        self._origin.check_type(self.dtype)
        with Workshop(self._origin.like, stream) as work:
            work.admit(self._home, "the matrix")
            x = self._tiles
            placing = Placing(work, self.shape, x.grid, x.offsets, x.masks, self.nnz, self._index)
            return self._origin.exported(work, placing.untiled(work, x))

    def arrays(self) -> dict[str, np.ndarray]:
        """Copies of what it is made of, on the host. docs/sparse.md describes them."""
        x = self._tiles
        vectors = {"pointers": x.grid.pointers, "columns": x.grid.columns} | attrs.asdict(x, recurse=False)
        with Workshop(self._origin.like, None) as work:
            arrays = {name: work.read(vector) for name, vector in vectors.items() if name != "grid"}
        return arrays | {name: arrays[name].reshape(-1, SIDE) for name in ("masks", "starts")}


class Given:
    """A sparse argument of any kind. It may be a vector if it has a `side`: that is a row on 0, and a column on 1."""

    def __init__(self, x: Any, name: str, side: int | None = None) -> None:
        self.x, self.name, self.is_tiled = x, name, isinstance(x, Tiled)
        self.stored = None if self.is_tiled else stored_parts(x, name, side is not None)
        self.origin: Origin = Origin(sparse_kind(x), type(x), self.stored.values) if self.stored else x._origin
        self.shape: Any = tuple(map(int, x.shape))
        self.is_vector, self.side = len(self.shape) == 1, side

    def source(self, work: Workshop) -> Source:
        if self.stored:
            source = Source.of(work, self.stored, (1, self.shape[0]) if self.is_vector else self.shape, self.name)
            return source.transposed() if self.is_vector and self.side else source
        work.admit(self.x._home, self.name)
        x = self.x._tiles
        indices = x.grid.pointers, x.grid.columns, x.offsets, x.masks, x.starts, x.indices
        return Source(self.name, "tiled", self.shape, indices, x.values, self.x._index)
