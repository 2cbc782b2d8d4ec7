import numpy as np
import pytest
import scipy.io
import scipy.sparse
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from flexgemm.backends import device_for_host_arrays
from flexgemm.cli import app


def flexgemm(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_demo_says_where_it_ran():
    result = flexgemm("demo")
    assert result.exit_code == 0
    assert device_for_host_arrays().target.name in result.output and "matches NumPy" in result.output


def test_info():
    result = flexgemm("info")
    assert result.exit_code == 0 and "NVRTC     13." in result.output and "sm_" in result.output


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
        ("a.npz", "c.npy", "the result is sparse"),
    ],
)
def test_bad_sparse_files(folder, a, output, message):
    scipy.sparse.save_npz("a.npz", scipy.sparse.csr_array(SYMMETRIC))
    (folder / "cut.mtx").write_text(MARKET[:-6])
    (folder / "cut.npz").write_bytes((folder / "a.npz").read_bytes()[:-30])
    np.savez("dense.npz", SYMMETRIC)
    result = flexgemm("matmul", a, "a.npz", "-o", output)
    assert result.exit_code == 1 and message in result.output and not (folder / output).exists()
