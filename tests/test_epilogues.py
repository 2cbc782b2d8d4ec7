"""Epilogues beyond the elementwise: reductions, gated pairs, heavy functions, and the stock ones."""

import numpy as np
import pytest
import scipy.special

import flexgemm as fg
from flexgemm.epilogues import GELU, Bias, Gated, Quantise, ReLU, Residual, Scale, SiLU

from .support import Placed, assert_same, bf16, e4m3, exact, small
from .test_compile import assert_clean
from .test_schedules import CORES


def every_reduction(acc, axis):
    return acc.sum(axis), np.max(acc, axis), acc.min(axis=axis, keepdims=True), acc.argmax(axis), np.argmin(acc, axis)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("axis", [0, 1, None])
def test_reductions_ignore_padding_and_break_ties_as_numpy_does(core, swap, axis, rng):
    """Everything is negative, or everything positive, so a padding zero would win."""
    a, b = abs(small(rng, (77, 8))) + 1, abs(small(rng, (8, 139))) + 1
    spec = fg.Gemm(epilogue=lambda acc: every_reduction(acc, axis), schedule=fg.Schedule(core=core, swap=swap))
    for left in (a, -a):
        for result, expected in zip(spec(left, b), every_reduction(np.float32(exact(left, b)), axis), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("axis", [0, 1, -1, (0, 2), (1, 2), None], ids=str)
@pytest.mark.parametrize("dtype", ["f2", "f8", "i1"])
def test_reductions_over_batches(axis, dtype, rng):
    def epilogue(acc):
        return acc.sum(axis), np.maximum.reduce(acc, axis), (acc > 5).sum(axis), np.any(acc > 20, axis), acc.mean(axis)

    a, b = small(rng, (3, 20, 8), dtype), small(rng, (8, 33), dtype)
    product = exact(a, b).astype({"f2": "f4", "i1": "i4"}.get(dtype, dtype))
    for result, expected in zip(fg.matmul(a, b, epilogue=epilogue), epilogue(product), strict=True):
        np.testing.assert_allclose(result, expected, 1e-6, strict=True)


@pytest.mark.parametrize(
    ("left", "right"), [((8,), (8, 50)), ((50, 8), (8,)), ((1, 8), (8, 1)), ((600, 8), (8, 600))], ids=str
)
def test_reducing_vectors_and_very_many_partial_results(left, right, rng):
    def epilogue(acc):
        return acc.sum(), acc.argmax(), (fg.indices(acc)[-1] * (acc > 0)).max(-1)

    a, b = small(rng, left), small(rng, right)
    for result, expected in zip(fg.matmul(a, b, epilogue=epilogue), epilogue(exact(a, b)), strict=True):
        assert_same(result, expected)


def test_a_long_operand_is_reduced_by_a_whole_block(rng):
    a, weights = small(rng, (4, 4)), rng.standard_normal(9000)
    total, where = fg.matmul(a, a, weights, epilogue=lambda acc, w: (w.sum() + acc.max(), w.argmin()))
    assert total == pytest.approx(weights.sum() + exact(a, a).max()) and where == weights.argmin()


def test_a_large_operand_is_reduced_in_two_steps(rng):
    a, big = small(rng, (4, 4)), small(rng, (300, 1, 200))
    spec = fg.Gemm(epilogue=lambda acc, x: acc + x.sum(dtype="f4") + x.max((0, 2), keepdims=True)[0])
    assert_same(spec(a, a, big), exact(a, a) + big.sum(dtype="f8") + big.max())


def test_reductions_of_nothing():
    a, b = np.ones((3, 4), "f4"), np.ones((4, 0), "f4")
    assert fg.matmul(a, b, epilogue=lambda acc: acc.sum(1)).tolist() == [0, 0, 0]
    assert fg.matmul(a, b, epilogue=lambda acc: acc.max(0)).shape == (0,)
    with pytest.raises(ValueError, match="empty axis has no maximum"):
        fg.matmul(a, b, epilogue=lambda acc: acc.max(1))


@pytest.mark.parametrize("core", CORES)
def test_nan_and_inf_behave_as_in_numpy(core, rng):
    def epilogue(acc, extra):
        x = acc + extra
        return x.max(1), x.argmin(1), x.argmax(1), np.logaddexp.reduce(x, axis=1)

    a, b, extra = small(rng, (6, 8)), small(rng, (8, 150)), np.zeros((6, 150), "f4")
    extra[0, [140, 70]], extra[1], extra[2, [3, 99]], extra[3, :100], extra[4] = np.nan, -np.inf, np.inf, -np.inf, -1e4
    with np.errstate(invalid="ignore"):
        expected = epilogue(exact(a, b), extra)
    for result, wanted in zip(
        fg.matmul(a, b, extra, epilogue=epilogue, schedule=fg.Schedule(core=core)), expected, strict=True
    ):
        np.testing.assert_allclose(result, wanted, 1e-6)


def test_nearest_centroid_stores_no_matrix(rng):
    x, centroids = small(rng, (300, 24)), small(rng, (200, 24))
    norms = (centroids.astype("f4") ** 2).sum(1)
    spec = fg.Gemm(epilogue=lambda acc, n: (n - 2 * acc).argmin(axis=1))
    np.testing.assert_array_equal(
        spec(x, centroids.T, norms), (norms - 2 * exact(x, centroids.T)).argmin(1), strict=True
    )
    large = spec.plan(np.zeros((8192, 256), bf16), np.zeros((256, 4096), bf16), np.zeros(4096, "f4"), arch="sm_90a")
    assert [kernel.name for kernel in large.kernels] == ["specialised", "fold"]
    assert large.workspace_bytes <= 8192 * 4096 / 4
    assert_clean(large)


@pytest.mark.parametrize("core", CORES)
def test_a_reduction_broadcast_back_costs_another_pass(core, rng):
    def log_softmax(acc):
        return acc - np.logaddexp.reduce(acc, axis=-1, keepdims=True)

    a, b = small(rng, (70, 21)), small(rng, (21, 90))
    spec = fg.Gemm(epilogue=log_softmax, schedule=fg.Schedule(core=core, pack=True))
    assert spec(a, b).dtype == "f2"
    np.testing.assert_allclose(spec(a, b), scipy.special.log_softmax(exact(a, b), -1), 1e-3, 1e-5)
    assert [kernel.name for kernel in spec.plan(a, b).kernels][::2] == ["pack", "fold"]


def test_reductions_combine_and_their_result_may_overwrite_an_input(rng):
    def cross_entropy(acc, labels):
        picked = np.where(fg.indices(acc)[1] == labels[:, None], acc, 0).sum(1)
        return (np.logaddexp.reduce(acc, axis=1) - picked).mean()

    a, b, labels = small(rng, (50, 16)), small(rng, (16, 70)), rng.integers(0, 70, 50)
    loss = fg.matmul(a, b, labels, epilogue=cross_entropy)
    assert loss.dtype == "f4" and loss == pytest.approx(cross_entropy(exact(a, b), labels), 1e-6)
    square = small(rng, (80, 80), "f4")
    x = Placed(square)
    fg.matmul(x.array, x.array, x.array, epilogue=lambda acc, c: acc - (acc + c).max(0), out=x.array)
    assert_same(x.values(), exact(square, square) - (exact(square, square) + square).max(0))


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("order", "CF")
def test_gated_pairs(core, swap, order, rng):
    def halves(acc, bias):
        gate, up = np.split(acc + bias, 2, -1)
        return np.maximum(gate, 0) * up

    a, b, bias = small(rng, (2, 40, 16)), small(rng, (16, 144), order=order), small(rng, 144)
    for epilogue in (halves, lambda acc, bias: acc[..., 0::2] * acc[..., 1::2] + bias[::2]):
        spec = fg.Gemm(epilogue=epilogue, out_dtype="f4", schedule=fg.Schedule(core=core, swap=swap))
        assert_same(spec(a, b, bias), epilogue(exact(a, b), bias))


def test_results_of_different_widths_and_any_choice_of_columns(rng):
    def epilogue(acc, order):
        i, j = fg.indices(acc)
        return acc, acc[:, 1:] - acc[:, :-1], acc[i, order[j]], (acc[:, ::2] * acc[:, 1::2]).sum(1)

    a, b, order = small(rng, (20, 16)), small(rng, (16, 24)), rng.permutation(24)
    for result, expected in zip(fg.matmul(a, b, order, epilogue=epilogue), epilogue(exact(a, b), order), strict=True):
        assert_same(result, expected)


def mish(acc):
    return acc * np.tanh(np.log1p(np.exp(acc)))


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("n", [264, 261])
def test_a_heavy_epilogue_runs_in_a_loop(core, n, rng):
    a, b = small(rng, (140, 16)) / 4, small(rng, (16, n))
    schedule = fg.Schedule(core=core, tile=(128, 128, 32), swap=False)
    spec = fg.Gemm(epilogue=lambda acc: (mish(acc), mish(acc).max(1), acc > 0), schedule=schedule)
    for result, expected in zip(spec(a, b), spec.reference(a, b), strict=True):
        np.testing.assert_allclose(result, expected, 1e-3, 1e-6)
    assert "int patch_0" in spec.plan(a, b).source


@pytest.mark.parametrize("dtype", ["f2", bf16], ids=str)
def test_approximate_arithmetic_stays_within_one_unit_of_a_16_bit_result(dtype):
    x = np.linspace(-15, 10, 4096).astype(dtype)[None]
    for epilogue in (np.exp, SiLU(), GELU(tanh=True), lambda acc: 3 / acc):
        spec = fg.Gemm(epilogue=epilogue)
        result, expected = spec(np.ones((1, 1), dtype), x), spec.reference(np.ones((1, 1), dtype), x).astype(dtype)
        tiny = np.abs(expected.astype("f8")) < 1e-36  # where float32 itself runs out
        assert (np.abs(result.view("i2") - expected.view("i2")) <= 1)[~tiny].all()


def test_the_stock_epilogues_chain(rng):
    a, b, bias, skip = (rng.standard_normal(shape, "f4") for shape in ((30, 8), (8, 20), 20, (30, 20)))
    x = 0.5 * exact(a, b) + bias
    activations = {
        ReLU(): np.maximum(x, 0),
        SiLU(): x * scipy.special.expit(x),
        GELU(): x * scipy.special.ndtr(x),
        GELU(tanh=True): 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    }
    for activation, expected in activations.items():
        spec = fg.Gemm(epilogue=Scale(0.5) | Bias(bias) | activation | Residual(skip, beta=2.0) | np.negative)
        for result in (spec(a, b), spec.reference(a, b)):
            np.testing.assert_allclose(result, -(expected + 2 * skip), atol=1e-5)
    silu = activations[SiLU()]
    for gated, expected in [(Gated(), silu[:, :10] * x[:, 10:]), (Gated(np.abs, True), abs(x[:, ::2]) * x[:, 1::2])]:
        np.testing.assert_allclose(
            fg.matmul(a, b, bias, epilogue=(lambda acc, c: acc / 2 + c) | gated), expected, atol=1e-4
        )


@pytest.mark.parametrize(("dtype", "limits"), [("i1", (-128, 127)), (e4m3, (-448, 448))], ids=str)
def test_quantise_saturates_and_gives_the_largest_magnitude(dtype, limits, rng):
    a, b = small(rng, (40, 32)), small(rng, (32, 50))
    spec = fg.Gemm(epilogue=Quantise(16.0, dtype))
    for values, amax in (spec(a, b), spec.reference(a, b)):
        assert values.dtype == dtype and amax == np.abs(exact(a, b)).max()
        assert_same(values, np.clip(16 * exact(a, b), *limits))


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "f2"])
def test_quantise_saturates_in_every_type(dtype):
    limits = (np.finfo if dtype == "f2" else np.iinfo)(dtype)
    values, _ = fg.matmul(np.float32([[1e30], [-1e30]]), np.float32([[1]]), epilogue=Quantise(1.0, dtype))
    assert values[:, 0].tolist() == [limits.max, limits.min]


