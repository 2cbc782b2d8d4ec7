"""Gradients in PyTorch. Each is held against finite differences, or against PyTorch's own for the same formula."""

import attrs
import numpy as np
import pytest
import scipy.special

import flexgemm as fg
from flexgemm import epilogues, transforms

from .torch_support import DEVICE, check_gradients, drawn, launches, torch

M, N, K = 5, 6, 3


def cross_entropy(logits, bias, labels):
    logits = logits + bias
    chosen = np.where(fg.indices(logits)[1] == labels[:, None], logits, 0)
    return np.logaddexp.reduce(logits, axis=1) - chosen.sum(1)


def layer_norm(acc, gain):
    centred = acc - acc.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).sum(-1, keepdims=True) / acc.shape[-1] + 0.1) * gain


def in_place(acc, x):
    acc *= x
    acc[acc < 0] = 0.5
    return acc


# Each with the shapes of its operands.
EPILOGUES = {
    "bias": (lambda acc, bias: acc + bias, [(N,)]),
    "mish": (lambda acc, bias: (acc + bias) * np.tanh(np.log1p(np.exp(acc + bias))), [(N,)]),
    "scales": (lambda acc, x, y, z: np.sin(acc * x[:, None]) * np.exp(y) + z, [(M,), (), (M, N)]),
    "erf": (lambda acc, x: scipy.special.erf(acc) * scipy.special.expit(x.T) + np.ldexp(acc, 2) ** 3, [(N, M)]),
    "where": (lambda acc, x: np.where(acc > 0, np.log(acc), np.clip(acc * x, -0.5, 0.7)), [(1, N)]),
    "two results": (lambda acc, x: (np.maximum(acc, x), acc > 0, acc / (2 + x * x)), [(N,)]),
    "halves": (lambda acc, bias: epilogues.Gated()(acc + bias), [(N,)]),
    "pairs": (epilogues.Gated(epilogues.GELU(), interleaved=True), []),
    "gated and summed": (lambda acc: (acc[..., 0::2] * acc[..., 1::2]).sum(1), []),
    "a slice of an operand": (lambda acc, x: acc * x[1, ::-2], [(2, 2 * N)]),
    "sum": (lambda acc, x: ((acc - x) ** 2).sum(), [(M, N)]),
    "mean of columns": (lambda acc: np.tanh(acc).mean(0), []),
    "max": (lambda acc, x: (acc + x).max(axis=1), [(N,)]),
    "min of all": (lambda acc: np.abs(acc).min(), []),
    "norm": (lambda acc: np.hypot.reduce(acc, axis=1), []),
    "softmax": (lambda acc: np.exp(acc - np.logaddexp.reduce(acc, axis=1, keepdims=True)), []),
    "layer norm": (layer_norm, [(N,)]),
    "in place": (in_place, [(N,)]),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues(name):
    epilogue, shapes = EPILOGUES[name]
    check_gradients(lambda *x: fg.matmul(*x, epilogue=epilogue), *drawn((M, K), (K, N), *shapes))


@pytest.mark.parametrize(
    "shapes",
    [((4, 3), (3, 2)), ((3,), (3, 2)), ((4, 3), (3,)), ((3,), (3,)), ((2, 1, 4, 3), (3, 3, 2)), ((1, 1), (2, 1, 3))],
    ids=str,
)
def test_shapes(shapes):
    check_gradients(fg.matmul, *drawn(*shapes))


def test_empty_sizes_give_zeros():
    a, b, bias = drawn((0, 3), (3, 2), (2,))
    fg.matmul(a, b, bias, epilogue=lambda acc, bias: np.tanh(acc + bias)).sum().backward()
    assert a.grad.shape == (0, 3) and not b.grad.any() and not bias.grad.any()


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("abk,kc->cab", [(2, 3, 4), (4, 2)]),
        ("iij,jk->ik", [(3, 3, 2), (2, 4)]),
        ("ijx,jk->i", [(3, 2, 2), (2, 4)]),
        ("ij,jk", [(3, 2), (1, 4)]),
        ("...i,...i->...", [(2, 1, 3), (4, 3)]),
        ("ii", [(3, 3)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 2)]),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_einsum(subscripts, shapes):
    check_gradients(lambda *x: fg.einsum(subscripts, *x), *drawn(*shapes))


