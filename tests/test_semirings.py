"""Semirings, against their definitions written out in NumPy."""

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm.operators import MaxMin, MaxPlus, MinPlus, OrAnd, Semiring, tropical

from .support import assert_same, bf16, small
from .test_compile import assert_clean

STOCK = [(MinPlus, np.add, np.min), (MaxPlus, np.add, np.max), (MaxMin, np.minimum, np.max)]


def both(a, b, *operands, **fields):
    spec = fg.Gemm(**fields)
    return spec(a, b, *operands), spec.reference(a, b, *operands)


@pytest.mark.parametrize(("operator", "multiply", "select"), STOCK)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i2", "i4", "i8"])
@pytest.mark.parametrize("sign", [1, -1])
def test_padding_never_wins_and_the_witness_is_the_lowest(operator, multiply, select, dtype, sign, rng):
    a, b = sign * (small(rng, (2, 21, 70), dtype) + 9), sign * (small(rng, (70, 35), dtype) + 9)
    terms = multiply(a[..., None].astype("f8"), b)
    for values, witness in both(a, b, operator=operator(witness=True)):
        assert_same(values, select(terms, -2))
        np.testing.assert_array_equal(
            witness, np.int32((terms == select(terms, -2, keepdims=True)).argmax(-2)), strict=True
        )
    assert fg.matmul(a, b, operator=operator()).dtype == ("i4" if dtype == "i1" else dtype)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("loop", ["multistage", pytest.param("specialised", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("order", "CF")
def test_any_pairwise_term(swap, loop, order, rng):
    a, b = small(rng, (40, 56), bf16, order), small(rng, (56, 24), bf16, order)
    lopsided = Semiring(add=np.add, multiply=lambda x, y: abs(x - 2 * y) + 1, zero=0)
    for result in both(a, b, operator=lopsided, out_dtype="f4", schedule=fg.Schedule(swap=swap, loop=loop)):
        assert_same(result, (abs(a.astype("f8")[:, :, None] - 2 * b.astype("f8")) + 1).sum(1))


def test_infinities_nans_and_nothing():
    inf, nan = np.inf, np.nan
    values, witness = fg.matmul([[inf, inf], [1, nan], [5, 2]], [[1.0], [1.0]], operator=MinPlus(witness=True))
    np.testing.assert_array_equal(values[:, 0], [inf, nan, 3])
    assert witness[:, 0].tolist() == [-1, 1, 1]
    assert fg.matmul(np.ones((1, 0)), np.ones((0, 1)), operator=MinPlus()) == inf
    assert fg.matmul(np.ones((1, 0), "i2"), np.ones((0, 1), "i2"), operator=MaxMin()) == -(2**15)
    log_sum = Semiring(add=np.logaddexp, multiply=np.add, zero=-inf)
    assert fg.matmul([[-inf, -inf]], [[0.0], [-inf]], operator=log_sum) == -inf


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8"])
@pytest.mark.parametrize("large", ["neither", "a", "both"])
@pytest.mark.parametrize("operator", [MinPlus, MaxPlus])
def test_integer_infinity_never_wraps(dtype, large, operator, rng):
    limits = np.iinfo(dtype)
    infinity = limits.max if operator is MinPlus else limits.min or None
    a, b = (
        rng.integers(
            *((limits.min, limits.max) if large in (name, "both") else (max(limits.min, -99), 99)), (20, 20), dtype
        )
        for name in "ab"
    )
    terms = np.clip(a.astype(object)[:, :, None] + b.astype(object), limits.min, limits.max)
    if infinity is not None:
        a[rng.random(a.shape) < 0.7] = b[rng.random(b.shape) < 0.7] = a[0] = infinity
        terms[(a == infinity)[:, :, None] | (b == infinity)] = infinity
    expected = (terms.min(1) if operator is MinPlus else terms.max(1)).astype(dtype)
    for values, witness in both(a, b, operator=operator(witness=True)):
        np.testing.assert_array_equal(values, expected, strict=True)
        assert infinity is None or (witness[0] == -1).all()


@pytest.mark.hopper
@pytest.mark.parametrize("operator", [MinPlus, MaxPlus])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        *(("f4", 0, 50), ("f2", 0, 50), ("f4", -1, 50), ("f4", np.nan, 50)),
        *(
            ("i1", -127, 126),
            ("u2", 40_000, 56_383),
            ("i2", -9_000, 7_383),
            ("i2", -9_000, 7_384),
            ("i2", -32_000, 32_000),
        ),
    ],
    ids=str,
)
@pytest.mark.parametrize("k", [1, 64, 71])
def test_shortcuts_change_nothing_whether_or_not_they_apply(operator, dtype, low, high, k, rng, monkeypatch):
    monkeypatch.setattr(tropical, "LARGE", 1)
    sign = -1 if operator is MaxPlus and dtype != "u2" else 1
    a, b = (sign * rng.integers(np.nan_to_num(low), high, shape).astype(dtype) for shape in [(2, 19, k), (k, 37)])
    if (operator, dtype) != (MaxPlus, "u2"):
        a[rng.random(a.shape) < 0.3] = b[:, 5] = operator().identity(a.dtype)
    a[0, :2, 0] = b[0, :2] = sign * low, sign * high
    spec = fg.Gemm(operator=operator(), out_dtype="f4")
    assert_same(spec(a, b), spec.reference(a, b))
    assert ("min_plus_halves" if a.dtype.kind != "f" else "minimum_of_three") in spec.plan(a, b).source


@pytest.mark.hopper
def test_a_shortcut_is_what_runs_where_its_condition_holds(rng):
    @attrs.frozen
    class Marked(MinPlus):
        def shortcut(self, a, b, capability):
            return a.max() < 5, MaxPlus()

    a = small(rng, (8, 8), "f4")
    assert_same(fg.matmul(a, a, operator=Marked()), (a[:, :, None] + a).max(1))
    assert_same(fg.matmul(a + 9, a, operator=Marked()), (a[:, :, None] + 9 + a).min(1))


def test_infinity_survives_a_change_of_type():
    w = np.int8([[0, 127], [127, 0]])
    assert fg.matmul(w, w, operator=MinPlus(), out=w.copy()).tolist() == w.tolist()
    for dtype, infinity in [("i2", 2**15 - 1), ("i8", 2**63 - 1), ("f4", np.inf)]:
        for result in both(w, w, operator=MinPlus(), out_dtype=dtype, transform_a=np.positive):
            assert result.tolist() == [[0, infinity], [infinity, 0]]


@pytest.mark.parametrize(("dtype", "infinity"), [("i1", 127), ("i8", 2**63 - 1), ("f4", np.inf)])
def test_infinity_takes_the_type_of_an_out_that_is_a_layout(dtype, infinity):
    w = np.int8([[0, 127], [127, 0]])
    for layout in (fg.layouts.Transposed, lambda x: fg.layouts.Scatter(x, [0, 1])):
        fg.matmul(w, w, operator=MinPlus(), out=layout(out := np.ones((2, 2), dtype)))
        assert out.tolist() == [[0, infinity], [infinity, 0]]


def test_float_terms_of_integers_are_summed_as_floats():
    for result in both(np.ones((1, 2), "i4"), np.ones((2, 1), "i4"), operator=Semiring(np.add, np.hypot, 0)):
        assert result[0, 0] == pytest.approx(2 * np.sqrt(2))


def test_or_and_runs_on_the_tensor_cores(rng):
    a, b = rng.standard_normal((2, 60, 60)) * (rng.random((2, 60, 60)) < 0.1) * 1e-30
    for result in both(a, b, operator=OrAnd()):
        np.testing.assert_array_equal(result, (a != 0) @ (b != 0), strict=True)
    assert "mma" in fg.Gemm(operator=OrAnd()).plan(a, b).schedule.core


@pytest.mark.parametrize("dtype", ["f2", bf16, "f4"])
def test_or_and_does_not_round_floats_before_a_transform(dtype):
    a, b = np.array([[0.25], [0], [np.nan]], dtype), np.ones((1, 1), dtype)
    for result in both(a, b, operator=OrAnd(), transform_a=np.negative):
        assert result.tolist() == [[True], [False], [True]]


def test_semirings_take_transforms_and_epilogues(rng):
    a, b, c = small(rng, (3, 24, 24), "i4")
    paths = (abs(a)[:, :, None] + b).min(1)
    fields = {"operator": MinPlus(witness=True), "transform_a": np.abs}
    for gated, total, _ in both(
        a, b, c, epilogue=lambda x, c: (x[:, ::2] - x[:, 1::2], np.minimum(x, c).sum()), **fields
    ):
        assert_same(gated, paths[:, ::2] - paths[:, 1::2])
        assert total == np.minimum(paths, c).sum()
    with pytest.raises(ValueError, match="needs sums of products"):
        fg.matmul(a.astype("f2"), b.astype("f2"), operator=MinPlus(), schedule=fg.Schedule(core="mma"))


@pytest.mark.parametrize("dtype", ["f4", "i4", "i2"])
@pytest.mark.parametrize("witness", [False, True])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_stock_semirings_do_not_spill(dtype, witness, arch):
    a = np.zeros((4096, 4096), dtype)
    assert_clean(fg.Gemm(operator=MinPlus(witness=witness)).plan(a, a, arch=arch))
