"""`flexgemm tune`, `tuned` and `calibrate`."""

from pathlib import Path
from typing import Annotated

import attrs
import numpy as np
import typer

import flexgemm as fg

from .common import Dtype, OutDtype, Transposes, orders, plain_errors, sizes


def tune(
    shapes: Annotated[list[str], typer.Argument(metavar="MxNxK...", help="Such as 4096x1024x512.")],
    dtype: Dtype = "bfloat16",
    transposes: Transposes = "NN",
    precision: Annotated[str, typer.Option(help="highest, high, tf32 or native.")] = "highest",
    out_dtype: OutDtype = None,
    budget: Annotated[float, typer.Option(help="Seconds for each shape.")] = 15,
) -> None:
    """Find the fastest schedule for plain products of these shapes, and store it for later calls."""
    from ..lang.dtypes import supported

    with plain_errors():
        products, memory_orders = list(map(sizes, shapes)), orders(transposes)
        spec = fg.Gemm(precision=precision, out_dtype=out_dtype)
        values = np.random.default_rng(0).standard_normal(1_000_003).astype(supported(dtype, "--dtype"))
        for shape, (m, n, k) in zip(shapes, products, strict=True):
            a, b = (
                np.resize(values, extents[::-1]).T if order == "F" else np.resize(values, extents)
                for extents, order in zip(((m, k), (k, n)), memory_orders, strict=True)
            )
            tuned = spec.tune(a, b, budget=budget)
            times = {trial.schedule: trial.microseconds for trial in tuned.trials[0]}
            before, after = tuned.trials[0][0].microseconds, times[tuned.plan.schedule]
            typer.echo(f"{shape}: {before:.1f} us, and now {after:.1f}, the best of {len(times)} schedules")


def tuned(
    export: Annotated[Path | None, typer.Option(help="Write them to this file.")] = None,
    source: Annotated[Path | None, typer.Option("--import", help="First add those of an exported file.")] = None,
) -> None:
    """List, export or import what tuning and calibration have stored for this GPU."""
    from ..backends import device_for_host_arrays
    from ..planning.scheduling import store

    with plain_errors():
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


def calibrate() -> None:
    """Measure this GPU's rates, and store them for the cost model."""
    from ..backends import device_for_host_arrays
    from ..planning.scheduling import store
    from ..tuning.calibration import measure

    with plain_errors():
        if (device := device_for_host_arrays()).in_host_memory:
            raise RuntimeError("calibrating needs an NVIDIA GPU; the emulator has no rates of its own")
        store.add(device.target, store.Findings(rates := measure(device)))
        typer.echo(f"{device.target.name:<24}{'measured':>10}{'assumed':>10}")
        for name, rate in attrs.asdict(rates).items():
            label = f"{name}, {'TB/s' if name in ('memory', 'cache') else 'TFLOP/s'}"
            typer.echo(f"{label:<24}{rate:10.4g}{getattr(device.target.rates, name):10.4g}")