def test_transforms_and_the_arrays_in_components():
    def product(a, b, scale, bias):
        epilogue = epilogues.Bias(bias) | epilogues.SiLU()
        return fg.matmul(a, b, transform_a=transforms.Scale(scale), transform_b=np.tanh, epilogue=epilogue)

    check_gradients(product, *drawn((2, M, K), (K, N), (K,), (N,)))


def test_a_transform_of_a_factor_with_no_axes():
    check_gradients(lambda a, b: fg.einsum(",i->i", a, b, transform_a=np.sin), *drawn((), (3,)))


def test_a_transform_of_blocks():
    def product(a, b, cos, sin):
        return fg.matmul(a, b, transform_a=transforms.Rotary(cos, sin), transform_b=transforms.Hadamard(2, axis=0))

    check_gradients(product, *drawn((M, 4), (4, N), (M, 2), (2,)))


def test_a_fused_cross_entropy_trains():
    (x,), (w, bias) = drawn((24, 8), dtype=torch.float32), drawn((8, 5), (5,), dtype=torch.float32)
    labels, losses = (x @ w.flip(0)).argmax(1), []
    optimiser = torch.optim.SGD([w, bias], lr=1)
    for _ in range(4):
        expected = torch.autograd.grad(torch.nn.functional.cross_entropy(x @ w + bias, labels), [w, bias])
        optimiser.zero_grad()
        (loss := fg.matmul(x.detach(), w, bias, labels, epilogue=cross_entropy).mean()).backward()
        torch.testing.assert_close((w.grad, bias.grad), expected)
        optimiser.step()
        losses.append(loss.item())
    assert losses == sorted(losses, reverse=True) and losses[-1] < 0.7 * losses[0]


def saved_shapes(function):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(tuple(x.shape)) or x, lambda x: x):
        function()
    return shapes


def test_what_is_saved():
    a, b, bias = drawn((M, K), (K, N), (N,))
    labels = torch.zeros(M, dtype=torch.int64, device=DEVICE)
    assert saved_shapes(lambda: fg.matmul(a, b.detach(), bias, epilogue=np.add)) == [(K, N)]
    assert saved_shapes(lambda: fg.matmul(a, b, bias, epilogue=EPILOGUES["mish"][0])).count((M, N)) == 1
    assert (M, N) not in saved_shapes(lambda: fg.matmul(a, b, bias, labels, epilogue=cross_entropy))


@pytest.mark.parametrize("name", ["mish", "halves", "softmax"])
def test_second_derivatives(name):
    epilogue, shapes = EPILOGUES[name]
    arrays = drawn((M, K), (K, N), *shapes)
    assert torch.autograd.gradgradcheck(lambda *x: fg.matmul(*x, epilogue=epilogue), arrays, fast_mode=True)


def test_grouped():
    def products(*x):
        return fg.grouped_matmul(x[0:3], x[3:6], x[6:9], x[9], epilogue=lambda acc, b, s: np.tanh(acc + b) * s)

    arrays = drawn((4, 3), (2, 5), (3, 2), (3, 2), (5, 4), (2, 3), (2,), (4,), (3,), ())
    check_gradients(products, *arrays)
    total = sum(x.sum() for x in fg.grouped_matmul(arrays[0:3], arrays[3:6]))
    with launches() as kernels:
        total.backward()
    assert len(kernels) <= 2


@pytest.mark.parametrize("sizes", [[2, 0, 4], [1, 2, 1]], ids=["all rows", "rows left over"])
def test_ragged(sizes):
    def experts(x, w, bias, scale, shared, gates):
        def epilogue(acc, bias, scale, shared, gates):
            return np.tanh(acc + bias + shared) * fg.per_group(np.exp(scale)) * gates[:, None]

        return fg.ragged_matmul(x, w, sizes, fg.per_group(bias), scale, shared, gates, epilogue=epilogue)

    check_gradients(experts, *drawn((6, 2), (3, 2, 4), (3, 4), (3,), (4,), (6,)))


