"""The four contracts, as a plugin author uses them."""

import types

import attrs
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import flexgemm as fg

from .support import assert_same, bf16, checked_product, exact, small
from .test_schedules import CORES


@attrs.frozen
class Toeplitz(fg.Layout):
    diagonals: fg.Array
    n: fg.Scalar

    @property
    def shape(self):
        return self.n, self.n

    def element(self, i, j):
        return self.diagonals[i - j + self.n - 1]


@attrs.frozen
class Rows(fg.Layout):
    matrix: fg.Array
    rows: "fg.Array"

    @property
    def shape(self):
        return len(self.rows), self.matrix.shape[1]

    def address(self, i, j):
        return self.matrix, (self.rows[i], j)


@attrs.frozen
class Ramp(fg.Layout):
    n: int

    @property
    def shape(self):
        return self.n, self.n

    def element(self, i, j):
        return (i - j).astype(np.float32)


@attrs.frozen
class Split(fg.Operator):
    """float32 as two bfloat16 planes. Each stage's products go to a scratch accumulator, and are added outside it."""

    accumulators = 2

    def planes(self, x, types):
        high = x.astype(bf16)
        return {"high": high, "low": (x - high).astype(bf16)}

    def start(self, core):
        return core.accumulator(), fg.lang.variable(0.0, shape=core.placement.held)

    def step(self, state, stage):
        scratch, total = state
        scratch.clear()
        for left, right in (("low", "high"), ("high", "low"), ("high", "high")):
            scratch.add_product(stage.a[left], stage.b[right])
        stage.release()
        total += scratch.read()

    def finish(self, state):
        return state[1]


@attrs.frozen
class Lopsided(fg.Operator):
    """a @ b + 2 * abs(a) @ b**2, in two accumulators that run at once. Exchanging the operands would change it."""

    accumulators = 2

    def planes(self, x, types):
        return {"plain": x, "magnitude": abs(x), "square": x * x}

    def start(self, core):
        return core.accumulator(), core.accumulator()

    def step(self, state, stage):
        state[0].add_product(stage.a["plain"], stage.b["plain"])
        state[1].add_product(stage.a["magnitude"], stage.b["square"])

    def finish(self, state):
        return state[0].read() + 2 * state[1].read()

    def reference(self, a, b):
        return a @ b + 2 * abs(a) @ b**2


# Operators


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("swap", [False, True])
def test_an_operator_with_two_planes_and_a_second_accumulator(core, swap, rng):
    a, b = rng.standard_normal((150, 200), "f4"), rng.standard_normal((200, 70), "f4")
    spec = fg.Gemm(operator=Split(), schedule=fg.Schedule(core=core, swap=swap))
    error = np.abs(spec(a, b) - exact(a, b)).max()
    assert error < 1e-3 < np.abs(exact(a.astype(bf16), b.astype(bf16)) - exact(a, b)).max() / 50
    resources = spec.plan(a, b).resources
    assert not resources.serialised and not resources.spilled_bytes


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("swap", [False, True])
def test_an_operator_that_tells_its_operands_apart(core, swap, rng):
    a, b = small(rng, (72, 136)), small(rng, (136, 40))
    checked_product(a, b, operator=Lopsided(), dtype="f4", schedule=fg.Schedule(core=core, swap=swap))


def test_an_operators_needs_shrink_the_schedule():
    a = np.broadcast_to(np.float32(0), (4096, 4096))
    plain, split = (fg.Gemm(operator=op).plan(x, x, arch="sm_90a") for op, x in ((None, a.astype(bf16)), (Split(), a)))
    assert np.prod(split.schedule.tile) < np.prod(plain.schedule.tile)
    assert not split.resources.serialised and not split.resources.spilled_bytes


# Layouts


