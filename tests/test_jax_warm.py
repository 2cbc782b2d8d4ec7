"""Warm calls with JAX's arrays: what they skip, what they must still notice, and the handler that XLA calls."""

import _thread
import concurrent.futures
import functools
import gc
import operator
import signal
from unittest import mock

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm.backends.emulator import EMULATOR
from flexgemm.calling import dispatch, rehearsal
from flexgemm.layouts import Gather
from flexgemm.ops.bundle import Bundle

from .jax_support import PAIRS, SHAPES, assert_close, drawn, jax, jnp

entry, ffi, launching = (pytest.importorskip(f"flexgemm.ops.jax.{x}") for x in ("entry", "ffi", "launching"))

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it mocks what a GPU has")


@pytest.fixture
def emulated(monkeypatch):
    monkeypatch.setenv("FLEXGEMM_DEVICE", "emulator")


@pytest.mark.parametrize("name", PAIRS)
def test_a_warm_call_is_not_bundled_or_made_again(name, monkeypatch, emulated):
    monkeypatch.setattr("flexgemm.interop.jax.Jax.is_at_hand", lambda self, x: False)
    arrays, (ours, theirs) = drawn(*SHAPES), PAIRS[name]
    ours(*arrays).block_until_ready()
    arrays = [x[::-1] + 1 for x in arrays]
    with mock.patch.multiple(Bundle, of=None, made=None):
        assert_close(ours(*arrays), theirs(*arrays))


@attrs.frozen
class Scaled(fg.Epilogue):
    bias: fg.Array

    def __call__(self, acc, scale):
        return (acc + self.bias) * scale


def test_a_warm_group_takes_each_array_from_its_own_place():
    a, b, c, d, e, bias = drawn(*[(4, 4)] * 5, (4,))

    def grouped(lefts, rights, rows, scales, bias):
        lefts = [lefts[0], Gather(lefts[1], rows)]
        return fg.grouped_matmul(lefts, rights, scales, epilogue=Scaled(bias))

    grouped([a, a], [a, a], jnp.arange(4), [1.0, a], bias)
    for scale in (1.0, 2.0):
        found = grouped([a, b], [c, d], jnp.arange(4)[::-1], [scale, e], -bias)
        assert_close(found, [(a @ c - bias) * scale, (b[::-1] @ d - bias) * e])


def test_a_warm_einsum_is_not_spelled_out_again():
    (a,) = drawn((5, 4))
    fg.einsum("ij->j", a)
    with mock.patch("flexgemm.contracting._steps", None):
        assert_close(fg.einsum("ij->j", -a), -a.sum(0))
    with jax.enable_x64(True):
        assert_close(fg.einsum("ij->j", a), a.sum(0))


def test_a_warm_call_sees_what_its_function_now_captures():
    (a, b), shift = drawn((5, 4), (4, 6)), [1.0]
    for shift[0] in (1.0, 2.0, 1.0):
        assert_close(fg.matmul(a, b, epilogue=lambda acc: acc + shift[0]), a @ b + shift[0])
        assert_close(fg.grouped_matmul([a], [b], epilogue=lambda acc: acc + shift[0]), [a @ b + shift[0]])


def test_a_warm_call_sees_the_sign_of_a_zero_and_the_width_of_types():
    a, b = jnp.ones((2, 2), "float32"), jnp.ones((2, 2), "float32")
    for zero in (0.0, -0.0):
        assert (np.signbit(fg.matmul(a, b, zero, epilogue=np.multiply)) == np.signbit(zero)).all()
    for wide in (False, True, False):
        with jax.enable_x64(wide):
            assert_close(fg.matmul(a, b, out_dtype="float64"), jnp.full((2, 2), 2, float))


@pytest.mark.parametrize("rows, first", [(5, False), (6, True)])
def test_an_epilogues_64_bit_results_follow_each_calls_width(rows, first):
    a = jnp.eye(rows, dtype="float32")[::-1]
    for wide in (first, not first, first):
        with jax.enable_x64(wide):
            found = fg.matmul(a, a[::-1], epilogue=lambda acc: np.argmax(acc, axis=-1))
        assert found.dtype.itemsize == (8 if wide else 4) and found.tolist() == [*range(rows)][::-1]


def test_another_frameworks_array_is_named():
    (a,), b = drawn((4, 4)), pytest.importorskip("torch").ones(4, 4)
    for call in [functools.partial(fg.matmul, a, b), functools.partial(fg.grouped_matmul, [a], [b])] * 2:
        with pytest.raises(TypeError, match="an array of the same framework as the rest"):
            call()


def test_a_warm_call_takes_tracers_and_weak_types_and_keeps_none():
    a, b = drawn((5, 4), (4, 6))
    fg.matmul(a, b)
    assert_close(fg.matmul(weak := jnp.full((5, 4), 2.0), b), weak @ b)
    with jax.checking_leaks():
        assert_close(jax.jit(lambda a: fg.matmul(a[:3], b))(a), a[:3] @ b)
    assert_close(jax.grad(lambda a: fg.matmul(a, b).sum())(a), jax.grad(lambda a: (a @ b).sum())(a))
    with jax.disable_jit():
        assert_close(fg.matmul(a, b), a @ b)


