"""A small call through each entry point, on any kind of array, with its exact answer."""

import contextlib
import functools
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse

import flexgemm as fg
from flexgemm.backends import device_for_host_arrays

from .support import assert_same, exact, small
from .test_dlpack import OnlyDLPack

KINDS = ["numpy", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("torch", "cupy", "dlpack"))]


class NumPy:
    """`put` makes a dense array of this kind, and `sparse` a CSR matrix. `own_stream` gives a `stream=`."""

    put, sparse = staticmethod(np.copy), staticmethod(scipy.sparse.csr_array)

    @contextlib.contextmanager
    def own_stream(self):
        if device_for_host_arrays().in_host_memory:
            yield None
        else:
            yield pytest.importorskip("torch").cuda.Stream()


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")

    def put(self, x):
        return self.torch.from_numpy(x).cuda()

    def sparse(self, x):
        return self.torch.from_numpy(x).to_sparse_csr().cuda()

    @contextlib.contextmanager
    def own_stream(self):
        with self.torch.cuda.stream(self.torch.cuda.Stream()):
            yield None


class CuPy:
    def __init__(self):
        self.cupy, self.matrices = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.sparse")
        self.put = self.cupy.asarray

    def sparse(self, x):
        return self.matrices.csr_matrix(scipy.sparse.csr_matrix(x))

    @contextlib.contextmanager
    def own_stream(self):
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            yield None
            stream.synchronize()


class DLPack(Torch):
    sparse = None

    def put(self, x):
        return OnlyDLPack(super().put(x))

    @contextlib.contextmanager
    def own_stream(self):
        with super().own_stream():
            yield self.torch.cuda.Stream()


def kind_named(name):
    return {"numpy": NumPy, "torch": Torch, "cupy": CuPy, "dlpack": DLPack}[name]()


def fetched(x):
    if isinstance(x, OnlyDLPack):
        return fetched(x._array)
    if isinstance(x, list):
        return np.concatenate([fetched(item) for item in x])
    if isinstance(x, fg.DeviceArray):
        return x.to_numpy()
    if hasattr(x, "cpu"):
        return x.cpu().to_dense().numpy()
    x = x.get() if hasattr(x, "get") else x
    return x.toarray() if scipy.sparse.issparse(x) else x


def scaled(acc, scale):
    return acc * scale


PACKED = fg.Gemm(transform_a=np.abs, schedule=fg.Schedule(pack=True))
SPLIT = fg.Gemm(schedule=fg.Schedule(split=2))


def calls(kind, seed, rows=16):
    """By name, a function of the stream, and its answer. A seed changes the values and scalars, but no plan."""
    rng, scale, put = np.random.default_rng(seed), float(seed % 8 + 2), kind.put
    a, b, c, w, deep = (small(rng, x) for x in ((rows, 16), (16, 16), (rows, 16), (2, 16, 16), (rows, 512)))
    x, y, z, experts, left, right = map(put, (a, b, a[:5], w, deep, np.ones((512, 16), "f2")))
    product, sizes = exact(a, b), put(np.array([3, rows - 3]))

    def overwriting(stream):
        return fg.matmul(out := put(a), y, out=out, stream=stream)

    found = {
        "matmul": (functools.partial(fg.matmul, x, y, scale, epilogue=scaled), scale * product),
        "overwriting": (overwriting, product),
        "gemm": (lambda stream: fg.gemm(x, y, put(c), alpha=scale, beta=1.0, stream=stream), scale * product + c),
        "packed": (functools.partial(PACKED, x, y), exact(abs(a), b)),
        "split": (functools.partial(SPLIT, left, right), exact(deep, np.ones((512, 16)))),
        "plan": (lambda stream: fg.Gemm().plan(x, y)(x, y, stream=stream), product),
        "einsum": (functools.partial(fg.einsum, "ik,kj->ji", x, y), product.T),
        "ragged": (
            functools.partial(fg.ragged_matmul, x, experts, sizes),
            np.vstack([exact(a[:3], w[0]), exact(a[3:], w[1])]),
        ),
        "grouped": (
            functools.partial(fg.grouped_matmul, [x, z], [y, y], scale, epilogue=scaled),
            scale * np.vstack([product, product[:5]]),
        ),
    }
    if kind.sparse is None:
        return found
    square = (np.eye(rows) * rng.integers(1, 4, rows) + np.eye(rows, k=1) * scale).astype("f4")
    s, dense = kind.sparse(square), put(a.astype("f4"))

    def planned(stream):
        return fg.SparsePlan(s, s, stream=stream)(s, s, stream=stream)

    def tiled(stream):
        return fg.spgemm(t := fg.Tiled(s, stream=stream), t, stream=stream).tocsr(stream=stream)

    return found | {
        "sparse times dense": (functools.partial(fg.matmul, s, dense), square @ a),
        "spgemm": (functools.partial(fg.spgemm, s, s), square @ square),
        "sparse plan": (planned, square @ square),
        "tiled": (tiled, square @ square),
    }


def check(call, expected, stream=None):
    assert_same(fetched(call(stream=stream)), expected)


def printed_by(script, status=0):
    """What a script prints, in a process of its own that must end with this status."""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=280)
    assert done.returncode == status, done.stderr
    return done.stdout
