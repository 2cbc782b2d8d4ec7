"""`flexgemm info`: what is there, what is missing, and how to fix it."""

import os
import platform
import re
import tempfile
import warnings
from importlib import metadata

import typer

import flexgemm as fg

REINSTALL = "pip install --force-reinstall 'cuda-python>=13,<14' 'cuda-core>=1.2' 'nvidia-cuda-nvrtc>=13,<14'"
FRAMEWORKS = {"PyTorch": "torch", "CuPy": r"cupy(-cuda\w+)?", "JAX": "jax"}  # by their distributions' names
KINDS = ("layouts", "transforms", "operators", "epilogues")


class Fault(Exception):
    """Its arguments are what is wrong, and what to do about it."""


def _nvrtc() -> str:
    from ..backends.cuda import compiler

    if int((version := compiler.nvrtc_version()).partition(".")[0]) < 13:
        raise Fault(f"{version}, but flexgemm needs 13", REINSTALL)
    compiler.ptx('extern "C" __global__ void probe() {}', "sm_80")  # its library can load without its builtins
    return version


def _driver() -> str:
    from ..backends.cuda import driver

    if not driver.installed():
        raise Fault("none", "for a GPU, install NVIDIA's driver, 580 or later; start a container with --gpus all")
    if int((version := driver.version()).partition(".")[0]) < driver.REQUIRED_VERSION // 1000:
        raise Fault(f"CUDA {version}, which is too old", "upgrade NVIDIA's driver to 580 or later, for CUDA 13")
    try:
        driver.start()
    except driver.CudaError as error:
        if "NO_DEVICE" not in str(error):
            raise
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = "" if visible is None else f", and CUDA_VISIBLE_DEVICES, which is {visible!r}"
        raise Fault(f"CUDA {version}, but it sees no GPU", f"check nvidia-smi{hidden}") from None
    return f"CUDA {version}"


def _device() -> str:
    from ..backends import device_for_host_arrays

    with warnings.catch_warnings(action="ignore"):  # the driver's line has said so
        target = device_for_host_arrays().target
    return f"{target.name}: {target.arch}, {target.sms} SMs, {target.shared_bytes // 1024} KiB of shared memory"


def _cache() -> str:
    from ..backends.cuda.compiler import cache_folder

    folder = cache_folder().absolute()
    for part in (folder / "kernels" / "entries", folder / "tuning"):
        nearest = next(path for path in (part, *part.parents) if os.path.lexists(path))
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise Fault(
                f"{folder} cannot be written ({nearest}: {error.strerror})",
                "set FLEXGEMM_CACHE_DIR to a folder of your own, or each process compiles afresh and cannot tune",
            ) from None
    return str(folder)


def _optional() -> str:
    """The first of each on the path, as an import would find."""
    installed = [((x.metadata["Name"] or "").lower().replace("_", "-"), x) for x in metadata.distributions()]
    found = {
        name: next((x.version for key, x in installed if re.fullmatch(pattern, key)), "not installed")
        for name, pattern in FRAMEWORKS.items()
    }
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _plugins() -> str:
    """By their entry points alone: loading one might import a framework."""
    names = [f"{kind}.{entry.name}" for kind in KINDS for entry in metadata.entry_points(group=f"flexgemm.{kind}")]
    return ", ".join(names) or "none"


# Each line, and the remedy for an error that it did not foresee.
_LINES = (
    ("NVRTC", _nvrtc, REINSTALL),
    ("driver", _driver, "check nvidia-smi; reboot if the driver was just upgraded, or else reinstall it"),
    ("device", _device, "mend what is above, or set FLEXGEMM_DEVICE=emulator to run without a GPU"),
    ("cache", _cache, "set FLEXGEMM_CACHE_DIR to a folder of your own"),
    ("optional", _optional, "run pip check, to find the damaged package"),
    ("plugins", _plugins, "run pip check, to find the damaged package"),
)


def info() -> None:
    """Show what is installed, what is missing, and how to fix it."""
    typer.echo(f"{'flexgemm':<10}{fg.__version__}, on Python {platform.python_version()}")
    for name, probe, remedy in _LINES:
        try:
            state, fix = probe(), None
        except Fault as fault:
            state, fix = fault.args
        except ImportError as error:
            state, fix = f"unknown: {error}", REINSTALL if "cuda" in str(error) else "run pip check, or reinstall"
        except Exception as error:
            state, fix = f"not working: {' '.join(str(error).split()):.300}", remedy
        typer.echo(f"{name:<10}{state}" + (f"\n{'':<10}fix: {fix}" if fix else ""))