def test_factors_may_be_scalars_or_numpys():
    a, b = drawn((5, 4), (4, 6))
    for scale in (2.0, 3.0, np.array(4, "float32")):
        assert_close(fg.einsum("ij,->ij", a, scale), a * scale)
        assert_close(fg.matmul(np.asarray(a * scale), b), a @ b * scale)


def test_a_warm_call_still_refuses_a_stream():
    a, b = drawn((5, 4), (4, 6))
    for call in (functools.partial(fg.matmul, a, b), functools.partial(fg.grouped_matmul, [a], [b])):
        call()
        with pytest.raises(TypeError, match="XLA chooses the stream"):
            call(stream=0)


def test_an_executable_outlives_every_cache():
    a, b = drawn((5, 4), (4, 6))
    compiled = jax.jit(lambda a, b: fg.matmul(a, b, epilogue=np.cos)).lower(a, b).compile()
    entry._operations.clear()
    dispatch.forget_calls()
    jax.clear_caches()
    gc.collect()
    assert_close(compiled(a, b), jnp.cos(a @ b))


def test_threads_may_share_a_call_with_a_workspace():
    a, b = drawn((5, 4), (4, 6))
    centred = functools.partial(fg.matmul, epilogue=lambda acc: acc - acc.sum())
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda scale: centred(a * scale, b), range(6)))
    assert_close(found, [(a @ b - (a @ b).sum()) * scale for scale in range(6)])


@on_cpu
def test_a_workspace_is_kept_if_small_and_planned_again_if_memory_is_short(monkeypatch, emulated):
    a, b = drawn((5, 4), (4, 6))
    call, expected = lambda: fg.matmul(a, b, epilogue=lambda acc: acc - acc.max()), a @ b - (a @ b).max()
    call()
    with mock.patch.object(EMULATOR, "allocate", wraps=EMULATOR.allocate) as allocate:
        assert_close(call(), expected)
        assert allocate.call_count == 0
        monkeypatch.setattr(rehearsal, "KEPT_BYTES", 0)
        assert_close(call(), expected)
        assert allocate.call_count == 1
        allocate.side_effect = [MemoryError, *[mock.DEFAULT] * 9]
        assert_close(call(), expected)


def test_addresses_need_not_be_aligned_and_an_integer_may_look_like_one(emulated):
    def make(arrays):
        fg.matmul(*arrays[:2], rehearsal._APART, epilogue=lambda acc, n: acc + n % 5, out=arrays[2])

    target = launching.Launching(make, [np.empty((16, 16), "float32")] * 3)
    memory = np.random.default_rng(0).integers(9, size=800).astype("float32")
    for start in (0, 1, 2, 0):
        arrays = a, b, out = memory[start : start + 768].reshape(3, 16, 16)
        out[:] = 0
        target([x.ctypes.data for x in arrays], None)
        assert np.array_equal(out, a @ b + 4)
        out[:] = 0


@on_cpu
def test_a_cpus_buffers_are_sent_to_a_device_with_its_own_memory(monkeypatch):
    monkeypatch.setattr(launching, "device_for_host_arrays", lambda: mock.Mock(in_host_memory=False))
    a, b = drawn((5, 4), (4, 6))
    assert_close(fg.matmul(a, b), a @ b)


@on_cpu
def test_the_handler_for_gpus_asks_xla_for_its_stream(monkeypatch):
    monkeypatch.setattr(ffi, "NAME", "flexgemm_as_on_a_gpu")
    jax.ffi.register_ffi_target(ffi.NAME, jax.ffi.pycapsule(ffi.HANDLERS["CUDA"]), "cpu")
    a, b = drawn((5, 4), (4, 6))
    call = functools.partial(fg.matmul, a, b, epilogue=np.arctan)
    with pytest.raises(Exception, match="GPU"):  # XLA's own refusal
        call()

    def get_stream(arguments):
        arguments[3] = 77

    monkeypatch.setattr(ffi, "_function", lambda address: get_stream)
    monkeypatch.setattr(launching, "_gpu_of", lambda stream: EMULATOR)
    with mock.patch.object(launching.Launching, "_launch") as launch:
        pointers = [x.unsafe_buffer_pointer() for x in (a, b, call())]
    launch.assert_called_once_with(EMULATOR, pointers, 77)


def test_errors_and_interrupts_are_raised_and_leave_the_handler_working(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    a, b = drawn((5, 4), (4, 6))
    call = functools.partial(jax.jit(fg.matmul), a, b)
    assert_close([call(), call()], [a @ b] * 2)
    kinds = jax.errors.JaxRuntimeError, ValueError  # the second is from JAX's fast path
    failing = mock.patch.object(launching.Launching, "_launch", side_effect=OSError("no luck"))
    with mock.patch.dict("os.environ", FLEXGEMM_DEVICE="emulator"), failing, pytest.raises(kinds, match="no luck"):
        call().block_until_ready()
    with mock.patch.dict(ffi._targets, clear=True), pytest.raises(kinds, match="another process"):
        call().block_until_ready()
    with pytest.raises((*kinds, KeyboardInterrupt)) as caught:  # no Python runs between the two
        jax.block_until_ready(list(map(operator.call, [_thread.interrupt_main, call])))
    assert "KeyboardInterrupt" in f"{caught.type} {caught.value}"
    assert_close(call(), a @ b)
