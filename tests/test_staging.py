"""Large host arrays cross through pinned buffers: on a stand-in for the driver, and on a GPU."""

import concurrent.futures
import gc
import itertools
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu

import flexgemm as fg
from flexgemm.backends import device_for_host_arrays
from flexgemm.backends.cuda import driver, staging, trays
from flexgemm.calling import dispatch, prepared

from .lazy_gpu import OK, LazyGpu

CHUNK, THREADS = 2048, 2
SIZES = [CHUNK, CHUNK + 1, 3 * CHUNK - 1, 4 * CHUNK, 4 * CHUNK + 1, 21 * CHUNK + 77]


class PinningGpu(LazyGpu):
    """Pinned memory is read only when its stream gets there. Any thread may drive the work."""

    CUresult, CUevent_flags, CUpointer_attribute = cu.CUresult, cu.CUevent_flags, cu.CUpointer_attribute

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.pinned, self.pinnable, self.direct, self.lock = [], 1000, 0, threading.RLock()
        self.trays = trays.unmade()

    def is_pinned(self, address):
        return any(0 <= address - x.ctypes.data < x.nbytes for x in self.pinned)

    def cuMemHostAlloc(self, size, flags):
        if len(self.pinned) >= self.pinnable:
            return cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self.pinned.append(memory := np.full(size, 0xEE, np.uint8))
        return OK, memory.ctypes.data

    def cuPointerGetAttribute(self, attribute, address):
        return (OK, 1) if self.is_pinned(address) else (cu.CUresult.CUDA_ERROR_INVALID_VALUE, None)

    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.direct += not self.is_pinned(source)
        copy = super().cuMemcpyDtoDAsync if self.is_pinned(source) else super().cuMemcpyHtoDAsync
        return copy(target, source, size, stream)

    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.direct += not self.is_pinned(target)
        return self.cuMemcpyDtoDAsync(target, source, size, stream)

    def cuEventCreate(self, flags):
        self.recorded[event := next(self.handles)] = []
        return OK, event

    def cuStreamQuery(self, stream):
        return (OK if all(x.done.is_set() for x in self.queued(stream)) else cu.CUresult.CUDA_ERROR_NOT_READY,)

    def _wait(self, works):
        with self.lock:
            for work in works:
                work.force()
        return (OK,)


