"""Dual numbers. Their tangents are held against finite differences, which share nothing with the chain rule."""

import numpy as np
import pytest
import scipy.special

import flexgemm as fg
from flexgemm.epilogues import GELU, Bias, Gated, ReLU, Residual, SiLU
from flexgemm.lang.pairs.dual import SLOPES
from flexgemm.layouts import Diagonal, Dual, Gather, Transposed, Triangular
from flexgemm.testing import check

from .support import assert_same, bf16, exact, small
from .test_compile import ARCHES, assert_clean
from .test_schedules import CORES


def assert_differentiates(call, plain, *inputs):
    """`call` on the dual `inputs` gives the value and the derivative of `plain`."""

    def along(step):
        return plain(*(x.value + step * x.tangent if isinstance(x, Dual) else x for x in inputs))

    result = call(*inputs)
    np.testing.assert_allclose(result.value, along(0), rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(result.tangent, (along(1e-6) - along(-1e-6)) / 2e-6, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("swap", [False, True])
def test_the_product_rule_on_every_core(core, swap, rng):
    (a, da), (b, db) = small(rng, (2, 72, 80)), small(rng, (2, 80, 40))
    spec = fg.Gemm(schedule=fg.Schedule(core=core, swap=swap))
    result = spec(Dual(a, da), Dual(b, db))
    assert result.value.dtype == result.tangent.dtype == np.float16
    assert_same(result.value, exact(a, b))
    assert_same(result.tangent, exact(a, db) + exact(da, b))
    assert len(spec.plan(Dual(a, da), Dual(b, db)).kernels) == 1


def test_there_are_three_products_or_two_with_a_constant(rng):
    x = small(rng, (32, 32))
    plans = (fg.Gemm().plan(*pair, arch="sm_80") for pair in [(x, x), (x, Dual(x, x)), (Dual(x, x), Dual(x, x))])
    real, mixed, both = (plan.source.count(" mma_m16n8k16_f32_f16_f16") - 1 for plan in plans)
    assert (mixed, both) == (2 * real, 3 * real)


@pytest.mark.parametrize("dtype", ["f2", bf16, "f4"], ids=str)
def test_awkward_shapes(dtype):
    def case(draw, m, n, k):
        pairs = draw(k, n, 2)  # side by side in memory, as in the paper
        return {"a": Dual(draw(m, k), draw(m, k)), "b": Dual(pairs[..., 0], pairs[..., 1]), "out_dtype": "f4"}

    check(case, dtype)


@pytest.mark.parametrize("name", SLOPES)
def test_slopes(name, rng):
    function = getattr(np, name, None) or getattr(scipy.special, name)
    signs = 1 if name in ("sqrt", "log", "log2", "log10", "power", "arccosh") else rng.choice([-1, 1], (2, 30))
    values = rng.uniform(0.1, 0.9, (2, 30)) * signs + (name == "arccosh")
    operands = [Dual(x, rng.standard_normal(30)) for x in values[: function.nin]]
    spec, one = fg.Gemm(epilogue=lambda acc, *operands: function(*operands)), np.ones((1, 1))
    for call in (spec, spec.reference):
        assert_differentiates(lambda *operands, call=call: call(one, one, *operands), function, *operands)


def softmax(acc, bias):
    acc += bias
    weights = np.exp(acc - acc.max(axis=1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def masked(acc, bias):
    i, j = fg.indices(acc)
    acc[acc < -2] = 0
    return np.where(j <= i, np.clip(acc, -1, 1.5) ** 2, bias)


@pytest.mark.parametrize(
    "epilogue",
    [
        softmax,
        masked,
        lambda acc, bias: np.logaddexp.reduce(acc * bias, axis=1),
        lambda acc, bias: np.min(acc, 0) + acc.mean(0) + np.add.reduce(acc),
        lambda acc, bias: (Bias(bias) | GELU() | Gated())(acc),
        lambda acc, bias: (GELU(tanh=True) | ReLU() | Residual(bias, 0.5))(acc),
    ],
)
def test_epilogues_and_transforms_are_differentiated(epilogue, rng):
    a, b, bias = (Dual(*rng.standard_normal((2, *shape))) for shape in [(20, 12), (12, 18), (18,)])
    spec = fg.Gemm(transform_a=np.tanh, transform_b=fg.transforms.Hadamard(2), epilogue=epilogue)
    for call in (spec, spec.reference):
        assert_differentiates(call, spec.reference, a, b, bias)


@pytest.mark.parametrize("activation", [SiLU(), GELU(tanh=True), lambda x: x * np.tanh(np.log1p(np.exp(x)))])
def test_an_exponential_that_overflows_leaves_no_nan(activation):
    x = np.float32([[-1000, -100, -88, -85, 85, 88, 100, 1000]])
    result = fg.matmul(np.float32([[1]]), Dual(x, np.full_like(x, 300)), epilogue=activation)
    np.testing.assert_allclose(result.tangent, 300 * (x > 0), atol=1e-3)


def test_an_extreme_takes_one_pass_and_shares_ties(rng):
    a, da, b = small(rng, (3, 40, 40), "f4")
    spec = fg.Gemm(epilogue=lambda acc: (np.amax(acc, 1), acc.min(keepdims=True), np.logaddexp.reduce(acc, 0)))
    for result, expected in zip(spec(Dual(a, da), b), spec.reference(Dual(a, da), b), strict=True):
        np.testing.assert_allclose(result.tangent, expected.tangent, rtol=1e-5, atol=1e-4)
    ties = a @ b == (a @ b).max(1, keepdims=True)
    assert ties.sum(1).max() > 1
    np.testing.assert_allclose(spec(Dual(a, da), b)[0].tangent, (ties * (da @ b)).sum(1) / ties.sum(1), rtol=1e-6)
    assert sum(kernel.name != "fold" for kernel in spec.plan(Dual(a, da), b).kernels) == 1


def test_a_retry_for_one_part_is_made_in_every_pass(rng):
    a, da, b = rng.standard_normal((3, 40, 40), np.float32)
    da[0, 0] = 1e-35
    spec = fg.Gemm(operator=fg.operators.Split(), epilogue=lambda acc: (acc == acc.value.max(1, keepdims=True)) * acc)
    assert np.count_nonzero(spec(Dual(a, da), b).value) == 40


def test_layouts_and_results_chain(rng):
    a, b, v = Dual(*rng.standard_normal((2, 20, 20))), Dual(*rng.standard_normal((2, 20, 20))), rng.standard_normal(20)
    rows = rng.integers(0, 20, 7)

    def chain(a, b):
        return fg.matmul(Gather(fg.matmul(Triangular(a), Transposed(b)), rows), Diagonal(v))

    assert_differentiates(chain, lambda a, b: (np.tril(a) @ b.T)[rows] * v, a, b)


def test_out_and_plain_results(rng):
    a, da, b, c, dc = small(rng, (5, 24, 24))
    out = Dual(c.copy(), dc.copy())
    assert fg.gemm(Dual(a, da), b, out, alpha=2, beta=3) is out
    assert_same(out.value, 2 * exact(a, b) + 3 * c)
    assert_same(out.tangent, 2 * exact(da, b) + 3 * dc)
    tangent, best, whole = fg.matmul(Dual(a, da), b, epilogue=lambda acc: (acc.tangent, acc.argmax(1), acc))
    assert_same(tangent, exact(da, b))
    assert_same(best, exact(a, b).argmax(1))
    assert_same(whole.tangent, tangent)


def test_what_cannot_be_combined_is_named():
    x = np.ones((4, 4), "f4")
    for b, fields, message in [
        (x.astype("c8"), {}, "complex and dual numbers cannot be combined"),
        (x, {"operator": fg.operators.MinPlus()}, "MinPlus cannot multiply dual float32 numbers"),
        (x, {"out": x.copy()}, "out has type float32, which cannot hold a dual float32 result"),
        (x, {"epilogue": np.prod}, "prod cannot be traced for dual numbers"),
    ]:
        with pytest.raises(TypeError, match=message):
            fg.matmul(Dual(x, x), b, **fields)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.sampled
def test_default_plans_do_not_spill(arch, dtype):
    x = Dual(*np.zeros((2, 4096, 4096), dtype))
    assert_clean(fg.Gemm().plan(x, x, arch=arch))
    assert_clean(fg.Gemm(epilogue=Bias(x.value[0]) | SiLU()).plan(x, Transposed(x), arch=arch))
