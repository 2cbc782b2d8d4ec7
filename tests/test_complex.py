"""Complex products: the types, the layouts, conjugation, and NumPy's functions in an epilogue."""

import itertools

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm.interop.mirror import Mirrors
from flexgemm.lang.dtypes import bc32, c32
from flexgemm.lang.pairs.complex import FUNCTIONS
from flexgemm.layouts import Diagonal, Gather, Interleaved, Planar, Transposed, Triangular
from flexgemm.testing import check

from .support import Placed, assert_same, bf16, checked_product, exact, precise, small
from .test_compile import ARCHES, assert_clean
from .test_schedules import CORES


def planar(z, dtype="f2"):
    return Planar(z.real.astype(dtype), z.imag.astype(dtype))


def interleaved(z, dtype="f2"):
    return Interleaved(np.stack([z.real, z.imag], -1).astype(dtype))


@pytest.mark.parametrize("dtype", [c32, bc32, "c8", "c16"], ids=str)
def test_awkward_shapes(dtype):
    check(lambda draw, m, n, k: {}, dtype)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_planes_are_loaded_directly_on_every_core(core, swap, orders, rng):
    a, b = small(rng, (72, 80), "c8", orders[0]), small(rng, (80, 40), "c8", orders[1])
    spec = fg.Gemm(schedule=fg.Schedule(core=core, swap=swap))
    result = spec(planar(a), planar(b))
    assert result.dtype == np.complex64
    assert_same(result, a @ b)
    assert len(spec.plan(planar(a), planar(b)).kernels) == 1


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (c32, "f2", "c8"),
        (bf16, bc32, "c8"),
        (c32, bc32, "c8"),
        ("f8", "c8", "c16"),
        ("c8", "i4", "c16"),
        ("i1", "c8", "c8"),
    ],
    ids=str,
)
def test_mixed_types_promote(left, right, result, rng):
    a, b = small(rng, (2, 20, 24), left), small(rng, 24, right)
    assert fg.matmul(a, b).dtype == result
    assert_same(fg.matmul(a, b), exact(a, b))


def test_a_real_operand_halves_the_products(rng):
    z, x = small(rng, (32, 32), c32), small(rng, (32, 32))
    real, mixed, both = (
        fg.Gemm().plan(*pair, arch="sm_80").source.count(" mma_m16n8k16_f32_f16_f16") - 1
        for pair in [(x, x), (x, z), (z, z)]
    )
    assert (mixed, both) == (2 * real, 4 * real)


@pytest.mark.parametrize("dtype", [c32, "c8", "c16"], ids=str)
@pytest.mark.parametrize("strides", [(48, 1), (1, 40), (95, 2)])
@pytest.mark.parametrize("inputs", [c32, "c8"], ids=str)
def test_out_with_any_strides(dtype, strides, inputs, rng):
    checked_product(small(rng, (40, 24), inputs), small(rng, (24, 48), inputs), dtype=dtype, strides=strides)


@pytest.mark.parametrize("form", [planar, interleaved])
def test_layouts_in_and_out(form, rng):
    a, b, c = small(rng, (3, 40, 40), "c8")
    for dtype in ("f2", "f4"):
        out = form(c, dtype)
        fg.gemm(form(a), Transposed(form(b)), out, alpha=1 - 2j, beta=np.complex64(1j))
        assert_same(fg.matmul(out, np.eye(40, dtype=dtype)), (1 - 2j) * a @ b.T + 1j * c)


@pytest.mark.parametrize(("strides", "offset"), [((48, 2, 1), 0), ((48, 2, 1), 1), ((49, 2, 1), 0), ((24, 1, 600), 0)])
def test_interleaved_parts_that_are_apart_or_misaligned(strides, offset, rng):
    a, b = small(rng, (2, 24, 24), "c8")
    source, target = (Placed(interleaved(x).parts, strides, offset) for x in (a, b))
    fg.matmul(Interleaved(source.array), Placed(b).array, out=Interleaved(target.array))
    assert_same(target.values(), interleaved(a @ b).parts)


