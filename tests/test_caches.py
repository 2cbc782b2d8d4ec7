"""The cache on disk survives what happens to it, and every cache is bounded, so that new shapes leak nothing."""

import errno
import gc
import hashlib
import importlib
import itertools
import os
import pkgutil
import signal
import sys
import tempfile
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from cuda.bindings import driver as cu

import flexgemm as fg
from flexgemm.backends import TARGETS, device_for_host_arrays
from flexgemm.backends.cuda import compiler, driver
from flexgemm.backends.emulator import Emulator
from flexgemm.calling import dispatch, keys
from flexgemm.calling.groups import dispatch as groups
from flexgemm.memo import Bounded
from flexgemm.planning.scheduling import store
from flexgemm.sparse import queue

from .array_kinds import NumPy, calls, check, printed_by, scaled
from .test_compile import SOURCE, build, entries
from .test_dlpack import OnlyDLPack

TARGET, NAIVE = TARGETS["sm_80"], fg.rules.derive(fg.rules.Stage())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def remember(*names):
    store.add(TARGET, store.Findings(winners=dict.fromkeys(names, NAIVE)))


def remembered():
    return list(store.stored(TARGET).winners)


# On disk


def test_eight_processes_share_a_cold_cache(folder):
    """They are forked after the import and before any call, which leaves each free to use the GPU."""
    script = """if True:
        import multiprocessing, os, numpy as np
        from flexgemm import Gemm
        context, a = multiprocessing.get_context("fork"), np.ones((24, 24), "f2")
        barrier = context.Barrier(8)
        def work():
            barrier.wait()
            os.write(1, f"{Gemm()(a, a).sum()},{hash(Gemm().plan(a, a).kernels[-1].binary.cubin)} ".encode())
        children = [context.Process(target=work) for _ in range(8)]
        for step in ("start", "join"):
            for child in children:
                getattr(child, step)()
        assert not any(child.exitcode for child in children)
    """
    first, *others = printed_by(script).split()
    assert first.startswith("13824.0,") and others == [first] * 7
    kept = [path.read_bytes() for path in entries(folder)]
    assert len(kept) == len(compiler.cached_files()) > 0
    assert all(x[:32] == hashlib.sha256(x[32:]).digest() for x in kept)


def written_within(limit, work, *, killed):
    """In a process whose files cannot pass `limit` bytes. A longer write fails or, if it is `killed`, ends it there."""
    script = f"""if True:
        import resource, signal, sys
        from flexgemm.backends import TARGETS
        from flexgemm.backends.cuda import compiler
        from flexgemm.planning.scheduling import store
        sys.dont_write_bytecode = True
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))
        try:
            print({work})
        except OSError as error:
            print(error)
    """
    return printed_by(script, -signal.SIGXFSZ * killed)


COMPILING = f"compiler.cubin({SOURCE!r}, 'sm_80').cubin.hex()"
STORING = "store.add(TARGETS['sm_80'], store.Findings(TARGETS['sm_80'].rates))"


def test_a_process_is_killed_while_it_writes_a_kernel(folder):
    written_within(100, COMPILING, killed=True)
    (draft,) = entries(folder)
    assert draft.stat().st_size == 100 and not compiler.cached_files()
    os.utime(draft, (0, 0))  # it is removed once it is too old to be a live process's
    assert build().startswith(b"\x7fELF") and entries(folder) == compiler.cached_files()


def test_a_process_is_killed_while_it_writes_the_store(folder):
    remember("old")
    before = set(folder.rglob("*"))
    written_within(100, STORING, killed=True)
    assert set(folder.rglob("*")) > before and remembered() == ["old"]
    remember("new")
    assert set(folder.rglob("*")) == before and remembered() == ["old", "new"]


def test_a_full_disk(folder):
    remember("old")
    before = entries(folder)
    cubin, message = written_within(100, f"{COMPILING}, flush=True); print({STORING}", killed=False).splitlines()
    assert str(store.path_for(TARGET)) in message and os.strerror(errno.EFBIG) in message
    assert entries(folder) == before and remembered() == ["old"]
    assert bytes.fromhex(cubin) == build()


