"""The quick check of a matrix that is already compressed along a product's K: one launch, and one wait."""

from typing import Any

from ..interop import UNREADY, Framework, framework_of
from ..lang import ceil_div
from ..lang.dtypes import DType, i32
from ..memo import Bounded
from .binding import Vector
from .kernels.matrices import Csr
from .kernels.screening import STEP, VERDICT, screen
from .tiled import Given
from .workshop import Workshop

BLOCKS_PER_SM = 4

_index_types = Bounded[tuple[DType, DType]](4096)  # by the keys of matrices whose arrays have been admitted
_verdicts: dict[tuple[Framework, Any], list[Vector]] = {}  # for a device: zeros that no call is using


def _key(x: Any) -> object:
    framework = framework_of(type(x))
    return framework.read(x, []) if framework else UNREADY


class Screening:
    """Making one raises if the arrays have the wrong types, lengths or devices. It does not look inside them."""

    __slots__ = ("arrays", "given", "rows", "stream", "types", "width")

    def __init__(self, given: Given, stream: Any) -> None:
        assert given.stored is not None
        self.given, self.stream = given, stream
        self.arrays = *given.stored.indices, given.stored.values
        self.rows, self.width = given.shape[::-1] if given.side else given.shape
        key = self.rows, self.width, *map(_key, self.arrays)
        if (types := _index_types.get(key)) is None:
            with Workshop(given.origin.like, stream) as work:
                pointers, columns = given.source(work).indices
                work.device.check_size(2**10 * (columns.length + self.rows))
            types = pointers.dtype, columns.dtype
            if UNREADY not in key:
                _index_types[key] = types
        self.types = types

    def passes(self) -> bool:
        """Whether the matrix is sound and canonical. It waits for the stream."""
        with Workshop(self.given.origin.like, self.stream) as work:
            pointers, columns = self._indices(work, 0), self._indices(work, 1)
            spare = [] if work.is_mirrored else _verdicts.setdefault((work.framework, work.device), [])
            try:
                verdict = spare.pop()
            except IndexError:
                verdict = work.cleared(work.empty(VERDICT, i32))
            blocks = min(ceil_div(max(pointers.length, columns.length), STEP), BLOCKS_PER_SM * work.device.target.sms)
            work.run(screen, blocks, Csr(self.rows, self.width, columns.length, pointers, columns), verdict)
            if any(work.read(verdict).tolist()):
                return False
            spare.append(verdict)
            return True

    def _indices(self, work: Workshop, at: int) -> Vector:
        x = self.arrays[at]
        if work.is_mirrored:
            return work.vector(x, self.given.name)
        return Vector(work.framework.pointer(x), self.types[at], x.shape[0], x)
