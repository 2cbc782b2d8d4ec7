"""Sparse times dense, through `fg.matmul`."""

import numpy as np
import pytest
import scipy.sparse as sp

import flexgemm as fg
from flexgemm.layouts import Compressed, Dual, Triangular

from .sparse_support import drawn, revalued, with_rows
from .support import Placed, assert_same, bf16, small
from .test_compile import assert_clean
from .test_spgemm import shuffled


def whole(rng, dtype="f8"):
    """With empty rows and long ones, and values whose sums are exact."""
    return revalued(rng, with_rows(rng, [0, 1, 300, 5, 0, 129, 128, *[3] * 30], 301), "i4").astype(dtype)


def compressed(a):
    return Compressed(*(Placed(x).array for x in (a.indptr, a.indices, a.data)), a.shape[1])


@pytest.mark.parametrize("width", [0, 1, 3, 32, 77])
@pytest.mark.parametrize("dtype", ["f8", "f4", "c16", "i4"])
def test_types_and_widths(rng, dtype, width):
    a, b = whole(rng, dtype), small(rng, (301, width), dtype)
    out = Placed(np.full((37, width), 77, dtype))
    fg.matmul(compressed(a), Placed(b).array, out=out.array)
    assert_same(out.values(), a @ b)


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
