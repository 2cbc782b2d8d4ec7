"""Threads, forks and a lack of device memory: the answer is right or the error clear, and the next call works."""

import concurrent.futures
import contextlib
import ctypes
import functools
import itertools
import struct
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu

import flexgemm as fg
from flexgemm import lang
from flexgemm.backends import device_for_host_arrays
from flexgemm.backends.cuda import driver, gpu, launcher
from flexgemm.calling.dispatch import forget_calls
from flexgemm.lang.arguments import Table
from flexgemm.lang.dtypes import f64, i32
from flexgemm.planning.scheduling import store
from flexgemm.tuning import search

from .array_kinds import KINDS, NumPy, calls, check, fetched, kind_named, printed_by, scaled
from .sparse_support import assert_product, drawn, revalued
from .support import assert_same, exact, small

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*(beta state|invariant)")
THREADS = 8
EMULATED = device_for_host_arrays().in_host_memory
OK = cu.CUresult.CUDA_SUCCESS


def together(work, count=THREADS):
    """`work(number)` in each thread. They start at once, and take short turns."""
    barrier, interval = threading.Barrier(count), sys.getswitchinterval()

    def started(number):
        barrier.wait()
        return work(number)

    sys.setswitchinterval(1e-4)
    try:
        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            return list(pool.map(started, range(count)))
    finally:
        sys.setswitchinterval(interval)


# Threads


@pytest.mark.parametrize("kind", KINDS)
def test_threads_make_cold_and_warm_calls_through_every_entry_point(kind):
    """Five of them share each plan, with their own arrays and scalars. The others have a plan each."""
    kind = kind_named(kind)

    def work(name, number):
        with kind.own_stream() as stream:
            call, expected = calls(kind, number, rows=17 + max(0, number - 4))[name]
            for result in [call(stream=stream) for _ in range(2 if EMULATED else 8)]:
                assert_same(fetched(result), expected)

    forget_calls()
    for name in calls(kind, 0):
        together(functools.partial(work, name))


def test_threads_take_gradients(rng):
    torch, (a, b) = pytest.importorskip("torch"), small(rng, (2, 16, 16), "f8")

    def work(number):
        with contextlib.nullcontext() if EMULATED else kind_named("torch").own_stream():
            x, y = (torch.tensor(z, device="cpu" if EMULATED else "cuda") for z in (a[: 8 + number % 2], b))
            fg.matmul(x.requires_grad_(), y, float(number), epilogue=scaled).sum().backward()
            assert_same(fetched(x.grad), number * np.ones(x.shape) @ b.T)

    together(work)


@pytest.mark.parametrize("method", ["rows", "tiles"])
def test_threads_share_a_sparse_plan(method, rng):
    a = drawn(rng, (20, 20), 0.2)
    plan, others = fg.SparsePlan(a, a, method=method), [revalued(rng, a) for _ in range(THREADS)]

    def work(number):
        with NumPy().own_stream() as stream:
            return plan(others[number], a, stream=stream)

    for c, x in zip(together(work), others, strict=True):
        assert_product(c, x, a)


def test_threads_share_a_bound_group_plan(rng):
    a, b = small(rng, (2, 16, 16))
    plan = fg.Gemm(epilogue=scaled).plan([a, a[:3]], [b, b], 2.0)
    results = together(lambda number: plan([a, a[:3]], [b, b], float(number)) if number % 2 else plan())
    for number, result in enumerate(results):
        assert_same(fetched(result), (number if number % 2 else 2) * exact(np.vstack([a, a[:3]]), b))


def test_threads_tune_while_others_call(tmp_path, monkeypatch, rng):
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", str(tmp_path))
    for name, value in {"PROPOSED": 1, "CLIMBS": 0, "MAX_CALLS": 1, "HEAT": 1, "FINAL": 1}.items():
        monkeypatch.setattr(search, name, value)
    a = small(rng, (32, 16))

    def work(number):
        x = a[: 8 + 8 * (number % 3)]
        if number < 3:
            fg.Gemm().tune(x, a.T)
        for _ in range(4):
            assert_same(fg.matmul(x, a.T), exact(x, a.T))

    together(work)
    assert len(store.stored(device_for_host_arrays().target).winners) == 3
    forget_calls()


def test_the_first_calls_of_a_process_come_from_threads():
    """They race to import the package's modules, and to start the device."""
    script = """if True:
        import concurrent.futures, sys, threading, numpy as np, scipy.sparse, flexgemm as fg
        a, s, barrier = np.ones((8, 8), "f4"), scipy.sparse.csr_array(np.ones((8, 8), "f4")), threading.Barrier(8)
        works = [
            lambda: fg.matmul(a, a), lambda: fg.Gemm()(a, a), lambda: fg.einsum("ij,jk", a, a),
            lambda: fg.grouped_matmul([a], [a])[0], lambda: fg.ragged_matmul(a, a[None], [8]),
            lambda: fg.spgemm(s, s), lambda: fg.spgemm(t := fg.Tiled(s), t).tocsr(),
            lambda: fg.matmul(a, a, transform_a=fg.transforms.Scale(1.0)),
        ]
        def run(work):
            barrier.wait()
            return int(work().sum())
        sys.setswitchinterval(1e-4)
        print(*concurrent.futures.ThreadPoolExecutor(8).map(run, works))
    """
    assert printed_by(script).split() == ["512"] * 8


def test_racing_threads_get_the_same_device(monkeypatch):
    barrier = threading.Barrier(THREADS)
    monkeypatch.setattr(gpu, "Gpu", lambda ordinal: SimpleNamespace(turn=barrier.wait(60)))
    monkeypatch.setattr(gpu, "_gpus", {})
    get = functools.cache(gpu.gpu.__wrapped__)
    assert len({id(device) for device in together(lambda number: get(0))}) == 1


