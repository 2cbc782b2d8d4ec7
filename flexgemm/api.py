"""The entry points."""

import re
from typing import Any

from .calling.dispatch import call
from .calling.keys import scalar_type
from .epilogues import Linear
from .interop import framework_of
from .layouts import Layout


def matmul(a: Any, b: Any, *operands: Any, out: Any = None, stream: Any = None, **fields: Any) -> Any:
    """The matrix product, with the shapes of `numpy.matmul`. It is `Gemm(**fields)(a, b, *operands, ...)`.

    `a` and `b` are arrays of NumPy, PyTorch or CuPy, or layouts of them, and the result is of the same kind.
    `operands` are further arrays and scalars for the epilogue. `out` receives the result; it may overlap any input.
    Work on device arrays is queued on `stream`, by default their framework's current one, and is not waited for.
    """
    return call(a, b, operands, fields, out, stream)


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
    if framework_of(type(c)) is None and not isinstance(c, Layout):
        raise TypeError(f"c must be an array, not {type(c).__name__}")
    fields["epilogue"] = linear_epilogue(alpha, beta, fields.get("epilogue"))
    try:
        return call(a, b, (c, *operands), fields, c if out is None else out, stream)
    except (TypeError, ValueError) as error:  # give the arguments the names that they have here
        text = re.sub(r"operands\[(\d+)\]", lambda at: f"operands[{int(at[1]) - 1}]" if int(at[1]) else "c", str(error))
        error.args = (re.sub(r"\bout (?=has|is|requires)", "c ", text) if out is None else text,)
        raise


def linear_epilogue(alpha: Any, beta: Any, then: Any) -> Linear:
    return Linear(_factor(alpha, "alpha"), _factor(beta, "beta"), then)


def _factor(value: Any, name: str) -> Any:
    if type(value) is not float and scalar_type(value) is None:
        raise TypeError(f"{name} must be a scalar, not {value!r:.60}")
    return value or None
