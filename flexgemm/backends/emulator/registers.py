"""One block's registers, with the threads along the last axis."""

import numpy as np

from ...lang import ir
from .errors import RaceError
from .memory import POISON
from .ordering import Clocks

Selection = slice | np.ndarray  # of a block's threads


class Registers:
    def __init__(self, threads: int, first_warp: int, clocks: Clocks) -> None:
        self.warps = first_warp + np.arange(threads) // 32
        self.clocks = clocks
        self.values: dict[ir.Register, np.ndarray] = {}
        self.in_flight: dict[ir.Register, np.ndarray] = {}  # each element's and thread's (agent, epoch) of last use

    def storage(self, register: ir.Register) -> np.ndarray:
        if register not in self.values:
            size = (register.size, len(self.warps) * register.dtype.itemsize)
            self.values[register] = np.full(size, POISON, np.uint8).view(register.dtype)
        return self.values[register]

    def poison(self, register: ir.Register, threads: Selection) -> None:
        self.storage(register)[:, threads] = np.full(register.dtype.itemsize, POISON, np.uint8).view(register.dtype)

    def read(self, operand: ir.Operand, threads: Selection) -> np.ndarray:
        if isinstance(operand, np.ndarray):
            return operand[..., None]
        return self.storage(operand.register)[:, threads].take(operand.index, 0)

    def write(self, target: ir.Ref, threads: Selection, values: np.ndarray) -> None:
        index = target.index if isinstance(threads, slice) else target.index[..., None]
        self.storage(target.register)[index, threads] = values

    def lend(self, operand: ir.Ref, ids: np.ndarray, queue: str) -> None:
        """An asynchronous instruction holds these registers until its group has been waited for."""
        if operand.register not in self.in_flight:
            self.in_flight[operand.register] = np.zeros((operand.register.size, len(self.warps), 2), np.int32)
        group = self.clocks.open_group(queue, int(self.warps[ids[0]]))
        self.in_flight[operand.register][operand.index, ids[0] : ids[-1] + 1] = group

    def check_settled(self, operands: tuple[ir.Operand, ...], threads: Selection) -> None:
        for operand in operands:
            if isinstance(operand, ir.Ref) and operand.register in self.in_flight:
                uses = self.in_flight[operand.register][:, threads].take(operand.index, 0)
                if (uses[..., 1] > self.clocks.known[self.warps[threads], uses[..., 0]]).any():
                    raise RaceError(
                        "registers are used while an asynchronous instruction holds them: a wait is missing"
                    )
