"""The command line's files, by their suffixes. None is read with pickle."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # its parts load when they are first used, and take longer than a dense product

from . import market


def _sparse(path: Path) -> Any:
    """SciPy is given the arrays in this machine's byte order, since most of its formats take no other."""
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as archive:
        arrays: dict[str, Any] = {name: x.astype(x.dtype.newbyteorder("="), copy=False) for name, x in archive.items()}
    if "format" not in arrays or arrays["format"].dtype.kind not in "SU":
        raise ValueError("it has no string named 'format', which scipy.sparse.save_npz writes")
    np.savez(native := io.BytesIO(), **arrays)
    native.seek(0)
    return scipy.sparse.load_npz(native)


def _dense(path: Path) -> Any:
    return np.lib.format.open_memmap(path, mode="r")


_READERS = {".mtx": (market.read, "Matrix Market file"), ".npz": (_sparse, ".npz file of a sparse matrix")}


def load(path: Path) -> Any:
    read, kind = _READERS.get(path.suffix.lower(), (_dense, ".npy file of numbers"))
    try:
        return read(path)
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have errors of their own
        if isinstance(error, MemoryError) or getattr(error, "filename", None):
            raise
        reason = str(error).partition("; use `usecols`")[0]  # NumPy's advice is for programmers
        raise ValueError(f"{path} is not a complete {kind}: {reason}") from None


def writer(path: Path, dtype: Any, *, is_sparse: bool) -> Callable[[Any, Any], None]:
    """A function of an open file and the result. It is refused now, before any work, if the file cannot hold that."""
    suffix = path.suffix.lower()
    if dtype is not None and dtype.type.__module__ != "numpy":
        raise ValueError(f"a {suffix or '.npy'} file cannot hold {dtype}")
    if suffix == ".mtx":
        return market.write
    if is_sparse != (suffix == ".npz"):
        kind, wanted = ("sparse", ".npz") if is_sparse else ("dense", ".npy")
        raise ValueError(f"the result is {kind}, so the output must be a {wanted} or .mtx file, not {path}")
    return scipy.sparse.save_npz if is_sparse else np.save
