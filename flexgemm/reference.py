"""A spec in plain NumPy. It calls the user's own functions on real arrays, and shares nothing with the kernels."""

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
    a, b = map(np.asarray, _concrete((a, b), Role.ARRAY, widen=False))
    product_sizes(a.shape, b.shape)
    widened = _precise(spec.operator.types(a.dtype, b.dtype).accumulator)
    with np.errstate(all="ignore"):
        a, b = (_transformed(x, transform, widened) for x, transform in ((a, spec.transform_a), (b, spec.transform_b)))
        types = spec.operator.types(a.dtype, b.dtype)
        left, right = (x.astype(_precise(types.accumulator)) for x in (a, b))
        acc = spec.operator.reference(left if a.ndim > 1 else left[None], right if b.ndim > 1 else right[:, None])
        acc = acc[..., slice(None) if a.ndim > 1 else 0, slice(None) if b.ndim > 1 else 0].view(_Bounded)
        if types.result == boolean and not spec.counts_booleans:
            acc = acc != 0
        result = acc
        if spec.epilogue is not None:
            result = _concrete(spec.epilogue, Role.STATIC, widen=True)(
                acc, *_concrete(operands, Role.OPERAND, widen=True)
            )

        def finished(value: Any, wanted: DType | None) -> np.ndarray:
            array = np.array(value)
            if wanted is None and spec.epilogue is None:
                wanted = types.result
            return array if wanted is None else array.astype(_precise(wanted))

        if not isinstance(result, tuple):
            return finished(result, spec.out_dtype)
        wanted = spec.out_dtype if isinstance(spec.out_dtype, tuple) else [None] * len(result)
        return tuple(map(finished, result, wanted))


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
