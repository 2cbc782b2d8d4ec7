"""`fg.spgemm`, by rows and by tiles, against SciPy."""

import pathlib

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import flexgemm as fg
from flexgemm.backends import TARGETS, device_for_host_arrays
from flexgemm.backends.cuda import compiler, printer
from flexgemm.backends.emulator import Emulator
from flexgemm.operators import MaxMin, MaxPlus, MinPlus, OrAnd, Semiring
from flexgemm.sparse import by_rows, choosing, ledger, queue, workshop
from flexgemm.sparse.kernels import prefix

from .sparse_support import assert_product, checked, drawn, revalued, semiring_product, with_rows

METHODS = pytest.mark.parametrize("method", ["rows", "tiles"])
DATA = pathlib.Path(__file__).parents[2] / "shared/data"


def mixed(rng, dtype="f8", other=None):
    """With light rows, a warp's, empty ones, and tiles both dense and nearly empty."""
    a = sp.vstack([drawn(rng, (3, 37), 0.6), drawn(rng, (18, 37), 0.04)]).tocsr()
    b = sp.hstack([drawn(rng, (37, 12), 0.5), drawn(rng, (37, 38), 0.02)]).tocsr()
    return revalued(rng, a, dtype), revalued(rng, b, other or dtype)


@METHODS
@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        *((x, x, x) for x in ("f8", "f4", "c8", "c16", "i4", "i8", "u8", "i2", "?")),
        *(("i1", "i1", "i4"), ("f4", "c16", "c16"), ("i4", "f4", "f8")),
    ],
)
def test_types(rng, method, left, right, result):
    assert checked(*mixed(rng, left, right), method=method).dtype == result


@METHODS
def test_out_dtype(rng, method):
    assert checked(*mixed(rng), method=method, out_dtype="f4").dtype == "f4"
    assert checked(*mixed(rng, "?"), method=method, out_dtype="i4").data.max() > 1


@METHODS
@pytest.mark.parametrize("sizes", [(0, 5, 4), (5, 0, 4), (5, 4, 0), (1, 1, 1), (16, 16, 16), (17, 33, 1), (140, 9, 3)])
def test_shapes(rng, method, sizes):
    m, k, n = sizes
    checked(drawn(rng, (m, k), 0.6), drawn(rng, (k, n), 0.6), method=method)


@METHODS
def test_no_entries_and_no_terms(method):
    empty, corner = sp.csr_array((20, 20)), sp.csr_array(([1.0], ([0], [5])), shape=(20, 20))
    assert checked(empty, corner, method=method).nnz == checked(corner, corner, method=method).nnz == 0


@METHODS
def test_entries_that_cancel_are_kept(method):
    c = checked(sp.csr_array([[1.0, 1.0]]), sp.csr_array([[1.0, 2.0], [-1.0, 0.0]]), method=method)
    assert c.data.tolist() == [0, 2]


LONG_ROWS = {  # the lengths of A's rows and B's, and B's width
    "every size of team": ([3, 12, 30, 70, 200], [0, 1, 90, 150] * 50, 40_000),
    "many levels": ([9, 40], [7] * 40, 2**31 - 2**16),
    "windows cut by the sums": ([24], [1500] * 24, 30_000),
    "windows cut by the nodes": ([12], [700] * 12, 2**28),
    "a long row of short ones": ([2100], [1, 0, 2] * 700, 300),
}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", LONG_ROWS)
def test_rows_of_any_length(rng, name, deterministic):
    left, right, width = LONG_ROWS[name]
    checked(with_rows(rng, left, len(right)), with_rows(rng, right, width), method="rows", deterministic=deterministic)


@pytest.mark.parametrize("dtype", ["c16", "i8", "f4"])
def test_a_block_adds_any_type(rng, dtype):
    checked(revalued(rng, with_rows(rng, [30], 30), dtype), revalued(rng, with_rows(rng, [90] * 30, 2000), dtype))


def test_a_gpu_with_less_shared_memory(rng, monkeypatch):
    monkeypatch.setattr(workshop, "device_for_host_arrays", lambda: Emulator("sm_89"))
    checked(with_rows(rng, [16], 16), with_rows(rng, [900] * 16, 30_000))
    checked(*mixed(rng), method="tiles")


