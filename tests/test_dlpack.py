"""Arrays that have only DLPack or the CUDA array interface, and `fg.DeviceArray`.

With no GPU, the device path runs on `lazy_gpu`. With one, it runs on PyTorch's and CuPy's arrays in disguise.
"""

import gc
import subprocess
import sys
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.backends.cuda import driver
from flexgemm.calling import dispatch
from flexgemm.interop import dlpack

from .lazy_gpu import LazyGpu, OwnedDLPack, OwnedInterface, OwnedInterface2
from .support import assert_same, bf16, e4m3, e5m2, exact, small

ONES = np.ones((16, 16), "f2")
OWNERS = [OwnedDLPack, OwnedInterface, OwnedInterface2]


class OnlyDLPack:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self._array.__dlpack__(stream=stream)


class OnlyInterface:
    def __init__(self, array):
        self._array = array

    @property
    def __cuda_array_interface__(self):
        return self._array.__cuda_array_interface__


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def lazy(monkeypatch):
    if driver.installed():
        pytest.skip("the real driver is tested instead")
    yield (device := LazyGpu(monkeypatch))
    device.finish()
    gc.collect()


ON_GPU = [pytest.param(x, marks=pytest.mark.gpu) for x in ("torch-dlpack", "torch-cai", "cupy-dlpack", "cupy-cai")]


@pytest.fixture(params=["host-dlpack", "lazy-dlpack", "lazy-cai", *ON_GPU])
def kind(request):
    """`put` makes an array with no `shape`, which `view` may slice first; `result` is what a call then gives."""
    library, protocol = request.param.split("-")
    if library == "host":
        return SimpleNamespace(put=lambda x, view=lambda x: x: OnlyDLPack(view(x.copy())), result=np.ndarray)
    source = request.getfixturevalue(library)

    def put(x, view=lambda x: x):
        if library == "lazy":
            return (OwnedDLPack if protocol == "dlpack" else OwnedInterface)(source, view(x.copy()))
        array = source.asarray(x) if library == "cupy" else source.from_numpy(x.copy()).cuda()
        return (OnlyDLPack if protocol == "dlpack" else OnlyInterface)(view(array))

    return SimpleNamespace(put=put, result=fg.DeviceArray, library=library)


def fetched(x):
    if hasattr(x, "to_numpy"):
        return x.to_numpy()
    x = getattr(x, "_array", x)
    return x.get() if hasattr(x, "get") else np.asarray(x.cpu() if hasattr(x, "cpu") else x)


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


# Values, on the host and on a device


def test_a_product_with_operands_and_then_one_of_its_result(kind, rng):
    a, b, bias = small(rng, (24, 16)), small(rng, (16, 8)), small(rng, 8)
    result = fg.matmul(kind.put(a), kind.put(b), kind.put(bias), np.array(2), epilogue=lambda x, y, z: x + y * z)
    assert type(result) is kind.result and (result.shape, result.dtype) == ((24, 8), np.float16)
    assert_same(fetched(result), expected := exact(a, b) + 2 * bias)
    assert_same(fetched(fg.matmul(result, kind.put(b.T), out_dtype="f4")), exact(expected, b.T))
    assert fg.matmul(kind.put(-a), kind.put(b), out=result) is result
    assert_same(fetched(result), exact(-a, b))


def test_a_second_call_is_not_planned(kind, monkeypatch):
    fg.matmul(kind.put(ONES), kind.put(ONES), epilogue=np.negative, out_dtype="f4")
    monkeypatch.setattr(dispatch.Arguments, "planned", None)
    assert_same(
        fetched(fg.matmul(kind.put(ONES), kind.put(2 * ONES), epilogue=np.negative, out_dtype="f4")), -32 * ONES
    )


def test_gemm_in_place_and_an_out_that_is_an_input(kind, rng):
    a, c = small(rng, (16, 16)), small(rng, (16, 16))
    x, y = kind.put(a), kind.put(c)
    assert fg.gemm(x, x, y, alpha=2.0, beta=-1.0) is y
    assert_same(fetched(y), 2 * exact(a, a) - c)
    assert fg.matmul(x, x, out=x) is x
    assert_same(fetched(x), exact(a, a))


