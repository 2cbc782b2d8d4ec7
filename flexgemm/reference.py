"""A spec in plain NumPy. It calls the user's own functions on real arrays, and shares nothing with the kernels."""

import itertools
from typing import Any

import attrs
import numpy as np

from .calling.arguments import Arguments
from .component import Role, map_arguments
from .lang import dtypes, pairs
from .lang.dtypes import FLOATS, DType, boolean, f64
from .layouts import Dual, Layout
from .layouts.base import check_nesting, elements
from .operators import Operator, Semiring
from .planning.factors import product_type
from .planning.posing import part_types, widened
from .planning.spec import Spec
from .planning.tracing import layout_shape
from .transforms.base import blocks_of, transformed_type


class _Bounded(np.ndarray):
    """An array that, as in a kernel, reads as zero where an array of indices is out of bounds."""

    def __getitem__(self, key: Any) -> Any:
        index, plain = key if isinstance(key, tuple) else (key,), np.asarray(self)
        if not any(isinstance(item, np.ndarray) for item in index) or len(index) != self.ndim:
            return super().__getitem__(key)
        index = np.broadcast_arrays(*index)
        inside = np.logical_and.reduce([(at >= 0) & (at < n) for at, n in zip(index, self.shape, strict=True)])
        values = np.zeros(inside.shape, self.dtype)
        values[inside] = plain[tuple(at[inside] for at in index)]
        return values


def _precise(dtype: DType) -> DType:
    return dtypes.like(dtype, f64) if dtypes.part(dtype) in FLOATS else dtype


def _bounded(x: Any, shape: tuple[int, ...] | None = None) -> Any:
    return pairs.each(
        lambda part: (np.asarray(part) if shape is None else np.broadcast_to(part, shape)).view(_Bounded), x
    )


def _concrete(tree: Any, role: Role, *, widen: bool, masks: list[np.ndarray] | None = None) -> Any:
    """`tree` with its layouts written out. Which elements they have is added to `masks`."""

    def array(x: Any, role: Role, name: str) -> Any:
        if not isinstance(x, np.ndarray):
            return x.item() if isinstance(x, np.generic) and dtypes.part(x.dtype) in FLOATS else x
        return x.astype(_precise(x.dtype) if widen else x.dtype).view(_Bounded)

    def written_out(old: Any, new: Any, role: Role) -> Any:
        if role is Role.STATIC or not isinstance(new, Layout):
            return new
        shape = layout_shape(new)
        index = np.indices(shape, sparse=True)
        check_nesting(old)
        if masks is not None and hasattr(new, "stored"):
            masks.append(np.broadcast_to(new.stored(*index), shape))
        return _bounded(elements(new, index), shape)

    return map_arguments(array, tree, role, "", written_out)


def reference(arguments: Arguments) -> Any:
    def on_host(found: Any) -> np.ndarray:
        array = found.framework.to_numpy(found.array)
        return np.asarray(array, dtypes.supported(array.dtype, found.name))

    a, b, operands, fields, _ = arguments.checked().map_arrays(on_host).parts()
    spec = Spec(**fields)
    operator = spec.operator
    masks: tuple[list[np.ndarray], ...] = [], []
    a, b = (
        pairs.each(np.asarray, _concrete(x, Role.ARRAY, widen=False, masks=mask))
        for x, mask in zip((a, b), masks, strict=True)
    )
    *matricised, shown = spec.form.reference(a, b)
    wide = _precise(part_types(operator, a, b).accumulator)
    with np.errstate(all="ignore"):
        a = _transformed(a, widened(operator, a, wide), spec.transform_a)
        b = _transformed(b, widened(operator, b, wide), spec.transform_b)
        types = part_types(operator, a, b)
        product_type(operator, a, b, types.accumulator)  # it refuses what the operator cannot multiply
        left, right = (
            pairs.each(function, widened(operator, x, _precise(types.accumulator)))
            for function, x in zip(matricised, (a, b), strict=True)
        )
        masks = tuple(list(map(function, mask)) for function, mask in zip(matricised, masks, strict=True))
        sums = _product(operator, left, right, masks)
        acc, *extras = (pairs.each(shown, x) for x in (sums if operator.extras else [sums]))
        result = acc = _bounded(operator.result(acc, attrs.evolve(types, result=spec.stored_type(types.result))))
        if types.result == boolean and not spec.counts_booleans:
            result = acc = acc != 0
        if spec.epilogue is not None:
            epilogue = _concrete(spec.epilogue, Role.STATIC, widen=True)
            result = epilogue(acc, *_concrete(operands, Role.OPERAND, widen=True))
        values = list(result) if isinstance(result, tuple) else [result]
        plain = None if spec.epilogue else dtypes.like(acc.dtype, types.result)
        single = (plain if spec.out_dtype is None else spec.out_dtype) if len(values) == 1 else None
        wanted = spec.out_dtype if isinstance(spec.out_dtype, tuple) else [single]
        finished = list(itertools.starmap(_finished, itertools.zip_longest([*values, *extras], wanted)))
    return tuple(finished) if isinstance(result, tuple) or extras else finished[0]


def leaves(result: Any) -> list[np.ndarray]:
    """The arrays that make up a result on the host."""
    arrays: list[np.ndarray] = []
    map_arguments(lambda x, role, name: arrays.append(np.asarray(x)), result, Role.ARRAY, "")
    return arrays


def _finished(value: Any, dtype: DType | None) -> Any:
    value = pairs.each(np.array, value)
    value = value if dtype is None else value.astype(_precise(dtype))
    return Dual(*value.parts) if isinstance(value, pairs.DualArray) else value


def _product(operator: Operator, a: Any, b: Any, masks: tuple[list[np.ndarray], ...]) -> Any:
    """With dual numbers, by the product rule."""
    (left, *left_tangent), (right, *right_tangent) = pairs.parts(a), pairs.parts(b)
    value = _sums(operator, left, right, masks)
    factors = [*((x, right) for x in left_tangent), *((left, y) for y in right_tangent)]
    return pairs.as_dual(value, sum(_sums(operator, x, y, masks) for x, y in factors)) if factors else value


def _sums(operator: Operator, a: np.ndarray, b: np.ndarray, masks: tuple[list[np.ndarray], ...]) -> Any:
    def matrices(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return left if left.ndim > 1 else left[None], right if right.ndim > 1 else right[:, None]

    if not any(masks):
        return operator.reference(*matrices(a, b))
    in_a, in_b = (mask[0] if mask else np.ones(x.shape, bool) for mask, x in zip(masks, (a, b), strict=True))
    if operator.is_product:
        operator, a = Semiring(np.add, np.multiply, 0), a.astype(np.result_type(a, b))
    if isinstance(operator, Semiring):
        return operator.reference(*matrices(a, b), matrices(in_a, in_b))
    return operator.reference(*matrices(a * in_a, b * in_b))


def _transformed(x: Any, wide: Any, transform: Any) -> Any:
    if transform is None:
        return x
    function = _concrete(transform, Role.STATIC, widen=True)
    if getattr(transform, "block", None) is None:
        result = _bounded(function(_bounded(wide)), x.shape)
    else:
        axis, parts = blocks_of(wide, transform, "the transform")
        blocks = [_bounded(block, parts[0].shape) for block in function(parts)]
        planes = [np.stack(each, axis + 1).reshape(x.shape) for each in zip(*map(pairs.parts, blocks), strict=True)]
        result = pairs.as_dual(*planes) if len(planes) > 1 else planes[0]
    return pairs.each(np.asarray, result.astype(transformed_type(x.dtype, result.dtype)))