@pytest.fixture
def launched(monkeypatch):
    """Each launch's stream, blocks and first bytes of arguments, from a driver that lets other threads run first."""
    found = []

    def launch(config, function, parameters, extra):
        time.sleep(1e-4)
        packed = ctypes.string_at(ctypes.c_void_p.from_address(parameters).value, function.size)
        found.append((int(config.hStream), config.gridDimX, *function.unpack(packed)))
        return (OK,)

    monkeypatch.setattr(cu, "cuLaunchKernelEx", launch)
    return found


def test_each_launch_has_its_own_threads_arguments(launched):
    table = Table(np.zeros(8, "u1"), np.array([0]), [0], [])
    launch = lang.Launch(lang.ir.Kernel("any"), 3, (lang.Slot(0), lang.Slot(1, f64), table))
    shared = launcher.Launcher(struct.Struct("QdQ"), launch)
    together(lambda n: [shared.launch([100 * n + x // 2, struct.pack("d", n)], n) for x in range(20)])
    assert sorted(launched) == [
        (n, 3, 100 * n + x // 2, n, 100 * n + x // 2) for n in range(THREADS) for x in range(20)
    ]


def test_each_open_launch_has_its_own_threads_arguments(launched):
    launch = lang.Launch(lang.ir.Kernel("any"), lang.Slot(1, i32), (lang.Slot(0),))
    shared = launcher.OpenLauncher(struct.Struct("Q"), launch)
    together(lambda n: [shared.launch([100 * n + x, n + 1], n) for x in range(20)])
    assert sorted(launched) == [(n, n + 1, 100 * n + x) for n in range(THREADS) for x in range(20)]


def test_a_launch_that_fails_while_patching_leaves_nothing_stale(launched):
    shared = launcher.Launcher(struct.Struct("QQ"), lang.Launch(lang.ir.Kernel("any"), 1, (lang.Slot(0), lang.Slot(1))))
    shared.launch([1, 2], 0)
    with pytest.raises(struct.error):
        shared.launch([3, -1], 0)
    shared.launch([1, 2], 0)
    assert launched == [(0, 1, 1, 2)] * 2


# Forks. One that comes before the first call is in test_caches.py.


def test_a_fork_after_the_first_call():
    """CUDA cannot be used in such a child, but the emulator can, whatever the parent's other threads were running."""
    script = """if True:
        import multiprocessing, threading, numpy as np, flexgemm as fg
        from flexgemm.backends import device_for_host_arrays
        a, stop = np.ones((8, 8), "f2"), threading.Event()
        def report(x):
            try:
                print(fg.matmul(x, a)[0, 0], flush=True)
            except RuntimeError as error:
                print(error, flush=True)
        def busy():
            while not stop.is_set():
                fg.matmul(a, a)
        report(a)
        if not device_for_host_arrays().in_host_memory:
            stop.set()  # the driver's own locks are not ours to test
        (thread := threading.Thread(target=busy)).start()
        for x in (a, a[:3]):
            (child := multiprocessing.get_context("fork").Process(target=report, args=[x], daemon=True)).start()
            child.join(100)
        stop.set(), thread.join(), report(a), report(a[:3])
    """
    before, warm, cold, *after = printed_by(script).splitlines()
    assert [before, *after] == ["8.0"] * 3
    assert all(line == "8.0" if EMULATED else "forked" in line and "'spawn'" in line for line in (warm, cold))


def test_a_warm_launch_in_a_forked_child_says_what_to_do(monkeypatch):
    refusal = cu.CUresult.CUDA_ERROR_NOT_INITIALIZED
    monkeypatch.setattr(cu, "cuCtxGetCurrent", lambda: (refusal, None))
    monkeypatch.setattr(cu, "cuCtxPushCurrent", lambda context: (refusal,))
    (device := object.__new__(gpu.Gpu)).context = 1
    with pytest.raises(driver.CudaError, match=r"forked .* 'spawn'"):
        device.load([])([], 0)


# Out of memory


@pytest.mark.parametrize("name", list(calls(NumPy(), 0)))
def test_each_allocation_may_fail(name, monkeypatch):
    device, (call, expected) = device_for_host_arrays(), calls(NumPy(), 0)[name]
    allocate, failures = device.allocate, 0

    def stingy(size, stream):
        if next(count) == doomed:
            driver.check((cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY,))
        return allocate(size, stream)

    monkeypatch.setattr(device, "allocate", stingy)
    monkeypatch.setattr(device, "trays", [], raising=False)  # with one, a small call allocates nothing
    for doomed in itertools.count():
        count = itertools.count()
        try:
            check(call, expected)
        except MemoryError as error:
            assert "out of memory" in str(error) or "has no room" in str(error)
            failures += 1
        if next(count) <= doomed:  # this call had all that it asked for
            break
    assert failures or name in ("gemm", "overwriting")  # they may need no memory, or do without it
    check(call, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["numpy", "torch", "cupy", "dlpack"])
def test_a_result_that_no_gpu_could_hold(kind):
    """It has 2 TiB, so the request fails at once, and takes nothing from other users of the card."""
    kind = kind_named(kind)
    column, row = kind.put(np.ones((2**20, 8), "f2")), kind.put(np.ones((8, 2**20), "f2"))
    for _ in ("cold", "warm"):
        with pytest.raises((MemoryError, RuntimeError), match=r"(?i)out of memory"):
            fg.matmul(column, row)
        check(*calls(kind, 0)["matmul"])
