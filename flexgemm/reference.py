"""A spec in plain NumPy. It calls the user's own functions on real arrays, and shares nothing with the kernels."""

import itertools
from typing import Any

import numpy as np

from .calling.arguments import Arguments
from .component import Role, map_arguments
from .lang import dtypes
from .lang.dtypes import FLOATS, DType, boolean, f64
from .layouts import Layout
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


def _concrete(tree: Any, role: Role, *, widen: bool) -> Any:
    """`tree` with its layouts written out."""

    def array(x: Any, role: Role, name: str) -> Any:
        if not isinstance(x, np.ndarray):
            return x.item() if isinstance(x, np.generic) and x.dtype in FLOATS else x
        return x.astype(_precise(x.dtype) if widen else x.dtype).view(_Bounded)

    def written_out(old: Any, new: Any, role: Role) -> Any:
        if role is Role.STATIC or not isinstance(new, Layout):
            return new
        shape = layout_shape(new)
        return np.broadcast_to(new.element(*np.indices(shape, sparse=True)), shape).view(_Bounded)

    return map_arguments(array, tree, role, "", written_out)


def reference(arguments: Arguments) -> Any:
    def on_host(found: Any) -> np.ndarray:
        array = found.framework.to_numpy(found.array)
        return np.asarray(array, dtypes.supported(array.dtype, found.name))

    a, b, operands, fields, _ = arguments.checked().map_arrays(on_host).parts()
    spec = Spec(**fields)
    operator = spec.operator
    a, b = map(np.asarray, _concrete((a, b), Role.ARRAY, widen=False))
    product_sizes(a.shape, b.shape)
    widened = _precise(operator.types(a.dtype, b.dtype).accumulator)
    with np.errstate(all="ignore"):
        a, b = (_transformed(x, transform, widened) for x, transform in ((a, spec.transform_a), (b, spec.transform_b)))
        types = operator.types(a.dtype, b.dtype)
        left, right = (operator.widened(x, _precise(types.accumulator)) for x in (a, b))
        sums = operator.reference(left if a.ndim > 1 else left[None], right if b.ndim > 1 else right[:, None])
        dropped = (..., *(slice(None) if x.ndim > 1 else 0 for x in (a, b)))
        acc, *extras = (x[dropped] for x in (sums if operator.extras else [sums]))
        result = acc = np.asarray(operator.result(acc, types)).view(_Bounded)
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


def _transformed(x: np.ndarray, transform: Any, widened: DType) -> np.ndarray:
    if transform is None:
        return x
    function = _concrete(transform, Role.STATIC, widen=True)
    if getattr(transform, "block", None) is None:
        result = np.broadcast_to(function(x.astype(widened).view(_Bounded)), x.shape)
    else:
        axis, parts = blocks_of(x.astype(widened), transform, "the transform")
        result = np.stack([np.broadcast_to(part, parts[0].shape) for part in function(parts)], axis + 1).reshape(
            x.shape
        )
    return np.asarray(result, transformed_type(x.dtype, result.dtype))
