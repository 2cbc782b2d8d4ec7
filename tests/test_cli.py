import numpy as np
import pytest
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
