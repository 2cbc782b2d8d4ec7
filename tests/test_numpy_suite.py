"""The cases for `matmul` and `einsum` in the installed NumPy's own tests."""

import numpy as np
import pytest

import flexgemm as fg

from .upstream import Overlay, adopted, imported, slow, through

multiarray, einsums = (imported(f"numpy._core.tests.test_{name}") for name in ("multiarray", "einsum"))


def matmul(a, b, out=None, **options):
    return through(fg.matmul, a, b, out=out, **options)


def einsum(*given, dtype=None, **options):
    """With the casts that docs/differences.md gives for `dtype` and `casting`, and for 8-bit results."""
    given = list(given or [""])  # with no argument the error is Python's, and would end a long case at its first line
    casting = options.pop("casting") if options.get("casting") == "unsafe" else "safe"
    places = range(1, len(given)) if isinstance(given[0], str) else range(0, len(given) - 1, 2)
    if dtype is not None:
        for at in places:
            given[at] = np.asarray(given[at]).astype(dtype, casting=casting)
    types = {getattr(given[at], "dtype", None) for at in places}
    if casting == "unsafe" and "out" in options:
        options["out_dtype"] = options["out"].dtype
    elif types <= {np.dtype("i1")} or types <= {np.dtype("u1")}:
        options["out_dtype"] = next(iter(types), None)
    result = through(fg.einsum, *given, **options)
    if options.get("out") is None and result.dtype in (np.int64, np.float64):  # many cases hold einsum against itself
        np.testing.assert_allclose(result, np.einsum(*given), rtol=1e-10, strict=True)
    return result


class InPlace(np.ndarray):
    def __imatmul__(self, other):
        return matmul(self, other, self)


@pytest.fixture(autouse=True)
def products(monkeypatch, request):
    names = {"matmul": matmul, "einsum": einsum}
    if request.cls is TestInPlace:
        names["arange"] = lambda *args: np.arange(*args).view(InPlace)
    for module in (multiarray, einsums):
        monkeypatch.setattr(module, "np", Overlay(np, **names))
    if "einsum_fn" in request.fixturenames:
        if request.node.callspec.params["einsum_fn"] is not np.einsum:
            pytest.skip("it is for einsum_path")
        request.node.funcargs["einsum_fn"] = einsum


# These cases loop over `types`, of which the first must be bool. One at a time, no type's difference hides the next.
for code in "bhilqBHILQefdgFDGO":
    cases = adopted(
        multiarray,
        "TestMatmul",
        """exceptions shapes result_types scalar_output vector_vector_values vector_matrix_values matrix_vector_values
        matrix_matrix_values""",
        {"result_types": ("Result types", AssertionError)} if code in "bBqQ" else {},
        types=f"?{code}",
        matmul=staticmethod(matmul),
    )
    globals()[f"TestMatmul_{code}"] = cases if code in "bleFO" else slow(cases)

TestMatmul = adopted(
    multiarray,
    "TestMatmul",
    """out_arg empty_out out_contiguous dot_equivalent dot_equivalent_matrix_matrix_blastypes matmul_bool matmul_object
    matmul_object_type_scalar matmul_empty""",
    marks={"dot_equivalent_matrix_matrix_blastypes": slow},
    matmul=staticmethod(matmul),
)
TestInPlace = adopted(
    multiarray, "TestMatmulInplace", "basic shapes", marks={"basic": pytest.mark.sampled, "shapes": slow}
)
TestMatmulFunctions = adopted(multiarray, None, "matmul_axes")

TestEinsum = adopted(
    einsums,
    "TestEinsum",
    """einsum_errors einsum_specific_errors einsum_object_errors einsum_misc object_loop subscript_range
    einsum_broadcast einsum_fixedstridebug einsum_fixed_collapsingbug einsum_failed_on_p9_and_s390x
    einsum_all_contig_non_contig_output different_paths small_boolean_arrays out_is_res hadamard_like_products
    index_transformations complex collapse expand edge_cases inner_product random_cases combined_views_mapping
    broadcasting_dot_cases output_order singleton_broadcasting""",
    {"einsum_views": ("Views", AssertionError), "einsum_0d_out": ("Keywords", TypeError)},
    {"einsum_broadcast": pytest.mark.gpu, "einsum_misc": slow, "complex": slow, "different_paths": pytest.mark.sampled},
)
SUMS = [
    f"einsum_sums_{name}"
    for name in (
        *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
        *("float16", "float32", "float64", "longdouble", "cfloat64", "cfloat128", "clongdouble", "object"),
    )
]
TestEinsumSums = slow(adopted(einsums, "TestEinsum", " ".join(SUMS)))
TestEinsumPath = adopted(
    einsums,
    "TestEinsumPath",
    "path_type_input path_type_input_internal_trace spaces",
    {"path_type_input_invalid": ("Keywords", pytest.fail.Exception)},
)
TestEinsumFunctions = adopted(
    einsums,
    None,
    "overlap",
    {"einsum_chunking_precision": ("Rounding", AssertionError)},
    {"einsum_chunking_precision": pytest.mark.gpu},
)
