"""K split among blocks: the parts are added in order, and the epilogue runs once."""

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.layouts import Scaled, Triangular

from .support import assert_same, bf16, checked_product, e4m3, exact, small
from .test_compile import ARCHES, assert_clean
from .test_schedules import hopper_if, operands

CASES = [hopper_if("wgmma", x) for x in ("f2", "i1", "f4", "c8")]
CASES += [("mma", "f2"), ("dmma", "f8"), ("dmma", "c16"), ("scalar", "f4"), ("scalar", "i8")]


@pytest.mark.parametrize(("core", "dtype"), CASES)
@pytest.mark.parametrize("split", [3, 20])
def test_any_number_of_parts(core, dtype, split, rng):
    a, b = operands(rng, 70, 40, 600, dtype, "CF")
    result = fg.matmul(np.stack([a, -a]), b, schedule=fg.Schedule(core=core, split=split))
    assert_same(result, exact(np.stack([a, -a]), b))


@pytest.mark.hopper
@pytest.mark.parametrize(("cluster", "pingpong"), [((2, 1), False), ((1, 2), True)], ids=str)
def test_the_epilogue_runs_once_and_in_place(cluster, pingpong, rng):
    (a, b), c = operands(rng, 136, 200, 520), small(rng, (136, 200))
    expected = exact(a, b) + 2 * c
    schedule = fg.Schedule(core="wgmma", tile=(64, 64, 64), cluster=cluster, pingpong=pingpong, split=4)
    assert_same(fg.gemm(a, b, c, beta=2, schedule=schedule), expected)


@pytest.mark.parametrize("epilogue", [lambda acc: acc.max(1), lambda acc: acc[:, ::2] * acc[:, 1::2]])
def test_with_scales_reductions_and_gates(epilogue, rng):
    a, b = Scaled(small(rng, (40, 640), e4m3), small(rng, (40, 5), "f4"), (1, 128)), small(rng, (640, 48), e4m3, "F")
    spec = fg.Gemm(epilogue=epilogue, schedule=fg.Schedule(split=3))
    assert_same(spec(a, b), spec.reference(a, b))


def test_with_absent_elements_and_a_retry(rng):
    a, b = operands(rng, 200, 24, 200)
    b[150, 3] = np.inf
    spec = fg.Gemm(schedule=fg.Schedule(split=3))
    assert_same(spec(Triangular(a), b), spec.reference(Triangular(a), b))


def test_parts_are_not_rounded_and_panels_change_no_bit(rng):
    a, b = rng.standard_normal((130, 1001)).astype("f2"), rng.standard_normal((1001, 67)).astype("f2")
    schedule = fg.Schedule(core="mma", tile=(32, 32, 32), pack=True, split=5)
    whole = fg.Gemm(out_dtype="f4", schedule=schedule)
    np.testing.assert_allclose(whole(a, b), exact(a, b), atol=1e-3)
    bound = whole.plan(a, b).workspace_bytes - 200_000
    assert_same(fg.matmul(a, b, out_dtype="f4", schedule=schedule, workspace=bound), whole(a, b))


def test_a_semiring_is_not_split(rng):
    with pytest.raises(ValueError, match="K can be split only for the ordinary product"):
        checked_product(*operands(rng, 8, 8, 999), operator=fg.operators.MinPlus(), schedule=fg.Schedule(split=2))


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("dtype", [bf16, "f4", "f8"], ids=str)
def test_only_long_thin_plans_split_and_they_do_not_spill(arch, dtype):
    x = np.zeros((2048, 2**16), dtype)
    assert fg.Gemm().plan(x[:, :2048], x[:, :2048].T, arch=arch).schedule.split == 1
    for n in (128, 512):
        assert_clean(plan := fg.Gemm().plan(x[:n], x[:n].T, arch=arch))
        assert plan.schedule.split > 1 or n == 512


@pytest.mark.gpu
def test_the_order_of_arrival_changes_no_bit(rng):
    torch = pytest.importorskip("torch")
    a = torch.randn(192, 2**16, device="cuda", dtype=torch.bfloat16)
    results = torch.stack([fg.matmul(a, a.T, out_dtype="f4") for _ in range(300)])
    assert (results == results[0]).all()
    torch.testing.assert_close(results[0].double(), a.double() @ a.double().T, atol=0.05, rtol=1e-4)
