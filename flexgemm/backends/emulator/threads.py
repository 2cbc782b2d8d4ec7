"""The machine as an instruction's meaning sees it: `lang.Threads`, for some of one block's threads."""

from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from ...lang import ir
from ...lang.dtypes import DType
from ...lang.instruction import Condition, Space
from .barriers import MBarrier, Meeting
from .errors import KernelError, MemoryFault
from .shared import Access

if TYPE_CHECKING:
    from .interpreter import Block


@attrs.define
class Lanes:
    home: "Block"
    ids: np.ndarray
    where: ir.Where

    @property
    def block(self) -> int:
        return self.home.index

    @property
    def blocks(self) -> int:
        return self.home.cluster.blocks

    @property
    def warps(self) -> list[int]:
        """The warps that take part, numbered across the cluster."""
        return [self.home.first_warp + warp for warp in dict.fromkeys((self.ids // 32).tolist())]

    def fail(self, message: str) -> Exception:
        return KernelError(message)

    def tensor_map(self, address: int) -> Any:
        return self.home.cluster.tensor_maps[address]

    # Memory

    def _access(self, addresses: np.ndarray, mask: np.ndarray, size: int, queue: str | None) -> Access:
        clocks = self.home.cluster.clocks
        threads = self.ids if mask.shape[-1] == len(self.ids) else self.ids[:1]
        warps = np.broadcast_to(self.home.first_warp + threads // 32, mask.shape)[mask]
        agents, epochs = np.arange(clocks.warps), clocks.epochs.copy()
        if queue not in (None, "atomic"):
            for warp in self.warps:
                agents[warp], epochs[warp] = clocks.open_group(queue, warp)
        return Access(addresses, size, warps, agents[warps], epochs[warps], queue, self.where)

    def load(
        self, space: Space, address: np.ndarray, dtype: DType, count: int, mask: Any = True, queue: str | None = None
    ) -> np.ndarray:
        address, mask = np.broadcast_arrays(address, mask)
        size, addresses = dtype.itemsize * count, address[mask].astype(np.int64)
        data = np.zeros((*mask.shape, size), np.uint8)
        if len(addresses) and space == "global":
            data[mask] = self.home.cluster.memory.load(addresses, size)
        elif len(addresses):
            data[mask] = self.home.shared.load(self._access(addresses, mask, size, queue))
        return data.view(dtype)

    def store(
        self, space: Space, address: np.ndarray, data: np.ndarray, mask: Any = True, queue: str | None = None
    ) -> None:
        address, mask = np.broadcast_arrays(address, mask)
        addresses, rows = address[mask].astype(np.int64), np.ascontiguousarray(data[mask]).view(np.uint8)
        if len(addresses) and space == "global":
            self.home.cluster.memory.store(addresses, rows)
        elif len(addresses):
            self.home.shared.store(self._access(addresses, mask, rows.shape[1], queue), rows)

    # Ordering

    def commit(self, queue: str) -> None:
        for warp in self.warps:
            self.home.cluster.clocks.commit(queue, warp)

    def wait(self, queue: str, pending: int) -> None:
        for warp in self.warps:
            self.home.cluster.clocks.wait(queue, warp, pending)

    def fence_proxy(self) -> None:
        for warp in self.warps:
            self.home.cluster.clocks.fence_proxy(warp)

    def meet(self, name: object, count: int | None = None, *, cluster: bool = False) -> Condition:
        (warp,), clocks, kernel = self.warps, self.home.cluster.clocks, self.home.cluster.kernel
        meetings, key = self.home.cluster.meetings, (None if cluster else self.block, name)
        meeting = meetings.setdefault(key, Meeting(count or kernel.threads * (kernel.cluster if cluster else 1)))
        np.maximum(meeting.clock, clocks.release(warp), out=meeting.clock)
        meeting.missing -= len(self.ids)
        if meeting.missing <= 0:
            del meetings[key]

        def met() -> bool:
            if meeting.missing <= 0:
                clocks.acquire(warp, meeting.clock)
            return meeting.missing <= 0

        return met

    def create_barrier(self, address: int, arrivals: int) -> None:
        self.store("shared", np.array([address]), np.zeros((1, 8), np.uint8))
        agent = self.home.cluster.clocks.agent("tma_load", (self.block, address))
        self.home.barriers[address] = MBarrier(arrivals, agent)

    def barrier(self, address: int, rank: int | None = None) -> "BarrierUse":
        members = self.home.cluster.members
        if rank is not None and not 0 <= rank < len(members):
            raise KernelError(f"there is no block {rank} in a cluster of {len(members)}")
        owner, warp = self.home if rank is None else members[rank], self.warps[0]
        if owner is not self.home and owner.finished:
            raise KernelError(f"block {owner.index} has exited, but its barriers are still in use by its cluster")
        if address not in owner.barriers:
            raise MemoryFault(f"no mbarrier has been initialised at byte {address} of block {owner.index}")
        writer, epoch = owner.shared.writers[address], owner.shared.written[address]
        if writer != warp and epoch > self.home.cluster.clocks.known[warp, writer]:
            raise MemoryFault("an mbarrier is used with no block or cluster barrier after its initialisation")
        return BarrierUse(self, owner, owner.barriers[address], warp)


@attrs.frozen
class BarrierUse:
    """An mbarrier, perhaps of another block, in the hands of one warp."""

    lanes: Lanes
    owner: "Block"
    state: MBarrier
    warp: int

    def arrive(self, expected_bytes: int = 0) -> None:
        self.state.update(clock=self.owner.cluster.clocks.release(self.warp), bytes=expected_bytes)

    def phase_ended(self, parity: int) -> Condition:
        def ended() -> bool:
            if self.state.phase % 2 == parity:
                return False
            self.owner.cluster.clocks.acquire(self.warp, self.state.ended)
            return True

        return ended

    def deliver(self, addresses: np.ndarray, data: np.ndarray) -> None:
        warps, agents, epochs = (
            np.full(len(addresses), x) for x in (self.warp, self.state.agent, self.state.phase + 1)
        )
        self.owner.shared.store(Access(addresses, 16, warps, agents, epochs, "tma_load", self.lanes.where), data)
        self.state.update(bytes=-data.size)
