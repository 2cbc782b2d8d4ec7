"""Structured control flow. Python's own `if` and `for` run while tracing; these run in the kernel."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from . import builder, ir
from .builder import TraceError
from .dtypes import DType, boolean, i32
from .functions import promote
from .value import Value, fresh, operand, type_of


def _scalar(x: Any, dtype: DType) -> ir.Operand:
    if np.shape(x):
        raise TraceError(f"control flow needs one value to a thread, not an array of shape {np.shape(x)}")
    return operand(x.copy() if isinstance(x, Value) and x.ref.register.mutable else x, dtype)


def when(condition: Any) -> AbstractContextManager[None]:
    """`with when(c):` runs its block in the threads where `c` holds."""
    if condition is True:
        return nullcontext()
    trace = builder.current()
    statement = ir.If(_scalar(condition, boolean), [], [], builder.where())
    trace.emit(statement)
    return trace.scope(statement.body)


@contextmanager
def otherwise() -> Iterator[None]:
    """The `else` of the `when` just above."""
    trace = builder.current()
    last = next(reversed(trace.scopes[-1].statements), None)
    if not isinstance(last, ir.If) or last.otherwise:
        raise TraceError("`otherwise` must directly follow a `when` block")
    with trace.scope(last.otherwise):
        yield


def loop(start: Any, stop: Any, step: Any = 1, *, name: str = "i", unroll: int = 1) -> Iterator[Value]:
    """`for i in loop(start, stop):` is `range` in the kernel, with a positive step. The body is traced once."""
    trace = builder.current()
    dtype = promote(i32, *map(type_of, (start, stop, step)))
    first, last, stride = (_scalar(bound, dtype) for bound in (start, stop, step))
    body: list[ir.Statement] = []
    here = builder.where()
    with trace.scope(body):
        counter = fresh(dtype, (), name=name)
        yield counter
    trace.emit(ir.For(counter.ref, first, last, stride, body, unroll, here))


def loop_while(condition: Callable[[], Any]) -> Iterator[None]:
    """`for _ in loop_while(lambda: x < y):` is `while` in the kernel."""
    trace = builder.current()
    test: list[ir.Statement] = []
    body: list[ir.Statement] = []
    here = builder.where()
    with trace.scope(test):
        holds = _scalar(condition(), boolean)
        with trace.scope(body):
            yield
    trace.emit(ir.While(test, holds, body, here))


def comment(text: str) -> None:
    """A line for whoever reads the printed source."""
    builder.current().emit(ir.Comment(text))
