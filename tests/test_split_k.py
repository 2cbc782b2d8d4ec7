"""Split-K and stream-K: the parts are added in order, and the epilogue runs once."""

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.backends import device_for_host_arrays
from flexgemm.kernels.streaming import MAX_PARTS, Cuts
from flexgemm.layouts import Scaled, Triangular

from .support import Placed, assert_same, bf16, checked_product, e4m3, exact, small
from .test_compile import ARCHES, assert_clean
from .test_schedules import hopper_if, operands

CASES = [hopper_if("wgmma", x) for x in ("f2", "i1", "f4", "c8")]
CASES += [("mma", "f2"), ("dmma", "f8"), ("dmma", "c16"), ("scalar", "f4"), ("scalar", "i8")]


@pytest.mark.parametrize(("core", "dtype"), CASES)
@pytest.mark.parametrize("split", [3, 20])
@pytest.mark.sampled
def test_any_number_of_parts(core, dtype, split, rng):
    a, b = operands(rng, 70, 40, 600, dtype, "CF")
    result = fg.matmul(np.stack([a, -a]), b, schedule=fg.Schedule(core=core, split=split))
    assert_same(result, exact(np.stack([a, -a]), b))


def filling(waves, tile):
    """Rows for so many waves of tiles."""
    return int(waves * device_for_host_arrays().target.sms) * tile - 8


@pytest.mark.parametrize(
    ("core", "dtype"), [hopper_if("wgmma", "f2"), hopper_if("wgmma", "f4"), ("mma", "f2"), ("dmma", "f8")]
)
@pytest.mark.parametrize("waves", [0.75, 1.25, 2, 2.75])
@pytest.mark.parametrize("stream", [1, 2])
def test_streamed_waves(core, dtype, waves, stream, rng):
    a, b = operands(rng, filling(waves, 64), 24, 712, dtype, "CF")
    schedule = fg.Schedule(core=core, tile=(64, 32, 32), warps=(4, 1), swap=False, stream=stream)
    checked_product(a, b, schedule=schedule)


def test_cuts_cover_every_step_once_in_few_parts(rng):
    for tiles, steps, workers, split, stream in rng.integers((1, 0, 1, 1, 0), (400, 300, 140, 129, 4), (2000, 5)):
        cuts = Cuts.of(tiles, steps, workers, 1 if stream else split, stream)
        assert cuts.tiles <= tiles and cuts.pitch >= steps and cuts.workers * cuts.length >= cuts.tiles * cuts.pitch
        assert cuts.pitch < steps + MAX_PARTS and (not cuts.tiles or cuts.pitch <= MAX_PARTS * cuts.length)
        assert not stream or (cuts.workers <= workers and (tiles - cuts.tiles) % workers == 0)


def test_a_shared_k_takes_one_launch_and_any_workspace(rng, monkeypatch):
    """It is run again and again in one workspace, which at first holds what looks like counts."""
    device, (a, b) = device_for_host_arrays(), operands(rng, 40, 24, 600)
    spec, (left, right) = fg.Gemm(schedule=fg.Schedule(split=3)), (Placed(x).array for x in (a, b))
    plan, outs = spec.plan(left, right), [Placed(np.zeros((40, 24), "f2")) for _ in range(3)]
    assert len(plan.kernels) == 1
    workspace = device.upload(np.full(plan.workspace_bytes // 8, 2, "u8"), 0)
    monkeypatch.setattr(device, "allocate", lambda size, stream: workspace)
    for out in outs:
        spec(left, right, out=out.array)
        assert_same(out.values(), exact(a, b))


@pytest.mark.hopper
@pytest.mark.parametrize(("cluster", "pingpong"), [((2, 1), False), ((1, 2), True)], ids=str)
@pytest.mark.parametrize("sharing", [{"split": 4}, {"stream": 2}], ids=str)
def test_the_epilogue_runs_once_and_in_place(cluster, pingpong, sharing, rng):
    (a, b), c = operands(rng, 136, 200, 520), small(rng, (136, 200))
    expected = exact(a, b) + 2 * c
    schedule = fg.Schedule(core="wgmma", tile=(64, 64, 64), cluster=cluster, pingpong=pingpong, **sharing)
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


@pytest.mark.parametrize("sharing", [{"split": 5}, {"stream": 2}], ids=str)
def test_parts_are_not_rounded_and_panels_change_no_bit(sharing, rng):
    a, b = rng.standard_normal((130, 1001)).astype("f2"), rng.standard_normal((1001, 67)).astype("f2")
    schedule = fg.Schedule(core="mma", tile=(32, 32, 32), pack=True, **sharing)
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
@pytest.mark.hopper
@pytest.mark.parametrize("stream", [1, 2])
def test_a_stage_is_not_released_while_its_loads_wait_behind_a_merge(stream):
    torch = pytest.importorskip("torch")
    a = torch.randint(-3, 4, (4096, 4096), device="cuda").double()
    spec, expected = fg.Gemm(schedule=fg.Schedule(tile=(128, 128, 32), cluster=(1, 1), stream=stream)), a @ a
    assert all(torch.equal(spec(a, a), expected) for _ in range(30))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "depth", "stream"), [(192, 2**16, None), (1400, 2048, 1), (2200, 1024, 2)])
def test_the_order_of_arrival_changes_no_bit(rows, depth, stream):
    torch = pytest.importorskip("torch")
    a, spec = (
        torch.randn(rows, depth, device="cuda").bfloat16(),
        fg.Gemm(out_dtype="f4", schedule=fg.Schedule(stream=stream)),
    )
    assert spec.plan(a, a.T).schedule.shares_k
    results = torch.stack([spec(a, a.T) for _ in range(100)])
    assert (results == results[0]).all()
    torch.testing.assert_close(results[0].double(), a.double() @ a.double().T, atol=0.05, rtol=1e-4)
