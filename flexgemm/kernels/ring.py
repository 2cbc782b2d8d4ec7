"""The mbarriers between the specialised loop's warps. All of its barrier arithmetic is here."""

from typing import Any

import numpy as np

from ..lang import Value, allocate, arange, lane_index, loop, sync_warp, thread_index, variable, when
from ..lang.isa.barriers import mbarrier_arrive, mbarrier_arrive_at, mbarrier_expect, mbarrier_init, mbarrier_wait


class Barriers:
    """An array of mbarriers. The block, or the cluster, must synchronise between making them and using them."""

    def __init__(self, count: int, arrivals: int, name: str) -> None:
        self.address = allocate(8 * count, 8, name=name)
        with when(thread_index() == 0):
            mbarrier_init(self[arange(count)], arrivals)

    def __getitem__(self, index: Any) -> Value:
        address: Value = self.address + 8 * index
        return address

    def arrive(self, index: Any, blocks: int = 1) -> None:
        """Arrive once for this warp: here, or in each of the cluster's `blocks` blocks."""
        sync_warp()
        lane = lane_index()
        with when(lane < blocks):
            if blocks == 1:
                mbarrier_arrive(self[index])
            else:
                mbarrier_arrive_at(self[index], lane)


class Ring:
    """Slots that a producer fills and consumers empty, in order, round and round.

    A slot is full when its bytes have all come. It is empty when every consumer warp has released it, in every block
    of the cluster, since a block's loads also land in the others.
    """

    def __init__(self, slots: int, consumer_warps: int, cluster: int) -> None:
        self.slots, self.cluster = slots, cluster
        self.full = Barriers(slots, 1, "full")
        self.empty = Barriers(slots, consumer_warps * cluster, "empty")


class Cursor:
    """One thread's place in a ring."""

    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.slot, self.lap = variable(0, name="slot"), variable(0, name="lap")  # only the lap's parity is kept

    def advance(self) -> None:
        self.slot += 1
        with when(self.slot == self.ring.slots):
            self.slot[...] = 0
            self.lap ^= 1

    def skip(self, count: Value) -> None:
        laps, self.slot[...] = (self.slot + count) // self.ring.slots, (self.slot + count) % self.ring.slots
        self.lap ^= laps % 2

    # The producer

    def claim(self, size: Any) -> Value:
        """Wait until the slot is empty, and give the barrier that counts `size` bytes into it."""
        mbarrier_wait(self.ring.empty[self.slot], self.lap ^ 1)
        barrier = self.ring.full[self.slot].named("barrier")
        mbarrier_expect(barrier, size)
        return barrier

    def drain(self) -> None:
        """In a cluster, a block must outlive the other blocks' arrivals on its barriers."""
        for _ in loop(0, self.ring.slots) if self.ring.cluster > 1 else ():
            mbarrier_wait(self.ring.empty[self.slot], self.lap ^ 1)
            self.advance()

    # A consumer

    def wait(self) -> None:
        mbarrier_wait(self.ring.full[self.slot], self.lap)

    def release(self, behind: int = 0) -> None:
        """Release this slot, or one before it."""
        slot = np.where(self.slot < behind, self.slot + self.ring.slots, self.slot) - behind if behind else self.slot
        self.ring.empty.arrive(slot, self.ring.cluster)


class Turns:
    """Has two teams use the tensor cores alternately. It also keeps a team from waiting on a slot a lap too early."""

    def __init__(self, team_warps: int) -> None:
        self.barriers = Barriers(2, team_warps, "turns")

    def wait(self, team: Value, tiles_before: Value) -> None:
        """Until the other team has issued the products of the block's previous tile."""
        mbarrier_wait(self.barriers[team], (tiles_before - 1) // 2 % 2)

    def hand_over(self, team: Value) -> None:
        self.barriers.arrive(1 - team)
