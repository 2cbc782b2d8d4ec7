"""A call's small host arrays cross together: on a stand-in for the driver, and on a GPU."""

import collections
import concurrent.futures
import gc
import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu

import flexgemm as fg
from flexgemm import backends
from flexgemm.backends.cuda import driver, trays
from flexgemm.calling import dispatch
from flexgemm.calling.arguments import Arguments
from flexgemm.calling.groups import kinds

from .test_staging import PinningGpu


class CountingGpu(PinningGpu):
    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.counts = collections.Counter()
        for name in ("cuMemAllocFromPoolAsync", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuStreamSynchronize"):
            setattr(self, name, self._counted(getattr(self, name), name))

    def _counted(self, function, name):
        return lambda *arguments: self.counts.update([name]) or function(*arguments)


@pytest.fixture
def stand_in(monkeypatch):
    device = CountingGpu(monkeypatch)
    monkeypatch.setenv("FLEXGEMM_DEVICE", "cuda")
    monkeypatch.setattr(backends, "gpu", lambda ordinal: device)
    yield device
    dispatch.forget_calls()


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return backends.device_for_host_arrays() if request.param == "gpu" else request.getfixturevalue("stand_in")


def drawn(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float16)


def echo(device, sizes, stream=0, seed=0):
    """Each array is copied on the device, and comes back between two bytes that must stay."""
    rng = np.random.default_rng(seed)
    sent, back = [rng.integers(0, 256, x, np.uint8) for x in sizes], [np.full(x + 2, 7, np.uint8) for x in sizes]
    with device.transfers(stream) as transfers:
        sources, targets = list(map(transfers.upload, sent)), list(map(transfers.allocate, sizes))
        assert len({*sources, *targets}) == 2 * len(sizes) and not any(x % 256 for x in (*sources, *targets))
        transfers.flush()
        for target, source, size in zip(targets, sources, sizes, strict=True):
            device.copy(target, source, size, stream)
        transfers.download([(target, x[1:-1]) for target, x in zip(targets, back, strict=True)])
    assert all(np.array_equal(y, np.r_[7, x, 7]) for x, y in zip(sent, back, strict=True))


@pytest.mark.parametrize(
    "sizes", [[1], [0, 255, 256, 257, 0], [trays.LARGEST_BYTES + 1, 5], [trays.LARGEST_BYTES] * 3 + [9], [5 * 2**20, 3]]
)
def test_every_byte_arrives(device, sizes):
    echo(device, sizes)
    echo(device, sizes[::-1], seed=1)
    assert len(device.trays) == trays.TRAYS and device.trays[-1] is not None


@pytest.mark.parametrize("grouped", [False, True])
def test_a_warm_call_copies_once_each_way_and_keeps_no_array(stand_in, monkeypatch, rng, grouped):
    def call():
        lefts, b = [drawn(rng, 8 * at, 16) for at in range(1, 4 if grouped else 2)], drawn(rng, 16, 24)
        results = fg.grouped_matmul(lefts, [b] * 3) if grouped else [fg.matmul(lefts[0], b)]
        assert all(np.array_equal(x, a @ b) and x.flags.owndata for x, a in zip(results, lefts, strict=True))
        return list(map(weakref.ref, [*lefts, b, *results]))

    alive = call()
    stand_in.counts.clear()
    monkeypatch.setattr(Arguments, "of", None)
    alive += call()
    assert stand_in.counts == {"cuMemcpyHtoDAsync": 1, "cuMemcpyDtoHAsync": 1, "cuStreamSynchronize": 1}
    gc.collect()
    assert not stand_in.direct and all(x() is None for x in alive)


VIEWS = {
    "plain": lambda x: x[:16, :16].copy(),
    "transposed": lambda x: x[:16, :16].copy().T,
    "reversed": lambda x: x[:16, :16].copy()[::-1, ::-1],
    "with gaps": lambda x: x[::2, ::2],
    "swapped": lambda x: x[:16, :16].astype(">f2"),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_read_and_written(device, rng, view):
    for _ in range(2):
        a, b, c, out, other = (view(drawn(rng, 32, 32)) for _ in range(5))
        assert fg.matmul(a, a.T, out=out) is out and np.array_equal(out, a @ a.T)
        expected = a @ b + c
        assert np.array_equal(fg.gemm(a, b, c, beta=1), expected)
        fg.grouped_matmul([a, b], [b, a], out=[out, other])
        assert np.array_equal(out, a @ b) and np.array_equal(other, b @ a)
        expected = a @ b
        fg.grouped_matmul([a], [b], out=[a])
        assert np.array_equal(a, expected)


def test_a_group_with_products_alone_and_several_results(device, monkeypatch, rng):
    monkeypatch.setattr(kinds, "LARGE", 2**14)
    for _ in range(2):
        lefts, b = [drawn(rng, rows, 24) for rows in (5, 72, 0, 9)], drawn(rng, 24, 40)
        results = fg.grouped_matmul(lefts, [b] * 4, epilogue=lambda acc: (acc, -acc))
        assert all(np.array_equal(x, [a @ b, -a @ b]) for x, a in zip(results, lefts, strict=True))
    assert [*dispatch.host_groups.values()][-1].inner.alone == [1]


def test_a_warm_group_still_refuses_results_that_overlap(device, rng):
    a, b, c, d = drawn(rng, 4, 8, 8)
    fg.grouped_matmul([a, b], [a, b], out=[c, d])
    with pytest.raises(ValueError, match="shares its memory"):
        fg.grouped_matmul([a, b], [a, b], out=[b, d])


def test_threads_share_a_bounded_set(stand_in):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: echo(stand_in, [100 * at, 7], 10 + at, at), range(60)))
    assert len(stand_in.pinned) <= trays.TRAYS == len(stand_in.trays)


def test_with_no_tray_the_driver_copies(stand_in):
    stand_in.capturing.add(5)
    echo(stand_in, [10], 5)
    stand_in.pinnable = 0
    echo(stand_in, [10])
    assert stand_in.trays == trays.unmade()
    stand_in.pinnable, stand_in.trays = 1, []
    echo(stand_in, [10])
    assert stand_in.direct == 6 and not stand_in.pinned


@pytest.mark.parametrize("error", [KeyboardInterrupt, driver.CudaError])
def test_a_call_that_stops_leaves_its_tray_idle(stand_in, error):
    with pytest.raises(error), stand_in.transfers(5) as transfers:
        transfers.upload(np.zeros(100, np.uint8))
        transfers.flush()
        raise error
    assert stand_in.tails[5].done.is_set()
    echo(stand_in, [100], 6)
    assert len(stand_in.pinned) == 1


def test_a_tray_that_could_not_be_waited_for_is_replaced(stand_in, monkeypatch):
    def interrupt(stream):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(stand_in, "cuStreamSynchronize", interrupt)
        echo(stand_in, [100], 5)
    echo(stand_in, [100], 6)
    assert len(stand_in.pinned) == 2 and len(stand_in.trays) == trays.TRAYS


@pytest.mark.gpu
def test_threads_on_a_gpu():
    def work(seed):
        rng, stream = np.random.default_rng(seed), [None, int(cu.CU_STREAM_PER_THREAD)][seed % 2]
        pairs = ((drawn(rng, 100 + seed, 64), drawn(rng, 64, 72)) for _ in range(100))
        return all(np.array_equal(fg.matmul(a, b, stream=stream), a @ b) for a, b in pairs)

    with concurrent.futures.ThreadPoolExecutor(2 * trays.TRAYS) as pool:
        assert all(pool.map(work, range(2 * trays.TRAYS)))