def test_a_read_only_cache_still_serves(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    whole, _ = build(), remember("old")
    (folder / "kernels").chmod(0o755)
    with monkeypatch.context() as patch:
        for owner, name in [(os, "mkdir"), (os, "chmod"), (os, "utime"), (os, "replace"), (tempfile, "mkstemp")]:
            patch.setattr(owner, name, refuse)
        assert compiler.cubin(SOURCE, "sm_89").registers > 0
        patch.setattr(compiler, "Program", None)
        assert build() == whole and remembered() == ["old"]
        with pytest.raises(OSError, match="Read-only"):
            remember("new")
    remember("new")
    assert remembered() == ["old", "new"]


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]])
def test_an_entry_that_is_empty_short_or_changed_is_rebuilt(damage, folder):
    whole, (entry,) = build(), entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert build() == whole and entry.read_bytes().endswith(whole)


def test_the_oldest_kernels_make_room(folder, monkeypatch):
    monkeypatch.setattr(compiler, "CACHE_BYTES", most := 3 * len(build()))
    compiler._store.cache_clear()
    for value in range(5):
        last = compiler.cubin(SOURCE.replace("7", str(value)), "sm_80").cubin
    kept = [path.read_bytes() for path in entries(folder)]
    assert sum(map(len, kept)) <= most and any(x.endswith(last) for x in kept)


def test_the_store_never_outgrows_what_can_be_read(folder, monkeypatch):
    remember("old")
    monkeypatch.setattr(store, "MAX_BYTES", store.path_for(TARGET).stat().st_size + 10)
    with pytest.raises(ValueError, match=r"would have over .* bytes"):
        remember("new")
    assert remembered() == ["old"]


@pytest.mark.parametrize("history", ["in a shared folder", "left open", "deleted while in use"])
def test_the_cache_is_private_and_holds_only_cubins_and_json(history, folder):
    if history == "deleted while in use":
        build()
        folder.rename(folder.with_name("gone"))
    else:
        for path in [folder, *[folder / "kernels", folder / "tuning"] * (history == "left open")]:
            path.mkdir()
            path.chmod(0o777)
    whole, _ = build(), remember("old")
    assert {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()} == {"kernels": 0o700, "tuning": 0o700}
    (kernel,), text = compiler.cached_files(), store.path_for(TARGET).read_text()
    assert kernel.read_bytes()[32:].partition(b"\0")[2] == whole and text.startswith('{"format": 1')
    assert {path for path in entries(folder) if path.suffix != ".lock"} == {kernel, store.path_for(TARGET)}


def test_another_users_kernels_are_never_loaded(folder, monkeypatch):
    build()
    compiled, program, stranger = [], compiler.Program, os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: stranger)
    monkeypatch.setattr(compiler, "Program", lambda *arguments: compiled.append(1) or program(*arguments))
    assert build().startswith(b"\x7fELF") and compiled
    with pytest.raises(PermissionError, match="belongs to another user; set FLEXGEMM_CACHE_DIR"):
        remember("new")


# In memory

# Their keys come from small, fixed sets: GPUs, number types, and the forms of instructions.
FINITE = "backends._warn_once", "backends.cuda.driver.", "backends.cuda.gpu.gpu", "backends.cuda.events._spare_stream"
FINITE += "lang.functions.", "lang.isa.", "sparse.by_rows._sizes"


def memos():
    """Every function of the loaded modules that remembers its results, by name."""
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("flexgemm.")]
    found = [x for module in modules for x in vars(module).values() if hasattr(type(x), "cache_info")]
    return {f"{x.__module__}.{x.__name__}".removeprefix("flexgemm."): x for x in found}


def test_every_memo_has_a_bound():
    for module in pkgutil.walk_packages(fg.__path__, "flexgemm."):
        if not {"ops", "cupy", "torch", "jax", "__main__"} & {*module.name.split(".")}:
            importlib.import_module(module.name)
    unbounded = [name for name, x in memos().items() if x.cache_info().maxsize is None]
    assert unbounded and not [name for name in unbounded if not name.startswith(FINITE)]


def test_the_tables_of_calls_stay_within_their_bounds(monkeypatch):
    tables = [(dispatch, "_calls"), (groups, "_groups"), (groups, "host_groups"), (queue, "_programs")]
    for module, table in tables:
        monkeypatch.setattr(module, table, Bounded(2))
    for rows, name in itertools.product(range(6, 10), ["matmul", "grouped", "spgemm"]):
        check(*calls(NumPy(), 0, rows)[name])
    assert all(0 < len(getattr(module, table)) <= 2 for module, table in tables)


