"""What is known to have happened before what, in one cluster: vector clocks, to the grain of a warp.

Whatever touches shared memory is an agent: a warp, one of its asynchronous queues, or the copies that end on one
mbarrier. Each agent's work is numbered in epochs. `known[warp, agent]` is the latest epoch of that agent which the warp
has waited for, directly or through others. Data moves at once, when an operation is issued; that is sound because
every access that could tell the difference is reported as a race.
"""

import collections
from collections.abc import Hashable

import numpy as np

from .errors import KernelError

MAX_AGENTS = 1024
Clock = np.ndarray


class Clocks:
    def __init__(self, warps: int) -> None:
        self.warps = warps
        self.known = np.zeros((warps, MAX_AGENTS), np.int32)
        self.epochs = np.ones(warps, np.int32)
        # Agent w is warp w. Agent `warps + w` is the same warp as TMA and wgmma see it: up to its last proxy fence.
        self.kinds = ["threads"] * (2 * warps)
        self._agents: dict[Hashable, int] = {}
        self._committed: collections.Counter[tuple[str, int]] = collections.Counter()

    def agent(self, kind: str, owner: Hashable) -> int:
        if (kind, owner) not in self._agents:
            if len(self.kinds) == MAX_AGENTS:
                raise KernelError(f"the emulator follows at most {MAX_AGENTS} warps, queues and barriers in a cluster")
            self._agents[kind, owner] = len(self.kinds)
            self.kinds.append(kind)
        return self._agents[kind, owner]

    def release(self, warp: int) -> Clock:
        """All that the warp knows and has done so far, for a barrier to pass on."""
        clock: Clock = self.known[warp].copy()
        clock[warp] = self.epochs[warp]
        self.epochs[warp] += 1
        return clock

    def acquire(self, warp: int, clock: Clock) -> None:
        np.maximum(self.known[warp], clock, out=self.known[warp])

    def fence_proxy(self, warp: int) -> None:
        """The ordinary writes that this warp made or waited for become visible to TMA and wgmma."""
        self.known[warp, self.warps : 2 * self.warps] = self.release(warp)[: self.warps]

    def open_group(self, queue: str, warp: int) -> tuple[int, int]:
        """The agent and the epoch of what the warp adds to a queue now. A warpgroup shares its wgmma queue."""
        return self.agent(queue, warp // 4 if queue == "wgmma" else warp), self._committed[queue, warp] + 1

    def commit(self, queue: str, warp: int) -> None:
        self._committed[queue, warp] += 1

    def wait(self, queue: str, warp: int, pending: int) -> None:
        agent, epoch = self.open_group(queue, warp)
        self.known[warp, agent] = max(self.known[warp, agent], epoch - 1 - pending)
