"""PyTorch and CuPy: their arrays in and out, their streams, their graphs. Host tensors need no GPU."""

import concurrent.futures

import numpy as np
import pytest

import flexgemm as fg

from .support import assert_same, exact, small

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("float16",) * 2,
        ("bfloat16",) * 2,
        ("float64",) * 2,
        ("int8", "int32"),
        ("float8_e4m3fn", "float32"),
        ("bool",) * 2,
    ],
)
def test_tensors_in_and_out(torch, device, name, result, rng):
    a, b = (torch.from_numpy(small(rng, (40, 48), "f4")).to(device, getattr(torch, name)) for _ in "ab")
    product = fg.matmul(a, b.T)
    assert product.device == a.device and product.dtype == getattr(torch, result) and product.is_contiguous()
    assert torch.equal(product, (a.double() @ b.double().T).to(product.dtype))
    assert_same(product.double().cpu(), fg.Gemm().reference(a, b.T))
    assert fg.matmul(a[0], b[0], out_dtype=torch.float32).shape == ()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["complex32", "complex64", "complex128"])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex_tensors_and_their_lazy_conjugates(torch, device, name, rng):
    z = small(rng, (24, 40), "c16")
    x = torch.from_numpy(z).to(device, getattr(torch, name))
    for right, expected in [(x.T, z @ z.T), (x.mH, z @ z.conj().T)] * 2:
        assert_same(fg.matmul(x, right).cpu(), expected)
    assert fg.matmul(x[0], x[0], out_dtype=x.dtype).dtype == x.dtype
    with pytest.raises(ValueError, match="conjugated view"):
        fg.matmul(x, x.T, out=x[:, :24].conj())
    with pytest.raises(TypeError, match="PyTorch has no bcomplex32"):
        fg.matmul(x, x.T, out_dtype="bcomplex32")


@pytest.mark.parametrize("device", DEVICES)
def test_duals_agree_with_forward_mode(torch, device):
    a, b, da, db = torch.randn(4, 20, 20, dtype=torch.float64, device=device)
    expected = torch.func.jvp(lambda a, b: torch.nn.functional.gelu(a @ b), (a, b), (da, db))
    result = fg.matmul(fg.layouts.Dual(a, da), fg.layouts.Dual(b, db), epilogue=fg.epilogues.GELU())
    torch.testing.assert_close((result.value, result.tangent), expected)


@pytest.mark.gpu
def test_complex_cupy_arrays(cupy, rng):
    z = small(rng, (24, 40), "c8")
    assert_same(fg.matmul(cupy.asarray(z), cupy.asarray(z).T, transform_b=np.conj).get(), z @ z.conj().T)


@pytest.mark.parametrize("device", DEVICES)
def test_a_gradient_is_never_lost_silently(torch, device):
    plain, weight = torch.ones(4, 4, device=device), torch.nn.Parameter(torch.ones(4, 4, device=device))
    with torch.no_grad():
        assert (fg.matmul(plain, weight) == 4).all()
    assert fg.matmul(plain, weight).grad_fn and fg.matmul(plain, plain, weight, epilogue=np.add).grad_fn
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        fg.matmul(plain, plain, out=weight)
    fg.matmul(plain, plain)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(ValueError, match="a has a tangent"):
        fg.matmul(torch.autograd.forward_ad.make_dual(plain, plain), plain)
    for _ in ("cold", "warm"):
        saved = plain.clone()
        loss = (weight * saved).sum()
        fg.matmul(plain, plain, out=saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("device", DEVICES)
def test_tensors_that_cannot_be_used(torch, device):
    x = torch.ones(4, 4, device=device)
    with pytest.raises(TypeError, match=r"operands\[0\] must be a plain dense tensor"):
        fg.matmul(x, x, x.to_sparse(), epilogue=np.add)
    with pytest.raises(TypeError, match="a has type"):
        fg.matmul(x.to(torch.float8_e4m3fnuz), x)
    with pytest.raises(ValueError, match="b is on the device meta"):
        fg.matmul(x, x.to("meta"))
    with pytest.raises(ValueError, match="share their memory"):
        fg.matmul(x, x, out=torch.zeros(4, device=device).expand(4, 4))


@pytest.mark.gpu
def test_mixed_devices_and_kinds(torch, cupy):
    x = torch.ones(4, 4, device="cuda")
    with pytest.raises(ValueError, match="a is on cuda:0, but b is on the host"):
        fg.matmul(x, np.ones((4, 4), "f4"))
    with pytest.raises(ValueError, match=r"operands\[0\] is on the host"):
        fg.matmul(x, x, torch.ones(4), epilogue=np.add)
    with pytest.raises(TypeError, match="b is a CuPy array"):
        fg.matmul(x, cupy.ones((4, 4), "f4"))
    assert (fg.matmul(x, x) == 4).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f2", "f4", "i8"])
def test_cupy_in_and_out(cupy, dtype, rng):
    a, b, c = small(rng, (3, 70, 70), dtype)
    x, y, z = map(cupy.asarray, (a, b, c))
    product = fg.matmul(x[::-1], y.T)
    assert isinstance(product, cupy.ndarray)
    assert_same(product.get(), exact(a[::-1], b.T))
    assert fg.gemm(x, y, z, alpha=2, beta=-1) is z
    assert_same(z.get(), 2 * exact(a, b) - c)


@pytest.mark.gpu
def test_a_warm_call_copies_and_allocates_nothing_but_its_result(torch):
    a = torch.ones(1024, 1024, device="cuda").half()
    fg.matmul(a, a.T)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = fg.matmul(a, a.T)
    assert torch.cuda.max_memory_allocated() - before == result.nbytes


@pytest.mark.gpu
def test_a_chain_of_early_launches_stays_in_order(torch):
    shift = torch.eye(1001, device="cuda").roll(1, 1).half()
    x = first = torch.randint(-9, 9, (1001, 1001), device="cuda").half()
    for _ in range(200):
        x = fg.matmul(x, shift)
    assert torch.equal(x, first.roll(200, 1))


@pytest.mark.gpu
def test_threads_share_a_plan(torch):
    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = torch.full((128, 128), float(value), device="cuda").half()
            return all((result == 128 * value**2).all() for result in [fg.matmul(a, a) for _ in range(300)])

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(2048, 2048, 2048), (4095, 4097, 1027), (3000, 5000, 520)], ids=str)
@pytest.mark.parametrize("name", ["bfloat16", "float32"])
def test_large_products_are_exact_and_repeatable(torch, size, name):
    m, n, k = size
    a, b = (torch.randint(-3, 4, shape, device="cuda").to(getattr(torch, name)) for shape in ((m, k), (k, n)))
    assert torch.equal(fg.matmul(a, b), (a.double() @ b.double()).to(a.dtype))
    a, b = torch.randn_like(a), torch.randn_like(b)
    first = fg.matmul(a, b)
    assert all(torch.equal(fg.matmul(a, b), first) for _ in range(10))