def test_stock_epilogues_on_integers():
    three = np.uint32([[3]])
    assert fg.matmul(three, three, epilogue=Residual(np.float32([[0.5]]), 2.0)) == 10
    assert fg.matmul(three, three, epilogue=SiLU()) == pytest.approx(9 * scipy.special.expit(9))
    assert fg.matmul(three * 100, three * 100, epilogue=Quantise(100_000, "i4"))[0] == 2**31 - 1


@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
@pytest.mark.parametrize("size", [(8192, 8192, 1024), (3000, 5002, 776), (4096, 4096, 4096)], ids=str)
@pytest.mark.parametrize(
    "fields",
    [
        lambda row, full: {"out_dtype": "f4"},
        lambda row, full: {"epilogue": Bias(row) | GELU() | Residual(full)},
        lambda row, full: {"epilogue": Bias(row) | ReLU(), "out_dtype": "f4"},
        lambda row, full: {"epilogue": Residual(full), "out_dtype": "f4"},
        lambda row, full: {"epilogue": Bias(row) | Gated()},
        lambda row, full: {"epilogue": Quantise(1.0, e4m3)},
        lambda row, full: {"epilogue": mish},
        lambda row, full: {"epilogue": lambda acc: np.logaddexp.reduce(acc, axis=0)},
    ],
)
@pytest.mark.sampled
def test_fused_kernels_do_not_spill(arch, size, fields):
    m, n, k = size
    spec = fg.Gemm(**fields(np.zeros(n, bf16), np.zeros((m, n), bf16)))
    assert_clean(spec.plan(np.zeros((m, k), bf16), np.zeros((n, k), bf16).T, arch=arch))


@pytest.mark.parametrize("negated", [np.negative, lambda x: 0 - x, lambda x: -1 * x])
def test_a_negation_survives_a_minimum_of_three(rng, negated):
    a, b, c = (small(rng, (48, 48), "i4") for _ in range(3))

    def epilogue(acc, c):
        return np.minimum(np.minimum(c, negated(acc)), c * c), negated(acc).max(1)

    for result, expected in zip(fg.matmul(a, b, c, epilogue=epilogue), epilogue(a @ b, c), strict=True):
        assert_same(result, expected)