def test_conjugation(rng):
    a, b = small(rng, (2, 24, 24), "c16")
    assert_same(fg.matmul(a.T, b, transform_a=np.conj), a.conj().T @ b)
    assert_same(fg.matmul(planar(a), planar(b), transform_b=lambda x: x.conj(), epilogue=np.conj), a.conj() @ b)


def test_a_device_array_with_a_lazy_conjugate(rng, monkeypatch):
    a, b = (Placed(x) for x in small(rng, (2, 23, 23), "c8"))
    monkeypatch.setattr(Mirrors, "is_conjugated", lambda self, x: x is b.array)
    result = fg.matmul(a.array, Transposed(b.array), b.array, epilogue=np.add)
    assert_same(result, a.values() @ b.values().conj().T + b.values().conj())


def test_scalars_are_run_time_values(rng):
    a = small(rng, (16, 16), "f4")
    spec = fg.Gemm(epilogue=lambda acc, turn: acc * turn)
    for turn in (1j, 2 - 1j):
        assert spec(a, a, turn).dtype == np.complex64
        assert_same(spec(a, a, turn), a @ a * turn)
    assert spec.plan(a, a, 1j).source == spec.plan(a, a, 3j).source


SPECIAL = [0, 1, -1, 1j, -4 + 0j, complex(-4, -0.0), 1e-20 - 3e-20j, 1e25 + 1e25j, 30 - 1j, complex(np.nan, 1), np.inf]


@pytest.mark.parametrize("name", [*FUNCTIONS, "conjugate", "square", "reciprocal", "angle", "logical_and"])
@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_functions_follow_numpy(name, dtype, rng):
    function = getattr(np, name)
    ordinary = rng.standard_normal((2, 40)) + 1j * rng.standard_normal((2, 40))
    x, y = np.concatenate([ordinary, [SPECIAL, np.roll(SPECIAL, 1)]], 1).astype(dtype)
    operands = (x, y)[: getattr(function, "nin", 1)]
    one = np.ones((1, 1), dtype)
    with np.errstate(all="ignore"):
        expected = function(*operands)
    result = fg.matmul(one, one, *operands, epilogue=lambda acc, *operands: function(*operands))
    assert result.dtype == expected.dtype
    finite = (
        np.isfinite(expected) & np.all([abs(x) < 1e10 for x in operands], 0)
        if name != "divide"
        else np.isfinite(expected) & np.isfinite(y)
    )
    np.testing.assert_allclose(result[finite], expected[finite], rtol=64 * np.finfo(dtype).eps, atol=1e-37)
    assert not np.isfinite(result[~np.isfinite(expected)]).any()


@pytest.mark.parametrize("function", [np.sqrt, np.log, np.exp])
def test_functions_at_the_ends_of_the_range(function):
    z = np.complex64([89 + 0.8j] if function is np.exp else [3e38 + 3e38j, 1e-45, -1e-42 - 3e-43j])
    result = fg.matmul(np.ones((1, 1), "c8"), z[None], epilogue=function)
    np.testing.assert_allclose(result[0], function(precise(z)), rtol=1e-5)


def test_narrow_parts_and_chosen_sums_have_their_types(rng):
    x = small(rng, (8, 8), "i1")
    assert fg.matmul(Planar(x, x), x.astype("f2")).dtype == np.complex64
    assert fg.matmul(x, x + 1j, epilogue=lambda acc: acc.sum(1, np.complex64)).dtype == np.complex64
    assert fg.matmul(x, x, epilogue=lambda acc: acc.sum(1, np.complex128)).dtype == np.complex128


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, z: (abs(acc) ** 2).sum(1),
        lambda acc, z: (acc.real, acc.imag * z, acc.sum(0), acc.mean()),
        lambda acc, z: np.where(acc.real > 0, acc, z)[..., ::2] * acc[..., 1::2].conj(),
        lambda acc, z: acc / (1 + abs(acc).max(1, keepdims=True)),
    ],
)
def test_epilogues(epilogue):
    check(lambda draw, m, n, k: {"epilogue": epilogue, "operands": (draw(n),)}, c32, multiple=2)


