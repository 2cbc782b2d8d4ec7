"""Every stock kernel compiles for every architecture that it applies to, with no spill and no serialised wgmma."""

import concurrent.futures
import itertools
import multiprocessing

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.backends.cuda import compiler
from flexgemm.planning.choosing import SHAPES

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


def stock():
    """Each tile on each architecture. Types, transposes, clusters and routes take turns across them."""
    turn = itertools.count()
    for core, shapes in SHAPES.items():
        for shape, arch, dtype in itertools.product(shapes, ["sm_90a"] if core == "wgmma" else ARCHES, TYPES[core]):
            most = (
                128 * 64
                if np.dtype(dtype).itemsize == 8
                else 128 * 256
                if (dtype, arch) == ("f4", "sm_90a")
                else 128 * 128
            )
            if core != "scalar" or shape[0] * shape[1] <= most:
                yield pytest.param(core, shape, arch, dtype, next(turn), id=f"{core}-{shape}-{arch}-{dtype}")


@pytest.mark.parametrize(("core", "shape", "arch", "dtype", "turn"), list(stock()))
def test_stock_tiles(core, shape, arch, dtype, turn):
    m, n, *warps, pingpong = shape
    a, b = (np.zeros((512, 512), dtype, order) for order in ORDERS[(turn + turn // 4) % 4])
    cluster = [(1, 1), (2, 1), (1, 2)][turn % 3] if core == "wgmma" else None
    depth = min(
        (64 if core == "mma" else 256 if core == "dmma" and arch == "sm_90a" else 128) // a.itemsize,
        128 if core != "scalar" else 64,
    )
    schedule = fg.Schedule(core=core, tile=(m, n, depth), warps=warps, pingpong=pingpong, cluster=cluster, swap=False)
    assert_clean(
        fg.Gemm(precision="native", schedule=schedule).plan(a, b[:, : 511 if turn % 5 == 0 else 512], arch=arch)
    )


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("dtype", [bf16, e4m3, "f4", "f8", "i1", "i2", "?"], ids=str)
@pytest.mark.parametrize("size", [33, 4095, 4096])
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
    assert compiler.cubin(source.replace("wgmma_commit();", "acc_0[0] += 1; wgmma_commit();"), "sm_90a").serialised


SOURCE = 'extern "C" __global__ void fill(int* x) { *x = 7; }'


def build(_=None):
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


def test_processes_share_a_cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", str(tmp_path))
    with concurrent.futures.ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        assert set(pool.map(build, range(8))) == {build()}
    assert len(entries(tmp_path)) == 1
