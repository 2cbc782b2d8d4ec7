"""A framework's sparse matrix as a dense product's operand: checked, canonical, and compressed along its K."""

from typing import Any

import attrs

from ..interop.sparse import sparse_kind
from ..layouts import Compressed
from .operands import Operand, make_canonical
from .tiled import Given, Tiled
from .workshop import Workshop

_TRANSPOSES = {"csr": "csc", "csc": "csr", "coo": "coo"}


def is_sparse(x: Any) -> bool:
    return isinstance(x, Tiled) or sparse_kind(x) is not None


def as_layout(x: Any, side: int, stream: Any = None) -> Any:
    """It waits for the stream. Anything that is not sparse is left as it is."""
    if not is_sparse(x):
        return x
    given = Given(x.tocsr(stream=stream) if isinstance(x, Tiled) else x, "ab"[side])
    with Workshop(given.origin.like, stream) as work:
        source = given.source(work)
        if side:
            indices = source.indices[:: -1 if source.format == "coo" else 1]
            source = attrs.evolve(
                source,
                format=_TRANSPOSES[source.format],
                shape=source.shape[::-1],
                indices=indices,
                axes=source.axes[::-1],
            )
        make_canonical(work, [operand := Operand(work, source, deterministic=True)])
        made = operand.matrix
        if given.stored and not operand.steps:
            (pointers, columns), values = given.stored.indices, given.stored.values
        else:
            pointers, columns, values = map(work.exported, (made.pointers, made.columns, made.values))
        return Compressed(pointers, columns, values, made.width, by_columns=bool(side))
