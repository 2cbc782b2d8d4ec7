"""Running a cluster of blocks.

A block's threads are the lanes of NumPy vectors. Those at the same step run it together; a branch splits them, and
they join again because the earliest step always runs first. Threads that wait are set aside until they can go on.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ...lang import TensorMap, ir
from ...lang.functions import MEANINGS
from ...lang.instruction import Condition
from .barriers import MBarrier, Meeting
from .errors import DeadlockError, KernelError, located
from .memory import GlobalMemory
from .ordering import Clocks
from .program import Jump, lay_out
from .registers import Registers, Selection
from .shared import SharedMemory
from .threads import Lanes

TIME_SLICE = 256  # stretches of straight code that a block runs before the next has its turn


class Cluster:
    """Blocks that run together. Its barriers and clocks span them all."""

    def __init__(
        self, kernel: ir.Kernel, first: int, blocks: int, arguments: Sequence[Any], memory: GlobalMemory
    ) -> None:
        self.kernel, self.blocks, self.memory = kernel, blocks, memory
        self.clocks = Clocks(kernel.cluster * kernel.threads // 32)
        self.meetings: dict[Hashable, Meeting] = {}
        self.tensor_maps = {number: x for number, x in enumerate(arguments) if isinstance(x, TensorMap)}
        self.members = [Block(self, first + rank, rank) for rank in range(kernel.cluster)]
        for number, (parameter, argument) in enumerate(zip(kernel.parameters, arguments, strict=True)):
            for block in self.members:
                block.registers.storage(parameter.register)[:] = number if number in self.tensor_maps else argument

    def advance(self) -> bool:
        """Give each block a turn. False once all have finished."""
        progress = [block.advance() for block in self.members]
        if not any(progress) and not all(block.finished for block in self.members):
            raise DeadlockError(
                "deadlock: every thread is waiting." + "".join(b.describe_waits() for b in self.members)
            )
        return any(progress)


class Block:
    def __init__(self, cluster: Cluster, index: int, rank: int) -> None:
        kernel = cluster.kernel
        self.cluster, self.index, self.first_warp = cluster, index, rank * kernel.threads // 32
        self.steps = lay_out(kernel)
        self.registers = Registers(kernel.threads, self.first_warp, cluster.clocks)
        self.shared = SharedMemory(kernel.shared_bytes, cluster.clocks)
        self.barriers: dict[int, MBarrier] = {}
        self.ready: dict[int, np.ndarray] = {0: np.arange(kernel.threads)}  # thread ids, by their next step
        self.waiting: list[tuple[int, np.ndarray, Condition]] = []

    @property
    def finished(self) -> bool:
        return not self.ready and not self.waiting

    def describe_waits(self) -> str:
        stuck: dict[int, list[int]] = {}
        for at, ids in [*(wait[:2] for wait in self.waiting), *self.ready.items()]:
            stuck.setdefault(at, []).extend(ids.tolist())
        return "".join(
            f"\nBlock {self.index}, {len(ids)} threads from {min(ids)}:{located(getattr(self.steps[at], 'where', ()))}"
            for at, ids in stuck.items()
        )

    def _schedule(self, at: int, ids: np.ndarray) -> None:
        if len(ids) and at < len(self.steps):
            self.ready[at] = np.sort(np.concatenate([self.ready[at], ids])) if at in self.ready else ids

    def _able(self, at: int, ids: np.ndarray) -> np.ndarray:
        """Which of these threads can take their step: a collective one needs its whole warp or warpgroup."""
        step = self.steps[at]
        scope = step.instruction.scope if isinstance(step, ir.Issue) else 1
        return ids if scope == 1 else ids[(np.bincount(ids // scope) == scope)[ids // scope]]

    def advance(self) -> bool:
        """Run for a time slice. False if nothing could run."""
        for turn in range(TIME_SLICE):
            waiting, self.waiting = self.waiting, []
            for at, ids, condition in waiting:
                if condition():
                    self._schedule(at + 1, ids)
                else:
                    self.waiting.append((at, ids, condition))
            # Now and then the latest step goes first, so that threads which spin cannot starve the others.
            for at in sorted(self.ready, reverse=turn == TIME_SLICE - 1):
                if len(ids := self._able(at, self.ready[at])):
                    everyone = self.ready.pop(at)
                    if len(ids) < len(everyone):
                        self._schedule(at, np.setdiff1d(everyone, ids))
                    self._run(at, ids)
                    break
            else:
                return turn > 0 or len(waiting) > len(self.waiting)
        return True

    def _run(self, at: int, ids: np.ndarray) -> None:
        """Run these threads up to a branch, a wait, or a step where other threads are or are needed."""
        threads = _selection(ids)
        while True:
            step = self.steps[at]
            try:
                if isinstance(step, Jump):
                    stay = np.zeros(1, bool) if step.unless is None else self.registers.read(step.unless, threads)
                    stay = np.broadcast_to(stay, ids.shape)
                    self._schedule(at + 1, ids[stay])
                    return self._schedule(step.target, ids[~stay])
                if isinstance(step, ir.Declare):
                    self.registers.poison(step.register, threads)
                elif isinstance(step, ir.Apply):
                    self._apply(step, threads)
                elif step.instruction.blocks:
                    return self.waiting.extend((at, warp, self._issue(step, warp)) for warp in _groups(ids, 32))
                else:
                    for group in _groups(ids, 128) if step.instruction.queue else [ids]:
                        self._issue(step, group)
            except KernelError as error:
                error.args = (f"{error}\nIn block {self.index}, at:{located(getattr(step, 'where', ()))}",)
                raise error.with_traceback(None) from None
            at += 1
            if at == len(self.steps) or at in self.ready or len(self._able(at, ids)) < len(ids):
                return self._schedule(at, ids)

    def _apply(self, step: ir.Apply, threads: Selection) -> None:
        if self.registers.in_flight:
            self.registers.check_settled((step.target, *step.operands), threads)
        result = MEANINGS[step.function](*(self.registers.read(operand, threads) for operand in step.operands))
        self.registers.write(
            step.target, threads, result.view(step.target.dtype) if step.function == "bitcast" else result
        )

    def _issue(self, step: ir.Issue, ids: np.ndarray) -> Any:
        instruction, threads = step.instruction, _selection(ids)
        bound = list(zip(instruction.ports.values(), step.operands, strict=True))
        if self.registers.in_flight and not instruction.queue:
            self.registers.check_settled(step.operands, threads)
        inputs = []
        for port, operand in bound:
            if port.reads:
                values = self.registers.read(operand, threads)
                shape = (*step.shape, port.length, len(ids)) if port.length else (*step.shape, len(ids))
                inputs.append(values if values.shape == shape else np.broadcast_to(values, shape))
        if instruction.serial:
            results: Any = np.empty((*step.shape, len(ids)), object)
            for at in np.ndindex(results.shape):
                results[at] = instruction.meaning(
                    Lanes(self, ids[at[-1], None], step.where), *(x[at].item() for x in inputs)
                )
        else:
            results = instruction.meaning(Lanes(self, ids, step.where), *inputs)
        targets = [operand for port, operand in bound if port.writes and isinstance(operand, ir.Ref)]
        for target, values in zip(targets, results if len(targets) > 1 else [results], strict=False):
            self.registers.write(target, threads, values)
        for port, operand in bound:
            if instruction.queue and port.length and isinstance(operand, ir.Ref):
                self.registers.lend(operand, ids, instruction.queue)
        return results


def _selection(ids: np.ndarray) -> Selection:
    return slice(int(ids[0]), int(ids[-1]) + 1) if ids[-1] - ids[0] + 1 == len(ids) else ids


def _groups(ids: np.ndarray, size: int) -> list[np.ndarray]:
    return np.split(ids, np.flatnonzero(np.diff(ids // size)) + 1)
