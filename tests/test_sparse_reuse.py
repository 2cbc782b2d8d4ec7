"""What is kept from one sparse product to the next: the tiled format, and plans."""

import numpy as np
import pytest
import scipy.sparse as sp

import flexgemm as fg
from flexgemm import sparse_product

from .sparse_support import assert_product, drawn, revalued, with_rows
from .test_spgemm import METHODS, mixed, shuffled


def test_the_format():
    a = sp.csr_array(([1.0, 2.0, 3.0, 4.0], ([0, 2, 2, 17], [35, 1, 4, 0])), shape=(33, 40))
    tiled = fg.Tiled(a)
    arrays = tiled.arrays()
    assert (tiled.shape, tiled.nnz, tiled.tiles, tiled.dtype) == ((33, 40), 4, 3, "f8")
    assert [arrays[x].tolist() for x in ("pointers", "columns", "offsets")] == [[0, 2, 3, 3], [0, 2, 0], [0, 2, 3, 4]]
    assert arrays["masks"][0, :3].tolist() == [0, 0, 0b10010] and arrays["starts"][0, :4].tolist() == [0, 0, 0, 2]
    assert arrays["indices"].tolist() == [0x21, 0x24, 0x03, 0x10] and arrays["values"].tolist() == [2, 3, 1, 4]
    assert (arrays["indices"].dtype, arrays["masks"].dtype) == ("u1", "u2")


@pytest.mark.parametrize(("shape", "density"), [((0, 3), 0), ((5, 5), 0), ((32, 16), 1), ((150, 70), 0.1)])
def test_there_and_back(rng, shape, density):
    a = drawn(rng, shape, density, "c8")
    back = fg.Tiled(a).tocsr()
    assert type(back) is type(a) and all(
        np.array_equal(getattr(back, x), getattr(a, x)) for x in ("indptr", "indices", "data")
    )


@METHODS
def test_a_chain_stays_in_tiles(rng, method):
    a, b = mixed(rng, "i4")
    c = drawn(rng, (50, 40), 0.02, "i4")
    first = fg.spgemm(fg.Tiled(a), fg.Tiled(b), method=method)
    assert_product(middle := first.tocsr(), a, b)
    assert_product(fg.spgemm(first, fg.Tiled(c), method=method).tocsr(), middle, c)
    assert_product(fg.spgemm(first, c, method=method), middle, c)
    assert all(map(np.array_equal, first.arrays().values(), fg.Tiled(middle).arrays().values()))


@pytest.mark.parametrize("call", [fg.spgemm, fg.SparsePlan])
def test_a_result_by_rows_that_is_too_large_for_tiles(monkeypatch, call):
    monkeypatch.setattr(sparse_product, "MAX_EXTENT", 15)
    a, b = (fg.Tiled(sp.csr_array(np.ones(shape))) for shape in ((4, 1), (1, 4)))
    with pytest.raises(ValueError, match=r"has 16 entries, but at most 15 .* use method='tiles'"):
        call(a, b, method="rows")
    assert call(a, b).nnz == call(a.tocsr(), b, method="rows").nnz == 16


def test_tiles_that_turn_out_empty_are_dropped():
    a = fg.Tiled(sp.csr_array(([1.0, 1.0], ([0, 20], [5, 20])), shape=(32, 32)))
    square = fg.spgemm(a, a, mask=a)
    assert (square.tiles, square.nnz, square.arrays()["pointers"].tolist()) == (1, 1, [0, 0, 1])


@METHODS
@pytest.mark.parametrize("masked", [False, True])
def test_a_plan_takes_new_values(rng, method, masked):
    (a, b), mask = mixed(rng), drawn(rng, (21, 50), 0.4) if masked else None
    plan = fg.SparsePlan(a, b, method=method, mask=mask)
    a, b = revalued(rng, a), revalued(rng, b, "c16")
    first = plan(a, b)
    assert_product(first, a, b, mask)
    first.indices[:], first.indptr[:] = 0, 0
    assert_product(plan(2 * a.data, b.data.real), 2 * a, b.real, mask)
    assert (plan.method, plan.shape, plan.nnz) == (method, (21, 50), len(first.data))


def test_a_plan_of_long_rows(rng):
    a, b = with_rows(rng, [12, 24], 24), with_rows(rng, [1000] * 24, 10**6)
    assert_product(fg.SparsePlan(a, b)(a := revalued(rng, a), b), a, b)


@METHODS
def test_a_galerkin_product_from_any_format(rng, method):
    a, p = shuffled(rng, (12, 12), 4), drawn(rng, (12, 5), 0.3, "i4")
    inner = fg.SparsePlan(a, p, method=method)
    outer = fg.SparsePlan(p.T, inner(a, p), method=method)
    a.data *= 3
    np.testing.assert_array_equal(outer(p.T, inner(a, p)).toarray(), p.T @ a.toarray() @ p)


def test_a_plan_of_diagonals_takes_zeros():
    eye = sp.eye_array(3, format="csr")
    plan = fg.SparsePlan(sp.diags_array([1.0, 2, 3]), eye)
    assert plan(sp.diags_array([1.0, 0, 3]), eye.data).data.tolist() == [1, 0, 3]


@pytest.mark.parametrize("form", ["dia", "bsr", "lil", "dok"])
def test_a_plan_of_a_converted_format_takes_no_bare_values(rng, form):
    a = drawn(rng, (4, 4), 1)
    x = a.tobsr((2, 2)) if form == "bsr" else a.asformat(form)
    plan = fg.SparsePlan(x, x)
    assert_product(plan(2 * x, x), 2 * a, a)
    with pytest.raises(TypeError, match=f"made for a {form.upper()} matrix, so b must be one too"):
        plan(x, a.data)
    with pytest.raises(ValueError, match=f"a is CSR .* made for {form.upper()}"):
        plan(a, x)


def test_a_plan_of_tiles(rng):
    a, b = mixed(rng)
    plan, a = fg.SparsePlan(fg.Tiled(a), fg.Tiled(b)), revalued(rng, a)
    assert_product(plan(fg.Tiled(a), fg.Tiled(b)).tocsr(), a, b)


def test_a_plan_refuses_another_pattern(rng):
    a = sp.eye_array(9, format="csr")
    plan = fg.SparsePlan(a, a)
    a.indices[3] = 8
    with pytest.raises(ValueError, match="a has other indices"):
        plan(a, a.data)
    with pytest.raises(ValueError, match=r"b is COO of shape .* made for CSR"):
        plan(a.data, a.tocoo())
    with pytest.raises(ValueError, match="b has 8 values, but the plan was made for 9"):
        plan(a.data, a.data[1:])
    np.testing.assert_array_equal(plan(a.data, a.data).toarray(), np.eye(9))
