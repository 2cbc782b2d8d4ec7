"""The commands that take no files. Those of tuning are in test_tuning.py."""

import pathlib
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from typer.testing import CliRunner

import flexgemm as fg
from flexgemm.backends import TARGETS, device_for_host_arrays
from flexgemm.backends.cuda import compiler, driver
from flexgemm.cli import app
from flexgemm.planning.scheduling import store


def flexgemm(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_demo_says_where_it_ran():
    result = flexgemm("demo")
    assert result.exit_code == 0
    assert device_for_host_arrays().target.name in result.output and "matches NumPy" in result.output


def test_info():
    result = flexgemm("info")
    assert result.exit_code == 0 and "NVRTC     13." in result.output and "sm_" in result.output


def raising(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    ("version", "error", "state", "fix"),
    [
        (None, "no NVIDIA driver", "none", "for a GPU, install NVIDIA's driver"),
        ("12.4", "needs CUDA 13", "CUDA 12.4, which is too old", "upgrade"),
        ("13.0", "CUDA_ERROR_NO_DEVICE", "CUDA 13.0, but it sees no GPU", "check nvidia-smi, and CUDA_VISIBLE_DEVICES"),
        ("13.0", "CUDA_ERROR_UNKNOWN", "not working: CUDA_ERROR_UNKNOWN", "check nvidia-smi; reboot"),
    ],
)
def test_info_on_a_bad_driver(version, error, state, fix, monkeypatch):
    monkeypatch.setenv("FLEXGEMM_DEVICE", "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(driver, "installed", lambda: version is not None)
    monkeypatch.setattr(driver, "version", lambda: version)
    monkeypatch.setattr(driver, "start", raising(driver.CudaError(error)))
    result = flexgemm("info")
    assert result.exit_code == 0 and f"driver    {state}\n          fix: {fix}" in result.output
    assert "FLEXGEMM_DEVICE=emulator" in result.output and "plugins" in result.output


@pytest.mark.parametrize("version", [lambda: "12.8", raising(RuntimeError("libnvrtc was not found"))])
def test_info_on_a_bad_nvrtc_and_an_unwritable_cache(version, folder, monkeypatch):
    (folder / "file").touch()
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", "file/cache")
    monkeypatch.setattr(compiler, "nvrtc_version", version)
    output = flexgemm("info").output
    assert "nvidia-cuda-nvrtc" in output and "cannot be written" in output and "set FLEXGEMM_CACHE_DIR" in output


def test_info_needs_no_cuda_packages_and_imports_no_framework_or_plugin(folder):
    (folder / "cupy_cuda13x-14.9.dist-info").mkdir()
    (folder / "cupy_cuda13x-14.9.dist-info/METADATA").write_text("Name: cupy-cuda13x\nVersion: 14.9\n")
    (folder / "cupy_cuda13x-14.9.dist-info/entry_points.txt").write_text("[flexgemm.epilogues]\nMish = absent:Mish\n")
    (shadowed := folder / "later/cupy_cuda13x-14.1.dist-info").mkdir(parents=True)
    (shadowed / "METADATA").write_text("Name: cupy-cuda13x\nVersion: 14.1\n")
    script = f"""
import sys
sys.path[:0] = {str(folder)!r}, {str(shadowed.parent)!r}
sys.path.insert(0, {str(pathlib.Path(fg.__file__).parents[1])!r})
sys.modules["cuda"] = None
from flexgemm.cli import app
app(["info"], standalone_mode=False)
assert not sys.modules.keys() & ["torch", "cupy", "jax"]
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "fix: pip install" in output and "CuPy 14.9" in output and "epilogues.Mish" in output


def test_source_is_that_of_the_plan():
    a, b = np.zeros((2, 512, 512), ml_dtypes.bfloat16)
    plan = fg.Gemm(out_dtype="f4").plan(a[:256], b.T, arch="sm_80")
    arguments = "source", "256x512x512", "--transposes", "NT", "--out-dtype", "float32", "--arch", "sm_80"
    assert flexgemm(*arguments).output == plan.source + "\n"
    assert ".target sm_80" in flexgemm(*arguments, "--ptx").output


def test_source_for_terabytes_of_operands():
    result = flexgemm("source", "1048576x1048576x1048576")
    assert result.exit_code == 0 and "wgmma" in result.output


def test_source_of_a_users_spec_and_of_each_kernel(folder):
    (folder / "nearest.py").write_text(
        "import numpy as np, flexgemm as fg\n"
        "scale = fg.transforms.Scale(np.ones(64, 'f4'))\n"
        "spec = fg.Gemm(transform_a=scale, epilogue=lambda acc, n, s: (n - s * acc).argmin(axis=1))"
    )
    arguments = "source", "256x512x64", "--spec", "nearest:spec", "--operand", "Mx1:float32", "--operand", "scalar"
    main, last = flexgemm(*arguments), flexgemm(*arguments, "--kernel", 1)
    a, b, n = np.zeros((256, 64), "bfloat16"), np.zeros((64, 512), "bfloat16"), np.zeros((256, 1), "f4")
    plan = sys.modules.pop("nearest").spec.plan(a, b, n, 1.0, arch="sm_90a")
    assert plan.source in main.output and "--kernel chooses" in main.output and plan.kernels[1].source in last.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("8x8", "is not a shape"),
        ("8x8x8 --arch sm_70", "must be one of sm_80"),
        ("8x8x8 --dtype-b text", "--dtype-b has type"),
        ("8x8x8 --precision low", "precision is 'low'"),
        ("8x8x8 --kernel 1", "the kernels are 0 ("),
        ("8x8x8 --operand 8,8", "--operand is '8,8'"),
        ("8x8x8 --operand N", "epilogue"),
        ("8x8x8 --spec math", "module:attribute"),
        ("8x8x8 --spec absent:spec", "No module named 'absent'"),
        ("8x8x8 --spec math:pi", "is a float, not an fg.Gemm"),
        ("9999999999x8x9999999999", "too large"),
    ],
)
def test_bad_source_arguments_get_one_line(arguments, message):
    result = flexgemm("source", *arguments.split())
    assert result.exit_code == 1 and message in result.output and len(result.output.splitlines()) == 1


def test_clearing_the_cache_takes_only_the_kernels(folder, monkeypatch):
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", str(cache := folder / "cache"))
    assert "kernels   0 files" in flexgemm("cache", "--clear").output and not cache.exists()
    compiler.cubin(kernel := 'extern "C" __global__ void empty() {}', "sm_80")
    store.add(target := TARGETS["L4"], store.Findings(target.rates))
    (cache / "kernels/mine.cu").write_text("kept")
    output = flexgemm("cache").output
    assert str(cache) in output and "kernels   1 file," in output and "tuning    1 file," in output
    assert "kernels   0 files, 0 bytes" in flexgemm("cache", "--clear").output
    assert store.read(store.path_for(target), target).rates == target.rates and (cache / "kernels/mine.cu").exists()
    compiler.cubin(kernel, "sm_80")
    assert "kernels   1 file," in flexgemm("cache").output
