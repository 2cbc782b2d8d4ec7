"""Calls whose arrays will differ only in their addresses: rehearsed with no memory, and then just launched."""

import collections
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, cast

from ..backends import Device, Program
from ..backends.device import Buffer
from ..interop.mirror import on_stream
from ..lang import Launch, round_up
from ..memo import memoised

Work = Callable[[Device, Sequence[int]], object]  # it makes calls on mirrors at these addresses, each with an `out`
KEPT_BYTES = 32 * 2**20  # a workspace up to this size stays with its stream, for allocating takes longer than launching
_APART = 2**42  # more than any array's bytes
_spares = collections.defaultdict[tuple[Device, int], list[tuple[int, Buffer]]](list)


class _Take:
    """What some work would launch. Its made-up addresses count from `first`: the arrays', then the workspace's."""

    def __init__(self, work: Work, device: Device, residues: Sequence[int], first: int) -> None:
        self.launches: list[tuple[Program, Sequence[Any]]] = []
        self.addresses = [(first + at) * _APART + residue for at, residue in enumerate(residues)]
        self.workspace, self.taken, self.workspace_bytes = (first + len(residues)) * _APART, 0, 0
        token = _take.set(self)
        try:
            work(_stand_in(device), self.addresses)
        finally:
            _take.reset(token)


_take: ContextVar[_Take] = ContextVar("take")


class _StandIn:
    """A device that loads kernels on a real one, but only notes their launches."""

    in_host_memory = False

    def __init__(self, device: Device) -> None:
        self.device, self.label, self.target, self.check_size = device, device.label, device.target, device.check_size

    def load(self, launches: Sequence[Launch]) -> Program:
        program = self.device.load(launches)

        def note(words: Sequence[Any], stream: int) -> None:
            take = _take.get()
            take.launches.append((program, list(words)))
            take.taken = 0  # a call's temporaries end with it

        return note

    def allocate(self, size: int, stream: int) -> Buffer:
        take = _take.get()
        start, take.taken = take.taken, round_up(take.taken + size, 256)
        take.workspace_bytes = max(take.workspace_bytes, start + size)
        return SimpleNamespace(pointer=take.workspace + start)


@memoised
def _stand_in(device: Device) -> Device:
    return cast(Device, _StandIn(device))


class Rehearsed:
    """For addresses with these `residues` modulo 16. What is written must not overlap anything else."""

    def __init__(self, work: Work, device: Device, stream: int, residues: Sequence[int]) -> None:
        self.work, self.device, self.stream, self.spares = work, device, stream, _spares[device, stream]
        take, other = (_Take(work, device, residues, first) for first in (0, 1))  # a word that moves is an address
        self.workspace_bytes = take.workspace_bytes
        self.launches = []
        for (program, words), (_, moved) in zip(take.launches, other.launches, strict=True):
            places = [(at, *divmod(x, _APART)) for at, x in enumerate(words) if x != moved[at]]
            patches = [(at, number, offset - (*residues, 0)[number]) for at, number, offset in places]
            self.launches.append((program, list(words), patches))

    def __call__(self, addresses: list[int]) -> None:
        if not self.workspace_bytes:
            return self._launch(addresses)
        try:
            size, workspace = spare = self._workspace()
        except MemoryError:  # an ordinary call finds a smaller plan
            with on_stream(self.stream):
                self.work(self.device, addresses)
            return None
        self._launch([*addresses, workspace.pointer])
        return self.spares.append(spare) if size <= KEPT_BYTES else None

    def _workspace(self) -> tuple[int, Buffer]:
        """No other thread has it while this one launches, and the stream puts its uses in order."""
        if self.workspace_bytes <= KEPT_BYTES:
            try:
                if (spare := self.spares.pop())[0] >= self.workspace_bytes:
                    return spare
            except IndexError:
                pass
        return self.workspace_bytes, self.device.allocate(self.workspace_bytes, self.stream)

    def _launch(self, addresses: list[int]) -> None:
        for program, constants, patches in self.launches:
            words = constants.copy()
            for at, number, offset in patches:
                words[at] = addresses[number] + offset
            program(words, self.stream)
