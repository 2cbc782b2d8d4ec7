"""The entry points."""

import re
from typing import Any

import numpy as np

from .calling.arguments import Arguments
from .calling.borrowing import shape_of
from .calling.dispatch import call
from .calling.groups.dispatch import call_group
from .calling.groups.group import Group
from .calling.keys import scalar_type
from .compilable import compilable
from .epilogues import Linear
from .interop import framework_for
from .layouts import Layout
from .planning.ragged import RaggedDepth, RaggedRows


@compilable
def matmul(a: Any, b: Any, *operands: Any, out: Any = None, stream: Any = None, **fields: Any) -> Any:
    """The matrix product, with the shapes of `numpy.matmul`. It is `Gemm(**fields)(a, b, *operands, ...)`.

    `a` and `b` are arrays of NumPy, PyTorch, CuPy, JAX or DLPack, or layouts of them; the result is of the same kind.
    `operands` are further arrays and scalars for the epilogue. `out` receives the result; it may overlap any input.
    Work on device arrays is queued on `stream`, by default their framework's current one, and is not waited for.
    """
    return call(a, b, operands, fields, out, stream)


@compilable
def gemm(
    a: Any,
    b: Any,
    c: Any,
    *operands: Any,
    alpha: Any = 1,
    beta: Any = 0,
    out: Any = None,
    stream: Any = None,
    **fields: Any,
) -> Any:
    """`c = alpha * a @ b + beta * c`, in place, or into `out` if that is given. An epilogue then gets that sum.

    As in BLAS, `c` is not read if `beta` is zero, nor are `a` and `b` if `alpha` is.
    """
    if framework_for(c) is None and not isinstance(c, Layout):
        raise TypeError(f"c must be an array, not {type(c).__name__}")
    fields["epilogue"] = linear_epilogue(alpha, beta, fields.get("epilogue"))
    try:
        return call(a, b, (c, *operands), fields, c if out is None else out, stream)
    except (TypeError, ValueError) as error:
        rename_operands(error, "c")
        error.args = (re.sub(r"\bout (?=has|is|requires)", "c ", str(error)) if out is None else str(error),)
        raise


@compilable
def grouped_matmul(
    lefts: Any,
    rights: Any,
    *operands: Any,
    out: Any = None,
    stream: Any = None,
    batching: str | None = None,
    **fields: Any,
) -> list[Any]:
    """A list with the product of each of `lefts` and its item of `rights`, of any sizes, as a rule from one launch.

    An operand is a list too, or is the same for all, and `out` is a list. `batching` forces how tiles are dealt to
    blocks: "none", "threshold", "binary" or "persistent". The rest is as in `matmul`.
    """
    return call_group(Group.of(lefts, rights, operands, out, fields, batching), stream)


@compilable
def ragged_matmul(
    x: Any, w: Any, group_sizes: Any, *operands: Any, out: Any = None, stream: Any = None, **fields: Any
) -> Any:
    """Each group of the rows of `x` (T, K) times its own matrix of `w` (G, K, N). Rows past the last group are zeros.

    If `w` is a matrix, the groups lie along K instead: `x` (M, T) and `w` (T, N) give (G, M, N), a product for each.
    Sizes that are on the device stay there, and are clamped to what is left of T. The rest is as in `matmul`.
    """
    framework, along_k = framework_for(group_sizes), len(shape_of(w, "w")) == 2
    if framework is None or framework.is_at_hand(group_sizes):
        sizes = np.asarray(framework.to_numpy(group_sizes) if framework else group_sizes)
        if isinstance(group_sizes, list | tuple) and all(type(size) is int for size in group_sizes):
            sizes = np.array(group_sizes, object)  # they may fit no other type
        elif sizes.dtype.kind not in "iu":
            raise TypeError(f"group_sizes must be integers, not {sizes.dtype}")
        if (sizes < 0).any():
            raise ValueError(f"group_sizes[{np.argmax(sizes < 0)}] is negative")
        if (total := sizes.sum(dtype=object)) > (rows := (*shape_of(w if along_k else x), total)[0]):
            raise ValueError(f"group_sizes add up to {total}, but {'w' if along_k else 'x'} has {rows} rows")
        group_sizes = sizes.astype(np.int64)
        for found in Arguments.of(x, w, (), {}, None).arrays().values():
            if not found.framework.is_at_hand(found.array):
                group_sizes = found.framework.beside(found.array, group_sizes)
                break
    return call(x, w, operands, fields | {"form": (RaggedDepth if along_k else RaggedRows)(group_sizes)}, out, stream)


def linear_epilogue(alpha: Any, beta: Any, then: Any) -> Linear:
    return Linear(_factor(alpha, "alpha"), _factor(beta, "beta"), then)


def rename_operands(error: Exception, first: str) -> None:
    """For a call whose first operand is `Linear`'s, give them the names that they have to the caller."""
    renamed = re.sub(
        r"operands\[(\d+)\]", lambda at: f"operands[{int(at[1]) - 1}]" if int(at[1]) else first, str(error)
    )
    error.args = (renamed,)


def _factor(value: Any, name: str) -> Any:
    if type(value) is not float and scalar_type(value) is None:
        raise TypeError(f"{name} must be a scalar, not {value!r:.60}")
    return value or None
