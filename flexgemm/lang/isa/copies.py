"""Asynchronous copies between global and shared memory: `cp.async` (sm_80) and the copy engine, TMA (sm_90)."""

import functools
from typing import Any

import numpy as np

from ..dtypes import boolean, i32, u8, u16, u64, unsigned
from ..instruction import Issuer, Threads, instruction
from .convert import tf32_bits


def swizzle(offset: Any, width: int) -> Any:
    """Where a byte lands in a tile whose rows are `width` bytes: eight rows' 16-byte chunks spread over all banks.

    For a width of 128, chunk c of row r moves to place c ^ (r % 8). Narrower rows share a pattern in twos or fours.
    """
    return offset ^ (offset >> 3 & width - 16)


@functools.cache
def _commit(queue: str, ptx: str, scope: int) -> Issuer:
    @instruction(ptx, name=f"{queue}_commit", scope=scope)
    def meaning(threads: Threads) -> None:
        threads.commit(queue)

    return meaning


@functools.cache
def _wait(queue: str, ptx: str, scope: int, pending: int) -> Issuer:
    @instruction(f"{ptx} {pending};", name=f"{queue}_wait_{pending}", scope=scope)
    def meaning(threads: Threads) -> None:
        threads.wait(queue, pending)

    return meaning


class Queue:
    """Asynchronous operations that are committed in groups, and finish a group at a time, in order."""

    def __init__(self, name: str, commit: str, wait: str, scope: int = 1) -> None:
        self.commit = _commit(name, commit, scope)
        self._wait = functools.partial(_wait, name, wait, scope)

    def wait(self, pending: int = 0) -> None:
        """Wait until at most `pending` of the committed groups are unfinished."""
        self._wait(pending)()


async_copies = Queue("copy", "cp.async.commit_group;", "cp.async.wait_group")
tma_stores = Queue("tma_store", "cp.async.bulk.commit_group;", "cp.async.bulk.wait_group.read")


@functools.cache
def async_copy(size: int, whole: bool = False, cached: bool = False) -> Issuer:
    """Copy 4, 8 or 16 bytes to shared memory. Only the first `valid` are read; the rest become zero.

    If `whole`, `valid` is true for all of them or false for none, which takes fewer instructions. Copies of 16 bytes
    go past the L1 cache, unless they are `cached`.
    """
    ptx = f"cp.async.{'cg' if size == 16 and not cached else 'ca'}.shared.global [$target], [$source], {size}, "
    ptx = f"{{ .reg .pred none; not.pred none, $valid; {ptx}none; }}" if whole else f"{ptx}$valid;"
    ports: dict[str, Any] = {"target": i32, "source": u64, "valid": boolean if whole else i32}

    @instruction(ptx, ports, name=f"async_copy_{size}{'_whole' * whole}")
    def meaning(threads: Threads, target: np.ndarray, source: np.ndarray, valid: np.ndarray) -> None:
        valid = valid * (size if whole else 1)
        if (source[valid > 0] % size).any() or (valid < 0).any() or (valid > size).any():
            raise threads.fail(f"cp.async needs a source aligned to {size} bytes, and 0 to {size} valid bytes")
        data = threads.load("global", source, u8, size, valid == size)
        for byte in range(valid[valid < size].max(initial=0)):
            partial = (byte < valid) & (valid < size)
            data[..., byte] |= threads.load("global", source + np.uint64(byte), u8, 1, partial)[..., 0]
        threads.store("shared", target, data, queue="copy")

    return meaning


@instruction("fence.proxy.async.shared::cta;")
def fence_proxy(threads: Threads) -> None:
    """Comes between a thread's ordinary stores to shared memory and their being read by TMA or wgmma."""
    threads.fence_proxy()


