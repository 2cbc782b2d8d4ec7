"""`spgemm`, and its plan."""

from typing import Any

import attrs
import numpy as np

from .calling.fingerprint import Volatile, fingerprint
from .interop import framework_of
from .interop.sparse import sparse_kind
from .lang import ceil_div, dtypes
from .lang.dtypes import DType, c64, i32, i64
from .lang.functions import promote
from .memo import memoised
from .operators import Operator, Product, Semiring
from .operators.termwise import Termwise
from .planning.factors import product_type
from .planning.forms import MAX_EXTENT
from .planning.posing import part_types
from .planning.spec import Spec
from .sparse.binding import Vector
from .sparse.by_rows import RowProduct
from .sparse.by_tiles import Cutting, TileProduct, tensor_cores
from .sparse.choosing import METHODS, symbolic
from .sparse.kernels.matrices import Csr
from .sparse.kernels.survey import ROUNDS, compare
from .sparse.kernels.team import BLOCK
from .sparse.operands import Operand, Source
from .sparse.tiled import Given, Tiled
from .sparse.workshop import Workshop


def spgemm(
    a: Any,
    b: Any,
    *,
    operator: Operator | None = None,
    out_dtype: Any = None,
    mask: Any = None,
    method: str | None = None,
    deterministic: bool = False,
    stream: Any = None,
) -> Any:
    """The product of two sparse matrices, as canonical CSR of the same kind; or of two `fg.Tiled`, as another.

    It has an entry wherever a term falls, even if they cancel, unless a `mask` has none there. `method` forces "rows"
    or "tiles". With `deterministic`, floats have the same bits in every run. It waits for the stream, to learn sizes.
    """
    call = _Call(a, b, mask, operator, out_dtype, method)
    with Workshop(call.origin.like, stream) as work:
        call.begin(work, call.sources(work), deterministic)
        left, right = (x.matrix.values for x in call.operands)
        return call.finished(work, call.product.result(work, left, right, *call.arithmetic))


class SparsePlan:
    """The pattern of `spgemm(a, b, ...)`, kept for new values. `method` says which way it goes."""

    def __init__(
        self,
        a: Any,
        b: Any,
        *,
        operator: Operator | None = None,
        out_dtype: Any = None,
        mask: Any = None,
        method: str | None = None,
        deterministic: bool = False,
        stream: Any = None,
    ) -> None:
        self._call = call = _Call(a, b, mask, operator, out_dtype, method)
        with Workshop(call.origin.like, stream) as work:
            sources = call.sources(work)
            for source in {*sources} - {None}:  # the caller may change its own
                source.indices = source.indices if source.format == "tiled" else tuple(map(work.copy, source.indices))
            call.begin(work, sources, deterministic, is_kept=True)
            call.product.keep_pattern(work)
        self._sources, self._home, call.given = sources[:2], (work.framework, work.device), []
        self.method = "tiles" if isinstance(call.product, TileProduct) else "rows"
        self.shape, self.nnz = call.shape, call.product.entries

    def __call__(self, a: Any, b: Any, *, stream: Any = None) -> Any:
        """Each operand is a matrix that is stored as the plan's was, which is checked; or just its values."""
        call = self._call
        with Workshop(call.origin.like, stream) as work:
            work.admit(self._home, "the plan")
            differs: list[tuple[str, Vector]] = []
            left = self._values(work, a, "a", differs)
            right = left if b is a and call.operands[0] is call.operands[1] else self._values(work, b, "b", differs)
            c = call.product.result(work, left, right, *call.typed(left.dtype, right.dtype))
            if isinstance(c, Csr):
                c.pointers = work.copy(c.pointers)
            for name, flag in differs:
                if work.read(flag)[0]:
                    raise ValueError(f"{name} has other indices than the matrix that the plan was made for")
            return call.finished(work, c)

    def _values(self, work: Workshop, x: Any, name: str, differs: list[tuple[str, Vector]]) -> Vector:
        """In the form that the product takes. A flag that says whether the patterns differ may join `differs`."""
        own, operand = self._sources[name == "b"], self._call.operands[name == "b"]
        if framework_of(type(x)) and not sparse_kind(x):
            if own.converted_from:
                raise TypeError(
                    f"the plan was made for a {own.converted_from.upper()} matrix, so {name} must be one too, and not "
                    "just its values; make the plan for CSR, CSC or COO to pass those"
                )
            values = work.vector(self._call.origin.kind.flat(x) if framework_of(type(x)) is work.theirs else x, name)
            if values.length != own.values.length:
                raise ValueError(f"{name} has {values.length} values, but the plan was made for {own.values.length}")
        else:
            source = Given(x, name, name == "b").source(work)
            if _outline(source) != _outline(own):
                raise ValueError(f"{name} is {_outline(source)}, but the plan was made for {_outline(own)}")
            values, flag = source.values, work.cleared(work.empty(1, i32))
            for mine, theirs in zip(own.indices[:4], source.indices, strict=False):
                work.run(compare, ceil_div(mine.length, ROUNDS * BLOCK), mine, theirs, mine.length, flag)
            differs.append((name, flag))
        for step in operand.steps:
            values = step(work, values)
        return values


