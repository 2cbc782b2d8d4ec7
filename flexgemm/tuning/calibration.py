"""Micro-benchmarks of a GPU's peak rates. They work on zeros, which keeps it under its power limit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import lang
from ..backends import Device, Rates
from ..kernels.group import Group
from ..lang import Size, Slot, Tensor, Tile, TileLayout, Value, arange, loop, variable, when
from ..lang.dtypes import DType, f16, f32, f64, i64, u32
from ..lang.isa import memory
from ..lang.isa.copies import fence_proxy
from ..lang.isa.matrix import double_mma, mma
from ..lang.isa.threads import WARP
from ..lang.monoids import along
from ..operators.cores import CORES

THREADS, BLOCKS_PER_SM = 256, 4
CHAINS = 8  # independent sums, or loads, that a thread has in flight
TILE = 128, 256, 64
SECONDS, REPEATS = 1e-3, 5  # for one run, if the data sheet is right


def _keep(sink: Tensor, values: Value) -> None:
    """A use of these zeros that the compiler cannot rule out."""
    with when(along(0)(np.add, values.reshape(-1))[0] == 1):
        sink[0] = 1


def multiply_adds(turns: Value, sink: Tensor, dtype: DType) -> None:
    lang.configure(threads=THREADS)
    sums = variable(factor := sink[arange(CHAINS)].astype(dtype))
    for _ in loop(0, turns, unroll=32):
        sums[...] = lang.fma(sums, factor, factor)
    _keep(sink, sums)


def warp_products(turns: Value, sink: Tensor, dtype: DType, hopper: bool) -> None:
    lang.configure(threads=THREADS)
    zeros = sink[arange(4 * CHAINS)].reshape(CHAINS, 4)
    multiply, factor = (double_mma(hopper), zeros[0].astype(f64)) if dtype == f64 else (mma(f16, f16), zeros[0])
    sums = variable(zeros, dtype)
    for _ in loop(0, turns, unroll=4):
        multiply(sums, factor, factor[:2])
    _keep(sink, sums)


def warpgroup_products(turns: Value, sink: Tensor) -> None:
    lang.configure(threads=THREADS)
    layouts = [TileLayout(f16, (rows, TILE[2]), 1) for rows in TILE[:2]]
    left, right = (Tile(layout, lang.allocate(layout.bytes)) for layout in layouts)
    for tile in (left, right):
        for i, j in Group(THREADS, lang.thread_index()).cover(tile.layout, 1, at_once=8):
            tile[i, j] = sink[0].astype(f16)
    fence_proxy()
    lang.sync_block()
    core = CORES["wgmma"](lang.warp_index(), (THREADS // WARP, 1), left.layout, right.layout, f32, False, True)
    total = core.accumulator()
    for _ in loop(0, turns):
        total.add_product(left, right)
        core.settle(pending=1)
    _keep(sink, total.read())


def reads(turns: Value, sink: Tensor, data: Tensor) -> None:
    """The blocks go round `data`, whose length is such that no SM soon sees the same part again."""
    lang.configure(threads=THREADS)
    total, (chunks, _, _) = variable(0, u32, shape=(CHAINS, 4)), data.shape
    for turn in loop(0, turns):
        chunk = (turn.astype(i64) * lang.block_count() + lang.block_index()) % chunks
        total += memory.load("global", data.address((chunk, arange(CHAINS), 4 * lang.thread_index())), u32, 4)
    _keep(sink, total)


def measure(device: Device, seconds: float = SECONDS) -> Rates:
    target, chunk = device.target, CHAINS * THREADS * 16
    sheet, blocks, sink = target.rates, BLOCKS_PER_SM * target.sms, Tensor.of(Slot(0), u32, [4 * CHAINS])
    far, near = (max(size // chunk, 1) | 1 for size in (16 * target.cache_bytes, target.cache_bytes // 4))
    zeros = device.upload(np.zeros(far * chunk, np.uint8), 0)

    def rate(expected: float, amount: int, kernel: Callable[..., None], *arguments: Any) -> float:
        """`amount` is a block's operations, or its bytes, in one turn."""
        turns = max(1, round(seconds * expected * 1e12 / (blocks * amount)))
        program = device.load([lang.launch(kernel, blocks, Size(turns), sink, *arguments)])
        timer = device.timer([lambda stream: program([zeros.pointer], stream)])
        return float(f"{blocks * turns * amount / min(timer()[0] for _ in range(REPEATS)) / 1e12:.4g}")

    def bandwidth(expected: float, chunks: int) -> float:
        return rate(expected, chunk, reads, Tensor.of(Slot(0), u32, (chunks, CHAINS, 4 * THREADS)))

    products = 2 * CHAINS * THREADS // WARP * 16 * 8  # for each value of k
    warps = rate(sheet.mma, products * 16, warp_products, f32, target.has_tma)
    return Rates(
        wgmma=rate(sheet.wgmma, 2 * int(np.prod(TILE)), warpgroup_products) if target.has_wgmma else warps,
        mma=warps,
        dmma=rate(sheet.dmma, products * 8, warp_products, f64, target.has_tma),
        single=rate(sheet.single, 2 * CHAINS * THREADS, multiply_adds, f32),
        double=rate(sheet.double, 2 * CHAINS * THREADS, multiply_adds, f64),
        memory=bandwidth(sheet.memory, far),
        cache=bandwidth(sheet.cache, near),
    )
