"""The `interfaces` benchmarks, at a tiny size on the CPU, with NumPy and SciPy standing in for CuPy."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import flexgemm as fg
from asv_bench.benchmarks import interfaces
from asv_bench.benchmarks.data import TYPES
from asv_bench.benchmarks.features import FEATURES, Draw
from flexgemm.backends import device_for_host_arrays

pytest.importorskip("torch")


class Sent(scipy.sparse.csr_matrix):
    def get(self):
        return scipy.sparse.csr_matrix(self)


@pytest.mark.parametrize(("interface", "feature"), interfaces.pairings())
@pytest.mark.sampled
def test_every_contender_is_right_and_the_check_can_fail(monkeypatch, interface, feature):
    if not device_for_host_arrays().in_host_memory:
        pytest.skip("with a GPU, the benchmarks themselves check their results")
    if interface.startswith("JAX"):
        pytest.importorskip("jax")
    names = "asarray", "from_dlpack", "einsum", "dot", "maximum", "concatenate"
    cupy = SimpleNamespace(asnumpy=np.asarray, **{name: getattr(np, name) for name in names})
    cupyx = SimpleNamespace(scipy=SimpleNamespace(sparse=SimpleNamespace(csr_matrix=Sent)))
    for name, module in {"cupy": cupy, "cupyx": cupyx, "cupyx.scipy.sparse": cupyx.scipy.sparse}.items():
        monkeypatch.setitem(sys.modules, name, module)
    trial, other = (interfaces.trial(interface, feature, 32, "cpu") for _ in range(2))
    for contender in trial.contenders.values():
        assert trial.error(result := contender()) <= 1 < other.error(result)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FEATURES)
def test_memory_grows_no_faster_than_the_arrays(name):
    torch, feature = pytest.importorskip("torch"), FEATURES[name]

    def peak(n):
        arrays = feature.arrays(Draw(getattr(torch, TYPES[feature.dtype]), "cuda"), n)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        feature.ours(fg, *arrays)
        return torch.cuda.max_memory_allocated() - before

    usual, tenfold = peak(2048), peak(6464)  # the arrays have about n^2 elements
    assert tenfold <= 10 * usual + 2**23  # the parts of sums, which are as many as fill the GPU
    torch.cuda.empty_cache()
