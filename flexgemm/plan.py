"""Plans: what a call would launch, laid open."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from .backends import Target
from .backends.cuda import compiler, printer
from .kernels.schedule import Schedule
from .lang import Launch
from .planning.lowering import Lowered
from .planning.problem import Problem


@attrs.frozen
class Resources:
    """What one kernel uses, as compiled."""

    registers: int  # for each thread, at launch
    spilled_bytes: int
    shared_bytes: int
    threads: int
    blocks: int
    serialised: bool  # the assembler could not overlap its wgmmas


@attrs.frozen(eq=False, slots=False)
class PlannedKernel:
    launch: Launch
    target: Target

    @property
    def name(self) -> str:
        return self.launch.kernel.name

    @property
    def source(self) -> str:
        return printer.source(self.launch.kernel)

    @functools.cached_property
    def ptx(self) -> str:
        return compiler.ptx(self.source, self.target.arch)

    @functools.cached_property
    def binary(self) -> compiler.Binary:
        return compiler.cubin(self.source, self.target.arch)

    @property
    def resources(self) -> Resources:
        kernel, binary = self.launch.kernel, self.binary
        return Resources(
            binary.registers,
            binary.spilled_bytes,
            kernel.shared_bytes,
            kernel.threads,
            self.launch.blocks,
            binary.serialised,
        )


class Plan:
    """The launches for one signature of arguments. Nothing is compiled until it is asked for, and no GPU is needed.

    `source`, `ptx` and `resources` describe the main kernel; `kernels` lists them all. Calling a plan runs its spec
    with its schedule.
    """

    def __init__(
        self, run: Callable[..., Any], problem: Problem, schedule: Schedule, lowered: Lowered, target: Target
    ) -> None:
        self._run, self._problem, self._routes = run, problem, lowered.routes
        self.schedule, self.target, self.workspace_bytes = schedule, target, lowered.workspace_bytes
        self.kernels = tuple(PlannedKernel(launch, target) for launch in lowered.launches)

    def __call__(self, a: Any, b: Any, *operands: Any, out: Any = None, stream: Any = None) -> Any:
        return self._run(a, b, *operands, out=out, stream=stream)

    @property
    def _main(self) -> PlannedKernel:
        if not self.kernels:
            raise ValueError("the result is empty, so this plan has no kernel")
        return self.kernels[-1]

    @property
    def source(self) -> str:
        """CUDA C++, with no headers."""
        return self._main.source

    @property
    def ptx(self) -> str:
        return self._main.ptx

    @property
    def resources(self) -> Resources:
        return self._main.resources

    def explain(self) -> str:
        problem = self._problem
        planes = " x ".join("+".join(map(str, matrix.dtypes)) for matrix in (problem.a, problem.b))
        results = ", ".join(map(str, problem.epilogue.dtypes))
        batch = f", in a batch of {problem.batch}" * bool(problem.batch)
        lines = {
            "problem": f"M = {problem.m}, N = {problem.n}, K = {problem.k}{batch}",
            "types": f"{planes}, summed in {problem.accumulator}, stored as {results}",
            "target": f"{self.target.arch}, {self.target.sms} SMs",
            "schedule": ", ".join(f"{key}={value!r}" for key, value in attrs.asdict(self.schedule).items()),
            **{f"route of {name}": route for name, route in self._routes.items()},
            "workspace": f"{self.workspace_bytes:,} bytes",
        }
        for kernel in self.kernels:
            used = kernel.resources
            lines[kernel.name] = (
                f"{used.blocks} blocks of {used.threads} threads, {used.registers} registers, "
                f"{used.shared_bytes:,} bytes of shared memory, {used.spilled_bytes} bytes spilled"
            )
        return "\n".join(f"{key:<13}{value}" for key, value in lines.items())
