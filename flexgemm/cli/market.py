"""Matrix Market files. NumPy parses the numbers: SciPy's reader takes `1,5` for 1, and a cut file can crash it."""

import re
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy

_FIELDS = {"real": "f8", "double": "f8", "complex": "2f8", "integer": "i8", "unsigned-integer": "u8", "pattern": "0f8"}
_MIRRORS: dict[str, Any] = {"symmetric": np.positive, "skew-symmetric": np.negative, "hermitian": np.conj}
_BANNER = rf"%%?matrixmarket matrix (coordinate|array) ({'|'.join(_FIELDS)}) (general|{'|'.join(_MIRRORS)})"


def read(path: Path) -> Any:
    """A COO array or a dense one, as the file has it."""
    with open(path, encoding="utf-8-sig", errors="replace") as file:  # comments may be in any encoding
        banner = " ".join(file.readline().lower().split())
        if not (match := re.fullmatch(_BANNER, banner)) or re.search("array pattern|unsigned-integer skew", banner):
            raise ValueError(f"its first line is {banner!r:.80}")
        is_sparse, field, symmetry = match[1] == "coordinate", match[2], match[3]
        heading = next(filter(None, (line.partition("%")[0].split() for line in file)), [])
        if len(heading) != 2 + is_sparse or not all(size.isdecimal() for size in heading):
            raise ValueError(f"its line of sizes is {' '.join(heading)!r:.80}")
        m, n, *stated = map(int, heading)
        index = "i4" if max(m, n) < 2**31 else "i8"
        columns = [("at", index, (2 * is_sparse,)), ("value", _FIELDS[field])]
        used = (0, 1) if field == "pattern" else None  # some published patterns have weights too
        lines = (line.lower().replace("d", "e") for line in file)  # for Fortran's exponents
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # there may be no entries
            warnings.simplefilter("error", DeprecationWarning)  # or an older NumPy cuts 1.5 to an integer
            entries = np.loadtxt(lines, columns, comments="%", usecols=used, ndmin=1)

    mirror, is_skew = _MIRRORS.get(symmetry), symmetry == "skew-symmetric"
    if mirror and m != n:
        raise ValueError(f"it is {symmetry}, but {m} x {n}")
    if len(entries) != (count := stated[0] if is_sparse else n * (n + 1) // 2 - n * is_skew if mirror else m * n):
        raise ValueError(f"it has {len(entries)} entries, and should have {count}")
    values = np.ones(count) if field == "pattern" else entries["value"].copy()
    values = values.view(complex).ravel() if field == "complex" else values
    if not (is_sparse or mirror):
        return values.reshape((m, n), order="F")
    i, j = entries["at"].T - 1 if is_sparse else np.triu_indices(n, is_skew)[::-1]
    if mirror:
        off = i != j
        i, j, values = np.r_[i, j[off]], np.r_[j, i[off]], np.r_[values, mirror(values[off])]
    matrix = scipy.sparse.coo_array((values, (i, j)), shape=(m, n))
    return matrix if is_sparse else matrix.toarray()


def write(file: BinaryIO, x: Any) -> None:
    """Every entry, in the widest type of its kind. SciPy would guess at symmetry, and cut float16 to integers."""
    if x.ndim > 2:
        raise ValueError(f"the result has shape {x.shape}, which a .mtx file cannot hold; write a .npy file")
    x = x if x.ndim == 2 else np.reshape(x, (np.size(x), 1))
    widest = next(dtype for dtype in ("i8", "u8", "f8", "c16") if np.can_cast(x.dtype, dtype))
    scipy.io.mmwrite(file, x.astype(widest), symmetry="general")
