"""What a benchmark case is."""

from collections.abc import Callable
from typing import Any

import attrs

OURS = "flexgemm"


@attrs.frozen
class Trial:
    """One draw of a case's data, and everyone's way to compute its result."""

    contenders: dict[str, Callable[[], Any]]
    error: Callable[[Any], float]  # of a contender's result, as a multiple of what its rounding explains
    peer_error: Callable[[Any], float] | None = None  # if the peers compute something else
    tune: Callable[[], Any] | None = None


@attrs.frozen
class Case:
    family: str
    group: str  # cases of one group share a row in the summary
    variant: str
    build: Callable[[], Trial]
    operations: float
    bytes: float  # that must cross the memory bus
    clock: str = "device"  # or "host", for the time that a call takes to return; or "wall", for that and its work
    calls: int = 1  # that a peer may make for it
    cold: bool | None = None  # whether the L2 cache is kept cold; by default, if the case is bound by memory

    @property
    def name(self) -> str:
        return f"{self.family}: {self.group} {self.variant}"


def fastest_peer(times: dict[str, float]) -> float:
    return min(seconds for name, seconds in times.items() if name != OURS)
