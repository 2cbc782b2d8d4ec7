"""A spec in plain NumPy. It calls the user's own functions on real arrays, and shares nothing with the kernels."""

import itertools
from typing import Any

import attrs
import numpy as np

from .calling.arguments import Arguments
from .component import Role, map_arguments
from .lang import dtypes
from .lang.dtypes import FLOATS, DType, boolean, f64
from .layouts import Layout
from .layouts.base import check_nesting, elements
from .operators import Operator, Product, Semiring
from .planning.posing import layout_shape, product_sizes
from .planning.spec import Spec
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
    return f64 if dtype in FLOATS else dtype


def _concrete(tree: Any, role: Role, *, widen: bool, masks: list[np.ndarray] | None = None) -> Any:
    """`tree` with its layouts written out. Which elements they have is added to `masks`."""

    def array(x: Any, role: Role, name: str) -> Any:
        if not isinstance(x, np.ndarray):
            return x.item() if isinstance(x, np.generic) and x.dtype in FLOATS else x
        return x.astype(_precise(x.dtype) if widen else x.dtype).view(_Bounded)

    def written_out(old: Any, new: Any, role: Role) -> Any:
        if role is Role.STATIC or not isinstance(new, Layout):
            return new
        shape = layout_shape(new)
        index = np.indices(shape, sparse=True)
        check_nesting(old)
        if masks is not None and hasattr(new, "stored"):
            masks.append(np.broadcast_to(new.stored(*index), shape))
        return np.broadcast_to(elements(new, index), shape).view(_Bounded)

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
        np.asarray(_concrete(x, Role.ARRAY, widen=False, masks=mask)) for x, mask in zip((a, b), masks, strict=True)
    )
    product_sizes(a.shape, b.shape)
    widened = _precise(operator.types(a.dtype, b.dtype).accumulator)
    with np.errstate(all="ignore"):
        a, b = (
            _transformed(x, operator.widened(x, widened), transform)
            for x, transform in ((a, spec.transform_a), (b, spec.transform_b))
        )
        types = operator.types(a.dtype, b.dtype)
        left, right = (operator.widened(x, _precise(types.accumulator)) for x in (a, b))
        sums = _sums(operator, left, right, masks)
        dropped = (..., *(slice(None) if x.ndim > 1 else 0 for x in (a, b)))
        acc, *extras = (x[dropped] for x in (sums if operator.extras else [sums]))
        result = acc = np.asarray(
            operator.result(acc, attrs.evolve(types, result=spec.stored_type(types.result)))
        ).view(_Bounded)
        if types.result == boolean and not spec.counts_booleans:
            result = acc = acc != 0
        if spec.epilogue is not None:
            epilogue = _concrete(spec.epilogue, Role.STATIC, widen=True)
            result = epilogue(acc, *_concrete(operands, Role.OPERAND, widen=True))
        values = list(result) if isinstance(result, tuple) else [result]
        single = spec.out_dtype if spec.out_dtype is not None or spec.epilogue else types.result
        wanted = spec.out_dtype if isinstance(spec.out_dtype, tuple) else [single if len(values) == 1 else None]
        finished = [
            np.array(value, None if dtype is None else _precise(dtype))
            for value, dtype in itertools.zip_longest([*values, *extras], wanted)
        ]
    return tuple(finished) if isinstance(result, tuple) or extras else finished[0]


def _sums(operator: Operator, a: np.ndarray, b: np.ndarray, masks: tuple[list[np.ndarray], ...]) -> Any:
    def matrices(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return left if left.ndim > 1 else left[None], right if right.ndim > 1 else right[:, None]

    if not any(masks):
        return operator.reference(*matrices(a, b))
    in_a, in_b = (mask[0] if mask else np.ones(x.shape, bool) for mask, x in zip(masks, (a, b), strict=True))
    operator = Semiring(np.add, np.multiply, 0) if type(operator) is Product else operator
    if isinstance(operator, Semiring):
        return operator.reference(*matrices(a, b), matrices(in_a, in_b))
    return operator.reference(*matrices(a * in_a, b * in_b))


def _transformed(x: np.ndarray, widened: np.ndarray, transform: Any) -> np.ndarray:
    if transform is None:
        return x
    function = _concrete(transform, Role.STATIC, widen=True)
    if getattr(transform, "block", None) is None:
        result = np.broadcast_to(function(widened.view(_Bounded)), x.shape)
    else:
        axis, parts = blocks_of(widened, transform, "the transform")
        result = np.stack([np.broadcast_to(part, parts[0].shape) for part in function(parts)], axis + 1).reshape(
            x.shape
        )
    return np.asarray(result, transformed_type(x.dtype, result.dtype))
