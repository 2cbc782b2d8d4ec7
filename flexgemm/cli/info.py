"""`flexgemm info`."""

import warnings
from typing import Any

import typer

import flexgemm as fg

from .common import plain_errors


def info() -> None:
    """Show the versions, the device and the cache folder."""
    from ..backends import device_for_host_arrays
    from ..backends.cuda import compiler, driver

    def show(key: str, value: Any) -> None:
        typer.echo(f"{key:<10}{value}")

    with plain_errors():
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