def test_short_lived_array_classes_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(keys, "MAX_READERS", most := len(keys.READERS) + 1)
    a = np.ones((2, 2), "f2")
    for _ in range(3):
        assert (fg.matmul(a.view(type("Fleeting", (np.ndarray,), {})), a) == 2).all()
    assert len(keys.READERS) <= most


@pytest.mark.parametrize("name", list(calls(NumPy(), 0)))
def test_a_call_keeps_no_array_even_until_the_next_collection(name, monkeypatch):
    made, device, kind = [], device_for_host_arrays(), NumPy()

    def watched(make):
        return lambda *arguments: made.append(weakref.ref(x := make(*arguments))) or x

    for owner, method in [(kind, "put"), (kind, "sparse"), (device, "allocate"), (device, "upload")]:
        monkeypatch.setattr(owner, method, watched(getattr(owner, method)))
    gc.disable()
    try:
        for _ in ("cold", "warm"):
            check(*calls(kind, 0, rows=11)[name])
        assert made and not any(x() is not None for x in made)
    finally:
        gc.enable()


def blocks_outside_the_caches():
    """How many blocks of memory Python holds, once every bounded cache is empty."""
    for memo in memos().values():
        if memo.cache_info().maxsize is not None:
            memo.cache_clear()
    for table in (dispatch._calls, dispatch.host_groups, groups._groups, queue._programs):
        table.clear()
    sys._clear_type_cache()
    gc.collect()
    return sys.getallocatedblocks()


def test_changing_shapes_leave_nothing_outside_the_bounded_caches():
    """In a process of its own, where nothing else allocates. Keeping one object for each shape would fail it."""
    script = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); import {__name__} as x; x.grow()"
    assert int(printed_by(script)) < SHAPES


SHAPES = 120


def grow():
    """Print the growth over `SHAPES` new shapes. The dense kernels are not run, which would take far longer."""
    os.environ["FLEXGEMM_DEVICE"], counts = "emulator", []
    for first in (300, 300 + SHAPES):
        for name in ("spgemm", "tiled"):
            check(*calls(NumPy(), 0, first // 10)[name])
        with mock.patch.object(Emulator, "_run", lambda *arguments: None):
            for rows in range(first, first + SHAPES):
                x, y = np.ones((rows, 16), "f2"), np.ones((16, 16), "f2")
                fg.gemm(x, y, x.copy(), alpha=float(rows), beta=1.0)
                fg.grouped_matmul([x, x[:5]], [y, y])
        counts.append(blocks_outside_the_caches())
    print(counts[1] - counts[0])


@pytest.mark.gpu
def test_a_hundred_thousand_calls_on_changing_shapes_leak_nothing(monkeypatch):
    """4,000 shapes, of which the first 1,000 fill the caches. Other processes use the card, so only ours is counted."""
    torch, device = pytest.importorskip("torch"), device_for_host_arrays()
    monkeypatch.setattr(dispatch._calls, "most", 100)
    spec = fg.Gemm(epilogue=scaled, schedule=fg.Schedule(tile=(64, 64, 64), cluster=(1, 1), split=1, swap=False))
    left, right = (torch.ones(1024, 1024, dtype=torch.float16, device="cuda") for _ in range(2))
    shapes = list(itertools.product(range(64, 224, 8), range(64, 224, 8), range(64, 144, 8)))
    np.random.default_rng(0).shuffle(shapes)

    def run(shapes):
        for at, (m, n, k) in enumerate(shapes):
            a, b = left[:m, :k], right[:k, :n]
            for scale in range(25):
                result = spec(a, b, float(scale))
            if at % 100 == 0:  # these wait for the GPU, and take memory from flexgemm's own pool
                assert (result == 24 * k).all()
                assert (spec(OnlyDLPack(a), OnlyDLPack(b), 2.0).to_numpy() == 2 * k).all()
                assert (spec(np.ones((m, k), "f2"), np.ones((k, n), "f2"), 2.0) == 2 * k).all()

    def used():
        gc.collect()
        torch.cuda.synchronize()
        attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT
        with device:
            pooled = int(driver.check(cu.cuMemPoolGetAttribute(device.pool, attribute)))
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return np.array([torch.cuda.memory_allocated(), pooled, len(device._functions), resident])

    run(shapes[:1000])
    before = used()
    run(shapes[1000:])
    tensors, pooled, kernels, resident = used() - before
    assert tensors <= 0 and pooled <= 0 and kernels == 0 and resident < 16 * 2**20
