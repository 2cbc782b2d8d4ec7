"""The cases for products in the tests of the installed `scipy.sparse`."""

import numpy as np
import pytest
import scipy.sparse as sp

import flexgemm as fg

from .upstream import adopted, imported, slow, through

base, common1d, arithmetic1d, coo, array_api, tools = (
    imported(f"scipy.sparse.tests.test_{name}")
    for name in ("base", "common1d", "arithmetic1d", "coo", "array_api", "sparsetools")
)
FORMATS = "bsr", "coo", "csc", "csr", "dia", "dok", "lil"


def dense(x):
    return x.astype(x.dtype.newbyteorder("=")).toarray() if sp.issparse(x) else np.asarray(x)


def product(a, b):
    """With the `out_dtype` that docs/differences.md gives for 8-bit operands."""
    left, right = dense(a), dense(b)
    options = {"out_dtype": np.result_type(left, right)} if left.itemsize == right.itemsize == 1 else {}
    result = through(fg.spgemm if sp.issparse(a) and sp.issparse(b) else fg.matmul, a, b, **options)
    np.testing.assert_allclose(dense(result), left @ right)  # many cases hold one product against another
    return result


def star(own, operator):
    """For a `spmatrix`, `*` is the product, unless by a scalar."""
    return lambda self, other: (own if np.ndim(other) == 0 else operator)(self, other)


@pytest.fixture(autouse=True)
def products(monkeypatch):
    types = [x for x in getattr(base, "supported_dtypes", ()) if x not in (np.longdouble, np.clongdouble)]
    monkeypatch.setattr(base, "supported_dtypes", types, raising=False)  # one case loops over all their pairs
    for name in FORMATS:
        array, matrix = getattr(sp, f"{name}_array"), getattr(sp, f"{name}_matrix")
        for side, operator in {"": product, "r": lambda b, a: product(a, b)}.items():
            monkeypatch.setattr(array, f"__{side}matmul__", operator)
            monkeypatch.setattr(matrix, f"__{side}matmul__", operator)
            monkeypatch.setattr(matrix, f"__{side}mul__", star(getattr(matrix, f"__{side}mul__"), operator))


COMMON = """empty_arithmetic rmatvec small_multiplication matmul matvec matmat_sparse matmat_dense
size_zero_matrix_arithmetic inplace_dense inplace_success"""
SAMPLE = dict.fromkeys(set(COMMON.split()) - {"rmatvec"}, slow)
OWN = {"BSR": "bsr_matvec bsr_matvecs", "DOK": "mult", "LIL": "dot"}

for name in (*map(str.upper, FORMATS), *(f"{x}NonCanonical" for x in ("BSR", "COO", "CSC", "CSR"))):
    names = f"{COMMON} {OWN.get(name[:3], '')}"
    differing = {"matmul_dia": ("Sparse results", AssertionError)} if name == "DIA" else {}
    globals()[f"Test{name}"] = adopted(base, f"Test{name}", names, differing, {} if name == "CSR" else SAMPLE)
    differing |= dict.fromkeys(("matvec", "matmat_dense"), ("Subclasses", AssertionError))
    cases = adopted(base, f"Test{name}Matrix", f"{names} pow", differing)
    globals()[f"Test{name}Matrix"] = cases if name == "CSCNonCanonical" else slow(cases)

TestPairsOfTypes = slow(adopted(base, "TestCSR", "mu"))

dat1d = getattr(common1d, "dat1d", None)  # a fixture
TestCommon1D = adopted(common1d, "TestCommon1D", "matmul_basic matvec rmatvec")
TestArithmetic1D = adopted(arithmetic1d, "TestArithmetic1D", "empty_arithmetic matmul size_zero_matrix_arithmetic")
TestCOOFunctions = adopted(
    coo,
    None,
    """1d_matmul_vector 1d_matmul_multivector 2d_matmul_multivector nd_matmul_vector nd_matmul
    nd_matmul_sparse_with_inconsistent_arrays dot_1d_1d dot_nd tensordot""",
    marks={"dot_nd": slow, "tensordot": slow},
)
TestArrayFunctions = adopted(array_api, None, "matmul as_linearoperator")
TestToolFunctions = adopted(tools, None, "endianness")
