"""Each precision's method, and its error against exact or wider arithmetic."""

import numpy as np
import pytest

import flexgemm as fg
from asv_bench.accuracy import DATA, MODES, SIZES, errors
from flexgemm.layouts import Dual, Triangular
from flexgemm.operators import Ozaki, Product, Promoted, ScaledSplit, Split
from flexgemm.testing import check

from .support import assert_same, e4m3, exact, small
from .test_compile import ARCHES, assert_clean
from .test_schedules import ORDERS, hopper_if, operands
from .test_wide import spread

CORES = [hopper_if("wgmma"), "mma"]
HIGH = [("f4", ScaledSplit()), ("f8", Ozaki())]


def planned(dtype, m, n, k, arch="sm_90a", **fields):
    return fg.Gemm(**fields).plan(np.zeros((m, k), dtype), np.zeros((k, n), dtype), arch=arch)


@pytest.mark.parametrize(
    ("dtype", "sizes", "precision", "operator", "core"),
    [
        ("f4", (4096,) * 3, "highest", Split(), "wgmma"),
        ("f4", (256, 256, 2**16), "highest", Split(compensated=True), "wgmma"),
        ("f4", (256,) * 3, "highest", Promoted(compensated=True), "scalar"),
        ("f4", (4096, 4096, 16), "highest", Product(), "scalar"),
        ("f4", (4096,) * 3, "high", ScaledSplit(), "wgmma"),
        ("f4", (1024,) * 3, "high", Split(), "wgmma"),
        ("f4", (4096,) * 3, "tf32", Product(), "wgmma"),
        ("f4", (4096,) * 3, "native", Product(), "scalar"),
        ("f8", (4096,) * 3, "highest", Product(), "dmma"),
        ("f8", (512, 512, 4096), "highest", Promoted(length=256), "dmma"),
        ("f8", (64, 64, 4096), "highest", Promoted(), "dmma"),
        ("f8", (4096,) * 3, "high", Ozaki(), "wgmma"),
        ("f8", (1024,) * 3, "high", Product(), "dmma"),
        ("f8", (8192, 8192, 256), "high", Product(), "dmma"),
        ("c16", (4096,) * 3, "high", None, "dmma"),
        (e4m3, (4096,) * 3, "highest", Promoted(), "wgmma"),
        (e4m3, (4096,) * 3, "native", Product(), "wgmma"),
        ("i1", (4096,) * 3, "highest", Product(), "wgmma"),
    ],
    ids=str,
)
def test_the_method_depends_on_type_size_and_precision(dtype, sizes, precision, operator, core):
    plan = planned(dtype, *sizes, precision=precision)
    assert plan.schedule.core == core and operator in (None, plan.operator)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize(
    ("dtype", "precision"),
    [("f4", "high"), ("f4", "tf32"), ("f4", "native"), ("f8", "high"), (e4m3, "native")],
    ids=str,
)
@pytest.mark.sampled
def test_default_plans_do_not_spill(dtype, precision, arch):
    assert_clean(planned(dtype, 4096, 4096, 4096, arch, precision=precision))


@pytest.mark.parametrize("sizes", [(16, 64, 2**12), (128, 128, 2**20), (4096,) * 3], ids=str)
def test_fp8_sums_leave_the_tensor_cores_every_128_terms(sizes):
    assert planned(e4m3, *sizes).schedule.tile[2] <= 128


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("inline", [False, True])
def test_tf32_rounds_to_nearest_by_every_route(core, orders, inline, rng):
    a, b = operands(rng, 72, 40, 100, "f4", orders)
    spec = fg.Gemm(precision="tf32", schedule=fg.Schedule(core=core, inline=inline, swap=False))
    assert_same(spec(a * (1 - 2**-13), b * (1 - 2**-13)), exact(a, b))
    assert "tf32" in spec.plan(a, b).source


