"""The bound on a plan's workspace, and what happens when memory runs out."""

import re

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.backends import device_for_host_arrays
from flexgemm.interop.mirror import Mirrors
from flexgemm.layouts import Scaled, Triangular
from flexgemm.operators import Ozaki, Split

from .support import assert_same, e4m3, exact, small
from .test_schedules import hopper_if


def cases(normal):
    return {
        "odd": (normal((201, 75), "f2"), normal((75, 263), "f2"), {}),
        "batches": (normal((3, 1, 70, 75), "f2"), normal((2, 75, 67), "f2"), {}),
        "split": (normal((200, 64), "f4"), normal((64, 136), "f4"), {"operator": Split()}),
        "transposed": (normal((160, 144), "i1").T, normal((160, 208), "i1"), {}),
        "triangular": (Triangular(normal((203, 203), "f2")), normal((203, 139), "f2"), {}),
        "scaled": (Scaled(normal((200, 130), e4m3), normal((200, 2), "f4"), (1, 128)), normal((130, 150), e4m3), {}),
        "reduced": (normal((201, 75), "f2"), normal((75, 199), "f2"), {"epilogue": lambda x: (x.sum(0), x.argmax())}),
        "rounds": (normal((130, 128), "f8"), normal((128, 40), "f8"), {"operator": Ozaki(8)}),
    }


@pytest.mark.parametrize("core", [hopper_if("wgmma"), "mma"])
@pytest.mark.parametrize("name", cases(np.zeros))
def test_panels_change_no_bit(core, name, rng):
    a, b, fields = cases(lambda shape, dtype: (4 * rng.standard_normal(shape)).astype(dtype))[name]
    fields["schedule"] = fg.Schedule(core=core, tile=(64, 32, 64), cluster=(1, 1), pack=True, inline=False)
    whole = fg.Gemm(**fields)
    bound = whole.plan(a, b).workspace_bytes
    for _ in range(1 if name == "rounds" else 2):
        plan = (spec := fg.Gemm(workspace=bound - 1, **fields)).plan(a, b)
        assert plan.workspace_bytes < bound and re.search(r"in \d+ panels", plan.explain())
        np.testing.assert_equal(spec(a, b), whole(a, b))
        bound = plan.workspace_bytes


def test_the_default_bound_is_a_quarter_of_the_memory():
    huge = np.broadcast_to(np.float32(1), (2**16, 2**16))
    plan = fg.Gemm().plan(*(fg.layouts.Symmetric(huge),) * 2, arch="sm_90a")
    assert 5 * 2**30 < plan.workspace_bytes <= 20 * 2**30 and plan.operator == Split()


@pytest.mark.parametrize(
    ("dtype", "precision"), [("f2", "highest"), ("f4", "highest"), ("f8", "high"), ("i1", "highest")]
)
def test_with_no_room_nothing_is_packed(dtype, precision):
    x = np.zeros((4095, 4095), dtype)
    assert fg.Gemm(precision=precision).plan(x, x, arch="sm_90a").workspace_bytes > 0
    for schedule in (None, fg.Schedule(swap=False)):
        spec = fg.Gemm(precision=precision, workspace=0, schedule=schedule)
        assert spec.plan(x, x, arch="sm_90a").workspace_bytes == 0


@pytest.mark.parametrize("schedule", [None, fg.Schedule(core="wgmma"), fg.Schedule(pack=True)], ids=str)
def test_with_no_room_k_is_not_shared(schedule):
    x = np.zeros((64, 2**16), "f2")
    plans = (fg.Gemm(workspace=bound, schedule=schedule).plan(x, x.T, arch="H100") for bound in (None, 0))
    assert [(plan.schedule.shares_k, plan.schedule.core) for plan in plans] == [(True, "wgmma"), (False, "wgmma")]


def test_a_bound_that_cannot_be_kept_is_refused(rng):
    a = small(rng, (64, 64))
    with pytest.raises(ValueError, match=r"workspace is 10 bytes, which is too few"):
        fg.matmul(a, a, epilogue=np.sum, workspace=10)
    with pytest.raises(ValueError, match="workspace must be a number of bytes"):
        fg.Gemm(workspace=1e9)


def test_a_failed_allocation_halves_the_workspace(rng, monkeypatch):
    asked, allocator = [], Mirrors.allocator

    def stingy(self, like, shape, dtype):
        def allocate():
            asked.extend(shape if dtype == "u1" else ())
            if dtype == "u1" and shape[0] > most:
                raise MemoryError
            return allocator(self, like, shape, dtype)()

        return allocate

    monkeypatch.setattr(Mirrors, "allocator", stingy)
    a, most = small(rng, (259, 131)), np.inf
    spec = fg.Gemm(schedule=fg.Schedule(core="mma", tile=(32, 32, 32), pack=True), transform_a=np.negative)
    assert_same(spec(a, a.T), -exact(a, a.T))
    most = asked[0] // 3
    assert_same(spec(a, a.T), -exact(a, a.T))
    assert asked[0] == asked[1] >= 2 * asked[2] and asked[-1] <= most and len(asked) <= 4
    most = np.inf
    spec(a, a.T)
    assert asked[-1] == asked[0]
    most = 0
    with pytest.raises(MemoryError):
        spec(a, a.T)


@pytest.mark.gpu
def test_a_product_that_barely_fits_runs():
    torch = pytest.importorskip("torch")
    a, c = torch.randn(2, 4096, 4096, device="cuda")
    expected, out = fg.matmul(a, a), torch.empty_like(c)
    torch.cuda.empty_cache()
    total = device_for_host_arrays().target.memory_bytes
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 40 * 2**20) / total)
    try:
        fg.matmul(a, a, out=out)
        c.zero_()
        fg.gemm(a, a, c, beta=1)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(out, expected)
    torch.testing.assert_close(c, expected, atol=5e-3, rtol=0)
