"""A call as planning sees it: steps of shapes, types and formulas, with none of the user's objects but the operator."""

import functools
import math
from typing import Any

import attrs

from ..kernels.boxes import Boxes, vector_bytes
from ..kernels.row_sums import RowSums
from ..kernels.scattering import Combining
from ..lang import Tensor, round_up
from ..lang.dtypes import BYTES, FP8, HALVES, DType, c128, f32, f64, i32, tf32
from ..lang.formula import Formula
from ..lang.monoids import Monoid
from ..operators import Operator, Product, Types
from .runs import run_bytes

LONG_FOLD = 2**21  # terms
LONG_SUM, LONG_SUMS = 2**13, 2**17  # or so many for each result, and in all


@attrs.frozen
class Source:
    """An array that a plane can be made from in registers; see `Inlined` and, if there are `bits`, `Unpacked`."""

    view: Tensor
    formula: Formula | None = None
    bits: int = 0


@attrs.frozen(cache_hash=True)
class Matrix:
    """An operand or a result: a formula with an output for each round of each plane, over (batch..., rows, columns)."""

    formula: Formula
    shape: tuple[int, ...]
    views: tuple[Tensor | None, ...]  # for each plane, the strided array that it is, if it is one
    inner: int  # the matrix axis to run along
    rounds: int = 1
    codes: Source | None = None
    coarse: "Matrix | None" = None  # its scales; or those of its codes, and their zeros
    block: int = 1  # the values of k that a column stands for

    @classmethod
    def of(cls, formula: Formula, shape: tuple[int, ...], rounds: int = 1) -> "Matrix":
        planes = range(len(formula.outputs) // rounds)
        views = tuple(formula.only(plane).view(shape) if rounds == 1 else None for plane in planes)
        view = views[0]
        if view is not None and 1 in shape[-2:]:  # a vector runs along its length if it is contiguous there
            length = int(shape[-1] > 1)
            return cls(formula, shape, views, length if view.strides[length - 2] == 1 else 1 - length)
        return cls(formula, shape, views, int(formula.nearest_axis((-2, -1)) != -2), rounds)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return self.formula.dtypes[:: self.rounds]

    @functools.cached_property
    def runs(self) -> tuple[int, ...]:
        """For each plane that is read, but is not a strided array, the bytes of its vectors along `inner`; or 0."""
        irregular = (view is None and self.rounds == 1 for view in self.views)
        return tuple(
            x and run_bytes(self.formula.only(at), self.shape, self.inner - 2) for at, x in enumerate(irregular)
        )

    @property
    def alignment(self) -> int:
        """The bytes, up to 16, that its planes' rows start on; 0 if any has no such rows."""
        return min(0 if view is None else vector_bytes(view, self.inner) for view in self.views)

    @property
    def is_copyable(self) -> bool:
        """Whether `cp.async` can load it."""
        sizes = (
            run if view is None else vector_bytes(view, self.inner)
            for view, run in zip(self.views, self.runs, strict=True)
        )
        return min(sizes) >= 4

    @functools.cached_property
    def source(self) -> Source | None:
        """If it is one plane, computed from a matrix that TMA can load."""
        if self.codes and self.codes.view.size and Boxes.of(self.codes.view, 1, (1, 1)):
            return self.codes if self.coarse and self.coarse.block >= 16 else None
        reads = [number for number, node in enumerate(self.formula.nodes) if node.op == "read"]
        for number in reads if len(self.formula.outputs) == 1 else ():
            view = self.formula.giving(number).view(self.shape)
            if view is not None and view.size and Boxes.of(view, self.inner, (1, 1)):
                return Source(view, self.formula.given([number], 0))
        return None

    @property
    def distinct_shape(self) -> tuple[int, ...]:
        """The shape, with 1 for each axis of the batch along which the matrix is the same."""
        used = self.formula.axes(*self.formula.outputs)

        def varies(axis: int) -> bool:
            return axis in used and any(view is None or view.strides[axis] for view in self.views)

        return tuple(n if axis >= -2 or varies(axis) else 1 for axis, n in enumerate(self.shape, -len(self.shape)))


@attrs.frozen
class Reduction:
    monoid: Monoid
    dtypes: tuple[DType, ...]  # of its state
    place: Formula  # a read of where its result goes
    shape: tuple[int, ...]  # the product's, with 1 for each axis that is reduced


@attrs.frozen(cache_hash=True)
class Problem:
    """One pass over the product. The epilogue's outputs are the results, and then the states of the reductions."""

    a: Matrix  # M x K
    b: Matrix  # N x K
    planes: tuple[tuple[Any, ...], tuple[Any, ...]]
    scalars: tuple[Any, Any]  # see `Factor`
    scale_names: tuple[tuple[Any, ...], tuple[Any, ...]]
    operator: Operator
    identity: object  # see `Recipe`
    types: Types
    sums: int  # arrays that the operator finishes with, in one round
    k_ranges: tuple[Formula | None, Formula | None]  # see `Reach`
    condition: Formula | None
    epilogue: Formula
    results: tuple[Matrix, ...]  # each is the formula that would read a result back, and so gives its addresses
    reductions: tuple[Reduction, ...]
    alarm: Tensor | None = None  # see `Output`
    is_retry: bool = False
    # The sizes of groups of rows. Each product of the batch is then computed for its own group alone. Its tiles start
    # at any row, so A's run along K.
    groups: Formula | None = None
    # Or where each product's own slice of K starts and stops. That may be anywhere, so all tiles run along their rows.
    slices: Formula | None = None

    @property
    def accumulator(self) -> DType:
        """The type that the core sums in."""
        return self.types.accumulator if self.types.partial is None else self.types.partial

    @property
    def batch(self) -> tuple[int, ...]:
        return self.a.shape[:-2]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.a.shape[:-1], self.b.shape[-2])

    @property
    def count(self) -> int:
        """How many products of all its rows it amounts to."""
        return 1 if self.groups else math.prod(self.batch)

    @property
    def k(self) -> int:
        return self.a.shape[-1]

    @property
    def formulas(self) -> tuple[Formula, ...]:
        places = (*(result.formula for result in self.results), *(reduction.place for reduction in self.reductions))
        optional = (*self.k_ranges, self.condition, self.groups, self.slices)
        return (
            self.epilogue,
            self.a.formula,
            self.b.formula,
            *places,
            *filter(None, optional),
            *(x for side in self.scalars for _, x in side),
            *(x.coarse.formula for x in (self.a, self.b) if x.coarse),
        )

    @property
    def tensor_cores(self) -> tuple[str, ...]:
        """Those that can multiply its planes."""
        types, total = {*self.a.dtypes, *self.b.dtypes}, self.accumulator
        families = [{dtype} for dtype in HALVES] + [set(FP8)] * (self.types.factor in FP8)
        families += [{f32}] * (self.types.factor == tf32)
        if not self.operator.tensor_cores or (self.slices and types & {f32, *BYTES, *FP8}):  # those must run along K
            return ()
        if (total == f32 and any(types <= family for family in families)) or (total == i32 and types <= set(BYTES)):
            return "wgmma", "mma"
        return ("dmma",) if total == f64 and types in ({f64}, {c128}) else ()

    @property
    def is_plain(self) -> bool:
        """Whether it is the ordinary product of two whole, strided arrays."""
        is_whole = self.groups is None and self.slices is None
        return self.operator == Product() and is_whole and None not in (*self.a.views, *self.b.views)

    @property
    def alignment(self) -> int:
        return min(self.a.alignment, self.b.alignment)

    @property
    def is_divisible(self) -> bool:
        """Whether the sums over parts of K can simply be added."""
        operator = self.operator
        return operator.is_product and operator.rounds == 1 and not (operator.extras or self.groups or self.slices)

    def sides(self, swap: bool) -> tuple[Matrix, Matrix]:
        """The operands that supply a tile's rows, and its columns."""
        return (self.b, self.a) if swap else (self.a, self.b)