@instruction("", {"address": i32, "size": i32}, serial=True)
def leave_undefined(threads: Threads, address: int, size: int) -> None:
    """Says that shared memory may be read where nothing has written. The emulator puts NaNs there."""
    threads.store("shared", np.arange(address, address + size, 1024), np.full((size // 1024, 1024), 255, u8))
    threads.fence_proxy()


@instruction("prefetch.tensormap [$map];", {"map": u64}, serial=True)
def tma_prefetch(threads: Threads, handle: int) -> None:
    threads.tensor_map(handle)


def _box(threads: Threads, handle: int, shared: int, origin: tuple[int, ...]) -> tuple[Any, ...]:
    """A box's element type, its elements' global addresses, which are in bounds, and its chunks' shared addresses."""
    tensor = threads.tensor_map(handle)
    if shared % 128 or origin[0] * tensor.itemsize % 16:
        raise threads.fail("a TMA box must start at a multiple of 128 bytes in shared memory, and of 16 in global")
    address, inside = np.int64(tensor.pointer), np.True_
    strides = (tensor.itemsize, *tensor.strides)
    for axis, (start, count, extent, stride) in enumerate(zip(origin, tensor.box, tensor.shape, strides, strict=True)):
        index = (start + np.arange(count, dtype=np.int64)).reshape(-1, *[1] * axis)
        address, inside = address + index * stride, inside & (index >= 0) & (index < extent)
    row = tensor.box[0] * tensor.itemsize
    starts = np.arange(address.size // tensor.box[0])[:, None] * max(row, tensor.swizzle)
    chunks = swizzle(shared + (starts + np.arange(0, row, 16)).ravel(), tensor.swizzle)
    return unsigned(tensor.itemsize), address.reshape(-1, 1), inside.reshape(-1, 1), chunks


def _coordinates(rank: int) -> tuple[dict[str, Any], str]:
    return dict.fromkeys("xyzwv"[:rank], i32), "[$map, {" + ", ".join(f"${axis}" for axis in "xyzwv"[:rank]) + "}]"


@functools.cache
def tma_load(rank: int, multicast: bool = False) -> Issuer:
    """Copy a box to shared memory, with zeros for what is out of bounds, and count its bytes on a barrier.

    With multicast, the box and the count go to the same addresses in each block of the cluster that `blocks` names.
    """
    axes, source = _coordinates(rank)
    ports = {"wanted": boolean, "target": i32, "barrier": i32, "map": u64, **axes} | (
        {"blocks": u16} if multicast else {}
    )
    ptx = (
        f"@$wanted cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f"{'.multicast::cluster' * multicast} [$target], {source}, [$barrier]{', $blocks' * multicast};"
    )

    @instruction(ptx, ports, name=f"tma_load_{rank}d{'_multicast' * multicast}", serial=True)
    def meaning(threads: Threads, wanted: bool, target: int, barrier: int, handle: int, *rest: int) -> None:
        if not wanted:
            return
        dtype, addresses, inside, chunks = _box(threads, handle, target, rest[:rank])
        box = threads.load("global", addresses, dtype, 1, inside).ravel()
        data = (tf32_bits(box, ties_away=False) if threads.tensor_map(handle).tf32 else box).view(u8).reshape(-1, 16)
        for block in [b for b in range(16) if rest[rank] >> b & 1] if multicast else [None]:
            threads.barrier(barrier, block).deliver(chunks, data)

    return meaning


@functools.cache
def tma_warm(rank: int) -> Issuer:
    """Bring a box into the L2 cache. That never changes what a later load gets, so it may come before any wait."""
    axes, source = _coordinates(rank)
    ptx = f"@$wanted cp.async.bulk.prefetch.tensor.{rank}d.L2.global {source};"

    @instruction(ptx, {"wanted": boolean, "map": u64, **axes}, name=f"tma_warm_{rank}d", serial=True)
    def meaning(threads: Threads, wanted: bool, handle: int, *origin: int) -> None:
        _box(threads, handle, 0, origin)

    return meaning


@functools.cache
def tma_store(rank: int) -> Issuer:
    """Copy a box from shared memory, dropping what is out of bounds."""
    axes, target = _coordinates(rank)
    ptx = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group {target}, [$source];"

    @instruction(ptx, {"source": i32, "map": u64, **axes}, name=f"tma_store_{rank}d", serial=True)
    def meaning(threads: Threads, source: int, handle: int, *origin: int) -> None:
        dtype, addresses, inside, chunks = _box(threads, handle, source, origin)
        data = threads.load("shared", chunks[:, None], u8, 16, queue="tma_store")
        threads.store("global", addresses, data.view(dtype).reshape(-1, 1, 1), inside)

    return meaning
