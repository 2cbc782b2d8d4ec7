"""Sparse times dense, through `fg.matmul`."""

import numpy as np
import pytest
import scipy.sparse as sp

import flexgemm as fg
from flexgemm.calling import dispatch
from flexgemm.layouts import Compressed, Dual, Triangular
from flexgemm.planning.sparse import _seekers
from flexgemm.sparse.kernels.matrices import Csr
from flexgemm.sparse.layouts import as_layout
from flexgemm.sparse.screening import Screening
from flexgemm.sparse.workshop import Workshop

from .sparse_support import drawn, revalued, with_rows
from .support import Placed, assert_same, bf16, small
from .test_compile import assert_clean
from .test_spgemm import shuffled


def whole(rng, dtype="f8"):
    """With empty rows and long ones, and values whose sums are exact."""
    return revalued(rng, with_rows(rng, [0, 1, 300, 5, 0, 129, 128, 65, 64, *[3] * 28], 301), "i4").astype(dtype)


def compressed(a):
    return Compressed(*(Placed(x).array for x in (a.indptr, a.indices, a.data)), a.shape[1])


@pytest.mark.parametrize("width", [0, 1, 3, 32, 77])
@pytest.mark.parametrize("dtype", ["f8", "f4", "c16", "i4"])
def test_types_and_widths(rng, dtype, width):
    a, b = whole(rng, dtype), small(rng, (301, width), dtype)
    out = Placed(np.full((37, width), 77, dtype))
    fg.matmul(compressed(a), Placed(b).array, out=out.array)
    assert_same(out.values(), a @ b)


@pytest.mark.parametrize("lengths", [[150] * 9, [200, *[1] * 298, 200]], ids=["all", "the ends"])
def test_long_rows_in_several_tiles_of_columns(rng, lengths):
    a, b = revalued(rng, with_rows(rng, lengths, 200), "i4").astype("f8"), small(rng, (200, 40), "f8")
    assert_same(fg.matmul(a, b), a @ b)


@pytest.mark.parametrize("scale", [13, 15, 17, 24])
def test_rows_with_few_bits_set_are_spread_over_the_blocks(scale):
    heavy = np.unique([1 << i | 1 << j for i in range(scale) for j in range(scale)])
    assert np.bincount(heavy % _seekers(2**scale, 12 * 2**scale, 64, 32)).max() <= 4


@pytest.mark.parametrize("width", [32, 256])
def test_float64_does_not_spill(rng, width):
    assert_clean(fg.Gemm().plan(whole(rng), np.ones((301, width)), arch="sm_90a"))


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "tiled"])
def test_either_side_in_any_format(rng, form):
    a, b = drawn(rng, (20, 20), 0.2), rng.standard_normal((20, 20))
    x = fg.Tiled(a) if form == "tiled" else a.asformat(form)
    for mine, theirs in ((fg.matmul(x, b), a @ b), (fg.matmul(b[:5], x), b[:5] @ a)):
        np.testing.assert_allclose(mine, theirs, atol=1e-13)


def test_a_semiring_gets_its_factors_in_order_on_either_side():
    a, b, operator = np.array([[10.0, 20]]), np.array([[1.0], [2]]), fg.operators.Semiring(np.add, np.subtract, 0)
    assert_same(fg.matmul(sp.csr_array(a), b, operator=operator), [[27]])
    assert_same(fg.matmul(a, sp.csr_array(b), operator=operator), [[27]])


def test_vectors_and_empty_matrices(rng):
    a, v = whole(rng), small(rng, 301, "f8")
    assert_same(fg.matmul(a, v), a @ v)
    assert_same(fg.matmul(v[:37], a), v[:37] @ a)
    assert_same(fg.matmul(sp.csr_array((3, 0)), np.ones((0, 2))), np.zeros((3, 2)))


SPECS = {
    "bias and ReLU": {"epilogue": lambda acc, bias: np.maximum(acc + bias, 0)},
    "two results": {"epilogue": lambda acc, bias: (acc > bias, acc + fg.indices(acc)[0])},
    "a reduction": {"epilogue": lambda acc, bias: (acc + bias).argmax(1)},
    "a reduction of an operand": {"epilogue": lambda acc, bias: acc - bias.max()},
    "a reduction broadcast back": {"epilogue": lambda acc, bias: acc - acc.max(1, keepdims=True)},
    "gated pairs": {"epilogue": lambda acc, bias: acc[:, ::2] * acc[:, 1::2]},
    "transforms": {"transform_a": lambda x: x + fg.indices(x)[1] % 2, "transform_b": np.abs},
    "min-plus": {"operator": fg.operators.MinPlus()},
    "a narrow result": {"out_dtype": bf16},
}


@pytest.mark.parametrize("name", SPECS)
def test_components(rng, name):
    a, b, spec = whole(rng, "f4"), small(rng, (301, 24), "f4"), fg.Gemm(**SPECS[name])
    operands = [small(rng, 24, "f4")] * (spec.epilogue is not None)
    results, expected = (
        x if isinstance(x, tuple) else [x] for x in (spec(a, b, *operands), spec.reference(a, b, *operands))
    )
    for mine, theirs in zip(results, expected, strict=True):
        assert_same(mine, theirs)


def test_an_elementwise_epilogue_is_fused(rng):
    plan = fg.Gemm(epilogue=np.add).plan(whole(rng), np.ones((301, 64)), np.ones(64), arch="sm_90a")
    assert len(plan.kernels) == 1 and plan.workspace_bytes == 0
    assert_clean(plan)


def test_gemm_and_an_out_that_is_the_dense_operand(rng):
    a, b = drawn(rng, (40, 40), 0.2, "i4"), small(rng, (40, 8), "i4")
    expected = 2 * (a @ b) + b
    assert_same(fg.gemm(a, b, b, alpha=2, beta=1), expected)


