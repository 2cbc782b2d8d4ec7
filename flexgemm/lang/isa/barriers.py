"""mbarriers (sm_90): eight bytes of shared memory that count arrivals, and bytes from the copy engine."""

import numpy as np

from ..dtypes import i32
from ..instruction import Condition, Threads, instruction


@instruction("mbarrier.init.shared::cta.b64 [$barrier], $arrivals;", {"barrier": i32, "arrivals": i32}, serial=True)
def mbarrier_init(threads: Threads, barrier: int, arrivals: int) -> None:
    threads.create_barrier(barrier, arrivals)


@instruction("fence.mbarrier_init.release.cluster;")
def mbarrier_publish(threads: Threads) -> None:
    """Comes between initialising barriers and the block or cluster barrier after which they are used."""


@instruction("mbarrier.arrive.shared::cta.b64 _, [$barrier];", {"barrier": i32}, serial=True)
def mbarrier_arrive(threads: Threads, barrier: int) -> None:
    threads.barrier(barrier).arrive()


@instruction(
    "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, $barrier, $rank; "
    "mbarrier.arrive.shared::cluster.b64 _, [remote]; }",
    {"barrier": i32, "rank": i32},
    serial=True,
)
def mbarrier_arrive_at(threads: Threads, barrier: int, rank: int) -> None:
    """Arrive at the barrier with the same address in block `rank` of the cluster."""
    threads.barrier(barrier, rank).arrive()


@instruction(
    "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $size;", {"barrier": i32, "size": i32}, serial=True
)
def mbarrier_expect(threads: Threads, barrier: int, size: int) -> None:
    """Arrive, and hold the phase open until `size` more bytes have been copied in."""
    threads.barrier(barrier).arrive(size)


@instruction(
    "{ .reg .pred done; WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [$barrier], $parity; @!done bra WAIT; }",
    {"barrier": i32, "parity": i32},
    blocks=True,
)
def mbarrier_wait(threads: Threads, barrier: np.ndarray, parity: np.ndarray) -> Condition:
    """Wait for the end of the latest phase of this parity. A new barrier counts as having just ended an odd phase."""
    waits = set(zip(barrier.ravel().tolist(), parity.ravel().tolist(), strict=True))
    conditions = [threads.barrier(address).phase_ended(bit) for address, bit in waits]
    return lambda: all(condition() for condition in conditions)
