"""float32 and float64 on the tensor cores: `Split`, and the dmma core."""

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.layouts import Padded, Swizzled, Triangular
from flexgemm.operators import Semiring, Split
from flexgemm.testing import check

from .support import assert_same, checked_product, exact, precise, small
from .test_compile import ARCHES, assert_clean
from .test_schedules import ORDERS, hopper_if, operands

CORES = [hopper_if("wgmma"), "mma"]


def spread(rng, shape, dtype, width):
    """Normal data, times exp(width * normal)."""
    real, imag = rng.standard_normal((2, *shape)) * np.exp(width * rng.standard_normal(shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_awkward_shapes(dtype):
    check(Split(), dtype)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
@pytest.mark.parametrize("width", [0, 8])
@pytest.mark.sampled
def test_pieces_are_as_accurate_as_multiply_add(core, dtype, width, rng):
    a, b = spread(rng, (48, 1000), dtype, width), spread(rng, (1000, 40), dtype, width)
    spec = fg.Gemm(operator=Split(), schedule=fg.Schedule(core=core))
    split, plain = (
        (abs(x - exact(a, b)) / (abs(precise(a)) @ abs(b))).max()
        for x in (spec(a, b), fg.matmul(a, b, precision="native", schedule=fg.Schedule(split=1)))
    )
    assert split <= max(plain, 4 * 2**-24)
    assert_same(spec(b, np.eye(40, dtype="f4")), b)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 3.4e38, 1.2345678e-35, 1e-45])
def test_what_pieces_cannot_hold_gets_the_plain_answer(special, rng):
    a, b = small(rng, (2, 20, 20), "f4")
    a[3], b[4] = 0, np.clip(b[4], -1, 1)
    a[3, 4] = special
    spec = fg.Gemm(operator=Split(), epilogue=lambda acc: (acc, abs(acc).max() + 0, acc.max(1)))
    with np.errstate(invalid="ignore"):
        for left, dense in [(a, a), (Triangular(a, lower=False), np.triu(a))]:
            values, _, largest = spec(left, b)
            assert_same(values, exact(dense, b))
            assert_same(largest, exact(dense, b).max(1))


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_only_such_elements_cause_a_retry(core, dtype, rng):
    class Marked(Split):
        retry = Semiring(np.add, lambda x, y: np.zeros_like(x + y), 0)

    a, b = spread(rng, (2, 45, 45), dtype, 8)
    a[0] = 0
    spec = fg.Gemm(operator=Marked(), schedule=fg.Schedule(core=core))
    assert spec(a, b)[1:].all()
    a[44, 44] = 1e-35
    assert not spec(a, b).any()


@pytest.mark.parametrize("taken", [False, True])
def test_a_shortcut_and_its_operator_keep_their_retries(taken, rng):
    class Either(Split):
        def shortcut(self, a, b, capability):
            return np.any(a > 0) == taken, Split()

    a, b = small(rng, (2, 12, 12), "f4")
    a[0] = 0
    a[0, 0] = 2.0**-120
    assert_same(fg.matmul(a, b, operator=Either()), exact(a, b))


def test_a_retry_sees_the_old_c(rng):
    a, c = small(rng, (2, 20, 20), "f4")
    a[0, 0] = 1e-40
    expected = exact(a, a) + c
    assert_same(fg.gemm(a, a, c, beta=1, operator=Split()), expected)


def test_complex_products_default_to_the_tensor_cores():
    def core(dtype, n, arch="sm_90a", **fields):
        z = np.zeros((n, n), dtype)
        return fg.Gemm(**fields).plan(z, z, arch=arch).schedule.core

    assert [core("c8", 1024), core("c8", 1024, "sm_80"), core("c16", 1024)] == ["wgmma", "mma", "dmma"]
    assert {core("c8", 128), core("c8", 1024, "sm_89"), core("c8", 1024, precision="native")} == {"scalar"}
    with pytest.raises(TypeError, match="float32 holds exactly, not float64"):
        core("f8", 8, operator=Split())


@pytest.mark.parametrize("loop", ["multistage", pytest.param("specialised", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("swap", [False, True])
def test_float64_in_every_transpose(loop, orders, swap, rng):
    a, b = operands(rng, 70, 42, 54, "f8", orders)
    plan = checked_product(a * (1 + 2**-40), b, schedule=fg.Schedule(core="dmma", loop=loop, swap=swap))
    assert len(plan.kernels) == 1 and "f64.f64.f64.f64" in plan.source


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("fields", [{"inline": True}, {"shared": Padded()}, {"shared": Swizzled(32)}], ids=str)
def test_float64_by_other_routes(order, fields, rng):
    a, b = operands(rng, 72, 40, 52, "f8", order * 2)
    schedule = fg.Schedule(core="dmma", tile=(64, 64, 32), warps=(2, 2), swap=False, **fields)
    checked_product(a, b, transform_a=lambda x: x + fg.indices(x)[0], schedule=schedule)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("size", [1500, 4096])
@pytest.mark.sampled
def test_default_plans_do_not_spill(arch, size):
    x = np.zeros((size, size), "f4")
    assert_clean(fg.Gemm(operator=Split()).plan(x, x, arch=arch))
    assert_clean(fg.Gemm().plan(precise(x), precise(x).T, arch=arch))


@pytest.mark.parametrize("loop", ["multistage", pytest.param("specialised", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(("dtype", "n", "k"), [("c8", 42, 54), ("c8", 42, 150), ("c16", 41, 53), ("c16", 41, 151)])
def test_complex_numbers_are_loaded_as_they_lie(loop, orders, swap, dtype, n, k, rng):
    a, b = operands(rng, 70, n, k, dtype, orders)
    plan = checked_product(a * (1 + 2**-40 * (dtype == "c16")), b, schedule=fg.Schedule(loop=loop, swap=swap))
    assert len(plan.kernels) == 1 and plan.problem.a.dtypes == (dtype,)
    assert isinstance(plan.operator.operator, fg.operators.Promoted) == (k > 64)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("precision", ["highest", "high", "tf32", "native"])
def test_every_precision_keeps_both_parts(dtype, precision, rng):
    checked_product(*operands(rng, 30, 41, 77, dtype), precision=precision)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_long_complex_sums_stay_accurate(dtype, rng):
    a, b = ((rng.random(shape) + 1j * rng.random(shape)).astype(dtype) for shape in ((4, 2**12), (2**12, 4)))
    wanted, whole = a.astype(np.clongdouble) @ b, fg.Schedule(split=1)
    careful, plain = (
        abs(fg.matmul(a, b, precision=x, schedule=whole) / wanted - 1).max() for x in ("highest", "native")
    )
    assert careful <= 3 * np.finfo(dtype).eps < plain


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_complex_numbers_with_gated_columns(pack, dtype, rng):
    a, b = operands(rng, 30, 40, 70, dtype)
    plan = checked_product(a, b, epilogue=lambda acc: acc[:, ::2] * acc[:, 1::2], schedule=fg.Schedule(pack=pack))
    assert plan.resources.registers  # it also compiles