@pytest.fixture
def device(monkeypatch):
    constants = {"STAGED_FROM": CHUNK, "CHUNK_BYTES": CHUNK, "LEAST_CHUNK_BYTES": CHUNK // 4, "THREADS": THREADS}
    for name, value in constants.items():
        monkeypatch.setattr(staging, name, value)
    monkeypatch.setattr(trays, "LARGEST_BYTES", CHUNK // 2)
    return PinningGpu(monkeypatch)


@pytest.fixture
def late_copies(monkeypatch):
    """The threads start after uneven delays, so that a missing wait for one gives wrong values."""
    copy, delays = np.copyto, itertools.cycle([2e-3, 0, 0, 1e-3, 0])

    def late(target, source):
        if threading.current_thread().name.startswith("flexgemm-copier"):
            time.sleep(next(delays))
        copy(target, source)

    monkeypatch.setattr(np, "copyto", late)


def round_trip(device, size, stream=0, seed=0):
    sent = np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)
    buffer = device.upload(source := sent.copy(), stream)
    source.fill(0)  # it has been read
    device.download(buffer.pointer, fresh := np.empty(size, np.uint8), stream)
    assert np.array_equal(fresh, sent)
    device.download(buffer.pointer, (guarded := np.full(size + 2, 7, np.uint8))[1:-1], stream)
    assert np.array_equal(guarded[1:-1], sent) and guarded[0] == guarded[-1] == 7


@pytest.mark.parametrize("size", SIZES)
def test_every_byte_arrives(device, late_copies, size):
    round_trip(device, size)
    assert not device.direct and 0 < len(device.pinned) <= 2 * THREADS


def test_small_pinned_and_captured_arrays_are_left_to_the_driver(device):
    round_trip(device, CHUNK - 1)
    device.capturing.add(5)
    device.upload(np.ones(CHUNK), 5)
    assert not device.pinned
    device.cuMemHostAlloc(4 * CHUNK, 0)
    device.upload(device.pinned[0], 0)
    assert len(device.pinned) == 1


def test_a_buffer_is_not_refilled_until_another_stream_has_read_it(device, rng):
    arrays = rng.integers(0, 256, (3, 3 * CHUNK), np.uint8)
    buffers = [device.upload(x, stream) for stream, x in enumerate(arrays, 5)]
    for stream, (buffer, x) in enumerate(zip(buffers, arrays, strict=True), 5):
        device.download(buffer.pointer, back := np.empty_like(x), stream)
        assert np.array_equal(back, x)


def test_a_call_gives_an_ordinary_array_and_keeps_none(device, monkeypatch, rng):
    monkeypatch.setattr(prepared, "device_for_host_arrays", lambda: device)
    monkeypatch.setattr(dispatch, "_calls", {})
    a, b = rng.integers(-3, 4, (2, 65, 65)).astype(np.float16)
    result = fg.matmul(a, b.T)
    assert np.array_equal(result, a @ b.T) and type(result) is np.ndarray and result.flags.owndata
    assert device.pinned and not device.direct
    alive = [weakref.ref(x) for x in (a.base, result)]
    del a, b, result
    gc.collect()
    assert all(x() is None for x in alive)


def test_threads_share_a_bounded_set_of_buffers(device, late_copies):
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        list(pool.map(lambda at: round_trip(device, SIZES[at % len(SIZES)], 10 + at, at), range(30)))
    assert len(device.pinned) <= staging.RINGS * 2 * THREADS


@pytest.mark.parametrize("pinnable", [0, 1, 3])
def test_with_no_memory_to_pin_the_driver_copies(device, late_copies, pinnable):
    device.pinnable = pinnable
    round_trip(device, SIZES[-1])
    assert device.direct == 3


def test_with_no_threads_the_driver_copies(device, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    round_trip(device, SIZES[-1])
    assert device.direct == 3


@pytest.mark.parametrize("error", [KeyboardInterrupt, driver.CudaError])
@pytest.mark.parametrize("name", ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuEventRecord", "cuEventSynchronize"])
def test_a_transfer_that_stops_leaves_nothing_running(device, late_copies, monkeypatch, name, error):
    real = getattr(device, name)
    for stop in range(6):

        def failing(*arguments, calls=itertools.count(-stop)):  # noqa: B008
            result = real(*arguments)
            if next(calls) == 0:
                raise error
            return result

        out = np.zeros(6 * CHUNK, np.uint8)
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(device, name, failing)
            buffer = device.upload(np.ones_like(out), 5)
            device.download(buffer.pointer, out[:], 5)
        left = out.copy()
        round_trip(device, SIZES[-1], 6)
        assert np.array_equal(out, left)
    assert not device.direct and len(device.pinned) == 2 * THREADS


def test_a_ring_that_could_not_be_settled_is_replaced(device, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(device, "cuEventRecord", interrupt)
        patch.setattr(device, "cuStreamSynchronize", interrupt)
        device.upload(np.ones(CHUNK), 5)
    abandoned = [x.copy() for x in device.pinned]
    round_trip(device, SIZES[-1])
    assert not device.direct and all(map(np.array_equal, abandoned, device.pinned))


ENDINGS = """
import atexit, os, sys, pytest
from tests.test_staging import *
from tests.test_trays import echo
size = 2 * staging.STAGED_FROM + 1
device = device_for_host_arrays() if sys.argv[1] == "gpu" else PinningGpu(pytest.MonkeyPatch())
atexit.register(lambda: print(round_trip(device, size) or "at exit"))
round_trip(device, size)
echo(device, [9])
if not (child := os.fork()):
    atexit._clear()
    if sys.argv[1] == "gpu":
        pytest.raises(driver.CudaError, round_trip, device, size)
        pytest.raises(driver.CudaError, echo, device, [9])
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
round_trip(device, size)
"""


@pytest.mark.parametrize("kind", ["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_after_a_fork_and_at_exit(kind, pytestconfig):
    command = [sys.executable, "-c", ENDINGS, kind]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True, timeout=100) == "at exit\n"


@pytest.mark.gpu
def test_odd_sizes_on_a_gpu():
    ring = 2 * staging.THREADS * staging.CHUNK_BYTES
    for size in (staging.STAGED_FROM - 1, staging.STAGED_FROM, 3 * staging.STAGED_FROM + 5, ring + 1, 2 * ring + 4099):
        round_trip(device_for_host_arrays(), size)
    assert device_for_host_arrays().staging._spare[-1].buffers


@pytest.mark.gpu
def test_threads_on_a_gpu():
    def work(seed):
        a, b = (np.random.default_rng(seed).integers(-3, 4, x).astype("f4") for x in ((40001 + seed, 67), (67, 131)))
        stream = [None, int(cu.CU_STREAM_PER_THREAD)][seed % 2]
        return all(np.array_equal(fg.matmul(a, b, stream=stream), a @ b) for _ in range(3))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
