"""Faults that other GPU libraries of matrix products have had, each tried through every entry point that could have it.

The shared cache has its own tests.
"""

import fcntl
import gc
import tempfile
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse

import flexgemm as fg
from flexgemm.backends import device_for_host_arrays
from flexgemm.backends.cuda import gpu
from flexgemm.backends.emulator import EMULATOR, Emulator
from flexgemm.calling.dispatch import forget_calls
from flexgemm.interop import dlpack
from flexgemm.interop.base import ArrayInfo
from flexgemm.interop.mirror import Mirror
from flexgemm.kernels import counting
from flexgemm.lang.tensor import row_major
from flexgemm.layouts import Compressed, Diagonal, Gather, Quantised, Scaled, Scatter
from flexgemm.operators import MaxPlus, MinPlus, Semiring
from flexgemm.tuning import search

from . import entry_points as entries
from .entry_points import BATCHED, DENSE, EVERY, SPARSE, poisoned, product, stored_whole
from .support import GUARD, Placed, assert_same, bf16, exact, small
from .test_dlpack import OnlyDLPack

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*(beta state|invariant)")
EMULATED = device_for_host_arrays().in_host_memory
DEVICE = "cpu" if EMULATED else "cuda"


def through(*entry_points):
    return pytest.mark.parametrize("entry", entry_points, ids=lambda entry: entry.__name__)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def ones(torch, *shape):
    return torch.ones(shape, dtype=torch.half, device=DEVICE)


# Offsets past 32 bits: small matrices whose rows lie far apart, and then whole arrays of that size