@pytest.mark.parametrize("subscripts", ["ij->j", "ij,jk->ki", "ij,jk,kl->il"])
def test_einsum(kind, subscripts, rng):
    arrays = [small(rng, shape, "f4") for shape in [(5, 6), (6, 7), (7, 4)][: subscripts.count(",") + 1]]
    assert_same(fetched(fg.einsum(subscripts, *map(kind.put, arrays))), np.einsum(subscripts, *arrays))


def test_groups(kind, rng):
    lefts, rights = [small(rng, (m, 16)) for m in (3, 20)], [small(rng, (16, n)) for n in (8, 5)]
    xs, ys, outs = ([kind.put(x) for x in each] for each in (lefts, rights, [ONES[:3, :8], np.ones((20, 5), "f2")]))
    assert fg.grouped_matmul(xs, ys, out=outs) == outs
    spec = fg.Gemm()
    for results in (outs, fg.grouped_matmul(xs, ys), spec(xs, ys), spec.plan(xs, ys)(), spec.reference(xs, ys)):
        assert type(results) is list
        for result, a, b in zip(results, lefts, rights, strict=True):
            assert_same(fetched(result), exact(a, b))


def test_ragged_groups(kind, rng):
    x, w, y = small(rng, (9, 16)), small(rng, (2, 16, 8)), small(rng, (9, 8))
    for sizes in ([4, 5], kind.put(np.array([4, 5]))):
        assert_same(fetched(fg.ragged_matmul(kind.put(x), kind.put(w), sizes)), np.vstack([x[:4] @ w[0], x[4:] @ w[1]]))
    assert_same(fetched(fg.ragged_matmul(kind.put(x.T), kind.put(y), [4, 5])), [x[:4].T @ y[:4], x[4:].T @ y[4:]])


def test_layouts_plans_and_references(kind, rng):
    a, b, rows = small(rng, (16, 8)), small(rng, (16, 8)), np.arange(8)[::-1]
    spec, arguments = fg.Gemm(), (fg.layouts.Transposed(kind.put(a)), kind.put(b))
    assert_same(spec.reference(*arguments), expected := exact(a.T, b))
    assert_same(fetched(spec.plan(*arguments)(*arguments)), expected)
    spec(*arguments, out=fg.layouts.Scatter(out := kind.put(ONES[:8, :8]), kind.put(rows)))
    assert_same(fetched(out), expected[::-1])
    assert_same(fetched(fg.einsum("ij,jk,kl->il", *arguments, kind.put(np.eye(8, dtype="f2")))), expected)


def test_quantised_weights(kind, rng):
    x, w = small(rng, (8, 64)), small(rng, (64, 16))
    expected = fg.Gemm().reference(x, fg.quantise(w, group=64))
    np.testing.assert_allclose(fetched(fg.matmul(kind.put(x), fg.quantise(kind.put(w), group=64))), expected, atol=0.05)


def test_several_results_and_a_scalar_one(kind):
    whole, sums = fg.matmul(kind.put(ONES), kind.put(ONES), epilogue=lambda x: (x, x.sum(1)))
    assert_same(fetched(whole), 16 * ONES)
    assert_same(fetched(sums), 256 * ONES[0])
    assert fetched(fg.matmul(kind.put(ONES[0]), kind.put(ONES[0]))).tolist() == 16


@pytest.mark.parametrize("m, k, n", [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_zero_sizes(kind, m, k, n):
    a, b = kind.put(ONES[:m, :k]), kind.put(ONES[:k, :n])
    assert_same(fetched(fg.matmul(a, b)), np.zeros((m, n)))
    assert_same(fetched(fg.matmul(a, b, out=kind.put(ONES[:m, :n]))), np.zeros((m, n)))


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[1:, 3::2], lambda x: x[::-1, ::-2]], ids=["T", "gaps", "back"]
)
def test_strides(kind, view, rng):
    a = small(rng, (16, 16))
    if getattr(kind, "library", None) == "torch" and min(view(a).strides) < 0:
        pytest.skip("PyTorch has no negative strides")
    b = small(rng, (view(a).shape[1],) * 2)
    assert_same(fetched(fg.matmul(kind.put(a, view), kind.put(b), out=kind.put(ONES, view))), exact(view(a), b))


