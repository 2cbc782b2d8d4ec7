"""SciPy's sparse arrays of one axis, as operands."""

import numpy as np
import pytest
import scipy.sparse as sp

import flexgemm as fg
from flexgemm.operators import MaxMin, MinPlus

from .support import assert_same, small

V = np.array([0.0, 2, 0, -3, 1])


@pytest.mark.parametrize("kind", [sp.csr_array, sp.coo_array, sp.dok_array])
@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 3)])
@pytest.mark.parametrize("epilogue", [lambda acc: acc + 1, lambda acc: acc - acc.max()], ids=["fused", "reducing"])
def test_with_a_dense_operand_on_either_side(rng, kind, shape, epilogue):
    x, spec = small(rng, shape, "f8"), fg.Gemm(epilogue=epilogue, transform_a=np.abs, transform_b=np.negative)
    for run in (spec, spec.reference):
        assert_same(run(kind(V), x), epilogue(abs(V) @ -x))
        assert_same(run(x.T, kind(V)), epilogue(abs(x.T) @ -V))


def test_only_stored_entries_make_terms():
    x = np.where(V, 1, np.inf)
    assert fg.matmul(sp.csr_array(V), x) == fg.matmul(x, sp.csr_array(V)) == V.sum()
    assert fg.matmul(sp.csr_array(V), np.array([-9.0, 0, -9, 0, 0]), operator=MinPlus()) == -3


@pytest.mark.parametrize("method", ["rows", "tiles"])
def test_a_sparse_product_drops_the_axis(rng, method):
    x, v = small(rng, (4, 5), "f8"), sp.coo_array(V)
    for result in (fg.spgemm(sp.csr_matrix(x), v, method=method), fg.spgemm(v, sp.csr_array(x.T), method=method)):
        assert type(result) is sp.csr_array
        assert_same(result.toarray(), x @ V)
    assert_same(fg.spgemm(v, v, method=method), V @ V)


def test_masks_and_plans():
    x, v, mask = sp.csr_array(np.ones((5, 5))), sp.csr_array(abs(V)), sp.coo_array(V < 0)
    for a, b in ((x, v), (v, x)):
        plan = fg.SparsePlan(a, b, mask=mask)
        assert (plan.shape, plan.nnz) == ((5,), 1)
        assert_same(plan(2 * a, b).toarray(), 12 * (V < 0))
        assert_same(plan(a.data, 3 * b.data).toarray(), 18 * (V < 0))


def test_two_vectors_with_no_term_give_the_operators_zero():
    a, b = sp.csr_array(V), sp.csr_array(1.0 * (V == 0))
    assert (fg.spgemm(a, b), fg.spgemm(a, b, operator=MinPlus())) == (0, np.inf)
    assert fg.spgemm(a.astype(bool), b.astype(bool), operator=MaxMin()) == np.False_


def test_bad_vectors_are_refused():
    v = sp.csr_array(V)
    with pytest.raises(ValueError, match="must be a matrix"):
        fg.Tiled(v)
    with pytest.raises(ValueError, match=r"shape \(5,\).*inner sizes differ"):
        fg.spgemm(v, sp.eye_array(4))
    v.indices[-1] = 5
    for a, b in ((v, np.eye(5)), (np.eye(5), v)):
        with pytest.raises(ValueError, match="out of range"):
            fg.matmul(a, b)
