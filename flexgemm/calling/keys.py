"""Splitting a call into its key, which selects a plan, and its words, which are what the plan is run on.

A word is an array's address or a scalar's value. `Arguments.posed` numbers them in the same order.
"""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ..component import Component, Role, roles
from ..interop import UNREADY, framework_of
from ..interop.foreign import FRAMEWORK as FOREIGN
from ..lang import dtypes
from ..lang.dtypes import DType, boolean, c128, f64, i32, i64
from ..planning.forms import Form
from .fingerprint import Volatile, class_fingerprint, fingerprint, from_library

Reader = Callable[[Any, list[Any]], object]
MAX_READERS = 512
LENT = "lent"  # the key of an array that must be borrowed, and so is unready too
_STATIC, _SIZE = Role.STATIC, Role.SIZE  # an enum is slow to look a member up in
_double = struct.Struct("d").pack


def scalar_type(x: Any) -> DType | None:
    """How a scalar reaches a kernel, or None if `x` is not one."""
    if type(x) is int and -(2**31) <= x < 2**31:
        return i32
    if isinstance(x, bool | np.bool_):
        return boolean
    if isinstance(x, int | np.integer):
        fits = np.can_cast(x.dtype, i32) if isinstance(x, np.integer) else -(2**31) <= x < 2**31
        return i32 if fits else i64 if -(2**63) <= x < 2**63 else None
    if isinstance(x, complex) or (isinstance(x, np.generic) and dtypes.is_complex(x.dtype)):
        return c128
    return f64 if isinstance(x, float) or (isinstance(x, np.generic) and x.dtype in dtypes.FLOATS) else None


def _read_float(x: float, words: list[Any]) -> object:
    words.append(_double(x))
    return float


def _read_none(x: None, words: list[Any]) -> None:
    return None


def _read_other(x: Any, words: list[Any]) -> object:
    if (dtype := scalar_type(x)) is None:
        return UNREADY
    words.append(np.asarray(x, dtype).tobytes() if dtype.kind in "fc" else int(x))
    return dtype.char


def _read_lent(x: Any, words: list[Any]) -> object:
    return LENT


def _read_tuple(items: tuple[Any, ...], words: list[Any]) -> object:
    return tuple([READERS[type(x)](x, words) for x in items])


def read_component(component: Component, words: list[Any]) -> object:
    key = [class_fingerprint(cls := type(component))]
    if hasattr(component, "__dict__"):  # it may have more than its fields
        fields = dict(roles(cls))
        key.append(fingerprint({name: x for name, x in vars(component).items() if name not in fields}))
    for name, role in roles(cls):
        value = getattr(component, name)
        if role is _STATIC:
            key.append(read_static(value, words))
        else:
            key.append(READERS[type(value)](value, words))
            if role is _SIZE and not isinstance(value, float):
                key.append(fingerprint(value))
    return tuple(key)


def read_static(value: Any, words: list[Any]) -> object:
    """The key of something that is not an argument itself, though components within it may have some."""
    if value is None:
        return None
    if isinstance(value, Component):
        return read_component(value, words)
    if isinstance(value, Form):
        return value
    if type(value) is tuple:
        return tuple([read_static(item, words) for item in value])
    return fingerprint(value)


def words_of(x: Any) -> list[Any]:
    """Those of one argument that has a key."""
    words: list[Any] = []
    READERS[type(x)](x, words)
    return words


def call_key(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any], out: Any, words: list[Any]) -> Any:
    """None if the call has none. After those of `a` and `b`, each argument's key follows a mark of its kind."""
    try:
        key: Any = READERS[type(a)](a, words), READERS[type(b)](b, words)
        for operand in operands:
            key += None, READERS[type(operand)](operand, words)
        for name in fields:
            key += name, read_static(fields[name], words)
        if out is not None:
            key += True, READERS[type(out)](out, words)
    except Volatile:
        key = None
    return key


def is_unready(key: Any, *, but_for_loans: bool = False) -> bool:
    if type(key) is tuple:
        return any(is_unready(part, but_for_loans=but_for_loans) for part in key)
    return key is UNREADY or (key is LENT and not but_for_loans)


class _Readers(dict[type, Reader]):
    """For each type of argument, the function that adds its words and gives its key."""

    def __missing__(self, cls: type) -> Reader:
        reader: Reader = read_component
        if not issubclass(cls, Component):
            framework = framework_of(cls)
            reader = _read_lent if framework is FOREIGN else framework.read if framework else _read_other
        elif not from_library(cls.__module__):
            return reader  # not kept, so that a short-lived class can go
        if len(self) < MAX_READERS:
            self[cls] = reader
        return reader


READERS = _Readers({float: _read_float, tuple: _read_tuple, type(None): _read_none})
