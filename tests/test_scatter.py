"""`Scatter` as an `out`: repeated rows, in source order."""

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.layouts import Dual, Gather, Planar, Scatter, Transposed

from .support import Placed, assert_same, bf16, exact, small
from .test_compile import ARCHES, assert_clean
from .test_schedules import CORES


def one_by_one(matrix, rows, values, combine):
    matrix = matrix.astype(np.result_type(values, "f8"))
    for row, value in zip(rows, values, strict=True):
        if 0 <= row < len(matrix):
            matrix[row] = value if combine is None else combine(matrix[row], value)
    return matrix


@pytest.mark.parametrize("combine", [None, np.add, np.maximum, lambda old, new: new - old])
@pytest.mark.parametrize(("m", "n"), [(0, 8), (1, 1), (32, 16), (33, 7), (1100, 24)])
def test_repeated_missing_and_stray_rows(combine, m, n, rng):
    a, b, old = small(rng, (m, 8)), small(rng, (8, n)), small(rng, (m // 3 + 2, n), "f4")
    rows, out = rng.integers(-2, len(old) + 2, m), Placed(old)
    fg.matmul(Placed(a).array, Placed(b).array, out=Scatter(out.array, Placed(rows).array, combine))
    assert_same(out.values(), one_by_one(old, rows, exact(a, b), combine))


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("index", ["u1", "i4", "u8"])
def test_a_permutation_is_stored_by_the_main_loop(core, index, rng):
    a, b = small(rng, (2, 80, 80))
    out, rows, spec = np.empty_like(a), rng.permutation(80).astype(index), fg.Gemm(schedule=fg.Schedule(core=core))
    spec(a, b, out=Scatter(out, rows))
    assert_same(out[rows], exact(a, b))
    assert spec.plan(a, b, out=Scatter(out, rows)).workspace_bytes < out.nbytes / 2


def test_a_row_is_rounded_once():
    out = np.full((1, 8), 256, bf16)
    fg.matmul(np.ones((4, 1), bf16), np.ones((1, 8), bf16), out=Scatter(out, np.zeros(4, int), np.add))
    assert (out == 260).all()


@pytest.mark.parametrize(
    ("factor", "old", "combine"),
    [
        (np.uint8(3), np.uint64(2**60 + 1), np.add),
        (np.uint16(60_000), np.uint16(5), np.minimum),
        (np.int16(200), np.int16(5), np.maximum),
    ],
    ids=str,
)
def test_integers_are_combined_in_the_type_of_out(factor, old, combine):
    x, out = np.full((1, 1), factor), np.full((1, 1), old)
    fg.matmul(x, x, out=Scatter(out, [0], combine))
    assert out == combine(old, x @ x)


def test_gather_in_and_a_weighted_sum_out(rng):
    x, w, tokens, gates = small(rng, (30, 16)), small(rng, (16, 16)), rng.integers(0, 30, 60), small(rng, (60, 1))
    expected = one_by_one(x, tokens, exact(x[tokens], w) * gates, np.add)
    fg.matmul(Gather(x, tokens), w, gates, epilogue=np.multiply, out=Scatter(x, tokens, np.add))
    assert_same(x, expected)


@pytest.mark.parametrize("combine", [None, np.add])
def test_reductions_batches_and_pairs(combine, rng):
    a, b, rows = small(rng, (6, 5, 8), "c8"), small(rng, (8, 4), "c8"), np.array([1, 0, 1, 2, 1, 7])
    whole, apart, sums = np.ones((3, 5, 4), "c8"), np.ones((2, 3, 5, 4), "f4"), np.ones(3, "f4")
    out = tuple(Scatter(x, rows, combine) for x in (whole, Planar(*apart), sums))
    fg.matmul(a, b, epilogue=lambda acc: (acc, acc, acc.real.sum((1, 2))), out=out)
    assert_same(whole, one_by_one(np.ones_like(whole), rows, a @ b, combine))
    assert_same(apart[0] + 1j * apart[1], one_by_one(np.full_like(whole, 1 + 1j), rows, a @ b, combine))
    assert_same(sums, one_by_one(np.ones(3), rows, (a @ b).real.sum((1, 2)), combine))
    dual = np.zeros((2, 3, 5, 4), "f4")
    fg.matmul(Dual(a.real, a.imag), b.real, out=Scatter(Dual(*dual), rows, combine))
    assert_same(dual[1], one_by_one(0 * dual[1], rows, a.imag @ b.real, combine))


def test_bad_scatters_write_nothing():
    a, out, rows = np.ones((4, 4), "f4"), np.zeros((4, 4), "f4"), np.arange(4)
    for target, error, message in [
        (Scatter(out, rows[:3]), ValueError, r"out has shape \(3, 4\), but the result has shape \(4, 4\)"),
        (Scatter(out, rows[None]), ValueError, "a vector of its rows"),
        (Scatter(out, rows * 1.0), TypeError, "rows must be integers, not float64"),
        (Transposed(Scatter(out, rows)), TypeError, "cannot be inside Transposed"),
        (Scatter(out, rows, lambda old, new: None), TypeError, "combine must return an array"),
        (Scatter(out, rows, lambda old, new: new - new.max()), fg.TraceError, "combine must work element by element"),
        (Scatter(out, rows, lambda old, new: old[:, :1] + new), fg.TraceError, "combine must work element by element"),
    ]:
        with pytest.raises(error, match=message):
            fg.matmul(a, a, out=target)
    assert not out.any()


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("combine", [None, np.add])
def test_plans_do_not_spill(arch, combine):
    a = np.zeros((4096, 4096), bf16)
    assert_clean(fg.Gemm().plan(a, a, out=Scatter(a.copy(), np.arange(4096), combine), arch=arch))