@pytest.fixture
def gigabytes(request, tmp_path_factory):
    """Of the processes that share a GPU, at most two run such a test at once, and each gives its memory back."""
    if EMULATED:
        yield
        return
    turn = zlib.crc32(request.node.name.encode()) % 2
    with open(tmp_path_factory.getbasetemp().parent / f"turn-{turn}", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        gc.collect()
        Placed(np.zeros(1)).values()  # a pool shrinks when its stream is waited for
        pytest.importorskip("torch").cuda.empty_cache()


class Spread:
    """Arrays side by side, between guards, in rows that lie 2^27 bytes apart. Nothing between the rows is touched.

    So row 32 is 2^31 halves from the first, and row 64 is 2^32 halves or 2^31 floats from it.
    """

    ROWS, WIDTH, PITCH = 72, 2**13, 2**27

    def __init__(self, file):
        self.device, size = device_for_host_arrays(), self.ROWS * self.PITCH
        self.buffer = self.device.upload(np.memmap(file, "u1", "w+", 0, size), 0) if EMULATED else None
        self.buffer = self.buffer or self.device.allocate(size, 0)
        self.image, self.used = np.full((self.ROWS, self.WIDTH), GUARD, "u1"), 256
        self.rows = range(self.buffer.pointer, self.buffer.pointer + size, self.PITCH)

    def _view(self, image, x):
        dtype, shape, strides = x.info
        steps = [s * dtype.itemsize for s in strides]
        steps = [s // self.PITCH * self.WIDTH or s for s in steps]
        return np.ndarray(shape, dtype, image, x.offset, steps)

    def put(self, values, *, axis=0, offset=0):
        """`axis` runs down the rows, and reaches their last few."""
        rest = np.moveaxis(values, axis, 0)[0]
        strides = list(row_major(rest.shape))
        strides.insert(axis, (self.ROWS - 1) // (values.shape[axis] - 1) * self.PITCH // values.itemsize)
        info, first = ArrayInfo(values.dtype, values.shape, tuple(strides)), self.used + offset * values.itemsize
        x = Mirror(self.device, info, SimpleNamespace(pointer=self.rows[0]), first)
        self._view(self.image, x)[...] = values
        self.used += (rest.nbytes // 256 + 2) * 256
        assert self.used <= self.WIDTH
        sent = self.device.upload(self.image, 0)
        for at, row in enumerate(self.rows):
            self.device.copy(row, sent.pointer + at * self.WIDTH, self.WIDTH, 0)
        return x

    def values(self, out):
        """No other byte of the rows may have changed."""
        image = np.empty_like(self.image)
        for row, line in zip(self.rows, image, strict=True):
            self.device.download(row, line, 0)
        self._view(self.image, out)[...] = self._view(image, out)
        assert (image == self.image).all()
        return self._view(image, out)


@pytest.fixture
def spread(gigabytes):
    with tempfile.TemporaryFile() as file:  # which stays sparse
        yield (made := Spread(file))
        del made.buffer


@through(*DENSE)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.sampled
def test_far_rows(entry, axis, spread, rng):
    a, b, c = small(rng, (3, 72, 72))
    *inputs, out = (spread.put(x, axis=axis) for x in (a, b, c, poisoned(c.shape, "f2")))
    entry(*inputs, epilogue=np.add, out=out)
    assert_same(spread.values(out), exact(a, b) + c)


def route(name, words, offset=0, fields=None, **schedule):
    """`words` are among those with which the plan describes its routes."""
    fields = {"schedule": fg.Schedule(swap=False, **schedule)} | (fields or {})
    return pytest.param(words, offset, fields, id=name, marks=[pytest.mark.hopper] * (schedule["core"] == "wgmma"))


ROUTES = pytest.mark.parametrize(
    ("words", "offset", "fields"),
    [
        route("tma", ["TMA"], core="wgmma"),
        route("async", ["cp.async", "predicated stores"], core="mma", loop="multistage"),
        route("gathered", ["gathered", "predicated stores"], 1, core="mma", pack=False),
        route("packed", ["packed, then TMA", "predicated stores"], 1, core="wgmma", pack=True),
        route("registers", ["in registers"], 0, {"transform_a": np.abs}, core="wgmma", inline=True),
        route("partials", ["partial reductions"], 0, {"epilogue": lambda x: x - x.max(1, keepdims=True)}, core="mma"),
    ],
)


def assert_routes(plan, words):
    described = " ".join(route for one in plan._passes for route in one.routes.values())
    assert all(word in described for word in words), described


@ROUTES
@pytest.mark.parametrize("axis", [0, 1])
def test_far_rows_by_each_route(words, offset, fields, axis, spread, rng):
    (a, b), spec = small(rng, (2, 72, 72)), fg.Gemm(**fields)
    *inputs, out = (spread.put(x, axis=axis, offset=offset) for x in (a, b, poisoned(a.shape, "f2")))
    spec(*inputs, out=out)
    assert_same(spread.values(out), spec.reference(a, b))
    assert_routes(spec.plan(*inputs, out=out), words)


def quantised(put, words, scales, zeros):
    return Quantised(put(words), put(scales, axis=1), put(zeros, axis=1), length=64, bits=8, group=64)


BACKWARDS = np.arange(72, dtype="i4")[::-1]
KERNELS = {  # a function of `put` and of what draws values gives the arguments; and the fields
    "batch": (lambda put, x: (put(x((72, 16, 16))), put(x((72, 16, 16)))), {}),
    "tiny batch": (lambda put, x: (put(x((72, 4, 3, 3))), put(x((72, 4, 3, 3)))), {}),
    "vectors": (lambda put, x: (put(x((72, 72))), put(x(72))), {}),
    "diagonal": (lambda put, x: (put(x((72, 72))), Diagonal(put(x(72)))), {}),
    "operand reduced": (lambda put, x: (put(x((72, 72))),) * 2, {"transform_a": lambda x: x - x.max(0)}),
    "result reduced": (lambda put, x: (put(x((72, 72))),) * 2, {"epilogue": lambda acc: acc.max(0)}),
    "shared k": (lambda put, x: (put(x((72, 72))),) * 2, {"schedule": fg.Schedule(split=2, tile=(64, 64, 32))}),
    "unstaged": (lambda put, x: (put(x((72, 72), "f4")),) * 2, {"schedule": fg.rules.NAIVE}),
    "float32 pieces": (lambda put, x: (put(x((72, 72), "f4")),) * 2, {"schedule": fg.Schedule(core="mma")}),
    "float64": (lambda put, x: (put(x((72, 72), "f8")),) * 2, {}),
    "complex": (lambda put, x: (put(x((72, 72), "c8")),) * 2, {}),
    "gather": (lambda put, x: (Gather(put(x((72, 72))), put(BACKWARDS)), put(x((72, 72)))), {}),
    "scales": (
        lambda put, x: (
            Scaled(put(x((72, 256), "i1")), put(2 ** x((72, 2), "f4")), (1, 128)),
            put(x((256, 72), "i1"), axis=1),
        ),
        {},
    ),
    "codes": (
        lambda put, x: (put(x((72, 64))), quantised(put, x((72, 16), "i4"), 2 ** abs(x((1, 72))), x((1, 72), "u1"))),
        {"schedule": fg.Schedule(inline=True, swap=True)},
    ),
    "sparse": (
        lambda put, x: (Compressed(put(BACKWARDS[::-1]), put(BACKWARDS), put(x(72)), 72), put(x((72, 72)))),
        {},
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_far_rows_in_each_kernel(name, spread):
    def arguments(put):
        rng = np.random.default_rng(0)
        return KERNELS[name][0](put, lambda shape, dtype="f2": small(rng, shape, dtype))

    spec = fg.Gemm(**KERNELS[name][1])
    expected = spec.reference(*arguments(lambda x, axis=0: x))
    out = spread.put(poisoned(expected.shape, "c8" if name == "complex" else "f4"))
    spec(*arguments(spread.put), out=out)
    assert_same(spread.values(out), expected)


@pytest.mark.parametrize("combine", [None, np.add])
def test_far_rows_of_a_scatter(combine, spread, rng):
    a, b, c = small(rng, (3, 72, 72))
    fg.matmul(spread.put(a), spread.put(b), out=Scatter(out := spread.put(c), spread.put(BACKWARDS), combine))
    assert_same(spread.values(out), exact(a, b)[::-1] + (c if combine else 0))


@pytest.mark.parametrize("along_k", [False, True])
def test_far_groups(along_k, spread, rng):
    x, w, sizes = small(rng, (72, 16)), small(rng, (72, 16) if along_k else (3, 16, 16)), np.array([33, 34, 5])
    parts = [slice(stop - size, stop) for size, stop in zip(sizes, sizes.cumsum(), strict=True)]
    if along_k:
        left, expected = spread.put(x.T, axis=1), np.stack([exact(x[part].T, w[part]) for part in parts])
    else:
        left, expected = spread.put(x), np.concatenate([exact(x[part], y) for part, y in zip(parts, w, strict=True)])
    fg.ragged_matmul(left, spread.put(w), spread.put(sizes), out=(out := spread.put(poisoned(expected.shape, "f2"))))
    assert_same(spread.values(out), expected)


@pytest.mark.parametrize("subscripts", ["abk,kc->cab", "kab,kc->acb", "abc->cba", "abk,kc,cd->dab"])
def test_far_modes(subscripts, spread, rng):
    sizes = {"a": 9, "b": 3, "k": 8, "c": 5, "d": 2}
    arrays = [small(rng, [sizes[x] for x in term], "f4") for term in subscripts.partition("->")[0].split(",")]
    expected = np.einsum(subscripts, *arrays)
    fg.einsum(subscripts, *map(spread.put, arrays), out=(out := spread.put(poisoned(expected.shape, "f4"))))
    assert_same(spread.values(out), expected)


PERIOD = 61
REPEATS = 3 if EMULATED else 2**25 // PERIOD + 9


def assert_tall(torch, rng, width, call, reference, *, by_columns=False):
    """On a GPU, `a` and `out` have over 2^31 elements each. Their rows repeat, but not after a power of two."""
    top, b = small(rng, (PERIOD, width)), small(rng, (width, width))
    a, right, expected = (torch.from_numpy(np.float16(x)).to(DEVICE) for x in (top, b, reference(top, b)))
    a = a.repeat(REPEATS, 1)
    out = a.new_full(a.shape[::-1], np.nan).T if by_columns else torch.full_like(a, np.nan)
    call(a, right, out=out)
    wrong = [not (part == expected).all() for part in out.unflatten(0, (REPEATS, PERIOD)).split(2**15)]
    del a, out  # or a failure's traceback would keep them
    assert not any(wrong)


@through(*DENSE)
@pytest.mark.sampled
def test_large_arrays(entry, torch, gigabytes, rng):
    assert_tall(torch, rng, 64, entry, exact)


@ROUTES
def test_large_arrays_by_each_route(words, offset, fields, torch, gigabytes, rng):
    spec, width = fg.Gemm(**fields), 64 + 3 * offset
    assert_tall(torch, rng, width, spec, spec.reference)
    a = unbacked("f2", 2**25 + 500, width)
    assert_routes(spec.plan(a, unbacked("f2", width, width), arch="H100"), words)


def by_tiny_blocks(a, b, out):
    fg.matmul(a.view(-1, 4, 4), b[:4, :4], out=out.view(-1, 4, 4))


CENTRED = fg.Gemm(transform_a=lambda x: x - x.max(1, keepdims=True))
FOLDS = {
    "diagonal": (67, lambda a, b, out: fg.matmul(a, Diagonal(b[0]), out=out), lambda a, b: a * b[0]),
    "tiny batch": (64, by_tiny_blocks, lambda a, b: exact(a.reshape(-1, 4), b[:4, :4]).reshape(a.shape)),
    "operand reduced": (64, CENTRED, CENTRED.reference),
    "transposed": (67, lambda a, b, out: fg.matmul(a, Diagonal(b[0]), out=out), lambda a, b: a * b[0]),
}


@pytest.mark.parametrize("name", FOLDS)
def test_large_arrays_in_folds(name, torch, gigabytes, rng):
    assert_tall(torch, rng, *FOLDS[name], by_columns=name == "transposed")


def unbacked(dtype, *shape, order="C"):
    """An array with no memory, which is enough to plan with."""
    strides = row_major(shape) if order == "C" else row_major(shape[::-1])[::-1]
    return Mirror(EMULATOR, ArrayInfo(np.dtype(dtype), shape, strides), SimpleNamespace(pointer=0))


PACKED = {"schedule": fg.Schedule(pack=True, stages=3), "workspace": 2**40}
COUNTING = {  # for each kernel that counts through the elements, its arguments, given an n that scales their number
    "fold": lambda x, n: ((x("f2", n, 67), Diagonal(x("f2", 67))), None, {}),
    "reduce": lambda x, n: ((x("f2", n, 67), x("f2", 67, 8)), None, {"transform_a": lambda a: a - a.argmax() % 3}),
    "pack": lambda x, n: ((x("f2", n, 67), x("f2", 67, 8)), None, PACKED),
    "transpose": lambda x, n: ((x("f4", n, 67), Diagonal(x("f4", 67))), x("f4", n, 67, order="F"), {}),
    "combine": lambda x, n: ((x("f2", n, 8), x("f2", 8, 67)), Scatter(x("f4", 5, 67), x("u1", n), np.add), {}),
}


@pytest.mark.parametrize("name", COUNTING)
def test_kernels_count_past_32_bits(name, monkeypatch, rng):
    """The kernels that a large array gets are compiled, and then run on a small one."""

    def sources(draw, n):
        arrays, out, fields = COUNTING[name](draw, n)
        return {x.source: x for x in fg.Gemm(**fields).plan(*arrays, out=out, arch="H100").kernels}

    def drawn(dtype, *shape, order="C"):
        return small(rng, shape, dtype, order)

    narrow, large = sources(unbacked, 2**20 + 1), sources(unbacked, 2**27 + 1)
    assert (wide := large.keys() - narrow.keys()) and all(large[x].resources.registers for x in wide)
    narrow = sources(drawn, 45)
    monkeypatch.setattr(counting, "MAX_COUNT", 0)
    assert sources(drawn, 43).keys() - narrow.keys()
    arrays, out, fields = COUNTING[name](drawn, 43)
    expected = fg.Gemm(**fields).reference(*arrays)
    if name == "combine":
        np.add.at(total := out.matrix.copy(), out.rows, expected)
        assert_same(fg.matmul(*arrays, out=out).matrix, total)
    else:
        assert_same(fg.matmul(*arrays, out=out, **fields), expected)


# Views


@through(*DENSE)
@pytest.mark.sampled
def test_misaligned_views_after_aligned_ones(entry, rng):
    """The last has an odd width within an aligned pitch."""
    a, b = small(rng, (2, 24, 24))
    for offset, width in ((0, 24), (1, 24), (0, 17)):
        left, right, out = (Placed(x, (24, 1), offset) for x in (a, b[:, :width], poisoned((24, width), "f2")))
        entry(left.array, right.array, out=out.array)
        assert_same(out.values(), exact(a, b[:, :width]))


def in_csr(torch, x):
    """On the memory of a contiguous matrix, with indices that are as misaligned as it is."""
    (m, n), skipped = x.shape, x.storage_offset()
    indices = np.arange(m + 1) * n, np.tile(np.arange(n), m)
    indices = (torch.from_numpy(np.pad(y, (skipped, 0)).astype("i4")).to(x.device)[skipped:] for y in indices)
    return torch.sparse_csr_tensor(*indices, x.view(-1), x.shape)


def of_tensors(torch, entry, a, b):
    a = a if entry in DENSE else in_csr(torch, a)
    return entry(a, in_csr(torch, b) if entry in SPARSE else b).cpu().to_dense()


@through(*EVERY)
def test_a_sliced_tensor_after_a_whole_one(entry, torch):
    data, right = torch.arange(129, device=DEVICE).half(), ones(torch, 16, 8)
    for left in (data[:128].view(8, 16), data[1:].view(8, 16)):
        assert torch.equal(of_tensors(torch, entry, left, right), (left.double() @ right.double()).half().cpu())


@through(*DENSE)
def test_a_byte_offset_in_dlpack(entry):
    class Offset(OnlyDLPack):
        def __dlpack__(self, **options):
            dlpack._opened(capsule := super().__dlpack__(**options), "a")[0].byte_offset = 32
            return capsule

    data, out = np.arange(12, dtype="f4"), poisoned((2, 2), "f4")
    entry(Offset(data[:4].reshape(2, 2)), np.eye(2, dtype="f4"), out=out)
    assert_same(out, [[8, 9], [10, 11]])


@through(*EVERY)
def test_lazy_conjugates_and_minus_signs(entry, torch):
    x = torch.tensor([[1 + 2j]], device=DEVICE)
    assert [of_tensors(torch, entry, x, y).item() for y in (x, x.mH)] == [-3 + 4j, 5]
    assert [of_tensors(torch, entry, y.imag, x.real).item() for y in (x, x.conj(), x.conj())] == [2, -2, -2]


def test_lazy_values_for_a_sparse_plan(torch):
    x = torch.tensor([1 + 2j], device=DEVICE)
    plan = fg.SparsePlan(*[in_csr(torch, x[None])] * 2)
    assert [plan(x, y).values().item() for y in (x, x.conj())] == [-3 + 4j, 5]


@through(*DENSE)
@pytest.mark.sampled
def test_out_may_be_an_operand_or_the_addend(entry, rng):
    """There are more tiles than run at once, so the late ones would read what the early ones wrote."""
    n, schedule = (48, fg.Schedule(core="scalar", tile=(16, 16, 16), warps=(1, 1))) if EMULATED else (2048, None)
    a, fields = small(rng, (n, n), "f4"), {"schedule": schedule} if schedule else {}
    x, c, square = Placed(a), Placed(a), exact(a, a)
    entry(x.array, x.array, c.array, epilogue=np.add, out=c.array, **fields)
    assert_same(c.values(), square + a)
    entry(x.array, x.array, out=x.array, **fields)
    assert_same(x.values(), square)
    entry(a, a, out=a, **fields)
    assert_same(a, square)


# Zeros, and nothing at all


@pytest.mark.parametrize("zero", [0, -0.0, np.float32(0)], ids=repr)
@pytest.mark.parametrize(
    "update",
    [
        fg.gemm,
        lambda a, b, c, **factors: fg.gemm(stored_whole(a), b, c, **factors),
        lambda a, b, c, **factors: fg.einsum("ik,kj->ij", a, b, out=c, **factors),
        lambda a, b, c, **factors: fg.einsum("ik,kl,lj->ij", a, np.eye(3, dtype="f4"), b, out=c, **factors),
    ],
    ids=["gemm", "sparse", "einsum", "chain"],
)
def test_a_zero_factor_skips_its_nans(update, zero):
    a, b = np.ones((2, 3), "f4"), np.ones((3, 2), "f4")
    assert np.isnan(update(a, b, poisoned((2, 2), "f4"), beta=zero + 1)).all()
    assert (update(a, b, poisoned((2, 2), "f4"), beta=zero) == 3).all()
    assert (update(a * np.nan, b, np.full((2, 2), 7, "f4"), alpha=zero, beta=1.0) == 7).all()


@through(*DENSE, entries.sparse_times_dense)
def test_with_no_terms_the_epilogue_still_runs(entry):
    dtype = bf16 if entry in DENSE else "f4"
    a, b, bias = np.ones((128, 0), dtype), np.ones((0, 128), dtype), np.tile([-1, 2], 64).astype(dtype)
    result = product(entry, a, b, bias, epilogue=lambda acc, bias: np.maximum(acc + bias, 0))
    assert_same(result, np.tile([0, 2], (128, 64)))
    assert_same(product(entry, a[:3], b[:, :3], operator=MinPlus()), np.full((3, 3), np.inf))


@through(*EVERY)
def test_empty_sizes(entry):
    for *batch, m, n, k in [(0, 4, 3), (4, 0, 3), (4, 3, 0), *[(0, 4, 3, 2)] * (entry in BATCHED)]:
        a, b = np.ones((*batch, m, k), "f4"), np.ones((k, n), "f4")
        assert_same(product(entry, a, b), a @ b)
        assert not (k and fg.Gemm().plan(a, b).kernels)


@pytest.mark.parametrize("sizes", [[0, 3, 0, 5], [0, 0], []], ids=str)
def test_empty_groups_have_no_gradient(sizes, torch):
    x, expected = np.ones((8, 16), "f2"), np.reshape(sizes, (-1, 1, 1)) * np.ones((16, 16))
    out, placed = Placed(poisoned(expected.shape, "f2")), Placed(x)
    fg.ragged_matmul(placed.view((16, 8), (1, 16)), placed.array, Placed(np.array(sizes, int)).array, out=out.array)
    assert_same(out.values(), expected)
    outs = poisoned(expected.shape, "f2")
    fg.grouped_matmul([x[:size].T for size in sizes], [x[:size] for size in sizes], out=list(outs))
    assert_same(outs, expected)
    if sizes:
        w = ones(torch, len(sizes), 16, 16).requires_grad_()
        fg.ragged_matmul(ones(torch, 8, 16), w, sizes).sum().backward()
        assert_same(w.grad.cpu(), expected)


@pytest.mark.parametrize("sizes", [[0, 0], [2, 3], [0, 8], [8, 0]], ids=str)
def test_rows_past_the_last_group_are_zeros_and_so_are_their_gradients(sizes, torch):
    w = np.ones((2, 4, 4), "f2") * np.float16([1, 2])[:, None, None]
    expected = np.repeat([4, 8, 0], [*sizes, 8 - sum(sizes)])[:, None] * np.ones(4)
    inputs = [Placed(x).array for x in (np.ones((8, 4), "f2"), w, np.array(sizes))]
    fg.ragged_matmul(*inputs, epilogue=lambda acc: acc + 5, out=(out := Placed(poisoned((8, 4), "f2"))).array)
    assert_same(out.values(), np.where(expected, expected + 5, 0))
    x = ones(torch, 8, 4).requires_grad_()
    y = fg.ragged_matmul(x, torch.from_numpy(w).to(DEVICE), torch.tensor(sizes, device=DEVICE))
    y.sum().backward()
    assert_same(torch.stack([y.detach(), x.grad]).cpu(), [expected] * 2)


# Streams, graphs and workspaces. With no GPU, test_dlpack.py runs streams on a stand-in for the driver.

DEPTHS = pytest.mark.parametrize("k", [64, 1025], ids=["direct", "packed"])


@pytest.mark.gpu
@through(*DENSE)
@DEPTHS
def test_work_goes_on_torchs_stream(entry, k, torch):
    a, b, side = ones(torch, 64, k), ones(torch, k, 64), torch.cuda.Stream()
    entry(a, b)
    torch.cuda.synchronize()
    for value in (0.5, 0.25):  # on the current stream, and then on one that is named
        with torch.cuda.stream(side):
            out, sizes = torch.full_like(a[:, :64], np.nan), sizes_for(entry, a)
            entry(a, b, out=out, **sizes)
            side.synchronize()
            torch.cuda._sleep(400_000_000)
            a.fill_(value)
            result = entry(a, b) if value == 0.5 else None
        result = entry(a, b, out=out, stream=side, **sizes) if result is None else result
        assert not side.query(), "the call waited for the GPU"
        side.synchronize()
        assert (result == k * value).all()


def sizes_for(entry, a):
    """For a call that is given a stream, they must be made on that one."""
    axis = {entries.ragged: 0, entries.ragged_along_k: 1}.get(entry)
    return {} if axis is None else {"sizes": entries.full(a, (1,), a.shape[axis], "int64")}


@pytest.mark.gpu
@through(*DENSE)
def test_work_goes_on_cupys_stream(entry):
    cupy = pytest.importorskip("cupy")
    code = 'extern "C" __global__ void spin() { for (long t = clock64(); clock64() < t + 400000000;); }'
    spin, side = cupy.RawKernel(code, "spin"), cupy.cuda.Stream(non_blocking=True)
    a, out = cupy.ones((64, 64), "f2"), cupy.ones((64, 64), "f2")
    spin.compile()
    a.fill(1)
    entry(a, a)
    entry(a, a, out=out, **(sizes := sizes_for(entry, a)))
    for value in (2, 3):
        cupy.cuda.Device().synchronize()
        with side:
            spin((1,), (1,), ())
            a.fill(value)
            result = entry(a, a) if value == 2 else None
        result = entry(a, a, out=out, stream=side, **sizes) if result is None else result
        assert not side.done, "the call waited for the GPU"
        side.synchronize()
        assert (result == 64 * value**2).all()


@pytest.mark.gpu
@through(*SPARSE, entries.sparse_times_dense)
def test_sparse_work_goes_on_torchs_stream(entry, torch):
    values, b = torch.ones(2, 64, 64, device="cuda")
    a, b = in_csr(torch, values), in_csr(torch, b) if entry in SPARSE else b
    entry(a, b)
    a.values().fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        a.values().fill_(2)
        result = entry(a, b)
    side.synchronize()
    assert (result.cpu().to_dense() == 128).all()


def captured(torch, call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    return graph, result


@pytest.mark.gpu
@through(*DENSE)
@DEPTHS
def test_a_graph_replays_on_new_values(entry, k, torch):
    a, b = ones(torch, 64, k), ones(torch, k, 64)
    graph, result = captured(torch, lambda: entry(a, b))
    entry(torch.zeros_like(a), b)
    a.fill_(0.5)
    graph.replay()
    assert (result == k / 2).all()


@pytest.mark.gpu
@through(*DENSE)
def test_a_graph_keeps_its_workspace(entry, torch):
    """The product is so long and thin that its K is shared, where the entry point can do that."""

    def long_product(n):
        a, b, out = ones(torch, n, 2**16), ones(torch, 2**16, n), torch.empty(n, n, device="cuda")
        return lambda: entry(a, b, out=out)

    graph, result = captured(torch, first := long_product(16))
    assert (captured(torch, first)[1] == 2**16).all()  # that graph is destroyed
    assert (long_product(48)() == 2**16).all()
    forget_calls()
    gc.collect()
    torch.cuda.empty_cache()
    others = [torch.full((2**size,), np.nan, device="cuda") for size in range(8, 23)]
    for _ in range(2):
        result.fill_(np.nan)
        graph.replay()
        assert (result == 2**16).all() and all(x.isnan().all() for x in others)


@pytest.mark.gpu
@through(*DENSE)
def test_two_streams_do_not_share_a_workspace(entry, torch):
    lefts, b = [ones(torch, 16, 2**16) * value for value in (1, 2)], ones(torch, 2**16, 16)
    outs, streams = torch.full((2, 20, 16, 16), np.nan, device="cuda"), [torch.cuda.Stream() for _ in lefts]
    entry(lefts[0], b, out=torch.empty_like(outs[0, 0]))
    torch.cuda.synchronize()
    for stream, a, results in zip(streams, lefts, outs, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # so that both start together, with all their calls queued
            for out in results:
                entry(a, b, out=out)
    torch.cuda.synchronize()
    assert (outs[0] == 2**16).all() and (outs[1] == 2**17).all()


# Devices and side operands


@through(*DENSE)
def test_a_call_runs_on_its_arrays_device(entry):
    """A second emulator stands in for a second GPU. Neither can reach the other's memory."""
    first, second, x = Emulator(), Emulator(), np.ones((4, 4), "f4")
    first.label, second.label = "cuda:0", "cuda:1"
    for device in (first, second):
        a, out = (Mirror.of(y, device) for y in (x, poisoned((4, 4), "f4")))
        entry(a, a, out=out)
        assert_same(out, x @ x)
    with pytest.raises(ValueError, match=r"is on cuda:0, but \S+ is on cuda:1"):
        entry(Mirror.of(x, first), a, out=out)


def test_a_launch_leaves_the_current_gpu_as_it_was(monkeypatch):
    contexts, seen, device = [10], [], object.__new__(gpu.Gpu)
    driver = SimpleNamespace(
        cuCtxGetCurrent=lambda: (0, contexts[-1]),
        cuCtxPushCurrent=lambda context: (0, contexts.append(context)),
        cuCtxPopCurrent=contexts.pop,
    )
    device.context, device._function = 11, lambda kernel: None
    monkeypatch.setattr(gpu, "cu", driver)
    monkeypatch.setattr(gpu, "Launcher", lambda *_: SimpleNamespace(launch=lambda *_: seen.append(contexts[-1])))
    device.load([x.launch for x in fg.Gemm().plan(*np.ones((2, 8, 8), "f2"), arch="A100").kernels])([], 0)
    assert seen == [11] and contexts == [10]


@through(*DENSE)
def test_a_side_operand_on_the_host_is_named(entry):
    x, out = Placed(np.ones((4, 4), "f4")).array, Placed(np.full((4, 4), 7, "f4"))
    with pytest.raises(ValueError, match=r"operands\[0\]\S* is on the host"):
        entry(x, x, np.ones(4, "f4"), epilogue=np.add, out=out.array)
    with pytest.raises(ValueError, match=r"\.scales? is on the host"):
        entry(Scaled(x, np.ones((4, 1), "f4")), x, out=out.array)
    assert (out.values() == 7).all()
    entry(x, x, out=out.array)
    assert (out.values() == 4).all()


@through(entries.ragged, entries.ragged_along_k)
def test_group_sizes_on_the_host_are_copied(entry, torch):
    x = ones(torch, 4, 4)
    for sizes in ([4], np.array([4]), torch.tensor([4])):
        assert (entry(x, x, sizes=sizes) == 4).all()


@through(*EVERY)
def test_inner_sizes_that_differ_are_refused(entry):
    a = np.ones((2, 5), "f4")
    with pytest.raises(ValueError, match=r"(?s)(?=.*\b5\b)(?=.*\b3\b)"):
        product(entry, a, np.ones((3, 7), "f4"))
    assert_same(product(entry, a, a.T), np.full((2, 2), 5))


def test_tuning_an_update_in_place_does_not_apply_it(tmp_path, monkeypatch, rng):
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", str(tmp_path))
    for name, value in {"PROPOSED": 2, "CLIMBS": 1, "MAX_CALLS": 1, "HEAT": 1, "FINAL": 1}.items():
        monkeypatch.setattr(search, name, value)
    a, b, c = (Placed(small(rng, (24, 24)), strides, 2) for strides in [(24, 1), (1, -26), (32, 1)])
    before = [x.values() for x in (a, b, c)]
    tuned = fg.Gemm(epilogue=np.add).tune(a.array, b.array, c.array, out=c.array, budget=2 if EMULATED else 15)
    assert len(tuned.trials[0]) > 1 and all(trial.microseconds > 0 for trial in tuned.trials[0])
    for x, values in zip((a, b, c), before, strict=True):
        assert_same(x.values(), values)
    tuned.plan(a.array, b.array, c.array, out=c.array)
    forget_calls()
    assert_same(c.values(), exact(*before[:2]) + before[2])


# Arithmetic


@through(*EVERY)
def test_float32_is_not_silently_tf32(entry):
    """Only a large product goes to the tensor cores unasked."""
    sizes = (16,) if EMULATED else (128, 2048) if entry in DENSE else (128,)
    for n, fields in [*((n, {}) for n in sizes), *[(32, {"schedule": fg.Schedule(core="mma")})] * (entry in DENSE)]:
        a = np.full((n, n), 1 + 2**-20, "f4")
        assert_same(product(entry, a, np.eye(n, dtype="f4"), **fields), a)


@through(*EVERY)
@pytest.mark.sampled
def test_semirings_start_from_their_own_zero(entry):
    inf, top = np.inf, 2**31 - 1
    for operator, dtype, row, column, expected in [
        (MaxPlus(), "f4", [-1, -2, -3], [-4, -5, -6], -5),
        (MinPlus(), "f4", [inf], [1], inf),
        (Semiring(np.logaddexp, np.add, -inf), "f4", [-inf, -inf], [0, -inf], -inf),
        (MinPlus(), "i4", [top, top], [top, 1], top),
    ]:
        a, b = np.array([row], dtype), np.array([column], dtype).T
        assert_same(product(entry, a, b, operator=operator), [[expected]])


@through(*EVERY)
def test_integers_do_not_pass_through_floats(entry):
    assert product(entry, np.int32([[2**24 + 1, 1]]), np.int32([[1], [2]])).item() == 2**24 + 3
    assert product(entry, np.full((1, 3), 127, "i1"), np.full((3, 1), 127, "i1"), dtype="i4").item() == 3 * 127**2


# Large sparse products


@through(*SPARSE)
@pytest.mark.parametrize("n", [24, *(pytest.param(n, marks=pytest.mark.gpu) for n in (600, 1291))])
def test_memory_follows_the_entries_and_not_the_terms(entry, n, monkeypatch):
    """1291^3 terms are more than 32 bits count."""
    device, taken, a = device_for_host_arrays(), [], scipy.sparse.csr_array(np.ones((n, n)))
    allocate = device.allocate
    monkeypatch.setattr(device, "allocate", lambda size, stream: taken.append(size) or allocate(size, stream))
    c = entry(a, a)
    assert c.nnz == n * n and (c.data == n).all()
    assert 0 < sum(taken) < 120 * c.nnz


def column_and_row(torch, n, dtype):
    values = torch.arange(n, device="cuda").remainder(5).add(1).to(dtype)
    index = torch.arange(n + 1, device="cuda", dtype=torch.int32)
    column = torch.sparse_csr_tensor(index, torch.zeros_like(index[:n]), values, (n, 1))
    return column, torch.sparse_csr_tensor(index[::n].clone(), index[:n], values, (1, n))


@pytest.mark.gpu
@through(entries.spgemm_by_rows, entries.spgemm_by_tiles)
def test_past_2_31_entries_the_pointers_have_64_bits(entry, torch, gigabytes):
    n = 46_400
    a, b = column_and_row(torch, n, torch.int8)
    c = entry(a, b, out_dtype=torch.int8)
    assert torch.equal(c.crow_indices(), n * torch.arange(n + 1, device="cuda"))
    parts = (x.split(4096) for x in (c.col_indices().view(n, n), c.values().view(n, n), a.values()))
    for columns, values, left in zip(*parts, strict=True):
        assert (columns == b.col_indices()).all() and (values == left[:, None] * b.values()).all()


@pytest.mark.gpu
def test_a_result_that_cannot_fit(torch):
    with pytest.raises(MemoryError, match="1,440,000,000,000 bytes of a result with 90,000,000,000 entries"):
        fg.spgemm(*column_and_row(torch, 300_000, torch.float64))
    assert fg.spgemm(*column_and_row(torch, 3, torch.float64)).values().tolist() == [1, 2, 3, 2, 4, 6, 3, 6, 9]
