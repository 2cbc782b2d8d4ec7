"""Bad input: an error that names the argument, nothing written, and the next call works."""

import math
import os
import subprocess
import sys
import time

import numpy as np
import pytest

import flexgemm as fg
from flexgemm import backends
from flexgemm.backends.cuda import driver

A, B = np.ones((2, 5), "f4"), np.ones((5, 3), "f4")
READ_ONLY = np.broadcast_to(np.zeros((2, 3), "f4"), (2, 3))
REPEATING = np.lib.stride_tricks.as_strided(np.zeros(4, "f4"), (2, 3), (4, 4))


def _long(acc):
    for _ in range(10**9):
        acc = acc * acc


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ((A, A), {}, ValueError, r"a has shape \(2, 5\) and b has shape \(2, 5\)"),
        ((np.ones((2, 2, 5)), np.ones((3, 5, 3))), {}, ValueError, "batches do not broadcast"),
        ((2.0, B), {}, ValueError, "a is a scalar"),
        ((A, "b"), {}, TypeError, "b must be an array"),
        ((None, B), {}, TypeError, "a must be an array"),
        ((A, B.astype("m8[s]")), {}, TypeError, "b has type timedelta64"),
        ((A.astype(object), B), {}, TypeError, "a has type object"),
        ((np.ma.masked_array(A), B), {}, TypeError, "a is a masked array"),
        ((np.broadcast_to(A[:1], (2**31, 5)), B), {"out": None}, ValueError, "a has shape .* no axis may be longer"),
        ((A, B), {"out": np.zeros((3, 2), "f4")}, ValueError, r"out has shape \(3, 2\)"),
        ((A, B), {"out": np.zeros((2, 3), "i4")}, TypeError, "out has type int32"),
        ((A, B), {"out": READ_ONLY}, ValueError, "out is read-only"),
        ((A, B), {"out": REPEATING}, ValueError, "out has elements that share"),
        ((A, B), {"out": [[0] * 3] * 2}, TypeError, "out must be an array"),
        ((A, B), {"out_dtype": "f2"}, TypeError, "out has type float32, but out_dtype is float16"),
        ((A, B), {"out_dtype": "text"}, TypeError, "out_dtype has type text"),
        ((A, B), {"out_dtype": ()}, ValueError, "out_dtype must have a type for each result"),
        ((fg.layouts.Diagonal(2.0), B), {}, ValueError, "Diagonal needs a vector"),
        ((fg.layouts.Triangular(A[0]), B), {}, ValueError, r"Triangular needs a matrix, .* \(5,\)"),
        ((fg.layouts.Banded(A[0], 0, 0), B), {}, ValueError, r"Banded needs a matrix of bands, .* \(5,\)"),
        ((A, B), {"precision": "best"}, ValueError, "'highest', 'high', 'tf32', 'native'"),
        ((A, B), {"epilog": abs}, TypeError, "unknown keyword 'epilog'"),
        ((A, B), {"epilogue": 3}, TypeError, "epilogue must be a function"),
        ((A, B), {"operator": "min"}, TypeError, "operator must be"),
        ((A, B), {"schedule": {}}, TypeError, "schedule must be"),
        ((A, B), {"stream": "main"}, TypeError, "stream must be"),
        ((A, B, 1.0), {}, TypeError, "no epilogue to take them"),
        ((A, B, "x"), {"epilogue": np.add}, TypeError, r"operands\[0\] must be an array"),
        ((A, B, np.ones(4)), {"epilogue": np.add}, ValueError, r"operands\[0\] has \(4,\)"),
        ((A, B, np.ones((2, 2, 3))), {"epilogue": np.add}, ValueError, "has shape"),
        ((A, B), {"epilogue": lambda acc: None}, TypeError, "epilogue must return an array"),
        ((A, B), {"epilogue": lambda acc: max(acc, 0)}, fg.TraceError, "np.maximum for `max`"),
        ((A, B), {"epilogue": lambda acc: math.exp(acc)}, fg.TraceError, "np.exp, not math.exp"),
        ((A, B), {"epilogue": lambda acc: np.sort(acc)}, fg.TraceError, "sort cannot be traced"),
        ((A, B), {"epilogue": lambda acc: acc + B[0]}, fg.TraceError, "pass arrays as operands"),
        ((A, B), {"epilogue": lambda acc: acc[::-1]}, fg.TraceError, "but not rows"),
        ((A, B), {"epilogue": _long}, fg.TraceError, "more than 8000 operations"),
        ((A, B), {"transform_b": lambda x: x[1:]}, ValueError, "transform_b returned the shape"),
    ],
)
def test_bad_input(arguments, keywords, error, message):
    out = np.full((2, 3), 7, "f4")
    with pytest.raises(error, match=message):
        fg.matmul(*arguments, **{"out": out} | keywords)
    assert (out == 7).all()
    assert (fg.matmul(A, B, out=out) == 5).all()


