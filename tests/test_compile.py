"""Every stock kernel compiles for every architecture that it applies to, with no spill and no serialised wgmma."""

import itertools

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.backends.cuda import compiler
from flexgemm.planning.scheduling.choosing import ranked
from flexgemm.planning.scheduling.cost import Model
from flexgemm.planning.scheduling.space import Traits, blockings, space_of

from .support import bf16, e4m3

ARCHES = ["sm_80", "sm_89", "sm_90a", "sm_120"]
TYPES = {"wgmma": ["f2", bf16], "mma": ["f2", bf16], "dmma": ["f8"], "scalar": ["f4", "f8", "i1", "i4", "i8"]}
TYPES |= {core: [*TYPES[core], "i1"] for core in ("wgmma", "mma")}
ORDERS = list(itertools.product("CF", repeat=2))


def assert_clean(plan):
    for kernel in plan.kernels:
        resources = kernel.resources
        assert resources.spilled_bytes == 0 and not resources.serialised, (kernel.name, plan.schedule, resources)
        assert resources.shared_bytes <= plan.target.shared_bytes
        assert "#include" not in kernel.source
        if "setmaxnreg" in kernel.source:  # its warpgroups divide the whole register file, so it must be given it
            assert resources.registers == 65536 // resources.threads // 8 * 8


@pytest.mark.parametrize(("dtype", "n"), [("f2", 77), ("f2", 123), ("f4", 67), ("f4", 123), ("f8", 93)])
def test_batches_of_unaligned_cubes(dtype, n):
    a = np.empty((500, n, n), dtype)
    assert_clean(fg.Gemm().plan(a, a, arch="sm_90a"))


@pytest.mark.parametrize(("dtype", "n"), [("f2", 101), ("f4", 87), ("f4", 110), ("f4", 131), ("f8", 67)])
def test_blocks_that_share_an_sm_spill_little_for_it(dtype, n):
    a = np.empty((500, n, n), dtype)
    resources = fg.Gemm().plan(a, a, arch="sm_90a").resources
    assert 2 * resources.threads * resources.registers <= 2**16 and resources.spilled_bytes <= 16


@pytest.mark.parametrize("sizes", [(38, 292, 185), (27, 92, 141), (61, 63, 99), (79, 77, 99)], ids=str)
def test_unaligned_columns_along_k_get_more_registers(sizes):
    m, n, k = sizes
    plan = fg.Gemm().plan(np.empty((900, m, k), "f4"), np.empty((900, n, k), "f4").mT, arch="sm_90a")
    assert plan.schedule.core == "scalar" and plan.resources.registers > 128 and plan.resources.spilled_bytes <= 16


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("sizes", [(256, 256, 256), (2048, 80, 800), (4096, 4096, 32)], ids=str)
def test_interleaved_complex_products(arch, dtype, sizes):
    m, n, k = sizes
    assert_clean(fg.Gemm().plan(np.empty((m, k), dtype), np.empty((k, n), dtype), arch=arch))


def stock():
    """Each tile of the planner's space. Architectures, types, transposes, clusters and routes take turns."""
    turn = itertools.count()
    for core, types in TYPES.items():
        kinds = itertools.cycle(itertools.product(["sm_90a"] if core == "wgmma" else ARCHES, types))
        for blocking in blockings(core):
            for arch, dtype in itertools.islice(kinds, 2 if core != "scalar" else 3):
                yield pytest.param(core, blocking, arch, dtype, next(turn), id=f"{core}-{blocking}-{arch}-{dtype}")


@pytest.mark.parametrize(("core", "blocking", "arch", "dtype", "turn"), list(stock()))
@pytest.mark.sampled
def test_stock_tiles_spill_only_where_the_model_expects_it(core, blocking, arch, dtype, turn):
    sides, warps, pingpong = blocking
    a, b = (np.zeros((512, 512), dtype, order) for order in ORDERS[(turn + turn // 4) % 4])
    b, cluster = b[:, : 511 if turn % 5 == 0 else 512], [(1, 1), (2, 1), (1, 2)][turn % 3] if core == "wgmma" else None
    wanted = fg.Schedule(core=core, warps=warps, pingpong=pingpong, cluster=cluster, swap=False, split=1, stream=0)
    first = fg.Gemm(precision="native", schedule=wanted).plan(a, b, arch=arch)
    ranking = list(ranked(first.problem, first.target, wanted))
    fitting = [x for x, _ in ranking if x.tile[:2] == sides and not expects_spills(first.problem, first.target, x)]
    assert_clean(fg.Gemm(precision="native", schedule=[*fitting, first.schedule][0]).plan(a, b, arch=arch))


def expects_spills(problem, target, schedule):
    return Model(problem, target, space_of(Traits.of(problem, target), schedule)).handicap[0] > 1


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("dtype", [bf16, e4m3, "f4", "f8", "i1", "i2", "?"], ids=str)
@pytest.mark.parametrize("size", [33, 4095, 4096])
@pytest.mark.sampled
def test_default_plans(arch, dtype, size):
    a = np.zeros((size, size), dtype)
    assert_clean(fg.Gemm().plan(a, a, arch=arch))


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_blas_epilogue(arch, dtype):
    a = np.zeros((4096, 4096), dtype)
    assert_clean(fg.Gemm(epilogue=fg.epilogues.Linear(2.0, 0.5)).plan(a, a, a, arch=arch))


def test_spills_and_serialisation_are_noticed():
    heavy = fg.Schedule(core="scalar", tile=(256, 192, 16), warps=(8, 2), swap=False)
    a = np.zeros((512, 512), "f4", "C")
    assert fg.Gemm(precision="native", schedule=heavy).plan(a, a.T, arch="sm_80").resources.spilled_bytes > 0
    source = fg.Gemm().plan(a.astype(bf16), a.astype(bf16), arch="sm_90a").source
    assert compiler.cubin(
        source.replace("wgmma_commit_ptx();", "acc_0[0] += 1; wgmma_commit_ptx();"), "sm_90a"
    ).serialised


SOURCE = 'extern "C" __global__ void fill(int* x) { *x = 7; }'


def build():
    return compiler.cubin(SOURCE, "sm_80").cubin


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_the_disk_cache_serves_repairs_and_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", str(folder := tmp_path / "cache"))
    whole = build()
    (entry,) = entries(folder)
    assert folder.stat().st_mode & 0o077 == 0
    entry.write_bytes(entry.read_bytes()[:100])
    assert build() == whole
    monkeypatch.setattr(compiler, "Program", None)
    assert build() == whole


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert build().startswith(b"\x7fELF")
