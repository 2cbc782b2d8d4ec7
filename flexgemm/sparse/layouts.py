"""A framework's sparse matrix as a dense product's operand: checked, canonical, and compressed along its K."""

from typing import Any

from ..interop.sparse import sparse_kind
from ..layouts.sparse import Compressed, CompressedVector
from .operands import Operand, make_canonical
from .tiled import Given, Tiled
from .workshop import Workshop


def is_sparse(x: Any) -> bool:
    return isinstance(x, Tiled) or sparse_kind(x) is not None


def as_layout(x: Any, side: int, stream: Any = None) -> Any:
    """It waits for the stream. Anything that is not sparse is left as it is."""
    if not is_sparse(x):
        return x
    given = Given(x.tocsr(stream=stream) if isinstance(x, Tiled) else x, "ab"[side], side)
    with Workshop(given.origin.like, stream) as work:
        source = given.source(work)
        source = source.transposed() if side else source
        make_canonical(work, [operand := Operand(work, source, deterministic=True)])
        made = operand.matrix
        if given.stored and not operand.steps:
            (pointers, columns), values = given.stored.indices, given.stored.values
        else:
            pointers, columns, values = map(work.exported, (made.pointers, made.columns, made.values))
        layout = CompressedVector if given.is_vector else Compressed
        return layout(pointers, columns, values, made.width, by_columns=bool(side))