@pytest.mark.parametrize(
    ("c", "keywords", "error", "message"),
    [
        (np.zeros((2, 4), "f4"), {}, ValueError, r"c has shape \(2, 4\)"),
        (np.zeros((2, 4), "f4"), {"beta": 1}, ValueError, r"c has \(2, 4\)"),
        (np.zeros((2, 3), "i4"), {}, TypeError, "c has type int32"),
        (READ_ONLY, {}, ValueError, "c is read-only"),
        (None, {}, TypeError, "c must be an array"),
        (np.zeros((2, 3), "f4"), {"alpha": "2"}, TypeError, "alpha must be a scalar"),
    ],
)
def test_bad_input_to_gemm(c, keywords, error, message):
    with pytest.raises(error, match=message):
        fg.gemm(A, B, c, **keywords)


def test_two_outs_may_not_overlap():
    out = np.zeros((2, 3), "f4")
    with pytest.raises(ValueError, match="share their memory"):
        fg.matmul(A, B, epilogue=lambda acc: (acc, -acc), out=(out, out))


def test_the_emulator_refuses_a_large_problem_at_once(monkeypatch):
    monkeypatch.setenv("FLEXGEMM_DEVICE", "emulator")
    huge, start = np.broadcast_to(np.float16(1), (100_000, 100_000)), time.perf_counter()
    with pytest.raises(ValueError, match="too large for the emulator"):
        fg.matmul(huge, huge)
    assert time.perf_counter() - start < 2


def test_choosing_the_device(monkeypatch):
    monkeypatch.setenv("FLEXGEMM_DEVICE", "tpu")
    with pytest.raises(ValueError, match="FLEXGEMM_DEVICE"):
        fg.matmul(A, B)
    monkeypatch.delenv("FLEXGEMM_DEVICE")
    monkeypatch.setattr(driver, "installed", lambda: False)
    monkeypatch.setattr(driver, "start", driver.start.__wrapped__)
    backends._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="emulator") as caught:
        assert (fg.matmul(A, B) == fg.matmul(A, B)).all()
    assert len(caught) == 1
    monkeypatch.setenv("FLEXGEMM_DEVICE", "cuda")
    with pytest.raises(driver.CudaError, match="no NVIDIA driver"):
        fg.matmul(A, B)


def test_a_broken_driver_is_an_error_and_never_a_fallback(monkeypatch):
    monkeypatch.delenv("FLEXGEMM_DEVICE")
    monkeypatch.setattr(driver, "installed", lambda: True)
    monkeypatch.setattr(driver, "start", driver.start.__wrapped__)
    monkeypatch.setattr(driver.cu, "cuInit", lambda flags: (driver.cu.CUresult.CUDA_ERROR_NO_DEVICE,))
    monkeypatch.setattr(driver.cu, "cuGetErrorString", lambda status: (0, b"no device"))
    with pytest.raises(driver.CudaError, match="CUDA_ERROR_NO_DEVICE"):
        fg.matmul(A, B)


def test_no_framework_is_imported_unasked():
    code = (
        "import sys, flexgemm as fg; assert 'numpy' not in sys.modules; fg.matmul([[1]], [[2]]);"
        "assert not {'torch', 'cupy', 'jax', 'scipy'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], env=os.environ, check=False).returncode == 0