@METHODS
def test_a_matrix_times_its_transpose(rng, method):
    checked(a := drawn(rng, (19, 45), 0.2), a.T, method=method)


@METHODS
@pytest.mark.parametrize("density", [0, 0.3])
def test_a_mask_limits_the_result_by_its_stored_pattern(rng, method, density):
    a, b = mixed(rng)
    mask = drawn(rng, (21, 50), density, "i1")
    mask.data[::2] = 0
    checked(a, b, mask=mask.tocoo(), method=method)


def test_a_mask_on_long_rows(rng):
    a, b = with_rows(rng, [20, 9], 20), with_rows(rng, [900] * 20, 10**6)
    assert checked(a, b, mask=with_rows(rng, [30_000, 200], 10**6)).nnz > 100


@METHODS
def test_counting_triangles(rng, method):
    lower = sp.tril(drawn(rng, (40, 40), 0.3, "?"), -1).tocsr()
    graph = (lower + lower.T).toarray().astype(int)
    counts = fg.spgemm(lower, lower, mask=lower, out_dtype="i8", method=method)
    assert counts.sum() == np.trace(graph @ graph @ graph) // 6 > 0


SEMIRINGS = [
    (MinPlus(), "f4"),
    (MaxPlus(), "i4"),
    (MaxMin(), "f8"),
    (Semiring(np.maximum, lambda x, y: abs(x - y), 0), "i8"),
]


@pytest.mark.parametrize("method", ["rows", "tiles", "a block"])
@pytest.mark.parametrize(("operator", "dtype"), SEMIRINGS, ids=lambda x: x if isinstance(x, str) else type(x).__name__)
def test_semirings(rng, method, operator, dtype):
    a, b = (drawn(rng, (1, 20), 1, dtype), drawn(rng, (20, 600), 0.2, dtype)) if " " in method else mixed(rng, dtype)
    c = fg.spgemm(a, b, operator=operator, method="rows" if " " in method else method)
    expected, present = semiring_product(operator, a, b)
    assert c.dtype == dtype and np.array_equal(c.indices, present.nonzero()[1])
    np.testing.assert_array_equal(c.data, expected[present])


@METHODS
def test_integer_infinity_and_saturation(method):
    top = np.iinfo("i4").max
    a, b = sp.csr_array(np.int32([[top], [top - 1], [-5]])), sp.csr_array(np.int32([[-7, 9]]))
    assert fg.spgemm(a, b, operator=MinPlus(), method=method).data.tolist() == [top, top, top - 8, top, -12, 4]


def test_an_operator_is_not_traced_from_an_earlier_one_that_has_changed():
    def scaled(factor):
        return Semiring(np.add, lambda x, y: factor[0] * x * y, 0)

    a, first = sp.csr_array([[2.0]]), scaled(factor := [1.0])
    assert fg.spgemm(a, a, operator=first).data == 4
    factor[0] = 5.0
    assert fg.spgemm(a, a, operator=scaled([1.0]), method="tiles").data == 4
    assert fg.spgemm(a, a, operator=first).data == 20
    programs = dict(queue._programs)
    assert fg.spgemm(a, a, operator=scaled([1.0])).data == 4 and queue._programs == programs


def test_or_and_sees_stored_zeros():
    a = sp.csr_array(([0.0, 0.5], [0, 1], [0, 2]), shape=(1, 2))
    assert fg.spgemm(a, sp.eye_array(2, format="csr"), operator=OrAnd()).data.tolist() == [False, True]


@METHODS
def test_an_infinity_meets_only_stored_entries(rng, method):
    a, b = drawn(rng, (16, 16), 0.5), drawn(rng, (16, 16), 0.5)
    a.data[5], b.data[40] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(fg.spgemm(a, b, method=method).toarray(), (a @ b).toarray(), atol=1e-12)


