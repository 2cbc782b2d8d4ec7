"""The command line's files, by their suffixes. None is read with pickle."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse


def load(path: Path) -> Any:
    suffix = path.suffix.lower()
    try:
        if suffix == ".mtx":
            text = path.read_text("utf-8-sig", "replace")  # comments may be in any encoding
            return scipy.io.mmread(io.BytesIO(text.encode()), spmatrix=False)
        return scipy.sparse.load_npz(path) if suffix == ".npz" else np.lib.format.open_memmap(path, mode="r")
    except (ValueError, KeyError, EOFError, OverflowError, zipfile.BadZipFile) as error:
        kind = {".mtx": "Matrix Market file", ".npz": ".npz file of a sparse matrix"}.get(
            suffix, ".npy file of numbers"
        )
        raise ValueError(f"{path} is not a complete {kind}: {error}") from None


def writer(path: Path, dtype: Any, *, is_sparse: bool) -> Callable[[Any, Any], None]:
    """A function of an open file and the result. It is refused now, before any work, if the file cannot hold that."""
    suffix = path.suffix.lower()
    if dtype is not None and dtype.type.__module__ != "numpy":
        raise ValueError(f"a {suffix or '.npy'} file cannot hold {dtype}")
    if suffix == ".mtx":
        return lambda file, x: scipy.io.mmwrite(
            file, x if is_sparse else np.reshape(x, (*np.shape(x), 1, 1)[: max(np.ndim(x), 2)])
        )
    if is_sparse != (suffix == ".npz"):
        kind, wanted = ("sparse", ".npz") if is_sparse else ("dense", ".npy")
        raise ValueError(f"the result is {kind}, so the output must be a {wanted} or .mtx file, not {path}")
    return scipy.sparse.save_npz if is_sparse else np.save