def _outline(x: Source) -> str:
    tiles = f" in {x.indices[1].length} tiles" * (x.format == "tiled")
    return f"{(x.converted_from or x.format).upper()} of shape {x.shape} with {x.values.length} entries{tiles}"


class _Call:
    def __init__(self, a: Any, b: Any, mask: Any, operator: Any, out_dtype: Any, method: Any) -> None:
        if method is not None and method not in METHODS:
            raise ValueError(f"method is {method!r:.60}; it must be None, 'rows' or 'tiles'")
        left = Given(a, "a", 0)
        right = left if b is a and not left.is_vector else Given(b, "b", 1)
        self.given = [left, right, None if mask is None else Given(mask, "mask", right.is_vector)]
        self.shape = *left.shape[:-1], *right.shape[1:]
        if left.shape[-1] != right.shape[0]:
            raise ValueError(f"a has shape {left.shape} and b has shape {right.shape}, but their inner sizes differ")
        if self.given[2] and self.given[2].shape != self.shape:
            raise ValueError(f"mask has shape {self.given[2].shape}, but the result has shape {self.shape}")
        self.origin, self.is_tiled = (right if right.is_vector else left).origin, left.is_tiled and right.is_tiled
        self.method = method or ("tiles" if self.is_tiled else None)
        self.spec = _PLAIN if operator is None and out_dtype is None else Spec(operator=operator, out_dtype=out_dtype)

    def sources(self, work: Workshop) -> list[Any]:
        made = {x: x and x.source(work) for x in dict.fromkeys(self.given)}
        return [made[x] for x in self.given]

    def typed(self, a: DType, b: DType) -> tuple[Termwise, DType]:
        try:
            identity = None if self.spec is _PLAIN else fingerprint(self.spec.operator)
        except Volatile:
            identity = object()
        arithmetic, dtype = _arithmetic(_Keyed(self.spec, identity, self.spec.out_dtype), a, b)
        if identity is not None and not self.spec.operator.is_product:
            # The remembered operator had this fingerprint once, but what it captured may have changed since.
            arithmetic = attrs.evolve(arithmetic, operator=self.spec.operator)
        if not self.is_tiled:
            self.origin.check_type(dtype)
        return arithmetic, dtype

    def begin(self, work: Workshop, sources: list[Any], deterministic: bool, *, is_kept: bool = False) -> None:
        a, b, mask = sources
        self.arithmetic, self.index = (
            self.typed(a.values.dtype, b.values.dtype),
            i64 if i64 in (a.index, b.index) else i32,
        )
        deterministic = bool(deterministic) or self.method == "tiles"
        left = Operand(work, a, deterministic)
        self.operands = left, left if b is a else Operand(work, b, deterministic)
        self.product: Any = symbolic(
            work,
            *self.operands,
            mask and Operand(work, mask, False, values=False),
            self.method,
            None if self.is_tiled else self.index,
            deterministic=deterministic,
            tensor_cores=tensor_cores(self.arithmetic[0], work.device.target) is not None,
            is_kept=is_kept,
        )
        if self.is_tiled and isinstance(self.product, RowProduct) and self.product.entries > MAX_EXTENT:
            raise ValueError(
                f"the result has {self.product.entries:,} entries, but at most {MAX_EXTENT:,} can be converted "
                "from rows to tiles; use method='tiles'"
            )

    def finished(self, work: Workshop, c: Any) -> Any:
        if not self.is_tiled:
            matrix = self.origin.exported(work, c)
            if self.shape:
                return matrix if len(self.shape) == 2 else matrix.reshape(self.shape).tocsr()
            operator = self.spec.operator
            empty = operator.identity(matrix.dtype) if isinstance(operator, Semiring) else 0
            return np.array(matrix.data[0] if matrix.nnz else empty, matrix.dtype)
        tiles = Cutting(work, c).tiles(work, c.values) if isinstance(c, Csr) else c
        return Tiled._of(work, tiles, self.shape, self.origin, self.index)


_PLAIN = Spec()


@attrs.frozen
class _Keyed:
    spec: Spec = attrs.field(eq=False)
    identity: object
    out_dtype: Any


@memoised
def _arithmetic(keyed: _Keyed, a: DType, b: DType) -> tuple[Termwise, DType]:
    """And the result's type."""
    spec, left, right = keyed.spec, np.empty(0, a), np.empty(0, b)
    if isinstance(spec.out_dtype, tuple):
        raise TypeError(f"out_dtype must be one type, not {spec.out_dtype}")
    operator = Product() if spec.operator.is_product else spec.operator
    types = part_types(operator, left, right)
    total = product_type(operator, left, right, types.accumulator)
    natural = promote(c64, types.result) if dtypes.is_complex(total) else types.result
    dtype = natural if spec.out_dtype is None else spec.out_dtype
    if dtypes.is_complex(total) and not dtypes.is_complex(dtype):
        raise TypeError(f"out_dtype is {dtype}, but the result is complex")
    return Termwise(operator, keyed.identity, attrs.evolve(types, result=dtypes.part(dtype)), total), dtype