@attrs.frozen
class Fold:
    """A step with no product: `terms` over `shape`, folded down to the shape `into`, or just stored."""

    terms: Formula
    monoid: Monoid | None
    place: Formula
    shape: tuple[int, ...]
    into: tuple[int, ...]

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return self.terms, self.place

    @property
    def is_long(self) -> bool:
        """Whether its time goes by the bytes that it reads, and not by their latency."""
        terms, results = math.prod(self.shape), math.prod(self.into)
        return terms >= LONG_FOLD or terms >= max(LONG_SUM * results, LONG_SUMS)

    def along_memory(self) -> "Fold":
        """With the axis last along which its terms are nearest."""
        axes = [axis for axis, extent in enumerate(self.shape, -len(self.shape)) if extent > 1]
        last = self.terms.nearest_axis(axes) or axes[-1]
        order = sorted(range(-len(self.shape), 0), key=lambda axis: axis == last)
        shape, into = (tuple(extents[axis] for axis in order) for extents in (self.shape, self.into))
        return Fold(self.terms.transposed(order), self.monoid, self.place.transposed(order), shape, into)

    @property
    def transposed_place(self) -> Tensor | None:
        """The array that it stores to, if it reads a whole one that runs along another axis."""
        terms, axes = self.terms, {axis for axis, extent in enumerate(self.shape, -len(self.shape)) if extent > 1}
        if self.monoid or len(terms.outputs) > 1 or not any(terms.axes(read) >= axes for read in terms.free_reads):
            return None
        return (
            None if terms.nearest_axis(axes) in (None, self.place.nearest_axis(axes)) else self.place.view(self.shape)
        )


@attrs.frozen
class Sort:
    """A step that puts a vector of distinct integers in order."""

    keys: Formula
    into: Tensor

    @property
    def formulas(self) -> tuple[Formula, ...]:
        return (self.keys,)


Step = Problem | Fold | Sort | Combining | RowSums


@attrs.frozen(cache_hash=True)
class Job:
    steps: tuple[Step, ...]
    workspace_bytes: int  # for the arrays that steps hand to each other

    @property
    def operations(self) -> int:
        """A measure of the work, in which a product's sizes are rounded up to 32, and any other term counts 32."""
        products = (
            (1 if x.slices else x.count, *(round_up(n, 32) for n in (*x.shape[-2:], x.k or 1)))
            for x in self.steps
            if isinstance(x, Problem)
        )
        folds = ((32, *x.shape) for x in self.steps if isinstance(x, Fold))
        sums = ((32, x.sizes[0] + x.sizes[3], round_up(x.sizes[1], 32)) for x in self.steps if isinstance(x, RowSums))
        return sum(map(math.prod, [*products, *folds, *sums]))