def test_ragged_along_k_and_with_transforms():
    sizes = torch.tensor([2, 0, 3], device=DEVICE)
    check_gradients(lambda x, w: fg.ragged_matmul(x, w, sizes, epilogue=np.sin), *drawn((2, 6), (6, 3)))

    def scaled(x, w, scale):
        return fg.ragged_matmul(x, w, sizes, transform_a=transforms.Scale(fg.per_group(scale)), transform_b=np.sin)

    check_gradients(scaled, *drawn((6, 2), (3, 2, 4), (3,)))


@pytest.mark.parametrize("types", [("complex128", "complex128"), ("float64", "complex128")], ids=str)
def test_complex(types):
    (a,), (b,) = (drawn(shape, dtype=getattr(torch, x)) for shape, x in zip([(4, 3), (3, 2)], types, strict=True))
    check_gradients(fg.matmul, a, b)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_halves_are_within_a_unit_of_roundoff(dtype):
    def gradients(layer, dtype):
        x, w, bias = (y.detach().to(dtype).requires_grad_() for y in arrays)
        return torch.autograd.grad(layer(x, w, bias), [x, w, bias], seed.to(dtype))

    def theirs(x, w, bias):
        return torch.nn.functional.silu(x @ w.T + bias)

    *arrays, seed = drawn((2, 40, 32), (48, 32), (48,), (2, 40, 48), dtype=dtype)
    found = gradients(lambda x, w, bias: fg.matmul(x, w.T, epilogue=epilogues.Bias(bias) | epilogues.SiLU()), dtype)
    for ours, exact in zip(found, gradients(theirs, torch.float64), strict=True):
        assert ours.dtype == dtype and ours.is_contiguous()
        assert (ours - exact).norm() <= torch.finfo(dtype).eps / 2 * exact.norm()


def test_an_activation_that_overflows_has_a_finite_gradient():
    a = torch.tensor([[-200.0], [200]], device=DEVICE, requires_grad=True)
    fg.matmul(a, torch.ones(1, 1, device=DEVICE), epilogue=epilogues.SiLU()).sum().backward()
    assert a.grad.ravel().tolist() == [0, 1]


def test_zeros_end_infinite_slopes():
    a, b = torch.tensor([[0.0], [1]], device=DEVICE, requires_grad=True), torch.ones(1, 2, device=DEVICE)
    used, _ = fg.matmul(a, b, epilogue=lambda acc: (acc * 2, np.log(acc)))
    assert torch.autograd.grad(used.sum(), a)[0].ravel().tolist() == [4, 4]
    masked = fg.matmul(a, b, a.detach() > 0, epilogue=lambda x, on: np.logaddexp.reduce(np.where(on, x, -np.inf), 1))
    assert torch.autograd.grad(masked.sum(), a)[0].ravel().tolist() == pytest.approx([0, 1])


def test_a_second_derivative_at_a_gradient_of_zero():
    a, b, tangent = drawn((M, K), (K, N), (M, K))
    functions = (lambda a: fg.matmul(a, b, epilogue=np.sin)), (lambda a: (a @ b).sin())
    torch.testing.assert_close(*(torch.autograd.functional.jvp(f, a, tangent) for f in functions))


@pytest.mark.parametrize("name", ["softmax", "max", "mish"])
def test_one_row(name):
    def function(a, b, bias):
        return fg.matmul(
            a, b, bias, epilogue=lambda acc, x: EPILOGUES[name][0](acc + x, *[x] * len(EPILOGUES[name][1]))
        )

    check_gradients(function, *(arrays := drawn((1, K), (K, N), (N,))))
    assert torch.autograd.gradgradcheck(function, arrays, fast_mode=True)


def test_booleans_stay_booleans():
    a, (scale,) = torch.ones(2, 3, dtype=torch.bool, device=DEVICE), drawn((2,))
    check_gradients(lambda scale: fg.matmul(a, a.T, scale, epilogue=lambda acc, x: np.sin(acc * x)), scale)