@pytest.mark.parametrize("form", ["csc", "coo", "bsr", "lil", "dok", "dia"])
def test_any_format_of_scipy(rng, form):
    a, b = drawn(rng, (6, 10), 0.3), sp.csr_matrix(drawn(rng, (10, 8), 0.3))
    c = fg.spgemm(a.asformat(form), b)
    assert type(c) is sp.csr_array and c.has_canonical_format
    np.testing.assert_allclose(c.toarray(), (a @ b).toarray(), atol=1e-14)
    assert type(fg.spgemm(b.T.asformat(form), a.T)) is sp.csr_matrix


@pytest.mark.parametrize("length", [0, 2, 3, 6])
def test_diagonals_have_an_entry_wherever_they_are_inside(length):
    a = sp.dia_array((np.arange(4.0 * length).reshape(4, length), [0, -2, 1, 9]), shape=(4, 3))
    c = fg.spgemm(a, sp.eye_array(3))
    assert c.nnz == a.nnz and np.array_equal(c.toarray(), a.toarray())


def shuffled(rng, shape, length):
    """With repeated columns, in no order, and room to spare."""
    x = sp.csr_array(shape, dtype="i4")
    x.indptr = np.arange(shape[0] + 1, dtype="i4") * length
    x.indices = np.int32([*rng.integers(0, shape[1], shape[0] * length), -7])
    x.data = rng.integers(1, 4, len(x.indices), dtype="i4")
    return x


@METHODS
def test_unsorted_and_repeated_indices_are_summed_and_left_as_they_were(rng, method):
    a, b = shuffled(rng, (5, 9), 12), shuffled(rng, (9, 20), 5)
    before = [array.copy() for x in (a, b) for array in (x.data, x.indices, x.indptr)]
    sums, paths = fg.spgemm(a, b, method=method), fg.spgemm(a, b, method=method, operator=MinPlus())
    assert all(map(np.array_equal, before, (array for x in (a, b) for array in (x.data, x.indices, x.indptr))))
    a, b = (sp.csr_array(x.toarray()) for x in (a, b))
    assert_product(sums, a, b)
    expected, present = semiring_product(MinPlus(), a, b)
    np.testing.assert_array_equal(paths.data, expected[present])


@pytest.mark.parametrize("options", [{"method": "tiles"}, {"deterministic": True}])
@pytest.mark.parametrize("form", ["coo", "csc", "csr"])
def test_repeated_entries_are_added_in_order(rng, form, options):
    values, zeros = rng.standard_normal(600) * 10.0 ** rng.integers(-8, 8, 600), np.zeros(600, "i4")
    arrays = (values, (zeros, zeros)) if form == "coo" else (values, zeros, [0, 600])
    a = getattr(sp, f"{form}_array")(arrays, shape=(1, 1))
    assert fg.spgemm(a, sp.csr_array([[1.0]]), **options).data == values.cumsum()[-1]


@pytest.mark.parametrize("deterministic", [None, 0, 2, np.True_])
def test_deterministic_is_any_truth_value(rng, deterministic):
    checked(a := drawn(rng, (5, 5), 0.4).tocsc(), a, deterministic=deterministic)


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_indices_of_64_bits_stay_so(rng, kind):
    a, b = map(kind, mixed(rng))
    a.indices, a.indptr = a.indices.astype("i8"), a.indptr.astype("i8")
    assert checked(a, b).indices.dtype == checked(a, b, method="tiles").indptr.dtype == "i8"


def test_the_analysis_chooses_tiles_only_where_they_are_full(rng, monkeypatch):
    blocks, runs = drawn(rng, (16, 32), 0.9), sp.kron(sp.eye_array(16), np.ones((1, 16))).tocsr()
    assert fg.SparsePlan(blocks, blocks.T).method == "rows"
    monkeypatch.setattr(choosing, "TILED_FROM", 1)
    monkeypatch.setattr(choosing, "KEPT_FROM", 1)
    wanted = (
        "tiles"
        if device_for_host_arrays().target.rates.dmma > 10 / 132 * device_for_host_arrays().target.sms
        else "rows"
    )
    assert fg.SparsePlan(blocks, blocks.T).method == wanted
    checked(blocks, blocks.T)
    assert (
        fg.SparsePlan(blocks[:, :16], runs).method
        == fg.SparsePlan(blocks, blocks.T, operator=MinPlus()).method
        == "rows"
    )


