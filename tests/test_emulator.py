"""Faults planted in the real main loops, and in small kernels. The emulator must report each, with its line."""

import numpy as np
import pytest

import flexgemm as fg
from flexgemm import lang
from flexgemm.backends import emulator
from flexgemm.backends.emulator import EMULATOR, DeadlockError, Emulator, KernelError, MemoryFault, RaceError
from flexgemm.calling import dispatch, prepared
from flexgemm.kernels import multistage, ring, routes_out, specialised
from flexgemm.lang import dtypes, kernel, when
from flexgemm.lang.isa import copies, memory, wgmma
from flexgemm.operators.cores.wgmma import WgmmaCore
from flexgemm.planning import lowering

from .support import assert_same, exact, run, small

SPECIALISED = fg.Schedule(core="wgmma", tile=(128, 192, 64), warps=(8, 1), stages=2, cluster=(2, 1), swap=False)
MULTISTAGE = fg.Schedule(core="mma", tile=(64, 64, 32), warps=(2, 2), stages=3)


def forget_kernels():
    dispatch._calls.clear()
    for cached in (lowering.lower, prepared._loaded, kernel.trace):
        cached.cache_clear()


@pytest.fixture
def product(monkeypatch, rng):
    """Runs a product on the emulator, traced afresh so that it has whatever the test has planted."""
    monkeypatch.setenv("FLEXGEMM_DEVICE", "emulator")
    a, b = small(rng, (200, 320)), small(rng, (320, 184))
    forget_kernels()
    yield lambda schedule: assert_same(fg.matmul(a, b, schedule=schedule), exact(a, b))
    forget_kernels()


def nothing(*args, **options):
    pass


@pytest.mark.parametrize("schedule", [SPECIALISED, MULTISTAGE], ids=["specialised", "multistage"])
def test_the_loops_as_they_are_raise_nothing(product, schedule):
    product(schedule)


def test_missing_wait_for_a_stage(product, monkeypatch):
    monkeypatch.setattr(ring.Cursor, "wait", nothing)
    with pytest.raises((RaceError, MemoryFault), match=r"(?s)wait.*wgmma\.py.*multiply\("):
        product(SPECIALISED)


def test_missing_wait_for_copies(product, monkeypatch):
    monkeypatch.setattr(copies.async_copies, "wait", nothing)
    with pytest.raises(RaceError, match=r"(?s)reads bytes that a cp.async writes.*mma\.py"):
        product(MULTISTAGE)


def test_missing_wait_for_products(product, monkeypatch):
    monkeypatch.setattr(wgmma.products, "wait", lambda pending, wait=wgmma.products.wait: wait(1))
    with pytest.raises(RaceError, match="registers are used while an asynchronous instruction holds them"):
        product(SPECIALISED)


def test_missing_wait_for_stores(product, monkeypatch):
    monkeypatch.setattr(copies.tma_stores, "wait", nothing)
    with pytest.raises(RaceError, match="a TMA store may still be reading"):
        product(SPECIALISED)


def test_missing_block_barrier(product, monkeypatch):
    monkeypatch.setattr(multistage, "sync_block", nothing)
    with pytest.raises(RaceError, match=r"(?s)no wait or barrier.*multistage\.py\", line \d+"):
        product(MULTISTAGE)


def test_missing_cluster_barrier(product, monkeypatch):
    monkeypatch.setattr(specialised, "sync_cluster", lang.sync_block)
    with pytest.raises(MemoryFault, match="mbarrier"):
        product(SPECIALISED)


def test_missing_proxy_fence(product, monkeypatch):
    monkeypatch.setattr(routes_out, "fence_proxy", nothing)
    with pytest.raises(RaceError, match="fence_proxy"):
        product(SPECIALISED)