def test_a_negative_stride_that_was_divided_as_unsigned():
    class Wrapped(OnlyDLPack):
        def __dlpack__(self, **options):
            dlpack._opened(capsule := super().__dlpack__(**options), "a")[0].strides[0] = (2**64 - 8) // 4
            return capsule

    assert_same(fg.matmul(Wrapped(np.eye(2, dtype="f4")[::-1]), np.eye(2)), [[0, 1], [1, 0]])


def test_a_producer_from_before_versions():
    assert_same(fg.matmul(OldDLPack(ONES), OldDLPack(ONES)), 16 * ONES)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "int8", "bool"])
def test_pytorchs_types_come_in(torch, device, name, rng):
    a = torch.from_numpy(small(rng, (16, 32), "f4")).to(device, getattr(torch, name))
    result, expected = fetched(fg.matmul(OnlyDLPack(a), OnlyDLPack(a.T))), fg.Gemm().reference(a, a.T)
    assert result.dtype.name == str(fg.matmul(a, a.T).dtype).removeprefix("torch.")
    assert_same(result, expected)


@pytest.mark.parametrize("dtype", [bf16, e4m3, e5m2, np.dtype("c16"), np.dtype("?")], ids=str)
def test_types_go_out_to_pytorch(lazy, torch, dtype):
    x = OwnedDLPack(lazy, np.eye(16, dtype="f4").astype(dtype))
    result = fg.matmul(x, x, out_dtype=dtype)
    tensor = torch.from_dlpack(result.__dlpack__(dl_device=(dlpack.CPU, 0), max_version=(1, 0)))
    assert tensor.dtype == getattr(torch, dtype.name) and torch.equal(tensor.cdouble(), torch.eye(16).cdouble())
    assert hasattr(result, "__cuda_array_interface__") == (dtype.kind in "cb")


def test_an_interface_that_only_the_instance_has(lazy):
    a, c = OwnedInterface(lazy, ONES.copy()), OwnedInterface(lazy, ONES.copy())
    x, y = (SimpleNamespace(__cuda_array_interface__=each.__cuda_array_interface__) for each in (a, c))
    fg.gemm(x, x, y, beta=1.0)
    assert_same(c.to_numpy(), 17 * ONES)
    assert_same(fg.Gemm().reference(x, y), 272 * ONES)