FAULTS = [
    ("indices", 3, 50, "column index 50 at entry 3, which is out of range for its 50 columns"),
    ("indices", 0, -1, "column index -1 at entry 0"),
    ("indptr", 0, 1, "broken row pointer: row 0 runs from 1"),
    ("indptr", 4, 0, r"broken row pointer: row 3 runs from \d+ to 0"),
    ("indptr", -1, 2**30, r"broken row pointer: row 49 runs from \d+ to 1073741824"),
]


@METHODS
@pytest.mark.parametrize("name", ["a", "b", "mask"])
@pytest.mark.parametrize(("array", "at", "value", "message"), FAULTS)
def test_a_bad_index_is_named(rng, method, name, array, at, value, message):
    operands = {x: drawn(rng, (50, 50), 0.06) for x in ("a", "b", "mask")}
    getattr(operands[name], array)[at] = value
    with pytest.raises(ValueError, match=f"^{name} has (the|a) {message}"):
        fg.spgemm(**operands, method=method)


@pytest.mark.parametrize(
    ("form", "array", "message"),
    [
        ("csc", "indices", "row index 99"),
        ("csc", "indptr", "column pointer"),
        ("coo", "row", "row index 99"),
        ("coo", "col", "column index 99"),
    ],
)
def test_a_bad_index_is_named_in_other_formats(rng, form, array, message):
    a = drawn(rng, (9, 9), 0.3).asformat(form)
    getattr(a, array)[2] = 99
    with pytest.raises(ValueError, match=f"^b has .*{message}"):
        fg.spgemm(sp.eye_array(9), a)


@pytest.mark.parametrize(
    ("pointers", "message"),
    [([0, 3, 0], "1 runs from 3 to 0"), ([1, 2, 4], "0 runs from 1 to 2"), ([0, 2, 5], "1 runs from 2 to 5")],
)
def test_a_broken_pointer_of_blocks_is_named(pointers, message):
    b = sp.bsr_array(np.ones((4, 4)), blocksize=(2, 2))
    b.indptr[:] = pointers
    with pytest.raises(ValueError, match=f"^b .* broken row pointer: block row {message}"):
        fg.spgemm(sp.eye_array(4), b)