@pytest.mark.parametrize(("dtype", "k"), [("f4", 2**13), ("f8", 2**12)])
def test_long_sums_of_few_results_stay_accurate(dtype, k, rng):
    a, b = (rng.random(shape).astype(dtype) for shape in ((4, k), (k, 4)))
    wanted = a.astype(np.longdouble) @ b
    careful, plain = (
        abs(fg.matmul(a, b, precision=x, schedule=fg.Schedule(split=1)) / wanted - 1).max()
        for x in ("highest", "native")
    )
    assert careful <= 2 * np.finfo(dtype).eps < plain
    a[0, 5], a[1, 5] = np.inf, np.nan
    assert_same(fg.matmul(a, b)[:2], [[np.inf] * 4, [np.nan] * 4])


@pytest.mark.parametrize(
    ("dtype", "operator"), [*HIGH, ("c8", ScaledSplit()), ("f4", Promoted(compensated=True))], ids=str
)
@pytest.mark.sampled
def test_awkward_shapes(dtype, operator):
    check(operator, dtype)


@pytest.mark.parametrize(("dtype", "operator"), HIGH, ids=str)
@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_high_is_accurate_and_invariant_to_each_rows_scale(dtype, operator, core, orders, rng):
    a, b = (
        np.asarray(spread(rng, shape, dtype, 2), order=x)
        for shape, x in zip(((40, 300), (300, 24)), orders, strict=True)
    )
    spec = fg.Gemm(precision="high", schedule=fg.Schedule(core=core))
    result, largest = spec(a, b), abs(a).max(1, keepdims=True) * abs(b).max(0)
    assert spec.plan(a, b).operator == operator
    assert (abs(result - a.astype(np.longdouble) @ b) / largest).max() < 4 * np.finfo(dtype).eps
    reach = np.finfo(dtype).maxexp // 3
    rows, columns = rng.integers(reach, 2 * reach, (40, 1)), rng.integers(-2 * reach, -reach, 24)
    assert_same(spec(np.ldexp(a, rows), np.ldexp(b, columns)), np.ldexp(result, rows + columns))


@pytest.mark.parametrize(("dtype", "operator"), HIGH, ids=str)
@pytest.mark.parametrize("special", ["inf", "-inf", "nan", "max", "smallest_subnormal", "0"])
def test_high_at_the_ends_of_the_range(dtype, operator, special, rng):
    a, b = small(rng, (2, 20, 20), dtype)
    a[3], b[4] = 0, np.clip(b[4], -1, 1)
    a[3, 4] = getattr(np.finfo(dtype), special, None) or float(special)
    with np.errstate(all="ignore"):
        for left, right in [(a, b), (b.T, a.T)]:
            np.testing.assert_allclose(fg.matmul(left, right, operator=operator), exact(left, right), rtol=2**-21)


@pytest.mark.parametrize("value", [1, -1, 1.3371, 1.999999])
def test_ozaki_has_room_for_the_largest_sums(value):
    a = np.full((4, 1000), value, float)
    np.testing.assert_allclose(fg.matmul(a, abs(a.T), operator=Ozaki()), 1000 * value * abs(value), rtol=2**-49)


def test_each_modulus_adds_accuracy(rng):
    a, b = rng.standard_normal((2, 24, 24))
    gaps = [abs(fg.matmul(a, b, operator=Ozaki(count)) - a @ b).max() for count in (4, 8, 12)]
    assert gaps[0] < 1e-2 and gaps[0] > 1e4 * gaps[1] > 1e8 * gaps[2]


@pytest.mark.parametrize(("dtype", "operator"), HIGH, ids=str)
@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, c: np.maximum(acc + c, 0),
        lambda acc, c: acc[..., 0::2] * acc[..., 1::2],
        lambda acc, c: (acc - acc.max(-1, keepdims=True), (acc + c).argmin(-2)),
    ],
)
def test_high_takes_every_epilogue(dtype, operator, epilogue, rng):
    a, b, c = (small(rng, shape, dtype) for shape in ((2, 36, 50), (50, 40), (36, 40)))
    spec = fg.Gemm(operator=operator, epilogue=epilogue)
    for poison in (1, np.inf):
        a[1, 2, 3] = poison
        with np.errstate(invalid="ignore"):
            np.testing.assert_equal(spec(a, b, c), spec.reference(a, b, c))


