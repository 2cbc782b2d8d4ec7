"""The state of barriers, which carry clocks from the threads that arrive to the threads that wait."""

import attrs
import numpy as np

from .errors import KernelError
from .ordering import MAX_AGENTS, Clock


def _no_knowledge() -> Clock:
    return np.zeros(MAX_AGENTS, np.int32)


@attrs.define
class Meeting:
    """One use of a block, group or cluster barrier."""

    missing: int
    clock: Clock = attrs.Factory(_no_knowledge)


@attrs.define
class MBarrier:
    arrivals: int
    agent: int  # stands for the copies that are counted on it
    arrived: int = 0
    bytes: int = 0  # expected, less delivered
    phase: int = 0
    gathered: Clock = attrs.Factory(_no_knowledge)
    ended: Clock = attrs.Factory(_no_knowledge)  # what those who waited for the last phase come to know

    def update(self, *, clock: Clock | None = None, bytes: int = 0) -> None:
        """Count an arrival, if there is a clock, and a change in the bytes outstanding."""
        if clock is not None:
            if self.arrived == self.arrivals:
                raise KernelError(f"an mbarrier that expects {self.arrivals} arrivals a phase got one more")
            self.arrived += 1
            np.maximum(self.gathered, clock, out=self.gathered)
        self.bytes += bytes
        if self.arrived == self.arrivals and self.bytes == 0:
            self.arrived, self.phase = 0, self.phase + 1
            self.gathered[self.agent] = self.phase
            self.ended = self.gathered.copy()