@pytest.mark.parametrize("core", CORES)
def test_a_layout_that_defines_only_element(core, rng):
    spec = fg.Gemm(schedule=fg.Schedule(core=core))
    for n in (45, 70):
        v, b = small(rng, 2 * n - 1), small(rng, (n, 24))
        dense = scipy.linalg.toeplitz(v[n - 1 :].astype("f8"), v[n - 1 :: -1].astype("f8"))
        assert_same(spec(Toeplitz(v, n), b), exact(dense, b))
        assert_same(spec(b.T, Toeplitz(v, n)), exact(b.T, dense))
        assert_same(spec.reference(Toeplitz(v, n), b), exact(dense, b))


def test_an_affine_layout_is_loaded_directly(rng):
    a, b = small(rng, (64, 48)), small(rng, (64, 32))
    twice = fg.layouts.Transposed(fg.layouts.Transposed(b))
    assert_same(fg.matmul(fg.layouts.Transposed(a), twice), exact(a.T, b))
    assert fg.Gemm().plan(fg.layouts.Transposed(a), twice).source == fg.Gemm().plan(a.T, b).source


def test_indices_outside_an_array_read_zero_and_write_nothing(rng):
    a, b, rows = small(rng, (6, 16)), small(rng, (16, 8)), np.array([5, -1, 0, 2**32, 6, 2])
    gathered = np.vstack([a[5], a[0] * 0, a[0], a[0] * 0, a[0] * 0, a[2]])
    assert_same(fg.matmul(Rows(a, rows), b), exact(gathered, b))
    assert_same(fg.Gemm().reference(Rows(a, rows), b), exact(gathered, b))
    frame = np.full((8, 8), 9, "f2")
    fg.matmul(a, b, out=Rows(frame[1:7], rows))
    expected = np.full((8, 8), 9.0)
    expected[[6, 1, 3]] = exact(a, b)[[0, 2, 5]]
    assert_same(frame, expected)


def test_layouts_need_no_storage():
    ramp = np.subtract.outer(np.arange(20), np.arange(20))
    assert_same(fg.matmul(Ramp(20), Ramp(20)), ramp @ ramp)


def test_a_layout_without_address_cannot_be_written(rng):
    a = small(rng, (4, 4))
    with pytest.raises(TypeError, match="Toeplitz defines no `address`"):
        fg.matmul(a, a, out=Toeplitz(np.zeros(7, "f2"), 4))


# Transforms


@attrs.frozen
class Causal(fg.Transform):
    scale: fg.Scalar
    weights: fg.Array

    def __call__(self, x):
        i, j = fg.indices(x)[-2:]
        return np.where(j <= i, x * self.scale * self.weights, 0)


