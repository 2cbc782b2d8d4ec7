"""The intermediate representation: what tracing makes, and all that a backend sees.

A kernel is a tree of statements run by every thread. Each thread has its own copy of each register, and a register
is a small flat array, so that a whole accumulator fragment is one operand.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

import attrs
import numpy as np

from .dtypes import DType

Where = tuple[tuple[CodeType, int], ...]  # the Python lines that traced a statement, innermost first


@attrs.define(eq=False)
class Register:
    dtype: DType
    size: int
    mutable: bool = False  # otherwise written once, by the statement that defines it
    name: str | None = None


@attrs.frozen(eq=False)
class Ref:
    """Elements of a register, picked and arranged by an array of positions that is known when tracing."""

    register: Register
    index: np.ndarray

    @property
    def dtype(self) -> DType:
        return self.register.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.index.shape)


Operand = Ref | np.ndarray  # an array is a constant, the same in every thread


@attrs.frozen
class Port:
    """One operand of an instruction: a single value, or a vector of `length` along the last axis."""

    dtype: DType
    length: int | None = None
    reads: bool = True
    writes: bool = False


@attrs.frozen(eq=False)
class Instruction:
    """A hardware instruction: its PTX, and beside it what it means in NumPy. See `lang.instruction`."""

    name: str
    ptx: str
    ports: dict[str, Port]
    meaning: Callable[..., Any]
    scope: int = 1  # how many consecutive threads must issue it together
    pure: bool = False  # its results depend on its operands alone, and it has no other effect
    blocks: bool = False  # its meaning returns a condition to wait for
    serial: bool = False  # its meaning is for one thread and one element at a time, and gets scalars
    queue: str | None = None  # it keeps using its vector operands until this queue is waited on


@attrs.frozen(eq=False)
class Apply:
    """`target = function(*operands)`, element by element, with NumPy's broadcasting. See `lang.functions`."""

    function: str
    target: Ref
    operands: tuple[Operand, ...]
    where: Where


@attrs.frozen(eq=False)
class Issue:
    """An instruction with one operand to a port, issued once for each index of `shape`."""

    instruction: Instruction
    operands: tuple[Operand, ...]
    shape: tuple[int, ...]
    where: Where


@attrs.frozen(eq=False)
class Declare:
    """Brings a mutable register into scope, with no value yet."""

    register: Register


@attrs.frozen(eq=False)
class Comment:
    text: str


@attrs.frozen(eq=False)
class If:
    condition: Operand
    body: list["Statement"]
    otherwise: list["Statement"]
    where: Where


@attrs.frozen(eq=False)
class For:
    """Counts `counter` up from `start` while it is below `stop`. Threads may differ in their trip counts."""

    counter: Ref
    start: Operand
    stop: Operand
    step: Operand
    body: list["Statement"]
    unroll: int
    where: Where


@attrs.frozen(eq=False)
class While:
    """Runs `test`, then `body` and again from the top, for as long as `condition` holds."""

    test: list["Statement"]
    condition: Operand
    body: list["Statement"]
    where: Where


Statement = Apply | Issue | Declare | Comment | If | For | While

TENSOR_MAP: DType = np.dtype("V128")  # the type of a parameter that is a tensor map; its register holds its address


@attrs.frozen(eq=False)
class Parameter:
    register: Register
    dtype: DType


@attrs.define(eq=False)
class Kernel:
    name: str
    parameters: list[Parameter] = attrs.Factory(list)
    body: list[Statement] = attrs.Factory(list)
    threads: int = 32
    cluster: int = 1
    resident: int = 1  # blocks that must fit on one SM, which caps the registers
    shared_bytes: int = 0
    early: bool = False  # it may start before the stream's last kernel ends, and waits for that itself
