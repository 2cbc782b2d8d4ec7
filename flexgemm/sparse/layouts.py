"""A framework's sparse matrix as a dense product's operand: checked, canonical, and compressed along its K."""

from collections.abc import Callable
from typing import Any

from ..interop.sparse import sparse_kind
from ..layouts.sparse import Compressed, CompressedVector
from .operands import Operand, make_canonical
from .screening import Screening
from .tiled import Given, Tiled
from .workshop import Workshop


def is_sparse(x: Any) -> bool:
    return isinstance(x, Tiled) or sparse_kind(x) is not None


def as_layout(x: Any, side: int, stream: Any = None) -> Any:
    """It waits for the stream. Anything that is not sparse is left as it is."""
    return _canonical(_given(x, side, stream), side, stream) if is_sparse(x) else x


def with_layout(product: Callable[[Any], Any], x: Any, side: int, stream: Any, *, repeatable: bool) -> Any:
    """`product` of a sparse matrix's layout. A `repeatable` one is launched before the check, which it then hides.

    That is safe, since a `Compressed` may hold any indices. The result is dropped unless they prove canonical.
    """
    given = _given(x, side, stream)
    if given.stored and given.stored.format == ("csr", "csc")[side] and not given.is_vector:
        screening = Screening(given, stream)
        layout = Compressed(*screening.arrays, screening.width, bool(side))
        result = product(layout) if repeatable else None
        if screening.passes():
            return result if repeatable else product(layout)
        del result
    return product(_canonical(given, side, stream))


def _given(x: Any, side: int, stream: Any) -> Given:
    return Given(x.tocsr(stream=stream) if isinstance(x, Tiled) else x, "ab"[side], side)


def _canonical(given: Given, side: int, stream: Any) -> Compressed:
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
