"""A kernel's statements laid out in a line, with jumps, so that each thread can have a program counter."""

import functools

import attrs
import numpy as np

from ...lang import ir
from ...lang.dtypes import boolean


@attrs.define
class Jump:
    """Threads go to `target`, except those for which `unless` holds."""

    target: int
    unless: ir.Operand | None
    where: ir.Where


Step = ir.Apply | ir.Issue | ir.Declare | Jump


@functools.lru_cache(maxsize=64)
def lay_out(kernel: ir.Kernel) -> list[Step]:
    steps: list[Step] = []

    def jump(unless: ir.Operand | None, where: ir.Where, target: int = -1) -> Jump:
        step = Jump(target, unless, where)
        steps.append(step)
        return step

    def repeat(top: int, condition: ir.Operand, body: list[ir.Statement], where: ir.Where) -> None:
        leave = jump(condition, where)
        place(body)
        jump(None, where, top)
        leave.target = len(steps)

    def place(statements: list[ir.Statement]) -> None:
        for statement in statements:
            match statement:
                case ir.Apply() | ir.Issue() | ir.Declare():
                    steps.append(statement)
                case ir.If(condition, body, otherwise, where):
                    skip = jump(condition, where)
                    place(body)
                    if otherwise:
                        skip.target, skip = len(steps) + 1, jump(None, where)
                        place(otherwise)
                    skip.target = len(steps)
                case ir.For(counter, start, stop, step, body, _, where):
                    more = ir.Ref(ir.Register(boolean, 1), np.zeros((), np.intp))
                    steps.extend(
                        [ir.Apply("cast", counter, (start,), where), ir.Apply("less", more, (counter, stop), where)]
                    )
                    repeat(len(steps) - 1, more, [*body, ir.Apply("add", counter, (counter, step), where)], where)
                case ir.While(test, condition, body, where):
                    top = len(steps)
                    place(test)
                    repeat(top, condition, body, where)

    place(kernel.body)
    return steps