@pytest.mark.parametrize(("dtype", "operator"), HIGH, ids=str)
def test_high_takes_structure_transforms_and_c_in_place(dtype, operator, rng):
    a, c = small(rng, (2, 40, 40), dtype)
    assert_same(fg.matmul(Triangular(a), c, operator=operator, transform_b=np.abs), np.tril(a) @ abs(c))
    expected = a @ a + c
    assert_same(fg.gemm(a, a, c, beta=1, operator=operator), expected)


def test_what_a_method_cannot_take_is_refused_or_avoided():
    with pytest.raises(ValueError, match="K of at most 65,535"):
        planned("f8", 8, 8, 2**16, operator=Ozaki())
    with pytest.raises(TypeError, match="only real numbers"):
        planned("c16", 8, 8, 8, operator=Ozaki())
    with pytest.raises(TypeError, match="Promoted is for floats"):
        planned("i4", 8, 8, 8, operator=Promoted())
    with pytest.raises(ValueError, match="'highest', 'high', 'tf32', 'native'"):
        fg.Gemm(precision="medium")
    x = np.zeros((2048, 2048), "f4")
    assert fg.Gemm(precision="high").plan(Dual(x, x), x, arch="sm_90a").operator.operator == Split()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_norms_and_powers_of_two_can_be_traced(dtype, rng):
    info, powers = np.finfo(dtype), rng.integers(-9999, 9999, 300) // rng.integers(1, 99, 300)
    x = np.ldexp(small(rng, (300, 300), dtype), rng.integers(info.minexp - 9, info.maxexp - 9, 300))
    x[:2, :2] = [[np.inf, np.nan], [np.nan, 1]]
    one = np.ones((300, 1), dtype)
    with np.errstate(all="ignore"):
        spec = fg.Gemm(epilogue=lambda acc, x, n: (np.hypot.reduce(x), np.hypot.reduce(acc * x, 1), np.ldexp(x, n)))
        wanted = *(np.hypot.reduce(x.astype(np.longdouble), axis) for axis in (0, 1)), np.ldexp(x, powers)
    for result, expected in zip(spec(one, one.T, x, powers), wanted, strict=True):
        np.testing.assert_allclose(result, expected, 8 * info.eps, info.smallest_subnormal)
    with pytest.raises(TypeError, match="integer powers"):
        fg.matmul(one, one.T, 2.5, epilogue=np.ldexp)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES, ids=lambda mode: f"{mode.dtype}-{mode.precision}")
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_errors_are_within_their_bounds_on_the_hardware(mode, sizes):
    torch = pytest.importorskip("torch")
    found = {data: errors(mode, data, *sizes) for data in DATA}
    torch.cuda.empty_cache()
    assert all(x.ours <= mode.bound(x) for x in found.values()), found


@pytest.mark.parametrize("schedule", [{"tile": (32, 32, 16), "loop": "multistage"}, {"split": 2}, {"core": "scalar"}])
def test_float64_is_summed_in_runs(schedule):
    a, b = np.ones((1, 700)), np.ones((700, 1))
    a[0, 0] = 2.0**53  # the ones of its own run may be lost
    found = fg.matmul(a, b, operator=Promoted(length=128), schedule=fg.Schedule(**{"split": 1} | schedule))
    assert 700 - 128 <= found.item() - 2**53 <= 700


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(368, 368, 1100), (512, 512, 4096), (1000, 1000, 2000)], ids=str)
def test_runs_of_float64_are_as_accurate_as_the_vendor(sizes):
    (mode,) = (x for x in MODES if (x.dtype, x.precision) == ("f64", "highest"))
    found = {data: errors(mode, data, *sizes) for data in DATA}
    assert all(x.ours <= mode.bound(x) for x in found.values()), found