def test_absent_and_dual_elements_of_the_dense_operand(rng):
    a, b = drawn(rng, (9, 9), 0.5, "i4").astype("f8"), small(rng, (9, 9), "f8")
    dual = fg.matmul(a, Dual(b, b.T))
    assert_same(dual.tangent, a @ b.T)
    a.data[0], spec = np.inf, fg.Gemm()
    assert_same(spec(a, Triangular(b)), spec.reference(a, Triangular(b)))


def test_repeated_entries_are_summed_before_a_transform(rng):
    a, b = shuffled(rng, (6, 5), 9), small(rng, (5, 4), "i4")
    assert_same(fg.matmul(a, b, transform_a=np.square), a.toarray() ** 2 @ b)


@pytest.mark.parametrize(
    ("array", "message"), [("row", "row index 7 .* 3 rows"), ("col", "column index 7 .* 5 columns")]
)
def test_a_bad_index_on_the_right_is_named(array, message):
    b = sp.coo_array(np.ones((3, 5)))
    getattr(b, array)[0] = 7
    with pytest.raises(ValueError, match=f"^b has the {message}"):
        fg.matmul(np.ones((2, 3)), b)


@pytest.mark.parametrize("index", ["i4", "i8"])
def test_screening_passes_just_what_is_canonical(rng, index):
    for trial in range(80):
        a = with_rows(rng, rng.integers(0, 4, 5), 4)
        a.indptr, a.indices = pointers, columns = a.indptr.astype(index), a.indices.astype(index)
        if len(changed := (pointers, columns)[trial % 2]):
            changed[rng.integers(len(changed))] += rng.choice([-1, 0, 1, -(2**30), np.iinfo(index).max // 2 + 1])
        sound = pointers[0] == 0 and pointers[-1] == len(columns) and (np.diff(pointers) >= 0).all()
        expected = sound and all((np.diff([-1, *row, 4]) > 0).all() for row in np.split(columns, pointers[1:-1]))
        assert passes(a) == expected


def passes(a):
    with Workshop(a.data, None) as work:
        arrays = [work.vector(x, "a") for x in (a.indptr, a.indices)]
        return Screening(work, Csr(*a.shape, len(a.indices), *arrays)).passes()


def test_screening_reaches_the_end_of_a_large_matrix():
    a = sp.diags_array([1.0, 1.0], offsets=[0, 1], shape=(20_000, 20_001), format="csr")
    assert passes(a)
    a.indices[-1] -= 1
    assert not passes(a)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("has_out", [False, True])
def test_indices_that_change_between_calls_are_seen(side, has_out):
    a, b = sp.csr_array([[1.0, 2], [3, 4]]), np.eye(2)

    def product():
        out = np.zeros((2, 2)) if has_out else None
        if side:
            return fg.matmul(b, a.T, transform_b=np.square, out=out).T
        return fg.matmul(a, b, transform_a=np.square, out=out)

    assert_same(product(), [[1, 4], [9, 16]])
    a.indices[1] = 0
    assert_same(product(), [[9, 0], [9, 16]])
    a.indices[1] = 2
    with pytest.raises(ValueError, match="index 2 at entry 1"):
        product()
    a.indices[1], a.indptr[1] = 1, 9
    with pytest.raises(ValueError, match=r"broken \w+ pointer"):
        product()


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("step", [1, 2])
def test_a_warm_call_takes_other_matrices_of_its_key(rng, monkeypatch, side, step):
    surveys = []
    monkeypatch.setattr(dispatch, "as_layout", lambda *x: surveys.append(x) or as_layout(*x))
    dispatch.forget_calls()
    for scale in (1.0, 2.0, 3.0):
        a, b, bias = with_rows(rng, [2, 0, 3], 5), rng.standard_normal((5, 3)), rng.standard_normal(3)
        a.indices = np.repeat(a.indices, step)[::step]
        left, right = (fg.layouts.Scaled(b.T, np.float64([[scale]])), a.T) if side else (a, b * scale)
        found = fg.matmul(left, right, bias, scale, epilogue=lambda acc, bias, scale: acc + bias * scale)
        np.testing.assert_allclose(found, ((a @ b).T if side else a @ b) * scale + bias * scale, rtol=1e-6)
    assert len(surveys) == (1 if step == 1 else 3)


def test_a_matrix_is_checked_and_a_layout_is_clamped():
    a, b, out = sp.csr_array(np.float32([[1, 2], [3, 4]])), np.ones((2, 4), "f4"), np.zeros((2, 4), "f4")
    a.indices[1] = 7
    with pytest.raises(ValueError, match="a has the column index 7 at entry 1"):
        fg.matmul(a, b, out=out)
    assert not out.any()
    a.indptr[[0, 2]] = -9, 99
    assert_same(fg.matmul(compressed(a), Placed(b).array), [[1] * 4, [7] * 4])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: fg.matmul(a, a), TypeError, "fg.spgemm"),
        (lambda a: fg.matmul(a, np.ones((2, 3, 3))), ValueError, "not a batch"),
        (lambda a: fg.matmul(a, np.ones((4, 3))), ValueError, "inner sizes differ"),
        (lambda a: fg.einsum("ij,jk", a, np.eye(3)), TypeError, "not of einsum"),
        (lambda a: fg.matmul(a, np.eye(3), transform_a=lambda x: x / x.sum()), TypeError, "element by element"),
        (lambda a: fg.matmul(a, np.eye(3), transform_a=lambda x: x.T), TypeError, "element by element"),
        (
            lambda a: fg.matmul(np.eye(3), Compressed(a.indptr, a.indices, a.data, 3)),
            TypeError,
            "by columns on its right",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(sp.eye_array(3, format="csr"))
