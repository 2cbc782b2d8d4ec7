"""Tracing a Python function into a kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import attrs

from . import builder, ir
from .arguments import Argument, map_leaves, split
from .control import when
from .dtypes import u64
from .isa.threads import admit_later_kernels, await_earlier_kernels, block_index
from .value import Value, fresh


def configure(*, threads: int, cluster: int = 1, resident: int = 1) -> None:
    """Declare the threads in a block, the blocks in a cluster, and how many blocks must fit on an SM."""
    kernel = builder.current().kernel
    kernel.threads, kernel.cluster, kernel.resident = threads, cluster, resident


def start_early() -> None:
    """Have the kernel launched while the stream's last one still runs, and wait for that one here (sm_90).

    Every thread must pass this point before it touches global memory. What comes before it is hidden.
    """
    builder.current().kernel.early = True
    await_earlier_kernels()


@functools.lru_cache(maxsize=512)
def overlapped(function: Callable[..., None], independent: bool) -> Callable[..., None]:
    """A kernel that starts early (sm_90). One that is `independent` of the last, itself overlapped, runs beside it.

    It then waits only at its end, so that whatever waits for it has waited for both.
    """

    @functools.wraps(function)
    def kernel(*arguments: Any) -> None:
        builder.current().kernel.early = True
        admit_later_kernels() if independent else await_earlier_kernels()
        function(*arguments)
        with when(independent and block_index() == 0):
            await_earlier_kernels()

    return kernel


@attrs.frozen
class _Call:
    """Those that differ only in their arguments are equal."""

    function: Callable[..., None]
    static: tuple[Any, ...]
    trees: tuple[Any, ...] = attrs.field(eq=False)


@functools.lru_cache(maxsize=512)
def trace(call: _Call) -> ir.Kernel:
    """Run the function with a kernel parameter in place of each argument."""
    kernel = ir.Kernel(call.function.__name__)

    def parameter(argument: Argument, name: str) -> Value:
        value = fresh(u64 if argument.dtype.kind == "V" else argument.dtype, (), name=name)
        kernel.parameters.append(ir.Parameter(value.ref.register, argument.dtype))
        return value

    with builder.building(kernel):
        names = inspect.signature(call.function).parameters
        call.function(*(map_leaves(parameter, tree, name) for name, tree in zip(names, call.trees, strict=True)))
    return kernel


@attrs.frozen
class Launch:
    """A kernel, its grid and its arguments."""

    kernel: ir.Kernel
    blocks: Any  # an int; or a `Slot`, if every argument is one too, and an integer
    arguments: tuple[Argument, ...]


def launch(function: Callable[..., None], blocks: Any, *trees: Any) -> Launch:
    """Describe a launch of `function(*trees)` on `blocks` blocks, tracing it unless only its arguments are new."""
    static, arguments = split(trees)
    return Launch(trace(_Call(function, static, trees)), blocks, arguments)
