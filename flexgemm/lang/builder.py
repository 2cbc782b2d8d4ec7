"""The trace in progress: where statements go, and which registers are in scope."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FrameType

import attrs

from . import ir
from .dtypes import DType

_LANGUAGE = os.path.dirname(__file__)


class TraceError(TypeError):
    """Traced code did something that a kernel cannot."""


@attrs.define(eq=False)
class Scope:
    statements: list[ir.Statement]
    open: bool = True


@attrs.define
class Builder:
    kernel: ir.Kernel
    scopes: list[Scope] = attrs.Factory(list)
    homes: dict[ir.Register, Scope] = attrs.Factory(dict)

    def emit(self, statement: ir.Statement) -> None:
        self.scopes[-1].statements.append(statement)

    def register(self, dtype: DType, size: int, *, mutable: bool = False, name: str | None = None) -> ir.Register:
        register = ir.Register(dtype, size, mutable, name)
        self.homes[register] = self.scopes[-1]
        return register

    def check_visible(self, register: ir.Register) -> None:
        if register not in self.homes or not self.homes[register].open:
            raise TraceError("a value is used outside the block that computed it; assign it to a `variable` instead")

    @contextmanager
    def scope(self, statements: list[ir.Statement]) -> Iterator[None]:
        scope = Scope(statements)
        self.scopes.append(scope)
        try:
            yield
        finally:
            scope.open = False
        if self.scopes.pop() is not scope:
            raise TraceError("a kernel loop was left by `break` or `return`; put the condition in its bounds")


_current: ContextVar[Builder] = ContextVar("builder")


def current() -> Builder:
    try:
        return _current.get()
    except LookupError:
        raise TraceError("the kernel language works only while a kernel is being traced") from None


@contextmanager
def building(kernel: ir.Kernel) -> Iterator[Builder]:
    builder = Builder(kernel)
    token = _current.set(builder)
    try:
        with builder.scope(kernel.body):
            yield builder
    finally:
        _current.reset(token)


def where() -> ir.Where:
    """The innermost few lines of kernel code on the Python stack, skipping the language's own."""
    lines: list[tuple[CodeType, int]] = []
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and len(lines) < 3:
        name = frame.f_code.co_filename
        if not name.startswith(_LANGUAGE) and not name.endswith(("mixins.py", "contextlib.py")):
            lines.append((frame.f_code, frame.f_lineno))
        elif frame.f_code.co_name == "trace":
            break
        frame = frame.f_back
    return tuple(lines)