def test_frozen_weights_may_be_any_layout():
    x, w = drawn((4, 32), (32, 16), dtype=torch.float16)
    for layout in (fg.quantise(w.detach(), group=32), fg.layouts.Triangular(w.detach())):
        dense = torch.from_numpy(fg.Gemm().reference(torch.eye(32), layout)).to(DEVICE)
        (found,) = torch.autograd.grad(fg.matmul(x, layout).sum(), x)
        torch.testing.assert_close(found.double(), dense.sum(1).expand(4, 32), atol=0.02, rtol=0.01)


def test_out_and_gemm():
    check_gradients(lambda a, b, c: fg.gemm(a, b, c.clone(), alpha=2.0, beta=0.5), *drawn((M, K), (K, N), (M, N)))
    a, b = drawn((M, K), (K, N))
    with pytest.raises(ValueError, match=r"out has shape \(2, 5, 6\)"):
        fg.matmul(a, b, out=a.new_empty(2, M, N))


def test_an_input_may_be_out():
    def function(a, b, c):
        return fg.gemm(c := c.clone(), b, c, beta=1.0, epilogue=np.tanh) + a.sum()

    check_gradients(function, *drawn((2,), (N, N), (M, N)))


def test_each_out_sets_its_own_type():
    a = torch.full((2, 2), 300, dtype=torch.float16, device=DEVICE, requires_grad=True)
    out = torch.empty(2, 2, device=DEVICE), torch.empty(2, dtype=torch.int64, device=DEVICE)
    assert (fg.matmul(a, a, out=out, epilogue=lambda acc: (acc, acc.argmax(1)))[0] == 180000).all()


def test_a_numpy_operand_is_taken_as_it_was():
    a, scale = torch.ones(2, 2, requires_grad=True), np.ones(2, ">f4")[::-1]
    result = fg.matmul(a, torch.eye(2), scale, epilogue=np.multiply)
    scale[:] = 7
    assert (torch.autograd.grad(result.sum(), a)[0] == 1).all()


def test_vmap_of_a_column_that_is_stretched():
    a, b, c = (x.detach() for x in drawn((3, 2, K), (K, 1), (4,)))
    torch.testing.assert_close(torch.vmap(lambda a: fg.matmul(a, b, c, epilogue=np.add))(a), a @ b + c)


def test_the_function_is_differentiated_as_it_was_when_called():
    factor = [2.0]
    a, b = drawn((M, K), (K, N))
    first = fg.matmul(a, b, epilogue=lambda acc: acc * factor[0])
    factor[0] = 3.0
    second = fg.matmul(a, b, epilogue=lambda acc: acc * factor[0])
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), a)[0] * y for x, y in ((first, 3), (second, 2))))


def test_a_changed_input_is_noticed():
    a, b = drawn((M, K), (K, N))
    result = fg.matmul(a, weights := b.detach())
    weights += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_results_that_are_not_floats_need_no_gradient():
    a, b = drawn((M, K), (K, N))
    nearest = fg.matmul(a, b, operator=fg.operators.MinPlus(), epilogue=lambda acc: acc.argmin(1))
    assert torch.equal(nearest, (a[:, :, None] + b).amin(1).argmin(1))


