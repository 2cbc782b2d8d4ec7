"""Plans: what a call would launch, laid open."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from .backends import Target
from .backends.cuda import compiler, printer
from .kernels.schedule import Schedule
from .lang import Launch
from .operators import Operator
from .planning.lowering import Lowered, Pass
from .planning.problem import Problem
from .planning.scheduling.choosing import predicted
from .planning.scheduling.derivations import derivation
from .planning.scheduling.roofline import roofline


@attrs.frozen
class Resources:
    """What one kernel uses, as compiled."""

    registers: int  # for each thread, at launch
    spilled_bytes: int
    shared_bytes: int
    threads: int
    blocks: int
    serialised: bool  # the assembler could not overlap its wgmmas

    def __str__(self) -> str:
        memory = f"{self.shared_bytes:,} bytes of shared memory, {self.spilled_bytes} bytes spilled"
        return f"{self.blocks} blocks of {self.threads} threads, {self.registers} registers, {memory}"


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

    `schedule`, `source`, `ptx` and `resources` describe the first main loop; `kernels` lists every launch. Calling a
    plan runs its spec with its schedule.
    """

    def __init__(self, run: Callable[..., Any], lowered: Lowered) -> None:
        self._run, self._passes = run, lowered.passes
        self.target, self.workspace_bytes = lowered.target, lowered.workspace_bytes
        self.kernels = tuple(PlannedKernel(launch, self.target) for launch in lowered.launches)

    def __call__(self, a: Any, b: Any, *operands: Any, out: Any = None, stream: Any = None) -> Any:
        return self._run(a, b, *operands, out=out, stream=stream)

    @property
    def _first(self) -> Pass:
        if not self._passes:
            raise ValueError(
                "this plan has no main loop: its result is empty, or its product is sparse or uses no element twice"
            )
        return self._passes[0]

    @property
    def _main(self) -> PlannedKernel:
        return self.kernels[self._first.launch]

    @property
    def schedule(self) -> Schedule:
        return self._first.schedule

    @property
    def problem(self) -> Problem:
        return self._first.problem

    @property
    def operator(self) -> Operator:
        """What does the work. For the ordinary product, it depends on the types, the sizes and the precision."""
        return self._first.problem.operator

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
        """Each pass over the product, with its derivation, routes and predicted time; and what each launch uses."""
        target = self.target
        lines = [
            ("target", f"{target.name}: {target.arch}, {target.sms} SMs"),
            ("workspace", f"{self.workspace_bytes:,} bytes"),
            *(line for one in self._passes for line in _explained(one, target)),
        ]
        lines += [(kernel.name, str(kernel.resources)) for kernel in self.kernels]
        return "\n".join(f"{key:<13}{value}" for key, value in lines)


def _explained(one: Pass, target: Target) -> Iterator[tuple[str, str]]:
    problem, (*batch, m, n) = one.problem, one.problem.shape
    planes = " x ".join("+".join(map(str, matrix.dtypes)) for matrix in (problem.a, problem.b))
    yield (
        "retry" if problem.is_retry else "problem",
        f"M = {m}, N = {n}, K = {problem.k}" + f", in a batch of {tuple(batch)}" * bool(batch),
    )
    yield "operator", f"{problem.operator}" + f", in {one.panels} panels" * (one.panels > 1)
    yield (
        "types",
        f"{planes}, summed in {problem.accumulator}, stored as {', '.join(map(str, problem.epilogue.dtypes))}",
    )
    yield "schedule", ", ".join(f"{key}={value!r}" for key, value in one.schedule.given.items())
    yield "derivation", "NAIVE"
    yield from (("", f"-> {rule}") for rule, _ in derivation(one.schedule))
    yield from ((f"route of {name}", route) for name, route in one.routes.items())
    time, (arithmetic, traffic) = predicted(problem, target, one.schedule), roofline(problem, target)
    bounds = f"{arithmetic:.1f} us of arithmetic, {traffic:.1f} us of traffic"
    yield "predicted", f"{time:.1f} us, at {max(arithmetic, traffic) / time:.0%} of the roofline ({bounds})"


@attrs.frozen
class Trial:
    schedule: Schedule
    microseconds: float  # for the whole call


@attrs.frozen
class Tuned:
    """What a search found. For each pass over the product, `trials` begins with the schedule that it had before."""

    plan: Plan
    trials: list[list[Trial]]
