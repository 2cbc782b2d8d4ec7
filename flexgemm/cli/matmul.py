"""`flexgemm matmul`."""

import contextlib
import os
import tempfile
import threading
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import flexgemm as fg

from .common import OutDtype, plain_errors


def _start_cuda() -> None:
    """It takes the driver about as long as the imports take Python. Whatever is wrong is reported when it is used."""
    from cuda.bindings import driver

    with contextlib.suppress(RuntimeError):
        if os.environ.get("FLEXGEMM_DEVICE") != "emulator" and not driver.cuInit(0)[0]:
            driver.cuDevicePrimaryCtxRetain(0)


def matmul(
    a: Annotated[Path, typer.Argument(help="A .npy file; or a sparse matrix, in .mtx or SciPy's .npz.")],
    b: Annotated[Path, typer.Argument(help="The same.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy, .mtx or .npz file to write.")],
    out_dtype: OutDtype = None,
) -> None:
    """Multiply two arrays, dense or sparse."""
    threading.Thread(target=_start_cuda).start()
    from . import files

    with plain_errors():
        left, right, spec = files.load(a), files.load(b), fg.Gemm(out_dtype=out_dtype)
        is_sparse = not isinstance(left, np.ndarray) and not isinstance(right, np.ndarray)
        write = files.writer(output, spec.out_dtype, is_sparse=is_sparse)
        # The result replaces the file only once it is whole, since the file may be one of the inputs.
        with tempfile.TemporaryDirectory(dir=output.resolve().parent) as folder:
            result = fg.spgemm(left, right, out_dtype=out_dtype, deterministic=True) if is_sparse else spec(left, right)
            with open(draft := Path(folder, "result"), "wb") as file:
                write(file, result)
            os.replace(draft, output.resolve())
        typer.echo(f"{output}: {result.dtype} {result.shape}" + (f", {result.nnz} entries" if is_sparse else ""))
