"""A product with a sparse matrix. Once it is warm, the matrix's check and the product are launched together.

That is safe, since a `Compressed` may hold any indices. The result is dropped unless they prove canonical.
"""

import copy
from typing import Any

import numpy as np

from ..interop.sparse import sparse_kind
from ..lang.dtypes import i32, i64
from ..layouts.sparse import Compressed
from ..sparse.binding import Vector
from ..sparse.kernels.matrices import Csr
from ..sparse.queue import Queue
from ..sparse.screening import Screening
from .keys import READERS, words_of
from .prepared import DeviceCall, HostCall


class NotCanonical(Exception):
    """Nothing of the caller's has been written."""


def read_sparse(x: Any, side: int, words: list[Any]) -> object:
    """Its key and words, if it is compressed along the product's K; or else None."""
    if not (arrays := (kind := sparse_kind(x)) and kind.compressed(x, side)):
        return None
    return side, x.shape, *[READERS[type(array)](array, words) for array in arrays]


class ScreenedCall:
    """The prepared call on a matrix's own arrays as a `layout`, whose words come at `start`."""

    def __init__(self, inner: DeviceCall, layout: Compressed, start: int) -> None:
        self.inner, self.start, self.on_stream = inner, start, inner.on_stream
        self.sizes = len(layout.pointers) - 1, layout.extent, len(layout.indices)
        self.types = [i32 if x.itemsize == 4 else i64 for x in (layout.pointers, layout.indices)]

    def run(self, words: list[Any], out: Any) -> Any:
        inner, (rows, width, entries), at = self.inner, self.sizes, self.start
        arrays = Vector(words[at], self.types[0], rows + 1, None), Vector(words[at + 1], self.types[1], entries, None)
        screening = Screening(Queue(inner.device, inner.current_stream()), Csr(rows, width, entries, *arrays))
        try:
            result = inner.run(words, None) if out is None else None
        finally:
            passes = screening.passes()
        if not passes:
            raise NotCanonical
        return result if out is None else inner.run(words, out)


def screened(prepared: Any, x: Any, layout: Compressed, start: int) -> tuple[int, Any, list[Any]] | None:
    """`start`; a call that serves any matrix with the key of `x`; and the layout's words that follow its arrays'.

    None unless the `layout` is just those arrays, each in one piece.
    """
    own = (kind := sparse_kind(x)) and kind.compressed(x, layout.by_columns)
    if not own or type(layout) is not Compressed:
        return None
    for given, held in zip(own, (layout.pointers, layout.indices, layout.values), strict=True):
        (mine, theirs), found = (READERS[type(y)] for y in (given, held)), list[Any]()
        if mine(given, found) != theirs(held, found) or not _is_same(*found):
            return None
    if isinstance(prepared, HostCall):
        prepared = copy.copy(prepared)
        prepared.inner = ScreenedCall(prepared.inner, layout, start)
    else:
        prepared = ScreenedCall(prepared, layout, start)
    return start, prepared, words_of(layout)[3:]


def _is_same(x: Any, y: Any) -> bool:
    """For two arrays' words."""
    return bool(x.flags.c_contiguous and x.ctypes.data == y.ctypes.data if isinstance(x, np.ndarray) else x == y)
