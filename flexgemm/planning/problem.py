"""A problem: one call's shapes, types and formulas, with no data and none of the user's objects but the operator."""

import math

import attrs

from ..lang import Tensor
from ..lang.dtypes import HALVES, DType, f32
from ..lang.formula import Formula, needed
from ..operators import Operator


def _contiguous_axis(formula: Formula, default: int) -> int:
    """The matrix axis, 0 or 1, along which neighbours are nearest in the largest array that is indexed."""
    reads = [node for node in formula.nodes if node.op == "read"]
    for read in sorted(reads, key=lambda node: -math.prod(formula.arguments[node.detail].shape)):
        tensor = formula.arguments[read.detail]
        moving = [axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1 and tensor.strides[axis]]
        for axis in sorted(moving, key=lambda axis: abs(tensor.strides[axis])):
            if axes := _coordinates(formula, read.args[axis]) & {-1, -2}:
                return default if len(axes) == 2 else axes.pop() + 2
    return default


def _coordinates(formula: Formula, *roots: int) -> set[int]:
    return {formula.nodes[n].detail for n in needed(formula.nodes, roots) if formula.nodes[n].op == "coordinate"}


@attrs.frozen(cache_hash=True)
class Matrix:
    """An operand or a result: a formula with an output for each plane, over (batch..., rows, columns)."""

    formula: Formula
    shape: tuple[int, ...]
    views: tuple[Tensor | None, ...]  # for each plane, the strided array that it is, if it is one
    inner: int  # the matrix axis to run along

    @classmethod
    def of(cls, formula: Formula, shape: tuple[int, ...]) -> "Matrix":
        views = tuple(formula.only(plane).view(shape) for plane in range(len(formula.outputs)))
        view = views[0]
        if view is not None and 1 in shape[-2:]:  # a vector runs along its length if it is contiguous there
            length = int(shape[-1] > 1)
            return cls(formula, shape, views, length if view.strides[length - 2] == 1 else 1 - length)
        return cls(formula, shape, views, _contiguous_axis(formula, 1))

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return self.formula.dtypes

    @property
    def distinct_shape(self) -> tuple[int, ...]:
        """The shape, with 1 for each axis of the batch along which the matrix is the same."""
        used = _coordinates(self.formula, *self.formula.outputs)

        def varies(axis: int) -> bool:
            return axis in used and any(view is None or view.strides[axis] for view in self.views)

        return tuple(n if axis >= -2 or varies(axis) else 1 for axis, n in enumerate(self.shape, -len(self.shape)))


@attrs.frozen(cache_hash=True)
class Problem:
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    a: Matrix  # M x K
    b: Matrix  # N x K
    planes: tuple[tuple[str, ...], tuple[str, ...]]
    operator: Operator
    identity: object  # see `Recipe`
    accumulator: DType
    epilogue: Formula
    results: tuple[Matrix, ...]  # each is the formula that would read a result back, and so gives its addresses
    workspace_slot: int

    @property
    def suits_tensor_cores(self) -> bool:
        types = {*self.a.dtypes, *self.b.dtypes}
        return self.accumulator == f32 and len(types) == 1 and types <= set(HALVES)

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.batch, self.m, self.n)

    def sides(self, swap: bool) -> tuple[Matrix, Matrix]:
        """The operands that supply a tile's rows, and its columns."""
        return (self.b, self.a) if swap else (self.a, self.b)