@attrs.frozen
class Looked(fg.Epilogue):
    table: fg.Array

    def __call__(self, acc):
        return acc + self.table[fg.indices(acc)[1] // 2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a, b: fg.matmul(a, b, operator=fg.operators.MinPlus()), "MinPlus has no gradient"),
        (lambda a, b: fg.matmul(a, b, epilogue=lambda acc: acc.prod(1)), "prod has no gradient"),
        (lambda a, b: fg.matmul(a, fg.layouts.Triangular(b)), r"b\.matrix is inside a layout"),
        (
            lambda a, b: fg.matmul(a, fg.layouts.Triangular(b.detach()), transform_b=transforms.Scale(b[0])),
            "Triangular's elements has no gradient",
        ),
        (lambda a, b: fg.matmul(a, b, epilogue=Looked(b[0])), "indexed by traced integers has no gradient"),
        (lambda a, b: fg.matmul(a, b, epilogue=lambda acc: abs(acc * 1j)), "complex or dual numbers has no gradient"),
        (lambda a, b: fg.matmul(a.detach().to_sparse_csr(), b), "sparse matrix has no gradient"),
        (lambda a, b: fg.grouped_matmul([a, a], [b, b.T]), "product 1: a has shape"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_has_no_gradient_says_so(call, message):
    with pytest.raises(ValueError, match=message):
        call(*drawn((M, K), (K, N)))


def test_function_transforms():
    a, b = (x.detach() for x in drawn((4, M, K), (K, N)))
    ours, theirs = (lambda b, a: fg.matmul(a, b, epilogue=np.sin).sum()), (lambda b, a: (a @ b).sin().sum())
    torch.testing.assert_close(*(torch.func.grad(f)(b, a) for f in (ours, theirs)))
    torch.testing.assert_close(*(torch.vmap(torch.func.grad(f), (None, 0))(b, a) for f in (ours, theirs)))
    torch.testing.assert_close(*(torch.func.jacrev(f, 1)(a[0, :2], b[:, :2]) for f in (fg.matmul, torch.matmul)))
    with pytest.raises(RuntimeError, match="Batching rule not implemented for flexgemm::products"):
        torch.autograd.functional.jacobian(lambda b: fg.matmul(a[0], b), b, vectorize=True)


@pytest.mark.parametrize("both", [False, True])
def test_a_gradient_through_vmap(both):
    a, b = drawn((4, M, K), (K, N))
    b.requires_grad_(both)
    arrays = (a, b) if both else (a,)
    results = torch.vmap(lambda a: fg.matmul(a, b, epilogue=np.sin))(a), (a @ b).sin()
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), arrays) for x in results))


def test_nested_gradients_of_different_arguments():
    def mixed(function):
        return torch.func.grad(lambda a: torch.func.grad(function, 1)(a, b).square().sum())(a)

    a, b = (x.detach() for x in drawn((M, K), (K, N)))
    ours, theirs = (lambda a, b: fg.matmul(a, b).sin().sum()), (lambda a, b: (a @ b).sin().sum())
    torch.testing.assert_close(mixed(ours), mixed(theirs))


def test_autocast():
    a, b, bias = drawn((16, 16), (16, 16), (16,), dtype=torch.float32)
    with torch.no_grad():
        assert fg.matmul(a, b).dtype == torch.float32
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = fg.matmul(a, b, bias, epilogue=np.add), torch.addmm(bias, a, b)
        with torch.no_grad():
            assert fg.matmul(a, b).dtype == fg.grouped_matmul([a], [b])[0].dtype == torch.bfloat16
            assert fg.matmul(a, b, operator=fg.operators.MinPlus()).dtype == torch.float32
    found, expected = (torch.autograd.grad(x.square().sum(), [a, b, bias]) for x in (ours, theirs))
    torch.testing.assert_close((ours, *found), (theirs, *expected), atol=0.5, rtol=0.02)
    with torch.no_grad():
        assert fg.matmul(a, b).dtype == torch.float32


def test_with_no_gradient_in_play_a_call_is_only_looked_up(monkeypatch):
    a, b = drawn((M, K), (K, N))
    with torch.no_grad():
        expected = fg.matmul(a, b)
        monkeypatch.setattr("flexgemm.calling.dispatch.operation_for", None)
        assert torch.equal(fg.matmul(a, b), expected)


@pytest.mark.gpu
def test_a_training_step_can_be_captured():
    def step():
        return torch.autograd.grad(fg.matmul(x, w, bias, epilogue=EPILOGUES["mish"][0]).sum(), [x, w, bias])

    x, w, bias = drawn((256, 128), (128, 192), (192,), dtype=torch.bfloat16)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = step()
    x.detach().mul_(-1)
    graph.replay()
    torch.testing.assert_close(found, step(), atol=0, rtol=0)