def test_an_index_that_would_wrap_into_range(rng):
    a = drawn(rng, (9, 9), 0.3)
    a.indices = a.indices.astype("i8") + 2**32
    with pytest.raises(ValueError, match="out of range"):
        fg.spgemm(a, a)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"b": sp.eye_array(4)}, ValueError, "inner sizes differ"),
        ({"b": np.eye(3)}, TypeError, "b must be a sparse matrix"),
        ({"a": sp.coo_array(np.ones((3, 3, 3)))}, ValueError, "a must be a matrix"),
        ({"mask": sp.eye_array(4)}, ValueError, "mask has shape"),
        ({"method": "hash"}, ValueError, "method is 'hash'"),
        ({"operator": MinPlus(witness=True)}, TypeError, "not a witness"),
        ({"out_dtype": "f2"}, TypeError, "cannot hold float16"),
        ({"a": 1j * sp.eye_array(3), "out_dtype": "f8"}, TypeError, "the result is complex"),
        ({"b": sp.csr_array((3, 2**31))}, ValueError, "at most 2,147,418,112"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        fg.spgemm(**{"a": sp.eye_array(3), "b": sp.eye_array(3)} | change)


def test_a_result_that_cannot_fit_says_its_size(monkeypatch):
    a, device = sp.csr_array(np.ones((8, 1))), device_for_host_arrays()
    b, allocate = sp.csr_array(np.ones((1, 4000))), device.allocate

    def scarce(size, stream):
        if size > 200_000:
            raise MemoryError
        return allocate(size, stream)

    with monkeypatch.context() as patch:
        patch.setattr(device, "allocate", scarce)
        with pytest.raises(MemoryError, match="384,000 bytes of a result with 32,000 entries"):
            fg.spgemm(a, b)
    checked(a, b)


def test_the_emulator_refuses_a_large_product(monkeypatch):
    monkeypatch.setenv("FLEXGEMM_DEVICE", "emulator")
    with pytest.raises(ValueError, match="too large for the emulator"):
        fg.spgemm(a := sp.eye_array(2**22, format="csr"), a)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_the_kernels_do_not_spill(rng, arch, monkeypatch):
    kernels, emulator = set(), Emulator(arch)
    load = emulator.load
    emulator.load = lambda launches: kernels.update(x.kernel for x in launches) or load(launches)
    monkeypatch.setattr(workshop, "device_for_host_arrays", lambda: emulator)
    a, b = mixed(rng)
    (
        fg.spgemm(a, b),
        fg.spgemm(a, b, method="tiles"),
        fg.spgemm(with_rows(rng, [9], 9), with_rows(rng, [1500] * 9, 10**5)),
    )
    assert {x.threads for x in kernels} >= {128, 1024} and len(by_rows.SIZES) == 4
    for kernel in (x for x in kernels if x.name.startswith(("fill", "find", "count"))):
        assert compiler.cubin(printer.source(kernel), arch).spilled_bytes == 0, kernel.name
        assert kernel.shared_bytes <= TARGETS[arch].shared_bytes


@pytest.mark.skipif(not DATA.exists(), reason="needs the SuiteSparse files")
@METHODS
@pytest.mark.parametrize("name", ["Ragusa16", "bcspwr01", "n3c4-b4", "west0067"])
def test_small_real_matrices(rng, method, name):
    a = revalued(rng, sp.csr_array(scipy.io.mmread(DATA / f"mtx/{name}.mtx")))
    checked(a, a.T, method=method)


@pytest.mark.gpu
@METHODS
@pytest.mark.parametrize("path", sorted(DATA.glob("matrices/*.npz")), ids=lambda path: path.stem)
def test_large_real_matrices(rng, method, path):
    checked(a := revalued(rng, sp.csr_array(sp.load_npz(path))), a, method=method)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["csr", "coo"])
def test_deterministic_values_have_the_same_bits(rng, form):
    rows, columns = (3000 * rng.random((2, 300_000)) ** 3).astype("i4")
    a = sp.coo_array((rng.standard_normal(len(rows)), (rows, columns)), shape=(3000, 3000)).asformat(form)
    first, *others = (fg.spgemm(a, a, deterministic=True).data for _ in range(4))
    assert all(np.array_equal(first, x) for x in others)


@pytest.mark.parametrize("count", [0, 1, 257, 700, 4100])
def test_counts_become_pointers_across_blocks(rng, monkeypatch, count):
    monkeypatch.setattr(prefix, "MAX_STRETCHES", 3)
    monkeypatch.setattr(ledger, "POSTING_BLOCKS", 2)  # so that the longer ones post in a launch of their own
    counts = rng.integers(0, 2**31, count, "i4")
    with workshop.Workshop(counts, None) as work:
        for dtype in map(np.dtype, ("i4", "i8")):  # as when the first overflows
            pointers, reading = (book := ledger.Ledger.taken(work)).pointers(work, work.vector(counts, "counts"), dtype)
            assert reading.totals[0] == counts.sum() and not work.read(book.page).any()
            assert np.array_equal(work.read(pointers), np.cumsum([0, *counts]).astype(dtype))


@pytest.mark.parametrize("width", [40_000, 2**31 - 2**16])
def test_more_tiles_than_were_guessed_in_rows_of_any_width(rng, width):
    a, b = with_rows(rng, [0] * 16 + [2] + [0] * 130 + [1], 32), with_rows(rng, [9] * 16 + [0] * 15 + [600], width)
    checked(sp.csr_array(np.ones((40, 1))), b[:1], method="tiles")
    checked(a + sp.csr_array(([1.0], ([16], [31])), a.shape), b, method="tiles")


def test_a_thread_merges_more_rows_where_most_rows_have_them(rng):
    a, b = with_rows(rng, [12, 9, 12, 0, 13], 40), with_rows(rng, rng.integers(0, 13, 40), 300)
    assert fg.SparsePlan(a, b)._call.product.lengths == (1, 0, 0, 0)
    checked(a, b)
