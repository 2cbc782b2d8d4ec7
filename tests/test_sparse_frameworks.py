"""The sparse matrices of PyTorch and CuPy, and the memory that a product takes from their allocators."""

import numpy as np
import pytest
import scipy.sparse as sp

import flexgemm as fg
from asv_bench.benchmarks import matrices

from .sparse_support import assert_product, drawn
from .test_spgemm import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*(beta state|invariant)")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def in_scipy(x):
    return sp.csr_array(tuple(y.cpu().numpy() for y in (x.values(), x.col_indices(), x.crow_indices())), shape=x.shape)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", ["sparse_csr", "sparse_csc", "sparse_coo"])
def test_pytorch(torch, rng, device, layout):
    a = drawn(rng, (12, 30), 0.3, "f4")
    dense = torch.from_numpy(a.toarray()).to(device)
    x = dense.to_sparse(layout=getattr(torch, layout))
    c = fg.spgemm(x, x.t())
    assert c.layout is torch.sparse_csr and c.device == x.device and c.col_indices().dtype == torch.int64
    assert_product(in_scipy(c), a, a.T)
    torch.testing.assert_close(fg.matmul(x, dense.T), dense @ dense.T)


@pytest.mark.parametrize("device", DEVICES)
def test_pytorch_in_halves_tiles_and_plans(torch, rng, device):
    dense = torch.from_numpy(drawn(rng, (20, 20), 0.3, "i4").toarray()).to(device, torch.bfloat16)
    x, expected = dense.to_sparse_csr(), dense @ dense
    assert torch.equal(fg.spgemm(t := fg.Tiled(x), t).tocsr().to_dense(), expected)
    assert torch.equal(fg.SparsePlan(x, x)(2 * x.values(), x).to_dense(), 2 * expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_tensor_is_checked_at_every_call(torch, device):
    a, b = matrices.rmat(8, 8, device), torch.rand(256, 40, device=device, dtype=torch.float64)
    expected, sound = a.to_dense() @ b, a.col_indices()[5].item()
    for _ in range(2):
        torch.testing.assert_close(first := fg.matmul(a, b), expected)
        assert torch.equal(fg.matmul(a, b), first)
        a.col_indices()[5] = 256
        with pytest.raises(ValueError, match="a has the column index 256 at entry 5"):
            fg.matmul(a, b)
        a.col_indices()[5] = sound
    with pytest.raises(ValueError, match="requires grad"):
        fg.matmul(a.requires_grad_(), b)


@pytest.mark.parametrize("in_torch", [False, True])
def test_a_plan_takes_host_values_of_any_framework_and_strides(torch, in_torch):
    eye = torch.eye(3).to_sparse_csr() if in_torch else sp.eye_array(3, format="csr")
    plan, numbers, tensor = fg.SparsePlan(eye, eye), np.arange(6.0), torch.arange(6.0)
    for values in (numbers[::2], numbers[2::-1], np.broadcast_to(2.0, 3), tensor[::2], tensor[5:].expand(3)):
        c = plan(values, eye)
        assert (c.values() if in_torch else c.data).tolist() == values.tolist()
    with pytest.raises(TypeError, match="a is a masked array"):
        plan(np.ma.array(numbers[:3], mask=[0, 1, 0]), eye)


@pytest.mark.parametrize("layout", ["sparse_csr", "sparse_coo"])
def test_no_gradient_is_dropped_silently(torch, layout):
    x = torch.eye(3).to_sparse(layout=getattr(torch, layout)).requires_grad_()
    with pytest.raises(ValueError, match="requires grad"):
        fg.spgemm(x, x)


@pytest.mark.gpu
@METHODS
@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
def test_cupy_on_a_stream(rng, method, form):
    cupy, sparse = pytest.importorskip("cupy"), pytest.importorskip("cupyx.scipy.sparse")
    a, stream = drawn(rng, (900, 700), 0.02), cupy.cuda.Stream(non_blocking=True)
    x, dense = getattr(sparse, f"{form}_matrix")(a.asformat(form)), cupy.asarray(a.toarray())
    cupy.cuda.Device().synchronize()
    c, d = fg.spgemm(x, x.T, method=method, stream=stream), fg.matmul(x, dense.T, stream=stream)
    stream.synchronize()
    assert type(c) is sparse.csr_matrix and c.has_canonical_format
    assert_product(c.get(), a, a.T)
    np.testing.assert_allclose(d.get(), (a @ a.T).toarray(), atol=1e-12)
    with pytest.raises(ValueError, match="b is on the host"):
        fg.spgemm(x, a.T)
    with pytest.raises(ValueError, match="b is on cuda"):
        fg.spgemm(a, x.T)


@pytest.mark.gpu
def test_a_layout_can_be_captured(torch):
    a, b, graph = matrices.rmat(10, 8), torch.ones(1024, 32, device="cuda").double(), torch.cuda.CUDAGraph()
    layout = fg.layouts.Compressed(a.crow_indices(), a.col_indices(), a.values(), 1024)
    fg.matmul(layout, b)
    with torch.cuda.graph(graph):
        d = fg.matmul(layout, b)
    b.normal_()
    graph.replay()
    np.testing.assert_allclose(d.cpu(), in_scipy(a) @ b.cpu().numpy(), atol=1e-11)


def size(x):
    return sum(y.nbytes for y in (x.values(), x.col_indices(), x.crow_indices()))


MATRICES = {
    "FEM": lambda torch: matrices.mesh(24, 3, corners=True, unknowns=3),
    "5-point": lambda torch: matrices.mesh(1000, 2, corners=False),
    "R-MAT": lambda torch: matrices.rmat(13, 16),
    "full": lambda torch: torch.rand(1291, 1291, device="cuda").to_sparse_csr(),
    "diagonal": lambda torch: torch.sparse_csr_tensor(
        i := torch.arange(10**6 + 1, device="cuda").int(), i[:-1], i[1:].double()
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", MATRICES)
def test_peak_memory_follows_the_inputs_and_the_output(torch, name):
    a = MATRICES[name](torch)
    b = a.clone()
    torch.cuda.reset_peak_memory_stats()
    before, c = torch.cuda.memory_allocated(), fg.spgemm(a, b)
    assert torch.cuda.max_memory_allocated() - before + 2 * size(a) <= 2.5 * (2 * size(a) + size(c))
    assert_product(in_scipy(c), in_scipy(a), in_scipy(b))
