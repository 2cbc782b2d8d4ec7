"""Helpers for the tests of sparse products."""

import numpy as np
import scipy.sparse

import flexgemm as fg


def drawn(rng, shape, density, dtype="f8"):
    """Canonical CSR. Floats are normally distributed, and integers are small; none is zero."""
    x = scipy.sparse.random_array(shape, density=density, format="csr", rng=rng)
    return revalued(rng, x, dtype)


def revalued(rng, x, dtype="f8"):
    kind, count = np.dtype(dtype).kind, len(x.data)
    values = (
        rng.standard_normal(count)
        if kind in "fc"
        else rng.integers(1, 4, count) * rng.choice([1, -1 if kind == "i" else 1], count)
    )
    values = values + 1j * rng.standard_normal(count) if kind == "c" else values
    return type(x)((values.astype(dtype), x.indices.copy(), x.indptr.copy()), shape=x.shape)


def with_rows(rng, lengths, width):
    columns = [np.sort(rng.choice(width, length, replace=False)) for length in lengths]
    pointers = np.cumsum([0, *lengths], dtype="i4")
    return revalued(
        rng,
        scipy.sparse.csr_array(
            (np.ones(pointers[-1]), np.concatenate(columns).astype("i4"), pointers), shape=(len(lengths), width)
        ),
    )


def pattern_of(x):
    """Ones wherever it stores anything."""
    x = x.tocoo()
    return scipy.sparse.coo_array((np.ones(len(x.data)), x.coords), shape=x.shape).tocsr()


def assert_product(c, a, b, mask=None):
    """Canonical CSR, with an entry wherever a term falls, and SciPy's values there."""
    if b.shape[1] > 2**20:  # SciPy would take memory for every column
        used = np.unique(b.indices)
        assert c.shape == (a.shape[0], b.shape[1]) and np.isin(c.indices, used).all()
        b, c = (type(x)((x.data, used.searchsorted(x.indices), x.indptr), (x.shape[0], len(used))) for x in (b, c))
    pattern = pattern_of(a) @ pattern_of(b)
    pattern = (pattern if mask is None else pattern.multiply(pattern_of(mask))).tocsr()
    pattern.sort_indices()
    assert c.format == "csr" and c.shape == pattern.shape
    np.testing.assert_array_equal(c.indptr, pattern.indptr)
    np.testing.assert_array_equal(c.indices, pattern.indices)
    wide = c.dtype if c.dtype.kind in "iub" else np.result_type(c.dtype, "f8")
    a, b = (x.tocsr(copy=True).astype(wide) for x in (a, b))
    where = pattern.tocoo().coords
    expected, size = (
        np.asarray(x.tocsr().sorted_indices()[where]).ravel() if pattern.nnz else np.zeros(0)
        for x in (a @ b, abs(a) @ abs(b))
    )
    if c.dtype.kind in "iub":
        np.testing.assert_array_equal(c.data, expected)
    else:
        assert (abs(c.data - expected) <= 32 * np.finfo(c.dtype).eps * size).all()


def checked(a, b, **options):
    c = fg.spgemm(a, b, **options)
    assert_product(c, a, b, options.get("mask"))
    return c


def semiring_product(operator, a, b):
    """By the dense reference, on the stored entries alone."""
    present = [pattern_of(x).toarray() > 0 for x in (a, b)]
    return operator.reference(a.toarray(), b.toarray(), present), present[0] @ present[1]