@pytest.mark.parametrize("core", CORES)
def test_transforms_never_see_padding(core, rng):
    a, b = small(rng, (40, 21)), small(rng, (21, 24))
    result = fg.matmul(
        a, b, transform_a=lambda x: x + 1, transform_b=lambda x: 12 / (x * x + 3) // 1, schedule=fg.Schedule(core=core)
    )
    assert_same(result, exact(a + 1, 12 // (b * b + 3)))


def test_a_transform_with_parameters_and_coordinates(rng):
    a, b, weights = small(rng, (2, 30, 30)), small(rng, (30, 16)), small(rng, 30)
    for scale in (2.0, -0.5):
        assert_same(fg.matmul(a, b, transform_a=Causal(scale, weights)), exact(np.tril(a * scale * weights), b))
        assert_same(
            fg.matmul(a, b, transform_b=Causal(scale, weights[:, None])),
            exact(a, np.tril(b * scale * weights[:, None])),
        )


def test_transforms_get_widened_values_and_round_their_results(rng):
    a, b = rng.integers(0, 256, (2, 20, 20), "u1")
    result = fg.matmul(a, b, transform_a=lambda x: x - 128)
    np.testing.assert_array_equal(result, (a.astype("i4") - 128) @ b, strict=True)
    third = fg.matmul(np.ones((1, 1), "f2"), np.ones((1, 1), "f2"), transform_a=lambda x: x / 3, out_dtype="f4")
    assert third == np.float16(1 / 3)


# Epilogues


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("n", [40, 37])
def test_epilogue_operands_broadcast(core, swap, n, rng):
    def epilogue(acc, row, column, full, scale):
        *_, i, j = fg.indices(acc)
        return np.where(i >= j, np.maximum(acc * scale + row, column[:, None]), full)

    operands = small(rng, n), small(rng, 72, "f4"), small(rng, (2, 72, n), "i1"), 0.5
    schedule = fg.Schedule(core=core, swap=swap)
    checked_product(small(rng, (2, 72, 16)), small(rng, (16, n)), *operands, epilogue=epilogue, schedule=schedule)


@pytest.mark.parametrize("core", CORES)
def test_several_results_and_their_types(core, rng):
    def epilogue(acc):
        return acc * np.float64(0.5), acc > 0, acc.astype("f4"), acc.astype("i2") + 1

    a, b = small(rng, (40, 16)), small(rng, (16, 36))
    spec = fg.Gemm(epilogue=epilogue, schedule=fg.Schedule(core=core))
    results = spec(a, b)
    assert [result.dtype for result in results] == ["f2", "?", "f4", "i2"]
    for result, expected in zip(results, spec.reference(a, b), strict=True):
        assert_same(result, expected)


def test_an_activation_matches_scipy(rng):
    def gelu(acc, bias):
        x = acc + bias
        return 0.5 * x * (1 + scipy.special.erf(x / np.sqrt(2))) + scipy.special.expit(x) + np.clip(x, -1, 1) ** 2

    a, b, bias = (rng.standard_normal(shape, "f4") for shape in ((30, 8), (8, 20), 20))
    np.testing.assert_allclose(fg.matmul(a, b, bias, epilogue=gelu), gelu(exact(a, b), bias), atol=1e-5)


def test_the_epilogue_sees_a_vector_as_a_vector_and_runs_when_k_is_zero(rng):
    a, v, bias = small(rng, (9, 5)), small(rng, 5), small(rng, 9)
    assert_same(fg.matmul(a, v, bias, epilogue=np.add), exact(a, v) + bias)
    assert_same(fg.matmul(v, a.T, bias, epilogue=np.add), exact(a, v) + bias)
    result = fg.matmul(
        np.ones((128, 0), bf16),
        np.ones((0, 128), bf16),
        np.tile([-1.0, 2], 64),
        epilogue=lambda x, b: np.maximum(x + b, 0),
    )
    assert_same(result, np.tile([0, 2], (128, 64)))


GAIN = 2.0
SETTINGS = {"gain": 2.0}


def test_changed_globals_and_closures_never_run_a_stale_kernel(monkeypatch, rng):
    a, b = small(rng, (2, 8, 8))
    box = types.SimpleNamespace(gain=2.0)

    def helper(x):
        return x * GAIN

    @attrs.frozen
    class Scaled(fg.Epilogue):
        def __call__(self, acc):
            return helper(acc)

    for gain in (2.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        monkeypatch.setitem(SETTINGS, "gain", gain)
        box.gain = gain
        for epilogue in (
            lambda x: x * GAIN, lambda x: x * SETTINGS["gain"], lambda x: x * box.gain, lambda x: helper(x), Scaled(),
            lambda x: x * gain, lambda x, g=gain: x * g,  # noqa: B023
        ):  # fmt: skip
            assert_same(fg.matmul(a, b, epilogue=epilogue), gain * exact(a, b))


def test_equal_functions_and_new_scalars_share_a_kernel(rng):
    a, b = small(rng, (2, 8, 8))
    plans = [
        fg.Gemm(epilogue=lambda x, s: x * s).plan(a, b, 2.0),
        fg.Gemm(epilogue=np.multiply).plan(a, b, np.float32(3)),
    ]
    assert plans[0].kernels[0].launch.kernel is plans[1].kernels[0].launch.kernel
    for scale in (0.0, -0.0):
        assert np.signbit(fg.matmul(abs(a) + 1, abs(b) + 1, scale, epilogue=np.multiply)).all() == np.signbit(scale)


def test_a_spec_is_frozen_and_hashable():
    assert {fg.Gemm(epilogue=np.tanh, out_dtype="f2"): 1}[fg.Gemm(epilogue=np.tanh, out_dtype=np.float16)] == 1
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        fg.Gemm().precision = "tf32"
