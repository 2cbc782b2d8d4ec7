"""The command line."""

import contextlib
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import flexgemm as fg

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, help=fg.__doc__.splitlines()[0]
)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Bad input and a missing GPU get a line on stderr, not a traceback."""
    warnings.formatwarning = lambda message, *args, **options: f"warning: {message}\n"
    try:
        yield
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _load(path: Path) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is not a complete .npy file of numbers: {error}") from None


@app.command()
def matmul(
    a: Annotated[Path, typer.Argument(help="A .npy file.")],
    b: Annotated[Path, typer.Argument(help="A .npy file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy file to write.")],
    out_dtype: Annotated[str | None, typer.Option(help="The result's type, such as float32.")] = None,
) -> None:
    """Multiply two arrays."""
    with _plain_errors():
        left, right, spec = _load(a), _load(b), fg.Gemm(out_dtype=out_dtype)
        if spec.out_dtype is not None and spec.out_dtype.type.__module__ != "numpy":
            raise ValueError(f"a .npy file cannot hold {spec.out_dtype}")
        # The result replaces the file only once it is whole, since the file may be one of the inputs.
        with tempfile.TemporaryDirectory(dir=output.resolve().parent) as folder:
            result = spec(left, right)
            np.save(draft := Path(folder, "result.npy"), result)
            os.replace(draft, output.resolve())
        typer.echo(f"{output}: {result.dtype} {result.shape}")


@app.command()
def demo() -> None:
    """Run a product, check it against NumPy, and time it."""
    from .backends import device_for_host_arrays
    from .interop.mirror import Mirror

    with _plain_errors():
        device = device_for_host_arrays()
        n, calls = (256, 1) if device.in_host_memory else (4096, 100)
        typer.echo(f"Running on {device.name} ({device.target.arch}): a float16 product, {n} x {n} x {n}.")
        a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32).astype(np.float16)
        left, right = (Mirror.of(x, device, {}) for x in (a, b))
        result, exact = fg.matmul(left, right), a.astype(np.float32) @ b.astype(np.float32)
        error = np.abs(result.to_numpy() - exact).max() / np.abs(exact).max()
        if not error <= np.finfo(np.float16).eps:
            raise RuntimeError(f"the result differs from NumPy's by {error:.1e} of its largest element")
        typer.echo(f"It matches NumPy, to {error:.1e} of the largest element.")
        start = time.perf_counter()
        for _ in range(calls):
            fg.matmul(left, right, out=result)
        device.download(result.pointer, np.empty(1, np.uint8), 0)
        seconds = (time.perf_counter() - start) / calls
        rate = 2 * n**3 / seconds
        speed = f"{rate / 1e6:.0f} MFLOP/s, emulated" if device.in_host_memory else f"{rate / 1e12:.0f} TFLOP/s"
        typer.echo(f"One product takes {seconds * 1e3:.3f} ms: {speed}.")


@app.command()
def info() -> None:
    """Show the versions, the device and the cache folder."""
    from .backends import device_for_host_arrays
    from .backends.cuda import compiler, driver

    def show(key: str, value: Any) -> None:
        typer.echo(f"{key:<10}{value}")

    with _plain_errors():
        show("flexgemm", fg.__version__)
        show("NVRTC", compiler.nvrtc_version())
        show("driver", f"CUDA {driver.version()}" if driver.installed() else "none; a GPU needs NVIDIA's, 580 or later")
        show("cache", compiler.cache_folder())
        with warnings.catch_warnings(action="ignore"):
            device = device_for_host_arrays()
        target = device.target
        show(
            "device",
            f"{device.name}: {target.arch}, {target.sms} SMs, {target.shared_bytes // 1024} KiB of shared memory",
        )
