"""Defining an instruction once: its PTX, beside its meaning in NumPy."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import attrs
import numpy as np

from . import builder, ir
from .builder import TraceError
from .dtypes import DType
from .value import Value, as_value, fresh, operand

Condition = Callable[[], bool]
Space = Literal["global", "shared"]


class Barrier(Protocol):
    """An mbarrier. A phase ends when its arrivals and its expected bytes have all come."""

    def arrive(self, expected_bytes: int = 0) -> None: ...
    def phase_ended(self, parity: int) -> Condition: ...
    def deliver(self, addresses: np.ndarray, data: np.ndarray) -> None:
        """Write rows of bytes to the barrier's block, asynchronously, and count them against this phase."""


class Threads(Protocol):
    """What a meaning may ask of the machine, on behalf of the threads that issue the instruction.

    Addresses have the threads on their last axis; data has one more axis, after it, for the elements of each access.
    An access with a `queue` is asynchronous: it counts as done only once its group is committed and waited for.
    """

    ids: np.ndarray  # each thread's index in its block

    @property
    def block(self) -> int: ...
    @property
    def blocks(self) -> int: ...
    def load(
        self, space: Space, address: np.ndarray, dtype: DType, count: int, mask: Any = True, queue: str | None = None
    ) -> np.ndarray: ...
    def store(
        self, space: Space, address: np.ndarray, data: np.ndarray, mask: Any = True, queue: str | None = None
    ) -> None: ...
    def commit(self, queue: str) -> None: ...
    def wait(self, queue: str, pending: int) -> None: ...
    def fence_proxy(self) -> None: ...
    def meet(self, name: object, count: int | None = None, *, cluster: bool = False) -> Condition: ...
    def create_barrier(self, address: int, arrivals: int) -> None: ...
    def barrier(self, address: int, rank: int | None = None) -> Barrier: ...
    def tensor_map(self, address: int) -> Any: ...
    def fail(self, message: str) -> Exception: ...


def out(dtype: DType, length: int | None = None) -> ir.Port:
    """A result of an instruction."""
    return ir.Port(dtype, length, reads=False, writes=True)


def vector(dtype: DType, length: int) -> ir.Port:
    """An operand that is a list of registers."""
    return ir.Port(dtype, length)


def in_place(dtype: DType, length: int | None = None) -> ir.Port:
    """An operand that the instruction updates: a `variable`, or a view of one."""
    return ir.Port(dtype, length, writes=True)


@attrs.frozen
class Issuer:
    """Call it in a kernel to issue its instruction. Operands broadcast; it is issued once for each element."""

    instruction: ir.Instruction

    def __call__(self, *arguments: Any) -> Any:
        name, ports = self.instruction.name, self.instruction.ports
        inputs = [key for key, port in ports.items() if port.reads]
        if len(arguments) != len(inputs):
            raise TraceError(f"{name} takes the operands ({', '.join(inputs)}), but {len(arguments)} were given")
        given = {key: self._operand(key, argument) for key, argument in zip(inputs, arguments, strict=True)}
        shape = np.broadcast_shapes(*{x.shape[: -1 if ports[key].length else None] for key, x in given.items()})
        results = {
            key: fresh(port.dtype, (*shape, port.length) if port.length else shape)
            for key, port in ports.items()
            if not port.reads
        }
        operands = tuple(given[key] if key in given else results[key].ref for key in ports)
        builder.current().emit(ir.Issue(self.instruction, operands, shape, builder.where()))
        return next(iter(results.values()), None) if len(results) < 2 else tuple(results.values())

    def _operand(self, key: str, argument: Any) -> ir.Operand:
        port, name = self.instruction.ports[key], self.instruction.name
        if port.writes and not (
            isinstance(argument, Value) and argument.ref.register.mutable and argument.dtype == port.dtype
        ):
            raise TraceError(f"{name} updates `{key}`, which must be a {port.dtype} `variable`; got {argument!r}")
        if port.length and np.shape(argument)[-1:] != (port.length,):
            raise TraceError(f"`{key}` of {name} needs a last axis of {port.length}; got shape {np.shape(argument)}")
        return operand(as_value(argument, port.dtype) if port.length else argument, port.dtype)


def instruction(
    ptx: str,
    ports: dict[str, ir.Port | DType] | None = None,
    *,
    name: str | None = None,
    scope: int = 1,
    pure: bool = False,
    blocks: bool = False,
    serial: bool = False,
    queue: str | None = None,
) -> Callable[[Callable[..., Any]], Issuer]:
    """Decorate a meaning to make an instruction. In `ptx`, `$name` stands for the port of that name.

    The meaning takes the `Threads`, then an array for each port that is read, and returns one for each port that is
    written. The arrays' last axis runs over the threads; a vector port's own axis comes just before it.
    `ir.Instruction` explains the options.

        @instruction("popc.b32 $count, $bits;", {"count": out(u32), "bits": u32}, pure=True)
        def popcount(threads, bits):
            return np.bitwise_count(bits)
    """
    table = {key: port if isinstance(port, ir.Port) else ir.Port(port) for key, port in (ports or {}).items()}

    def define(meaning: Callable[..., Any]) -> Issuer:
        return Issuer(ir.Instruction(name or meaning.__name__, ptx, table, meaning, scope, pure, blocks, serial, queue))

    return define