def test_a_numpy_call_imports_no_framework():
    script = """if True:
        import sys, numpy as np, flexgemm as fg
        assert fg.matmul(np.ones((2, 3), "f2"), np.ones((3, 2), "f2")).tolist() == [[3, 3], [3, 3]]
        print(fg.DeviceArray.__name__, *sorted({"torch", "jax", "cupy"} & sys.modules.keys()))
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert run.stdout.split() == ["DeviceArray"], run.stderr


# Refusals


@pytest.mark.parametrize("owner", [None, OwnedDLPack, OwnedInterface])
def test_a_read_only_array_is_an_input_but_no_out(request, owner):
    put = OnlyDLPack if owner is None else lambda x: owner(request.getfixturevalue("lazy"), x)
    frozen, x, rows = ONES.copy()[:], put(ONES.copy()), np.arange(16)[:]
    frozen.flags.writeable = rows.flags.writeable = False
    frozen, rows = put(frozen), put(rows)
    for out in (put(ONES.copy()), fg.layouts.Scatter(put(ONES.copy()), rows)):  # the plans are then warm
        fg.matmul(x, frozen, out=out)
    for name, call in {
        "out": lambda: fg.matmul(x, frozen, out=frozen),
        "c": lambda: fg.gemm(x, x, frozen),
        r"out\[0\]": lambda: fg.grouped_matmul([x], [x], out=[frozen]),
        "out.matrix": lambda: fg.matmul(x, frozen, out=fg.layouts.Scatter(frozen, rows)),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} is read-only"):
            call()
    assert_same(fetched(frozen), ONES)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask": ONES}, TypeError, "b is a masked array"),
        ({"typestr": "<V2"}, TypeError, "b has type .V2"),
        ({"typestr": ">f2"}, TypeError, "b has type >f2, whose byte order"),
        ({"strides": (33, 2)}, ValueError, "b has elements that are not aligned"),
        ({"data": (ONES.ctypes.data + 1, False)}, ValueError, "b has elements that are not aligned"),
        ({"strides": (2,)}, TypeError, "b has a malformed"),
        ({"data": None}, TypeError, "b has a malformed"),
    ],
)
def test_bad_interfaces(lazy, changes, error, message):
    bad = SimpleNamespace(__cuda_array_interface__=ONES.__array_interface__ | changes)
    for call in (fg.matmul, fg.Gemm().plan, fg.Gemm().reference):
        with pytest.raises(error, match=message):
            call(OwnedInterface(lazy, ONES.copy()), bad)


def test_an_interface_to_the_hosts_memory():
    with pytest.raises(ValueError, match="a is not in the memory of a GPU"):
        fg.matmul(SimpleNamespace(__cuda_array_interface__=ONES.__array_interface__), ONES)


def test_bad_producers(torch):
    for bad, error, message in [
        (SimpleNamespace(__dlpack__=None, __dlpack_device__=lambda: (10, 0)), ValueError, "b is on a device of .* 10"),
        (SimpleNamespace(__dlpack__=ONES.__dlpack__), TypeError, "b must have both"),
        (SimpleNamespace(__dlpack__=dict, __dlpack_device__=lambda: (1, 0)), TypeError, "b.__dlpack__.. must give"),
        (OnlyDLPack(torch.ones(16, requires_grad=True)), ValueError, "b cannot be exported .* gradient"),
        (OnlyDLPack(torch.ones(16).to(torch.float8_e4m3fnuz)), TypeError, "b has DLPack's type code 11"),
    ]:
        with pytest.raises(error, match=message):
            fg.matmul(ONES, bad)


def test_the_host_and_a_device_do_not_mix(lazy):
    for b in (ONES, OnlyDLPack(ONES), ONES.tolist()):
        with pytest.raises(ValueError, match="a is on cuda:0, but b is on the host"):
            fg.matmul(OwnedDLPack(lazy, ONES.copy()), b)


def test_capture_is_refused(lazy):
    lazy.capturing.add(9)
    with pytest.raises(ValueError, match=r"a is a DLPack .* cannot be captured"):
        fg.matmul(x := OwnedDLPack(lazy, ONES.copy()), x, stream=9)


# Order, on streams that are as late as they can be


@pytest.mark.parametrize("stream", [None, 9])
@pytest.mark.parametrize("owner", OWNERS)
def test_every_call_waits_for_the_producer_and_the_host_does_not(lazy, owner, stream):
    a = owner(lazy, ONES.copy())
    for value in (2, 3):
        a.fill(value)
        lazy.host_waits, result = 0, fg.matmul(a, a, stream=stream)
        assert lazy.host_waits == 0
        assert_same(result.to_numpy(), 16 * value**2 * ONES)


@pytest.mark.parametrize("owner", OWNERS)
def test_a_dropped_input_lasts_until_the_product_has_run(lazy, owner):
    alive = weakref.ref(a := owner(lazy, ONES.copy()))
    result = fg.matmul(a, a, stream=9)
    del a
    lazy.finish(last=9)
    assert_same(result.to_numpy(), 16 * ONES)
    assert eventually(lambda: alive() is None)


def test_no_remembered_plan_keeps_an_array(lazy):
    alive = weakref.ref(a := OwnedDLPack(lazy, np.ones((24, 24), "f4")))
    fg.matmul(a, a), fg.grouped_matmul([a], [a])
    del a
    lazy.finish()
    assert eventually(lambda: gc.collect() >= 0 and alive() is None)


def test_an_owner_that_names_its_stream_may_overwrite_an_input(lazy):
    result = fg.matmul(a := OwnedInterface(lazy, ONES.copy()), a, stream=9)
    a.fill(0)
    lazy.finish(last=9)
    assert_same(result.to_numpy(), 16 * ONES)


@pytest.mark.parametrize("owner", OWNERS)
def test_an_out_is_in_order_for_its_owner(lazy, owner):
    a, c = owner(lazy, ONES.copy(), 5), owner(lazy, ONES.copy())
    c.fill(3)
    fg.gemm(a, a, c, beta=1.0, stream=9)
    assert lazy.host_waits == (owner is not OwnedInterface)
    assert_same(c.to_numpy(), 19 * ONES)


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}, {"copy": True}, None], ids=str)
@pytest.mark.parametrize("stream", [None, 9])
def test_a_consumer_waits_for_a_result_and_may_drop_it_while_in_use(lazy, stream, options):
    result, seen = fg.matmul(a := OwnedDLPack(lazy, ONES.copy()), a, stream=stream), []
    export = result.__cuda_array_interface__ if options is None else result.__dlpack__(stream=5, **options)
    pointer = export["data"][0] if options is None else dlpack._opened(export, "result")[0].data
    values = lazy.blocks[pointer].bytes.view("f2")
    lazy.queue(5, lambda: seen.append(values.copy()))
    lazy.queued(5)[0].force()
    lazy.queue(6, lambda: seen.append(values.copy()))  # a stream that it never spoke of
    del result, export
    lazy.finish(last=6)
    assert_same(np.array(seen), np.full((2, 256), 16))
    assert pointer not in lazy.blocks


def test_a_result_is_in_order_between_calls_on_several_streams(lazy):
    a = OwnedDLPack(lazy, ONES.copy())
    first = fg.matmul(a, a, stream=9)
    second = fg.matmul(first, a, stream=10)
    fg.matmul(a, a, epilogue=np.negative, out=first, stream=11)
    assert_same(first.to_numpy(), -16 * ONES)
    third = fg.matmul(first, a, stream=12)
    del first
    lazy.finish(last=12)
    assert_same(second.to_numpy(), 256 * ONES)
    assert_same(third.to_numpy(), -256 * ONES)


def test_an_exported_result_is_in_order_with_its_consumers_view(lazy):
    result = fg.matmul(a := OwnedDLPack(lazy, ONES.copy()), a, stream=9)
    view = lazy.blocks[result.__cuda_array_interface__["data"][0]].bytes.view("f2")
    lazy.queue(5, lambda: view.fill(3))
    fg.gemm(a, a, result, beta=1.0, stream=9)
    assert (view == 19).all()


def test_what_a_result_exports(lazy):
    result = fg.matmul(a := OwnedDLPack(lazy, ONES.copy()), a)
    assert repr(result) == "DeviceArray(shape=(16, 16), dtype=float16, device='cuda:0')"
    assert_same(np.from_dlpack(result, device="cpu"), 16 * ONES)
    for wrapped in (OnlyDLPack, OldDLPack, OnlyInterface):
        assert_same(fg.matmul(wrapped(result), a).to_numpy(), 256 * ONES)
    with pytest.raises(BufferError, match="can only be copied to the host"):
        result.__dlpack__(dl_device=(dlpack.CPU, 0), copy=False)
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(result)


# Order, on a GPU. Each test's first round compiles and loads, which may wait for the device; its second is the test.

SPIN = 200_000_000  # cycles


def spin(torch, stream):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(SPIN)


def ones(torch):
    result = torch.ones(64, 64, dtype=torch.float16, device="cuda")
    torch.cuda.current_stream().synchronize()
    return result


@pytest.fixture(params=["dlpack", "cai2", "cai3"])
def disguise(request, torch):
    def with_stream(x):
        extra = {"version": 3, "stream": torch.cuda.current_stream().cuda_stream or 1}
        return SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | extra, owner=x)

    def without(x):
        return SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__ | {"version": 2}, owner=x)

    return {"dlpack": OnlyDLPack, "cai2": without, "cai3": with_stream}[request.param]


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_gpu_calls_wait_for_the_producer(torch, disguise, own_stream):
    a, theirs, ours = ones(torch), torch.cuda.Stream(), torch.cuda.Stream() if own_stream else None
    for value in (2, 3, 4):
        with torch.cuda.stream(theirs):
            spin(torch, theirs)
            result = fg.matmul(disguise(a.fill_(value)), disguise(a), stream=ours)
        assert value < 4 or not theirs.query(), "the host waited"
        assert (result.to_numpy() == 64 * value**2).all()


@pytest.mark.gpu
def test_gpu_a_dropped_input_lasts(torch, disguise):
    theirs, ours = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):
        with torch.cuda.stream(theirs):
            alive = weakref.ref(a := ones(torch))
            spin(torch, ours)
            result = fg.matmul(disguise(a), disguise(a), stream=ours)
            del a
            others = [torch.zeros(64, 64, dtype=torch.float16, device="cuda") for _ in range(8)]
        assert (result.to_numpy() == 64).all() and not any(x.any() for x in others)
        assert eventually(lambda alive=alive: alive() is None)


@pytest.mark.gpu
def test_gpu_an_out_is_in_order_for_its_owner(torch, disguise):
    a, c, theirs, ours = ones(torch), ones(torch), torch.cuda.Stream(), torch.cuda.Stream()
    for expected in (65, 129):
        spin(torch, ours)
        with torch.cuda.stream(theirs):
            fg.gemm(disguise(a), disguise(a), disguise(c), beta=1.0, stream=ours)
            assert (c == expected).all()


@pytest.mark.gpu
@pytest.mark.parametrize("consumer", ["torch-dlpack", "torch-cai", "cupy-dlpack", "cupy-cai"])
def test_gpu_a_consumer_waits_and_may_drop_the_result(torch, cupy, consumer):
    take = {
        "torch-dlpack": torch.from_dlpack,
        "torch-cai": lambda x: torch.as_tensor(OnlyInterface(x), device="cuda"),
        "cupy-dlpack": cupy.from_dlpack,
        "cupy-cai": lambda x: cupy.asarray(OnlyInterface(x)),
    }[consumer]
    a, ours, theirs = ones(torch), torch.cuda.Stream(), torch.cuda.Stream()
    handle = SimpleNamespace(__cuda_stream__=lambda: (0, theirs.cuda_stream))
    for value in (2, 3):
        spin(torch, ours)
        result = fg.matmul(OnlyDLPack(a), OnlyDLPack(a), value, epilogue=np.multiply, stream=ours)
        with torch.cuda.stream(theirs), cupy.cuda.Stream.from_external(handle):
            early = (view := take(result)) + 0
            spin(torch, theirs)
            late = view + 0
        del result, view
        others = [fg.matmul(OnlyDLPack(a), OnlyDLPack(a), 0, epilogue=np.multiply, stream=ours) for _ in range(8)]
        torch.cuda.synchronize()
        assert (fetched(early) == 64 * value).all() and (fetched(late) == 64 * value).all()
        assert not any(x.to_numpy().any() for x in others)


@pytest.mark.gpu
def test_gpu_a_result_outlives_its_stream(cupy):
    a, stream = cupy.asarray(ONES), cupy.cuda.Stream(non_blocking=True)
    result = fg.matmul(OnlyInterface(a), OnlyDLPack(a), stream=stream)
    del stream
    assert_same(fg.matmul(result, OnlyDLPack(a)).to_numpy(), 256 * ONES)
    del result
    cupy.cuda.runtime.deviceSynchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float32"])
def test_gpu_results_go_to_pytorch(torch, name):
    a, dtype = ones(torch), getattr(torch, name)
    for rows in (64, 0):
        result = fg.matmul(OnlyDLPack(a[:rows]), OnlyDLPack(a), out_dtype=dtype)
        for tensor in (torch.from_dlpack(result), torch.from_dlpack(result.__dlpack__(copy=True))):
            assert (tensor.dtype, tensor.device) == (dtype, a.device) and torch.equal(tensor.half(), 64 * a[:rows])


@pytest.mark.gpu
def test_gpu_frameworks_do_not_mix_and_pinned_memory_is_the_hosts(torch):
    with pytest.raises(TypeError, match="a is a PyTorch array, but b is a DLPack"):
        fg.matmul(a := ones(torch), OnlyDLPack(a))
    result = fg.matmul(pinned := OnlyDLPack(a.cpu().pin_memory()), pinned)
    assert type(result) is np.ndarray and (result == 64).all()
