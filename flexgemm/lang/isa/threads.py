"""Who a thread is, and how threads meet and exchange registers."""

import functools
from typing import Any

import numpy as np

from ..dtypes import boolean, i32, u32
from ..instruction import Condition, Issuer, Threads, instruction, out
from ..value import Value, as_value

WARP, WARPGROUP = 32, 128
REDUCTIONS: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum, "or": np.bitwise_or}


@instruction("mov.u32 $index, %tid.x;", {"index": out(i32)}, pure=True)
def thread_index(threads: Threads) -> Any:
    return threads.ids


@instruction("mov.u32 $index, %ctaid.x;", {"index": out(i32)}, pure=True)
def block_index(threads: Threads) -> Any:
    return threads.block


@instruction("mov.u32 $count, %nctaid.x;", {"count": out(i32)}, pure=True)
def block_count(threads: Threads) -> Any:
    return threads.blocks


@instruction("shfl.sync.idx.b32 $taken, $word, $lane, 31, -1;", {"taken": out(u32), "word": u32, "lane": i32}, scope=32)
def shuffle_word(threads: Threads, word: np.ndarray, lane: np.ndarray) -> Any:
    return np.take_along_axis(word, np.arange(len(threads.ids)) // WARP * WARP + lane % WARP, axis=-1)


def shuffle(value: Value, lane: Any) -> Value:
    """`value` as lane `lane` of this warp holds it."""
    if value.dtype.itemsize < 4:
        bits = value.view(f"u{value.dtype.itemsize}")
        return shuffle(bits.astype(u32), lane).astype(bits.dtype).view(value.dtype)
    taken: Value = shuffle_word(value[..., None].view(u32), as_value(lane, i32)[..., None])
    return taken.view(value.dtype)[..., 0]


def warp_index() -> Value:
    """This warp's index in its block. Coming from a shuffle, it is known to the compiler to be uniform."""
    return shuffle(thread_index() // WARP, 0).named("warp")


def lane_index() -> Value:
    lane: Value = thread_index() % WARP
    return lane.named("lane")


@instruction("vote.sync.ballot.b32 $mask, $vote, -1;", {"mask": out(u32), "vote": boolean}, scope=32)
def ballot(threads: Threads, vote: np.ndarray) -> Any:
    votes = vote.reshape(*vote.shape[:-1], -1, WARP)
    return (votes << np.arange(WARP, dtype=u32)).sum(-1).repeat(WARP, -1)


@functools.cache
def warp_reduction(operation: str) -> Issuer:
    """The "add", "min", "max" or "or" of a word from each lane, in one instruction."""
    dtype, ufunc = u32 if operation == "or" else i32, REDUCTIONS[operation]
    ptx = f"redux.sync.{operation}.{'b32' if dtype == u32 else 's32'} $total, $word, -1;"

    @instruction(ptx, {"total": out(dtype), "word": dtype}, name=f"warp_{operation}", scope=32)
    def meaning(threads: Threads, word: np.ndarray) -> Any:
        return ufunc.reduce(word.reshape(*word.shape[:-1], -1, WARP), -1).repeat(WARP, -1)

    return meaning


@instruction("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $elected, 1, 0, p; }", {"elected": out(i32)}, scope=32)
def elect(threads: Threads) -> Any:
    """1 in one lane of the warp. Under this test the compiler knows that a single thread runs (sm_90)."""
    return threads.ids % WARP == 0


@instruction("bar.warp.sync -1;", scope=32)
def sync_warp(threads: Threads) -> None:
    """The emulator issues it only once the whole warp has come."""


@instruction("bar.sync 0;", scope=32, blocks=True)
def sync_block(threads: Threads) -> Condition:
    return threads.meet(0)


@instruction("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", scope=32, blocks=True)
def sync_cluster(threads: Threads) -> Condition:
    """Wait for the whole cluster. It is relaxed: of the writes before it, only published mbarriers may be relied on."""
    return threads.meet("cluster", cluster=True)


@functools.cache
def set_registers(change: str, count: int) -> Issuer:
    """Hand registers back ("dec") or claim them ("inc"), leaving each thread of the warpgroup `count` (sm_90a)."""

    @instruction(f"setmaxnreg.{change}.sync.aligned.u32 {count};", name=f"set_registers_{count}", scope=128)
    def meaning(threads: Threads) -> None:
        """The emulator has no register file to divide."""

    return meaning


@instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;")
def await_earlier_kernels(threads: Threads) -> None:
    """Wait for the stream's last kernel, then let the next one start its set-up. See `lang.start_early`.

    In the other order, kernels pile up several deep, and their blocks are spread unevenly over the SMs.
    """


@instruction("griddepcontrol.launch_dependents;")
def admit_later_kernels(threads: Any) -> None:
    """Let the stream's next kernel start, once every block has come here. See `lang.overlapped`."""
