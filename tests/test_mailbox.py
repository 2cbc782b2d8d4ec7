"""How sparse kernels' findings reach the host, and what a failure on the way leaves behind."""

import contextlib
import gc
import itertools
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp
from cuda.bindings import driver as cu

import flexgemm as fg
from flexgemm.backends import device_for_host_arrays
from flexgemm.backends.cuda import driver, mailbox
from flexgemm.backends.device import SLATE_BYTES
from flexgemm.sparse import ledger, queue

OK, BUSY = (cu.CUresult.CUDA_SUCCESS,), (cu.CUresult.CUDA_ERROR_NOT_READY,)


@pytest.fixture
def stand_in(monkeypatch):
    """For the driver. Its `slate` is the pinned memory."""
    fake = mock.Mock(slate=np.full(SLATE_BYTES, 7, np.uint8))
    fake.cuMemAlloc.return_value, fake.cuMemHostAlloc.return_value = (*OK, 256), (*OK, fake.slate.ctypes.data)
    fake.cuMemsetD8Async.return_value = fake.cuCtxSynchronize.return_value = OK
    monkeypatch.setattr(mailbox, "cu", fake)
    yield fake
    gc.collect()  # while it is still the one to free them


def test_a_message_is_awaited_and_read_only_once(stand_in):
    def query(stream):
        stand_in.slate[-4] = stand_in.cuStreamQuery.call_count == 3
        return BUSY if stand_in.cuStreamQuery.call_count <= 3 else OK

    stand_in.cuStreamQuery.side_effect = query
    box = mailbox.GpuMailbox(contextlib.nullcontext(), 16, 0)
    assert box.wait(0)[0] == 7 and stand_in.cuStreamQuery.call_count == 3
    with pytest.raises(driver.CudaError, match="no kernel wrote"):
        box.wait(0)


def test_a_mailbox_is_freed_only_once_its_kernels_have_ended(stand_in):
    mailbox.GpuMailbox(contextlib.nullcontext(), 16, 0)
    assert [x[0] for x in stand_in.method_calls[-3:]] == ["cuCtxSynchronize", "cuMemFree", "cuMemFreeHost"]


@pytest.mark.parametrize("method", ["rows", "tiles"])
def test_an_interrupt_after_any_launch_leaves_only_clear_ledgers(method):
    a, run = sp.csr_array(np.float32([[1, 2], [0, 3]])), queue.Queue.run
    reader = queue.Queue(device_for_host_arrays(), 0)

    def product():
        assert np.array_equal(fg.spgemm(a, a, method=method).toarray(), (a @ a).toarray())

    def interrupted(*arguments, **options):
        run(*arguments, **options)
        if not next(left):
            raise KeyboardInterrupt

    product()
    with mock.patch.object(queue.Queue, "run", autospec=True, side_effect=run) as launches:
        product()
    for count in range(launches.call_count):
        left = itertools.count(count, -1)
        with mock.patch.object(queue.Queue, "run", interrupted), pytest.raises(KeyboardInterrupt):
            product()
        assert not any(reader.read(x.page).any() or x.surveyed for x in ledger._spare[reader.device])
        product()
