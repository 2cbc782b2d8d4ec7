"""`flexgemm demo`."""

import time

import numpy as np
import typer

import flexgemm as fg

from .common import plain_errors


def demo() -> None:
    """Run a product, check it against NumPy, and time it."""
    from ..backends import device_for_host_arrays
    from ..interop.mirror import Mirror

    with plain_errors():
        device = device_for_host_arrays()
        n, calls = (256, 1) if device.in_host_memory else (4096, 100)
        typer.echo(f"Running on {device.target.name} ({device.target.arch}): a float16 product, {n} x {n} x {n}.")
        a, b = np.random.default_rng(0).standard_normal((2, n, n), np.float32).astype(np.float16)
        left, right = (Mirror.of(x, device) for x in (a, b))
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
