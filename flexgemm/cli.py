"""The command line."""

import contextlib
import os
import re
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import attrs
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


@app.command()
def matmul(
    a: Annotated[Path, typer.Argument(help="A .npy file; or a sparse matrix, in .mtx or SciPy's .npz.")],
    b: Annotated[Path, typer.Argument(help="The same.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npy, .mtx or .npz file to write.")],
    out_dtype: Annotated[str | None, typer.Option(help="The result's type, such as float32.")] = None,
) -> None:
    """Multiply two arrays, dense or sparse."""
    from . import files

    with _plain_errors():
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


@app.command()
def demo() -> None:
    """Run a product, check it against NumPy, and time it."""
    from .backends import device_for_host_arrays
    from .interop.mirror import Mirror

    with _plain_errors():
        device = device_for_host_arrays()
        n, calls = (256, 1) if device.in_host_memory else (4096, 100)
        typer.echo(f"Running on {device.target.name} ({device.target.arch}): a float16 product, {n} x {n} x {n}.")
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
def tune(
    shapes: Annotated[list[str], typer.Argument(metavar="MxNxK...", help="Such as 4096x1024x512.")],
    dtype: Annotated[str, typer.Option(help="The operands' type.")] = "bfloat16",
    transposes: Annotated[str, typer.Option(help="Of row-major A and B: NN, NT (a linear layer), TN or TT.")] = "NN",
    precision: Annotated[str, typer.Option(help="highest, high, tf32 or native.")] = "highest",
    out_dtype: Annotated[str | None, typer.Option(help="The result's type, such as float32.")] = None,
    budget: Annotated[float, typer.Option(help="Seconds for each shape.")] = 15,
) -> None:
    """Find the fastest schedule for plain products of these shapes, and store it for later calls."""
    from .lang.dtypes import supported

    with _plain_errors():
        if transposes not in ("NN", "NT", "TN", "TT"):
            raise ValueError(f"--transposes is {transposes!r}; it must be NN, NT, TN or TT")
        if wrong := [shape for shape in shapes if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){2}", shape)]:
            raise ValueError(f"{wrong[0]!r} is not a shape; write M, N and K as in 4096x1024x512")
        spec = fg.Gemm(precision=precision, out_dtype=out_dtype)
        values = np.random.default_rng(0).standard_normal(1_000_003).astype(supported(dtype, "--dtype"))
        for shape in shapes:
            m, n, k = map(int, shape.split("x"))
            a, b = (
                np.resize(values, sizes[::-1]).T if order == "T" else np.resize(values, sizes)
                for sizes, order in zip(((m, k), (k, n)), transposes, strict=True)
            )
            tuned = spec.tune(a, b, budget=budget)
            times = {trial.schedule: trial.microseconds for trial in tuned.trials[0]}
            before, after = tuned.trials[0][0].microseconds, times[tuned.plan.schedule]
            typer.echo(f"{shape}: {before:.1f} us, and now {after:.1f}, the best of {len(times)} schedules")


@app.command()
def tuned(
    export: Annotated[Path | None, typer.Option(help="Write them to this file.")] = None,
    source: Annotated[Path | None, typer.Option("--import", help="First add those of an exported file.")] = None,
) -> None:
    """List, export or import what tuning and calibration have stored for this GPU."""
    from .backends import device_for_host_arrays
    from .planning.scheduling import store

    with _plain_errors():
        target = device_for_host_arrays().target
        if source is not None:
            store.add(target, store.read(source, target))
        if export is not None:
            store.export(target, export)
        findings = store.stored(target)
        for description, schedule in findings.winners.items():
            typer.echo(f"{description}\n    {schedule}")
        typer.echo(
            f"{len(findings.winners)} schedules{' and rates' * bool(findings.rates)} in {store.path_for(target)}"
        )


@app.command()
def calibrate() -> None:
    """Measure this GPU's rates, and store them for the cost model."""
    from .backends import device_for_host_arrays
    from .planning.scheduling import store
    from .tuning.calibration import measure

    with _plain_errors():
        if (device := device_for_host_arrays()).in_host_memory:
            raise RuntimeError("calibrating needs an NVIDIA GPU; the emulator has no rates of its own")
        store.add(device.target, store.Findings(rates := measure(device)))
        typer.echo(f"{device.target.name:<24}{'measured':>10}{'assumed':>10}")
        for name, rate in attrs.asdict(rates).items():
            label = f"{name}, {'TB/s' if name in ('memory', 'cache') else 'TFLOP/s'}"
            typer.echo(f"{label:<24}{rate:10.4g}{getattr(device.target.rates, name):10.4g}")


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
            f"{target.name}: {target.arch}, {target.sms} SMs, {target.shared_bytes // 1024} KiB of shared memory",
        )
