"""A call that is ready to launch: its plan, bound to a device and to a framework's allocator and streams."""

import itertools
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import Device, Program, device_for_host_arrays
from ..interop.base import stream_handle
from ..interop.mirror import FRAMEWORK as MIRRORS
from ..interop.mirror import Mirror
from ..lang.dtypes import u8
from ..memo import memoised
from ..planning.aliasing import Hazard, check_out, hazards
from ..planning.lowering import Lowered
from .arguments import Arguments, Found
from .crossing import Crossing


class OutOfMemory(Exception):
    """A temporary could not be allocated, and nothing was launched. Its argument is the bound to plan again with."""


@memoised
def _loaded(lowered: Lowered, device: Device) -> Program:
    return device.load(lowered.launches)


class DeviceCall:
    def __init__(self, arguments: Arguments, home: Found, available: float) -> None:
        framework, like, device = home.framework, home.array, home.device
        assert device is not None
        posed, lowered = arguments.planned(device.target, available, device.check_size)
        given, new = ((), posed.written) if arguments.values["out"] is None else (posed.written, ())
        check_out(given)
        self.hazards = hazards(posed.job, given) if given else []
        self.clashes = [Hazard(*pair) for pair in itertools.combinations(given, 2)]
        self.written = [tensor.pointer.index for tensor in given]
        self.device, self.note_written = device, noter(arguments, self.written)
        self.assembled = posed.assembled if posed.several or len(new) > 1 else None
        self.launch, workspace_bytes = _loaded(lowered, device), lowered.workspace_bytes
        self.smaller = workspace_bytes // 2
        self.out_of_memory = framework.out_of_memory if 0 < workspace_bytes <= available else ()
        self.pointer = framework.pointer
        self.current_stream, self.on_stream = framework.stream_getter(like), framework.stream_setter(like)
        self.new = [(tuple(map(int, x.shape)), x.dtype) for x in new]
        self.allocate_results = [framework.allocator(like, shape, dtype) for shape, dtype in self.new]
        self.allocate_workspace = framework.allocator(like, (workspace_bytes,), u8) if workspace_bytes else None
        self.allocate_copy = {
            hazard.other: framework.allocator(like, (hazard.span[1] - hazard.span[0] + 16,), u8)
            for hazard in self.hazards
        }

    def run(self, words: list[Any], out: Any) -> Any:
        """Launch, and give the result. Temporaries are freed on return, which the allocator orders after the launch."""
        stream = self.current_stream()
        if out is not None:
            self.note_written(out)
        elif self.assembled is None:
            words.append(self.pointer(out := self.allocate_results[0]()))
        else:
            words += map(self.pointer, results := [allocate() for allocate in self.allocate_results])
            out = self.assembled(results)
        try:
            copies = self._protect_inputs(words, stream) if self.written else None  # noqa: F841
            if self.allocate_workspace is not None:
                workspace = self.allocate_workspace()
                words.append(self.pointer(workspace))
        except self.out_of_memory:
            raise OutOfMemory(self.smaller) from None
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

    def __init__(self, arguments: Arguments, home: Found, available: float) -> None:
        self.device = device_for_host_arrays()
        self.inner = DeviceCall(arguments.outlined(self.device), anchor(self.device), available)
        self.on_stream, self.from_numpy = self.inner.on_stream, home.framework.from_numpy
        self.note_written, self.assembled = noter(arguments, self.inner.written), self.inner.assembled
        self.crossing = Crossing(arguments, self.device, self.inner.written, self.inner.new)

    def run(self, words: list[Any], out: Any) -> Any:
        results = self.crossing.run(words, self._launch)
        if out is not None:
            self.note_written(out)
            return out
        assembled = self.assembled
        return self.from_numpy(results[0]) if assembled is None else assembled(list(map(self.from_numpy, results)))

    def _launch(self, words: list[Any]) -> None:
        self.inner.run(words, ())  # the words have the results' addresses, so it makes none


def run_on(prepared: Any, words: list[Any], out: Any, stream: Any) -> Any:
    """`run` any prepared call on a stream, or with none, on the current one. A group's takes the group for `out`."""
    if stream is None:
        return prepared.run(words, out)
    with prepared.on_stream(stream_handle(stream)):
        return prepared.run(words, out)


def anchor(device: Device) -> Found:
    """The home of a call whose arrays are mirrored, if it has any."""
    return Found(Mirror.outline(np.empty(0), device), "a", MIRRORS)


def noter(arguments: Arguments, slots: list[int]) -> Callable[[Any], object]:
    """Check the arrays that a call writes to, and give a function that tells those of a like `out` that it has."""
    arrays = arguments.arrays()
    written = {arrays[slot].name: arrays[slot].framework for slot in slots}
    for slot in slots:
        arrays[slot].framework.check_writable(arrays[slot].array, arrays[slot].name)
    if "out" in written:
        return written["out"].written

    # Mirrors have no one to tell, and a host call gives theirs no `out` to look in.
    paths = [(framework.written, _path(name)) for name, framework in written.items() if framework is not MIRRORS]

    def note(out: Any) -> None:
        for tell, path in paths:
            x = out
            for step in path:
                x = step(x)
            tell(x)

    return note


def _path(name: str) -> list[Callable[[Any], Any]]:
    """The steps from `out` to one of its arrays, such as "out[1].matrix"."""
    steps = re.findall(r"\.(\w+)|\[(\d+)\]", name)
    return [operator.attrgetter(field) if field else operator.itemgetter(int(at)) for field, at in steps]