def test_block_transforms_and_structure(rng):
    a, b = small(rng, (2, 32, 32), "c8")
    rows, spec = rng.integers(-2, 34, 20), fg.Gemm(transform_b=fg.transforms.Hadamard(4))
    for left, right in itertools.product(
        [Triangular(planar(a)), Diagonal(a[0]), Gather(interleaved(a), rows)], [b, b.real]
    ):
        assert_same(spec(left, right), spec.reference(left, right))
    b[20, 3] = np.inf
    result = fg.matmul(Triangular(a), b)
    assert_same(result[:20], np.tril(a)[:20, :20] @ b[:20])
    assert_same(result[:, 4:], np.tril(a) @ b[:, 4:])
    assert not np.isfinite(result[20:, 3]).any()


def test_any_product_operator_multiplies_complex_numbers(rng):
    @attrs.frozen
    class Rounded(fg.operators.Product):
        def planes(self, x, types):
            return {"value": x.astype(bf16)}

    a, b = small(rng, (2, 32, 32), "c8")
    spec = fg.Gemm(operator=Rounded())
    assert_same(spec(a, b), a @ b)
    assert spec.plan(a, b).schedule.core != "scalar"


def test_out_may_overlap_an_input(rng):
    a = small(rng, (70, 70), "c16")
    placed = Placed(a)
    fg.matmul(placed.array, placed.array, out=placed.array)
    assert_same(placed.values(), a @ a)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"out": np.zeros((4, 4), "f4")}, "out has type float32, which cannot hold a complex64 result$"),
        ({"out_dtype": "f4"}, "out_dtype is float32, but the result is complex"),
        ({"epilogue": lambda acc: acc.astype("f4")}, "would lose a part"),
        ({"epilogue": fg.epilogues.ReLU()}, "maximum cannot be traced for complex numbers"),
        ({"epilogue": np.max}, "complex numbers have only sums and means"),
        ({"operator": fg.operators.MinPlus()}, "MinPlus cannot multiply complex64 numbers"),
        (
            {"out": Planar(np.zeros((4, 4), "f4"), np.zeros((4, 4), "f8"))},
            "parts of out must be arrays of one float type",
        ),
    ],
)
def test_a_part_is_never_lost_silently(fields, message):
    z = np.ones((4, 4), "c8")
    with pytest.raises(TypeError, match=message):
        fg.matmul(z, z, **fields)


def test_layouts_check_their_parts():
    x = np.ones((4, 4), "f2")
    with pytest.raises(ValueError, match="Planar must have one shape"):
        fg.matmul(Planar(x, x[1:]), x)
    with pytest.raises(ValueError, match="last axis of 2"):
        fg.matmul(Interleaved(x), x)
    with pytest.raises(TypeError, match="must be real, not complex64"):
        fg.matmul(Planar(x, x.astype("c8")), x)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("dtype", [c32, "c8", "c16"], ids=str)
@pytest.mark.parametrize("size", [2047, 4096])
@pytest.mark.sampled
def test_default_plans_do_not_spill(arch, dtype, size):
    z = np.zeros((size, size), dtype)
    assert_clean(fg.Gemm().plan(z, z, arch=arch))
    assert_clean(fg.Gemm(epilogue=fg.epilogues.Linear(1j, 2j)).plan(z, z.T, z, arch=arch))


def test_error_of_ordinary_data(rng):
    a, b = (rng.standard_normal((2, 64, 200)) + 1j * rng.standard_normal((2, 64, 200))).astype("c8")
    error = abs(fg.matmul(a, b.T) - exact(a, b.T)) / (abs(precise(a)) @ abs(b.T))
    assert error.max() < 4 * 2**-24