def test_stage_released_early(product, monkeypatch):
    settle = WgmmaCore.settle
    monkeypatch.setattr(WgmmaCore, "settle", lambda self, pending=0: settle(self, 2 * pending))
    with pytest.raises(RaceError, match=r"(?s)a TMA load overwrites bytes that a wgmma may still be reading.*produce"):
        product(SPECIALISED)


def test_stage_never_released(product, monkeypatch):
    monkeypatch.setattr(ring.Cursor, "release", nothing)
    with pytest.raises(DeadlockError, match=r"(?s)cursor\.wait\(\)") as caught:
        product(SPECIALISED)
    assert "cursor.claim(" in str(caught.value)


def test_block_leaves_its_cluster_too_soon(product, monkeypatch):
    def hasty(out):
        lang.configure(threads=32, cluster=2)
        barriers = ring.Barriers(1, 1, "barrier")
        specialised.sync_cluster()
        with when(lang.block_index() == 1):
            for _ in lang.loop(0, 1000):
                out[0] = 1
            barriers.arrive(0, 2)

    with pytest.raises(KernelError, match="has exited"):
        run(hasty, 2, np.zeros(1, "i4"), device=EMULATOR)


def test_out_of_bounds_store(product, monkeypatch):
    store = memory.store
    monkeypatch.setattr(memory, "store", lambda space, address, values, mask=True: store(space, address, values))
    with pytest.raises(MemoryFault, match=r"(?s)out-of-bounds store to global memory.*routes_out\.py"):
        product(MULTISTAGE)


def _past_shared(x):
    memory.store("shared", lang.allocate(64) + 4 * lang.thread_index(), x[0][None])


def _reads_unwritten(x):
    x[0] = memory.load("shared", lang.allocate(64), dtypes.i32)[0]


def _misaligned(x):
    x[0] = memory.load("global", x.pointer + 2, dtypes.i32)[0]


def _half_a_warp_shuffles(x):
    with when(lang.thread_index() < 16):
        x[0] = lang.shuffle(x[1], 0)


def _warps_collide(x):
    lang.configure(threads=64)
    memory.store("shared", lang.allocate(4), lang.thread_index()[None])


@pytest.mark.parametrize(
    ("faulty", "error", "message"),
    [
        (_past_shared, MemoryFault, "out-of-bounds store to shared memory"),
        (_reads_unwritten, MemoryFault, "nothing has written"),
        (_misaligned, MemoryFault, "misaligned"),
        (_half_a_warp_shuffles, DeadlockError, "16 threads"),
        (_warps_collide, RaceError, "same bytes"),
    ],
)
def test_faults_in_small_kernels(faulty, error, message):
    with pytest.raises(error, match=rf"(?s){message}.*test_emulator\.py\", line \d+, in {faulty.__name__}"):
        run(faulty, 1, np.zeros(4, "i4"), device=EMULATOR)


def test_new_memory_is_poisoned():
    buffer, contents = EMULATOR.allocate(8, 0), np.zeros(2, "f4")
    EMULATOR.download(buffer.pointer, contents, 0)
    assert np.isnan(contents).all()


def test_a_block_can_spin_on_another():
    def relay(flags):
        block = lang.block_index()
        with when(lang.thread_index() == 0):
            peek = memory.atomic("add", "global", dtypes.i32)
            for _ in lang.loop_while(lambda: peek(flags.address((block + 1,)), 0) == 0):
                pass
            flags[block] = flags[block + 1] + 1

    assert run(relay, 3, np.int32([0, 0, 0, 1]), device=EMULATOR)[0].tolist() == [4, 3, 2, 1]


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_120"])
@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_other_architectures_get_kernels_that_run(arch, dtype, monkeypatch, rng):
    monkeypatch.setenv("FLEXGEMM_DEVICE", "emulator")
    monkeypatch.setattr(emulator, "EMULATOR", Emulator(arch))
    a, b = small(rng, (150, 301), dtype), small(rng, (301, 136), dtype)
    assert_same(fg.matmul(a, b), exact(a, b))
