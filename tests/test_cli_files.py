"""`flexgemm matmul`, and the files that it reads and writes."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from sklearn.datasets import load_digits

from flexgemm.cli import files, market

from .test_cli import flexgemm


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_gram_matrix_of_the_digits():
    x = load_digits().data
    np.save("x.npy", x.astype("f2"))
    np.save("xt.npy", x.astype("f2").T)
    assert flexgemm("matmul", "x.npy", "xt.npy", "-o", "gram.npy", "--out-dtype", "float32").exit_code == 0
    np.testing.assert_array_equal(np.load("gram.npy"), np.float32(x @ x.T), strict=True)


@pytest.mark.parametrize("saved", [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x[:0], lambda x: x[0]])
def test_any_npy_file_and_an_output_that_replaces_an_input(saved, folder):
    a, b = saved(np.arange(12, dtype="f4").reshape(3, 4)), np.arange(8, dtype="f4").reshape(4, 2)
    np.save("a.npy", a)
    np.save("b.npy", b)
    assert flexgemm("matmul", "a.npy", "b.npy", "-o", "a.npy").exit_code == 0
    np.testing.assert_array_equal(np.load("a.npy"), a @ b, strict=True)
    assert sorted(path.name for path in folder.iterdir()) == ["a.npy", "b.npy"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.npy", "missing.npy"], "missing.npy"),
        (["a.npy", "text.npy"], "text.npy is not a complete .npy"),
        (["a.npy", "cut.npy"], "cut.npy is not a complete .npy"),
        (["a.npy", "pickle.npy"], "pickle.npy is not a complete .npy"),
        (["a.npy", "a.npy"], "inner sizes differ"),
        (["a.npy", "a.npy", "--out-dtype", "bfloat16"], "cannot hold bfloat16"),
    ],
)
def test_bad_files_get_one_line_and_lose_nothing(arguments, message, folder):
    np.save("a.npy", np.ones((30, 4)))
    np.save("pickle.npy", np.array([{}]))
    (folder / "text.npy").write_text("1, 2, 3, 4, 5\n")
    (folder / "cut.npy").write_bytes((folder / "a.npy").read_bytes()[:200])
    (folder / "d.npy").write_text("kept")
    result = flexgemm("matmul", *arguments, "-o", "d.npy")
    assert result.exit_code == 1 and message in result.output and len(result.output.splitlines()) == 1
    assert (folder / "d.npy").read_text() == "kept"


MARKET = "%%MatrixMarket matrix coordinate real symmetric\n% caf\xe9\n3 3 3\n1 1 2.5\n3 1 -1\n3 2 4\n"
SYMMETRIC = np.array([[2.5, 0, -1], [0, 0, 4], [-1, 4, 0]])


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("latin-1", "\r")])
def test_a_matrix_market_file_however_it_was_saved(folder, encoding, newline):
    (folder / "A.MTX").write_text(MARKET, encoding, newline=newline)
    result = flexgemm("matmul", "A.MTX", "A.MTX", "-o", "c.npz")
    assert "c.npz: float64 (3, 3), 7 entries" in result.output
    np.testing.assert_array_equal(scipy.sparse.load_npz("c.npz").toarray(), SYMMETRIC @ SYMMETRIC)


def test_sparse_and_dense_files_together():
    scipy.sparse.save_npz("a.npz", scipy.sparse.csc_array(SYMMETRIC))
    np.save("v.npy", np.arange(3.0))
    for b, expected in (("a.npz", SYMMETRIC @ SYMMETRIC), ("v.npy", SYMMETRIC @ np.arange(3.0)[:, None])):
        assert flexgemm("matmul", "a.npz", b, "-o", "c.mtx").exit_code == 0
        np.testing.assert_array_equal(scipy.sparse.coo_array(scipy.io.mmread("c.mtx")).toarray(), expected)


@pytest.mark.parametrize(
    ("a", "output", "message"),
    [
        ("cut.mtx", "c.npz", "cut.mtx is not a complete Matrix Market file"),
        ("cut.npz", "c.npz", "cut.npz is not a complete .npz file of a sparse matrix"),
        ("dense.npz", "c.npz", "dense.npz is not a complete .npz file of a sparse matrix"),
        ("corrupt.npz", "c.npz", "corrupt.npz is not a complete .npz file of a sparse matrix: Error -3"),
        ("number.npz", "c.npz", "no string named 'format'"),
        ("a.npz", "c.npy", "the result is sparse"),
    ],
)
def test_bad_sparse_files(folder, a, output, message):
    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array(SYMMETRIC))
    (folder / "cut.mtx").write_text(MARKET[:-6])
    (folder / "cut.npz").write_bytes((folder / "a.npz").read_bytes()[:-30])
    np.savez("dense.npz", SYMMETRIC)
    np.savez("number.npz", format=3)
    whole = (folder / "a.npz").read_bytes()
    start = 30 + whole[26] + whole[28]  # of the first member's deflated bytes
    (folder / "corrupt.npz").write_bytes(whole[:start] + b"\xff" * 8 + whole[start + 8 :])
    result = flexgemm("matmul", a, "a.npz", "-o", output)
    assert result.exit_code == 1 and message in result.output and not (folder / output).exists()


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia"])
def test_a_big_endian_npz(kind):
    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array(SYMMETRIC).asformat(kind))
    with np.load("a.npz") as saved:
        np.savez("b.npz", **{name: x.astype(x.dtype.newbyteorder(">")) for name, x in saved.items()})
    assert flexgemm("matmul", "b.npz", "a.npz", "-o", "c.npz").exit_code == 0
    np.testing.assert_array_equal(scipy.sparse.load_npz("c.npz").toarray(), SYMMETRIC @ SYMMETRIC)


@pytest.mark.parametrize("kind", ["bsr", "dia"])
def test_an_npz_in_fortran_order(kind):
    x = np.triu(np.arange(16.0).reshape(4, 4))
    scipy.sparse.save_npz("a.npz", scipy.sparse.bsr_array(x, blocksize=(2, 2)).asformat(kind))
    with np.load("a.npz") as saved:
        np.savez("b.npz", **{name: np.array(y, order="F") for name, y in saved.items()})
    assert flexgemm("matmul", "b.npz", "a.npz", "-o", "c.npz").exit_code == 0
    np.testing.assert_array_equal(scipy.sparse.load_npz("c.npz").toarray(), x @ x)


def test_a_pattern_from_windows_under_an_odd_name(folder):
    text = "%%MatrixMarket matrix coordinate pattern symmetric\n% links\n3 3 3\n1 1\n3 1\n3 2\n"
    (folder / (name := "[b]größe {0} $(x); 'a'.mtx")).write_text(text, "utf-8-sig", newline="\r\n")
    np.save("b.npy", np.asfortranarray(SYMMETRIC, ">f8"))
    assert flexgemm("matmul", name, "b.npy", "-o", f"{name}.npy").output.startswith(f"{name}.npy: float64")
    np.testing.assert_array_equal(np.load(f"{name}.npy"), (SYMMETRIC != 0) @ SYMMETRIC)


def test_an_npz_is_never_unpickled():
    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array(SYMMETRIC))
    with np.load("a.npz") as saved:
        np.savez("b.npz", **dict(saved) | {"data": saved["data"].astype(object)})
    result = flexgemm("matmul", "b.npz", "a.npz", "-o", "c.npz")
    assert result.exit_code == 1 and "allow_pickle=False" in result.output


def loaded(folder, text):
    (folder / "a.mtx").write_text(f"%%MatrixMarket matrix {text}")
    return files.load(folder / "a.mtx")


def dense(x):
    return x.toarray() if scipy.sparse.issparse(x) else x


REAL = "coordinate real general\n1 2 1\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (REAL + "1 2 1.5D+02\n", [[0, 150.0]]),
        (REAL + "+1 2 +1.5", [[0, 1.5]]),
        (REAL + "1\t2 1.5 ", [[0, 1.5]]),
        ("Coordinate REAL general\n\n% sizes\n1 2 2\n1 2 -Inf\n\n% more\n1 1 NaN % last\n% end", [[np.nan, -np.inf]]),
        ("coordinate real general\n1 2 0\n", [[0.0, 0]]),
        ("coordinate integer general\n1 1 1\n1 1 9007199254740993\n", [[2**53 + 1]]),
        ("coordinate pattern symmetric\n2 2 2\n2 1\n2 2\n", [[0.0, 1], [1, 1]]),
        ("coordinate pattern general\n1 2 1\n1 2 7\n", [[0.0, 1]]),
        ("coordinate integer skew-symmetric\n2 2 1\n2 1 3\n", [[0, -3], [3, 0]]),
        ("coordinate complex hermitian\n2 2 2\n1 1 1 0\n2 1 1 2\n", [[1, 1 - 2j], [1 + 2j, 0]]),
        ("array real general\n0 2\n", np.empty((0, 2))),
        ("array integer general\n2 3\n1\n2\n3\n4\n5\n6\n", [[1, 3, 5], [2, 4, 6]]),
        ("array integer symmetric\n3 3\n1\n2\n3\n4\n5\n6\n", [[1, 2, 3], [2, 4, 5], [3, 5, 6]]),
        ("array real skew-symmetric\n2 2\n5\n", [[0, -5.0], [5, 0]]),
        ("array complex general\n1 1\n1 2\n", [[1 + 2j]]),
    ],
)
def test_matrix_market_is_read_right(folder, text, expected):
    np.testing.assert_array_equal(dense(loaded(folder, text)), np.array(expected), strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REAL + "1 2 1,5\n", "'1,5'"),
        (REAL + "1 2 1.5e", "'1.5e'"),
        (REAL + "1 2 1 5\n", "columns"),
        (REAL + "1 2\n", "columns"),
        (REAL + "1 3 1\n", "exceeds"),
        (REAL + "0 1 1\n", "negative"),
        (REAL + "1 1 1\n1 2 1\n", "2 entries, and should have 1"),
        ("coordinate integer general\n1 2 1\n1 2 1e3\n", "'1e3'"),
        ("coordinate integer general\n1 2 1\n1 2 9223372036854775808\n", "'9223372036854775808'"),
        ("array real symmetric\n2 2\n1\n2\n", "2 entries, and should have 3"),
        ("array real symmetric\n1 2\n1\n2\n", "symmetric, but 1 x 2"),
        ("array pattern general\n1 1\n", "first line"),
        ("coordinate real general\n2 2\n", "sizes is '2 2'"),
        ("coordinate real general\n", "sizes is ''"),
    ],
)
def test_matrix_market_is_refused_rather_than_misread(folder, text, message):
    with pytest.raises(ValueError, match=f"a.mtx is not a complete Matrix Market file: .*{message}"):
        loaded(folder, text)


@pytest.mark.parametrize(
    "x",
    [
        np.float16([[0.5, 1.75], [2.5, 3.25]]),
        np.float32([[0.1]]),
        np.uint64([[2**64 - 1]]),
        np.array([[False, True], [False, False]]),
        np.empty((0, 2)),
        np.empty((2, 0)),
        scipy.sparse.csr_array(np.array([[False, True], [False, False]])),
        scipy.sparse.csr_array(np.uint32([[0, 3], [2**32 - 3, 0]])),
        scipy.sparse.csr_array([[1 + 1j, 1 - 2j], [1 + 2j, 0]]),
        scipy.sparse.csr_array(([1.0, 0, 1], [0, 1, 1], [0, 2, 3])),
        scipy.sparse.csr_array((0, 2)),
    ],
)
def test_matrix_market_holds_every_entry(folder, x):
    with open("x.mtx", "wb") as file:
        market.write(file, x)
    back = market.read(folder / "x.mtx")
    assert (back.shape, back.size, dense(back).tolist()) == (x.shape, x.size, dense(x).tolist())


def test_a_float16_product_as_matrix_market(folder):
    np.save("a.npy", a := np.float16([[0.5, 1.75], [2.5, 3.25]]))
    np.save("batch.npy", a[None])
    assert flexgemm("matmul", "a.npy", "a.npy", "-o", "c.mtx").exit_code == 0
    assert "cannot hold" in flexgemm("matmul", "batch.npy", "a.npy", "-o", "c.mtx").output
    np.testing.assert_array_equal(scipy.io.mmread("c.mtx"), a @ a)
