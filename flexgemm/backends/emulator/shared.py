"""One block's shared memory, with the last write and the latest reads of every byte."""

from typing import NamedTuple

import numpy as np

from ...lang import ir
from .errors import MemoryFault, RaceError, located
from .ordering import Clocks

_DOERS = {"copy": "a cp.async", "tma_load": "a TMA load", "tma_store": "a TMA store", "wgmma": "a wgmma"}
_ASYNC_PROXY = ("tma_store", "wgmma")


class Access(NamedTuple):
    """Rows of `size` bytes. For each: the warp that issued it, the agent that performs it, and that agent's epoch."""

    addresses: np.ndarray
    size: int
    warps: np.ndarray
    agents: np.ndarray
    epochs: np.ndarray
    queue: str | None
    where: ir.Where


class SharedMemory:
    def __init__(self, size: int, clocks: Clocks) -> None:
        self.size, self.clocks = size, clocks
        size += -size % 1024
        self.bytes = np.zeros(size, np.uint8)
        self.writers = np.zeros(size, np.int16)
        self.written = np.zeros(size, np.int32)  # the writer's epoch; 0 where nothing has written
        self.sites = np.zeros(size, np.int16)
        self.wheres: dict[ir.Where, int] = {}
        self.atomic_sites: set[int] = set()
        self.reads: dict[int, np.ndarray] = {}  # by agent, the epoch of its latest read of each byte
        self.latest_read: dict[int, tuple[int, ir.Where]] = {}

    def _rows(self, access: Access, verb: str) -> np.ndarray:
        addresses, size = access.addresses, access.size
        if addresses.min() < 0 or addresses.max() + size > self.size:
            worst = addresses.min() if addresses.min() < 0 else addresses.max()
            raise MemoryFault(f"out-of-bounds {verb} shared memory: byte {worst} of {self.size}")
        if (addresses % size).any():
            raise MemoryFault(f"a {size}-byte access to shared memory is misaligned")
        rows: np.ndarray = addresses // size
        return rows

    def _race(self, access: Access, verb: str, agent: int, did: str, where: ir.Where) -> RaceError:
        doer = _DOERS.get(self.clocks.kinds[agent], "another warp")
        return RaceError(
            f"race in shared memory: {_DOERS.get(access.queue or '', 'a warp')} {verb} bytes that {doer} {did}, "
            f"and no wait or barrier comes between. The earlier access:{located(where)}"
        )

    def _check_writes(self, access: Access, rows: np.ndarray, verb: str) -> None:
        writers, written = (x.reshape(-1, access.size).take(rows, 0) for x in (self.writers, self.written))
        warps = access.warps[:, None]
        if verb == "reads" and access.queue != "atomic" and not written.all():
            raise MemoryFault("a read of shared memory that nothing has written yet: is a wait or a barrier missing?")
        unordered = (written > self.clocks.known[warps, writers]) & (writers != warps)
        if unordered.any():
            sites = self.sites.reshape(-1, access.size)[rows]
            if access.queue == "atomic":
                unordered &= ~np.isin(sites, list(self.atomic_sites))
            if unordered.any():
                where = list(self.wheres)[sites[unordered][0]]
                raise self._race(access, verb, writers[unordered][0], "writes", where)
        if access.queue in _ASYNC_PROXY and (ordinary := writers < self.clocks.warps).any():
            fenced = self.clocks.known[warps, np.where(ordinary, writers + self.clocks.warps, 0)]
            if (ordinary & (written > fenced)).any():
                raise RaceError(f"{_DOERS[access.queue]} reads ordinary stores with no `fence_proxy` after them")

    def load(self, access: Access) -> np.ndarray:
        rows = self._rows(access, "load from")
        self._check_writes(access, rows, "reads")
        if access.queue != "atomic":
            for agent in np.unique(access.agents).tolist():
                mine = access.agents == agent
                epoch = int(access.epochs[mine][0])
                if agent not in self.reads:
                    self.reads[agent] = np.zeros(len(self.bytes), np.int32)
                self.reads[agent].reshape(-1, access.size)[rows[mine]] = epoch
                self.latest_read[agent] = epoch, access.where
        return self.bytes.reshape(-1, access.size).take(rows, 0)

    def store(self, access: Access, data: np.ndarray) -> None:
        rows = self._rows(access, "store to")
        self._check_writes(access, rows, "overwrites")
        known_to_all = self.clocks.known[np.unique(access.warps)].min(0)
        for agent, (epoch, where) in self.latest_read.items():
            if epoch > known_to_all[agent]:
                read = self.reads[agent].reshape(-1, access.size).take(rows, 0).max(1)
                if ((read > self.clocks.known[access.warps, agent]) & (access.warps != agent)).any():
                    raise self._race(access, "overwrites", agent, "may still be reading", where)
        site = self.wheres.setdefault(access.where, len(self.wheres))
        if access.queue == "atomic":
            self.atomic_sites.add(site)
        for array, values in ((self.bytes, data), (self.writers, access.agents[:, None]), (self.sites, site)):
            array.reshape(-1, access.size)[rows] = values
        self.written.reshape(-1, access.size)[rows] = access.epochs[:, None]
        if (self.writers[access.addresses] != access.agents).any():
            raise RaceError("race in shared memory: two warps store to the same bytes at once")
