"""Several processes: DTensors under torchrun, and specs that are sent to workers."""

import concurrent.futures
import multiprocessing
import pathlib
import pickle
import subprocess
import sys

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.epilogues import GELU, Bias

from .torch_support import DEVICE, torch


def test_sharded_calls_match_whole_ones():
    from .sharded import CASES

    processes = min(torch.cuda.device_count(), 2) if DEVICE == "cuda" else 2
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={processes}", "-m", "tests.sharded"]
    done = subprocess.run(command, cwd=pathlib.Path(__file__).parents[1], capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr[-5000:]
    assert done.stdout.count("passed:") == processes * len(CASES)
    assert "b is a plain tensor among DTensors" in done.stdout


def test_a_spec_runs_in_a_worker(rng):
    a, b = rng.standard_normal((2, 16, 16), np.float32)
    spec = fg.Gemm(epilogue=Bias(b[0]) | GELU(), transform_a=np.abs, schedule=fg.Schedule(split=1), out_dtype="float16")
    expected = spec(a, b)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert np.array_equal(pool.submit(spec, a, b).result(), expected)


def test_a_spec_with_lambdas_pickles_as_dask_and_ray_do_it(rng):
    a, b = rng.standard_normal((2, 16, 16), np.float32)
    operator = fg.operators.Semiring(np.maximum, lambda x, y: abs(x - y), 0)
    spec = fg.Gemm(operator=operator, epilogue=lambda acc: np.sqrt(acc))
    assert np.array_equal(spec(a, b), pickle.loads(pytest.importorskip("cloudpickle").dumps(spec))(a, b))
