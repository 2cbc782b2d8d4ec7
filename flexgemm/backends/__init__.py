"""Backends run the IR: `cuda` on a GPU, `emulator` on NumPy. They know nothing of matrix products."""

import functools
import os
import warnings

from . import emulator
from .cuda import driver
from .cuda.gpu import gpu
from .device import Device, Program
from .targets import TARGETS, Rates, Target

__all__ = ["TARGETS", "Device", "Program", "Rates", "Target", "device_for_host_arrays"]


def device_for_host_arrays() -> Device:
    """The current GPU or, with no NVIDIA driver, the emulator. `FLEXGEMM_DEVICE` forces the choice."""
    choice = os.environ.get("FLEXGEMM_DEVICE") or None
    if choice not in (None, "cuda", "emulator"):
        raise ValueError(f"FLEXGEMM_DEVICE is {choice!r}; it must be 'cuda' or 'emulator'")
    if choice is None and not driver.installed():
        _warn_once()
        choice = "emulator"
    return emulator.EMULATOR if choice == "emulator" else gpu(driver.current_ordinal())


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "no NVIDIA driver was found, so flexgemm is running its kernels on the emulator, which is very slow. "
        "Set FLEXGEMM_DEVICE=emulator to choose it without this warning",
        RuntimeWarning,
        stacklevel=2,
    )
