"""`flexgemm source`."""

import math
import mmap
import pkgutil
import re
import sys
from typing import Annotated, Any

import attrs
import numpy as np
import typer

import flexgemm as fg

from .common import Dtype, OutDtype, Transposes, orders, plain_errors, sizes


def _stand_in(shape: tuple[int, ...], dtype: np.dtype[Any], order: Any = "C") -> np.ndarray:
    """An array of zeros that takes addresses, but no memory: its pages can only be read, and planning reads none."""
    try:
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE, mmap.PROT_READ)
    except (OSError, OverflowError):
        raise ValueError(f"a {dtype} array of shape {shape} is too large to have an address") from None
    return np.ndarray(shape, dtype, pages, order=order)


def _operand(text: str, named: dict[str, int], dtype: str) -> Any:
    from ..lang.dtypes import supported

    shape, _, own = text.partition(":")
    if shape == "scalar":
        return supported(own, "--operand").type(1) if own else 1.0
    if not all(re.fullmatch(r"[MNK]|[1-9]\d*", size) for size in shape.split("x")):
        raise ValueError(f"--operand is {text!r}; write a shape and perhaps a type, as in N, Mx1:float32 or scalar")
    return _stand_in(tuple(named.get(size) or int(size) for size in shape.split("x")), supported(own or dtype, text))


def _imported(name: str) -> "fg.Gemm":
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ValueError(f"--spec is {name!r}; write it as module:attribute")
    sys.path.insert(0, "")  # as `python -m` does
    try:
        spec = pkgutil.resolve_name(name)
    except Exception as error:
        raise ValueError(f"--spec {name} cannot be imported: {type(error).__name__}: {error}") from None
    if not isinstance(spec, fg.Gemm):
        raise TypeError(f"--spec {name} is a {type(spec).__name__}, not an fg.Gemm")
    return spec


def source(
    shape: Annotated[str, typer.Argument(metavar="MxNxK", help="Such as 4096x1024x512.")],
    dtype: Dtype = "bfloat16",
    dtype_b: Annotated[str | None, typer.Option(help="B's type, if it is not A's.")] = None,
    transposes: Transposes = "NN",
    precision: Annotated[str | None, typer.Option(help="highest, high, tf32 or native.")] = None,
    out_dtype: OutDtype = None,
    spec: Annotated[str | None, typer.Option(metavar="MODULE:NAME", help="An fg.Gemm of your own.")] = None,
    operand: Annotated[
        list[str] | None,
        typer.Option(metavar="SHAPE", help="Once for each of the epilogue's operands: N, Mx1:float32 or scalar, say."),
    ] = None,
    arch: Annotated[str, typer.Option(help="Such as sm_80; or a GPU, such as L4.")] = "sm_90a",
    kernel: Annotated[int | None, typer.Option(help="Which kernel, from 0; by default the main loop.")] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print PTX instead of CUDA C++.")] = False,
) -> None:
    """Print a product's kernel, for any architecture. No GPU is needed."""
    from ..lang.dtypes import supported

    with plain_errors():
        (m, n, k), (order_a, order_b) = sizes(shape), orders(transposes)
        a = _stand_in((m, k), supported(dtype, "--dtype"), order_a)
        b = _stand_in((k, n), supported(dtype_b or dtype, "--dtype-b"), order_b)
        operands = [_operand(text, {"M": m, "N": n, "K": k}, dtype) for text in operand or ()]
        given: dict[str, Any] = {key: x for key, x in (("precision", precision), ("out_dtype", out_dtype)) if x}
        plan = attrs.evolve(_imported(spec) if spec else fg.Gemm(), **given).plan(a, b, *operands, arch=arch)
        kernels = list({one.source: one for one in plan.kernels}.values())  # panels launch the same ones many times
        listed = ", ".join(f"{at} ({one.name})" for at, one in enumerate(kernels))
        if kernel is not None and not 0 <= kernel < len(kernels):
            raise ValueError(f"--kernel is {kernel}, but the kernels are {listed}")
        chosen = plan if kernel is None else kernels[kernel]
        text = chosen.ptx if ptx else chosen.source
    if kernel is None and len(kernels) > 1:
        typer.echo(f"This is the main loop. --kernel chooses among {listed}.", err=True)
    typer.echo(text)
