"""A call that is ready to launch: its plan, bound to a device and to a framework's allocator and streams."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import Device, Target, device_for_host_arrays
from ..component import Role, map_arguments
from ..interop import framework_of
from ..interop.mirror import FRAMEWORK as MIRRORS
from ..interop.mirror import Mirror, Uploads
from ..kernels.schedule import Schedule
from ..lang.dtypes import u8
from ..lang.shared import round_up
from ..memo import memoised
from ..planning.aliasing import hazards, overlaps_itself, written_tensors
from ..planning.choosing import choose
from ..planning.lowering import Lowered, lower
from ..planning.problem import Problem
from .arguments import Arguments, Found


@memoised
def planned(problem: Problem, target: Target, wanted: Schedule) -> tuple[Schedule, Lowered]:
    schedule = choose(problem, target, wanted)
    return schedule, lower(problem, schedule, target)


@memoised
def _loaded(problem: Problem, device: Device, wanted: Schedule) -> Any:
    device.check_size(
        math.prod((*problem.batch, *(round_up(max(n, 1), 32) for n in (problem.m, problem.n, problem.k))))
        * (not problem.is_empty)
    )
    lowered = planned(problem, device.target, wanted)[1]
    return device.load(lowered.launches), lowered.workspace_bytes


class DeviceCall:
    def __init__(self, arguments: Arguments, home: Found) -> None:
        framework, like, device = home.framework, home.array, home.device
        assert device is not None
        posed, wanted = arguments.posed()
        problem, given = posed.problem, not posed.new_results
        if given and any(map(overlaps_itself, written_tensors(problem))):
            raise ValueError("out has elements that share their memory, as a broadcast array does")
        self.hazards, self.clashes = hazards(problem) if given and not problem.is_empty else ([], [])
        self.device, self.several, self.note_written = device, posed.several, _noter(arguments.values["out"])
        self.launch, workspace_bytes = _loaded(problem, device, wanted)
        self.pointer = framework.pointer
        self.current_stream, self.on_stream = framework.stream_getter(like), framework.stream_setter(like)
        self.allocate_results = [framework.allocator(like, shape, dtype) for shape, dtype in posed.new_results]
        self.allocate_workspace = framework.allocator(like, (workspace_bytes,), u8) if workspace_bytes else None
        self.allocate_copy = {
            hazard.other: framework.allocator(like, (hazard.span[1] - hazard.span[0] + 16,), u8)
            for hazard in self.hazards
        }

    def run(self, words: list[Any], out: Any) -> Any:
        """Launch, and give the result. Temporaries are freed on return, which the allocator orders after the launch."""
        stream = self.current_stream()
        if out is None:
            results = []
            for allocate in self.allocate_results:
                results.append(result := allocate())
                words.append(self.pointer(result))
            out = tuple(results) if self.several else result
        else:
            results = self._protect_inputs(words, stream)
            self.note_written(out)
        if self.allocate_workspace is not None:
            workspace = self.allocate_workspace()
            words.append(self.pointer(workspace))
        self.launch(words, stream)
        return out

    def _protect_inputs(self, words: list[Any], stream: int) -> list[Any]:
        """Copy each input that the results would overwrite too soon, and point its word at the copy."""
        for clash in self.clashes:
            if clash.strikes(words):
                raise ValueError("two arrays in out share their memory")
        copies = []
        for hazard in self.hazards:
            if hazard.strikes(words):
                (low, high), index = hazard.span, hazard.other.pointer.index
                copies.append(self.allocate_copy[hazard.other]())
                start = self.pointer(copies[-1]) + (words[index] + low) % 16  # the plan relies on the alignment
                self.device.copy(start, words[index] + low, high - low, stream)
                words[index] = start - low
        return copies


class HostCall:
    """Mirrors the arrays on a device, makes the call there, and brings back what it wrote."""

    def __init__(self, arguments: Arguments, home: Found) -> None:
        self.device = device_for_host_arrays()
        anchor = Found(Mirror.outline(np.empty(0), self.device), home.name, MIRRORS)
        self.inner = DeviceCall(arguments.outlined(self.device), anchor)
        self.on_stream, self.from_numpy = self.inner.on_stream, home.framework.from_numpy
        self.note_written = _noter(arguments.values["out"])
        places = [at for at, word in enumerate(arguments.words()) if isinstance(word, np.ndarray)]
        arrays = list(zip(places, arguments.arrays(), strict=True))
        self.written = [at for at, found in arrays if found.written]
        # A plain `out` is wholly overwritten, and need not be sent. A layout may leave some of its elements alone.
        self.sent = {at: not found.written or "." in found.name for at, found in arrays}

    def run(self, words: list[Any], out: Any) -> Any:
        uploads: Uploads = {}
        mirrors = {at: Mirror.of(words[at], self.device, uploads, copy=sent) for at, sent in self.sent.items()}
        on_device = [mirrors[at].pointer if at in mirrors else word for at, word in enumerate(words)]
        result = self.inner.run(on_device, None if out is None else ())
        if out is None and self.inner.several:
            return tuple(self.from_numpy(x.to_numpy()) for x in result)
        if out is None:
            return self.from_numpy(result.to_numpy())
        for at in self.written:
            mirrors[at].copy_to(words[at])
        self.note_written(out)
        return out


def _noter(out: Any) -> Callable[[Any], object]:
    """A function that tells the arrays in an `out` like this one that they have been written to."""

    def note(x: Any, role: Role, name: str) -> None:
        if framework := framework_of(type(x)):
            framework.written(x)

    framework = framework_of(type(out))
    return framework.written if framework else lambda tree: map_arguments(note, tree, Role.ARRAY, "out")
