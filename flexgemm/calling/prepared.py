"""A call that is ready to launch: its plan, bound to a device and to a framework's allocator and streams."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..backends import Device, Target
from ..kernels.schedule import Schedule
from ..lang import Tensor
from ..lang.dtypes import u8
from ..lang.shared import round_up
from ..lang.tensor import span
from ..planning.aliasing import hazards, overlaps_itself, written_tensors
from ..planning.choosing import choose
from ..planning.lowering import Lowered, lower
from ..planning.posing import Posed
from ..planning.problem import Problem
from .arguments import Found


@functools.lru_cache(maxsize=256)
def planned(problem: Problem, target: Target, wanted: Schedule) -> tuple[Schedule, Lowered]:
    schedule = choose(problem, target, wanted)
    return schedule, lower(problem, schedule, target)


@functools.lru_cache(maxsize=256)
def _loaded(problem: Problem, device: Device, wanted: Schedule) -> Any:
    device.check_size(
        math.prod((*problem.batch, *(round_up(max(n, 1), 32) for n in (problem.m, problem.n, problem.k))))
        * (not problem.is_empty)
    )
    lowered = planned(problem, device.target, wanted)[1]
    return device.load(lowered.launches), lowered.workspace_bytes


class Prepared:
    def __init__(self, posed: Posed, wanted: Schedule, home: Found) -> None:
        framework, like, problem, device = home.framework, home.array, posed.problem, home.device
        assert device is not None
        self.hazards, self.clashes = hazards(problem) if not posed.new_results and not problem.is_empty else ((), ())
        if not posed.new_results and any(map(overlaps_itself, written_tensors(problem))):
            raise ValueError("out has elements that share their memory, as a broadcast array does")
        self.device, self.framework, self.several = device, framework, posed.several
        self.run, workspace_bytes = _loaded(problem, device, wanted)
        self.allocate_results = [framework.allocator(like, shape, dtype) for shape, dtype in posed.new_results]
        self.allocate_workspace = framework.allocator(like, (workspace_bytes,), u8) if workspace_bytes else None
        self.pointer, self.current_stream = framework.pointer, framework.stream_getter(like)
        self.on_stream = framework.stream_setter(like)
        self.allocate_copy = {
            hazard.other: framework.allocator(like, (_span(hazard.other)[1] - _span(hazard.other)[0] + 16,), u8)
            for hazard in self.hazards
        }

    def __call__(self, words: list[Any], out: Any) -> Any:
        """Launch, and give the result. Temporaries are freed on return, which the allocator orders after the launch."""
        stream = self.current_stream()
        if out is None:
            results = []
            for allocate in self.allocate_results:
                results.append(result := allocate())
                words.append(self.pointer(result))
            out = tuple(results) if self.several else results[0]
        else:
            copies = self._protect_inputs(words, stream)  # noqa: F841
        if self.allocate_workspace is not None:
            workspace = self.allocate_workspace()
            words.append(self.pointer(workspace))
        self.run(words, stream)
        return out

    def _protect_inputs(self, words: list[Any], stream: int) -> Sequence[Any]:
        """Copy each input that the results would overwrite too soon, and point its word at the copy."""
        for clash in self.clashes:
            if clash.strikes(words):
                raise ValueError("two arrays in out share their memory")
        copies = []
        for hazard in self.hazards:
            if hazard.strikes(words):
                (low, high), index = _span(hazard.other), hazard.other.pointer.index
                copies.append(self.allocate_copy[hazard.other]())
                start = self.pointer(copies[-1]) + (words[index] + low) % 16  # the plan relies on the alignment
                self.device.copy(start, words[index] + low, high - low, stream)
                words[index] = start - low
        return copies


def _span(tensor: Tensor) -> tuple[int, int]:
    return span(tensor.shape, tensor.strides, tensor.dtype.itemsize)
