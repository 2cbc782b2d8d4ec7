"""A warm call is a dictionary look-up and a launch. Any other is first checked, planned, and remembered."""

import functools
import importlib
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..component import Role
from ..interop import framework_of
from ..interop.base import stream_handle
from ..memo import Bounded
from ..sparse.layouts import as_layout, is_sparse
from .arguments import Arguments
from .borrowing import call_on_loan, has_foreign
from .fingerprint import Volatile
from .keys import READERS, call_key, is_unready, words_of
from .prepared import DeviceCall, HostCall, OutOfMemory, run_on
from .screened import NotCanonical, read_sparse, screened

MAX_CALLS = 4096
_calls = Bounded[DeviceCall | HostCall](MAX_CALLS)
shortcuts = Bounded[Callable[..., Any]](MAX_CALLS)  # what `ops` has prepared
_on_loan = Bounded[bool](MAX_CALLS)  # calls that are known to borrow their arrays
_screened = Bounded[Any](MAX_CALLS)  # by a call's key and its sparse matrix's
host_groups = Bounded[Any](64)  # `groups/` fills it


def ready(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any]) -> tuple[DeviceCall, list[Any]] | None:
    """What a warm call on a device would run, and its words."""
    words: list[Any] = []
    prepared = _calls.get(call_key(a, b, operands, fields, None, words))
    return (prepared, words) if isinstance(prepared, DeviceCall) else None


def call_named(name: str, arrays: tuple[Any, ...], spelled: Callable[[str, Any], tuple[Any, Any, Any, Any]]) -> Any:
    """A call whose a, b, operands and fields are `spelled(name, arrays)`, which is skipped if the call is warm.

    They must depend only on the name and the arrays' keys, and have just the arrays' words.
    """
    words: list[Any] = []
    key: Any = spelled, name
    try:
        for x in arrays:
            key += (READERS[type(x)](x, words),)
        if (prepared := _calls.get(key)) is not None:
            return prepared.run(words, None)
    except (Volatile, OutOfMemory):
        key = None
    if shortcut := shortcuts.get(key):
        return shortcut(words, functools.partial(spelled, name, arrays))
    return call(*spelled(name, arrays), None, None, key and (key, words))


def call(
    a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any], out: Any, stream: Any, keyed: Any = None
) -> Any:
    """`keyed` is its key and its words, if they have been read."""
    words: list[Any] = []
    key, words = keyed or (call_key(a, b, operands, fields, out, words), words)
    prepared, available = _calls.get(key), math.inf
    if (
        prepared is None
        and (taken := _taken_over(key, words, a, b, operands, fields, out, stream)) is not NotImplemented
    ):
        return taken
    while True:
        try:
            if prepared is None:
                return _cold_call(Arguments.of(a, b, operands, fields, out), stream, key, available)
            return prepared.run(words, out) if stream is None else run_on(prepared, words, out, stream)
        except OutOfMemory as failure:  # the smaller plan is not remembered, for memory may be back by the next call
            prepared, key, (available,) = None, None, failure.args


def _taken_over(key: Any, words: Any, a: Any, b: Any, operands: Any, fields: Any, out: Any, stream: Any) -> Any:
    """The result of a call that is not simply planned and launched; for any other, `NotImplemented`."""
    if stream is None and (shortcut := shortcuts.get(key)):
        return shortcut(words, lambda: (a, b, operands, fields))
    if key in _on_loan:
        return _borrowing(a, b, operands, fields, out, stream)
    if (side := 0 if is_sparse(a) else 1 if is_sparse(b) else None) is not None:
        return _with_sparse(key, words, [a, b], side, operands, fields, out, stream)
    if (module := operation_for(fields | {"a": a, "b": b, "operands": operands, "out": out})) is None:
        if not has_foreign(Arguments.of(a, b, operands, fields, out)):
            return NotImplemented
        if key is not None and not is_unready(key, but_for_loans=True):
            _on_loan[key] = True
        return _borrowing(a, b, operands, fields, out, stream)
    is_keyed = key is not None and out is None and stream is None and not is_unready(key)
    if not is_keyed or (shortcut := module.shortcut(a, b, operands, fields)) is None:
        return module.call(a, b, operands, fields, out, stream)
    shortcuts[key] = shortcut
    return shortcut(words, lambda: (a, b, operands, fields))


def _with_sparse(key: Any, words: Any, pair: Any, side: int, operands: Any, fields: Any, out: Any, stream: Any) -> Any:
    own: list[Any] = []
    if known := _screened.get(key := (key, read_sparse(x := pair[side], side, own))):
        start, prepared, rest = known
        words[start:start] = own + rest
        try:
            return run_on(prepared, words, out, stream)
        except (NotCanonical, OutOfMemory):
            pass
    pair[side] = layout = as_layout(x, side, stream)
    result = call(pair[0], pair[1], operands, fields, out, stream)
    if prepared := _calls.get(call_key(pair[0], pair[1], operands, fields, out, [])):
        _screened[key] = screened(prepared, x, layout, len(words_of(pair[0])) if side else 0)
    return result


def _borrowing(a: Any, b: Any, operands: Any, fields: dict[str, Any], out: Any, stream: Any) -> Any:
    given = Arguments({"a": a, "b": b, "operands": operands, **fields, "out": out})
    return call_on_loan(given, stream, lambda views: call(*views.parts(), stream))


def operation_for(arguments: dict[str, Any]) -> ModuleType | None:
    """The module that takes over a call, if it must be an operation of its arrays' framework: for a gradient, say."""
    names: set[str | None] = set()

    def ask(x: Any, role: Role, name: str) -> None:
        if framework := framework_of(type(x)):
            names.add(framework.operation(x, name))

    Arguments(arguments).map(ask)
    name = min(filter(None, names), default=None)
    return None if name is None else importlib.import_module(f"flexgemm.ops.{name}")


def forget_calls() -> None:
    """So that each is planned again."""
    _calls.clear()
    shortcuts.clear()
    _screened.clear()
    host_groups.clear()


def _cold_call(given: Arguments, stream: Any, key: Any, available: float) -> Any:
    arguments = given.checked()
    home = arguments.home()
    handle = None if stream is None else stream_handle(stream)
    with home.on_stream(handle):
        arguments = arguments.resolved()
        prepared = (HostCall if home.device is None else DeviceCall)(arguments, home, available)
        # A scalar that has been made an array has a word of the wrong kind.
        if key is not None and not is_unready(key) and len(given.arrays()) == len(arguments.arrays()):
            _calls[key] = prepared
        return prepared.run(arguments.words(), given.values["out"])
