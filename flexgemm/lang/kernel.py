"""Tracing a Python function into a kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import attrs

from . import builder, ir
from .arguments import Argument, Hole, map_leaves, split
from .dtypes import u64
from .isa.threads import await_earlier_kernels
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
def trace(function: Callable[..., None], static: tuple[Any, ...]) -> ir.Kernel:
    """Run `function` on the static parts of its arguments, with a kernel parameter in each hole."""
    kernel = ir.Kernel(function.__name__)

    def parameter(hole: Hole, name: str) -> Value:
        value = fresh(u64 if hole.dtype == ir.TENSOR_MAP else hole.dtype, (), name=name)
        kernel.parameters.append(ir.Parameter(value.ref.register, hole.dtype))
        return value

    with builder.building(kernel):
        names = inspect.signature(function).parameters
        function(*(map_leaves(parameter, tree, (Hole,), name) for name, tree in zip(names, static, strict=True)))
    return kernel


@attrs.frozen
class Launch:
    """A kernel, its grid and its arguments."""

    kernel: ir.Kernel
    blocks: int
    arguments: tuple[Argument, ...]


def launch(function: Callable[..., None], blocks: int, *trees: Any) -> Launch:
    """Describe a launch of `function(*trees)` on `blocks` blocks, tracing it unless only its arguments are new."""
    static, arguments = split(trees)
    return Launch(trace(function, static), blocks, tuple(arguments))
