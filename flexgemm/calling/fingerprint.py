"""Keys for static values and for user code, so that a change in either never runs a stale kernel.

A function is keyed by its code, and by the present value of everything that it refers to. Where one of those is opaque
or large, there is no key, and the function is traced again on every call.
"""

import dis
import enum
import functools
import types
from typing import Any

import attrs
import numpy as np

_LIBRARIES = {
    "flexgemm",
    "numpy",
    "scipy",
    "ml_dtypes",
    "attr",
    "attrs",
    "math",
    "operator",
    "_operator",
    "builtins",
    "functools",
    "itertools",
    "abc",
    "typing",
}
MAX_ITEMS, MAX_DEPTH = 256, 32
_DISPATCHER = type(np.where)
_ATOMS = {type(None), bool, int, str, bytes, type(...), np.ufunc, range}


class Volatile(Exception):
    """There is no key for this value."""


class Immutable:
    """A base for values that are their own keys."""

    __slots__ = ()


@functools.lru_cache(maxsize=256)
def from_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    instructions = list(dis.get_instructions(code))
    if any(x.opname == "IMPORT_NAME" and not from_library(x.argval) for x in instructions):
        raise Volatile
    names = [x.argval for x in instructions if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    if {"globals", "vars", "eval", "exec", "open", "__import__"} & {*names}:
        raise Volatile
    nested = (name for inner in code.co_consts if isinstance(inner, types.CodeType) for name in _globals_read(inner))
    return tuple(dict.fromkeys([*names, *nested]))


def fingerprint(value: Any, within: tuple[Any, ...] = ()) -> object:
    """A key that is equal only for values that behave alike. `within` is the chain of things that refer to it."""
    kind = type(value)
    if kind in _ATOMS:
        return kind, value
    if kind is types.FunctionType:
        return _function(value, within)
    if isinstance(value, Immutable):
        return value
    if kind is types.ModuleType and from_library(value.__name__):
        return value
    if kind is float:
        return kind, value.hex()  # which tells 0.0 from -0.0, and equals itself for NaN
    if kind is complex:
        return kind, value.real.hex(), value.imag.hex()
    if kind is slice:
        return kind, fingerprint((value.start, value.stop, value.step), within)
    if kind.__module__ == "torch" and kind.__name__ == "dtype":
        return kind, value
    if kind in (tuple, frozenset, list, set, dict):
        if len(value) > MAX_ITEMS or len(within) > MAX_DEPTH:
            raise Volatile
        return kind, *[fingerprint(item, (*within, kind)) for item in (value.items() if kind is dict else value)]
    if isinstance(value, np.dtype):
        return kind, value
    if isinstance(value, enum.Enum):
        methods = [x for x in vars(kind).values() if isinstance(x, types.FunctionType) and is_users(x)]
        return value, fingerprint((value.value, *methods), within)
    if isinstance(value, np.generic):
        return kind, value.tobytes()
    if isinstance(value, type):
        return class_fingerprint(value, within)
    if kind is functools.partial:
        return kind, fingerprint((value.func, value.args, tuple(value.keywords.items())), within)
    if kind is types.MethodType:
        return kind, fingerprint((value.__func__, value.__self__), within)
    if kind is _DISPATCHER or (kind is types.BuiltinFunctionType and from_library(value.__module__)):
        return value
    if attrs.has(kind) or kind is types.SimpleNamespace or _is_plain_class(kind):
        fields = (
            {field.name: getattr(value, field.name, None) for field in attrs.fields(kind)} if attrs.has(kind) else {}
        )
        return class_fingerprint(kind, within), fingerprint(fields | getattr(value, "__dict__", {}), within)
    raise Volatile


def _is_plain_class(cls: type) -> bool:
    """Whether all the state of its instances is in their `__dict__`."""
    return (
        cls.__basicsize__ == _Plain.__basicsize__
        and all("__slots__" not in vars(base) for base in cls.__mro__)
        and not from_library(cls.__module__)
    )


class _Plain:
    pass


def _function(function: types.FunctionType, within: tuple[Any, ...]) -> object:
    code, scope = function.__code__, function.__globals__
    if id(function) in map(id, within):
        return code
    within = (*within, function)
    try:
        used = [cell.cell_contents for cell in function.__closure__] if function.__closure__ else []
    except ValueError:  # a variable that has no value yet
        raise Volatile from None
    if not from_library(scope.get("__name__")):
        used += map(scope.get, _globals_read(code))
    if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
        used += [
            function.__defaults__,
            tuple((function.__kwdefaults__ or {}).items()),
            tuple(function.__dict__.items()),
        ]
    return (code, *[fingerprint(value, within) for value in used]) if used else (code,)


def is_users(function: types.FunctionType) -> bool:
    """As against a method that attrs made."""
    return not function.__code__.co_filename.startswith("<attrs") and not from_library(
        function.__globals__.get("__name__")
    )


def class_fingerprint(cls: type, within: tuple[Any, ...] = ()) -> object:
    """A class, with its methods and attributes."""
    if from_library(cls.__module__) or id(cls) in map(id, within):
        return cls
    state: list[Any] = []
    for base in cls.__mro__:
        if not from_library(base.__module__):
            state += base, *(scope := vars(base)), *map(id, scope.values())
    within = (*within, cls)
    return cls, *[(name, fingerprint(member, within)) for name, member in _members(cls, tuple(state))[0]]


@functools.lru_cache(maxsize=256)
def _members(cls: type, state: tuple[Any, ...]) -> tuple[list[tuple[str, Any]], object]:
    """Those that the user wrote. All the rest are kept too, so that no id in `state` can come to mean another."""
    members: list[tuple[str, Any]] = [] if type(cls) is type else [("", type(cls))]
    everything = [item for base in cls.__mro__ if not from_library(base.__module__) for item in vars(base).items()]
    for name, member in everything:
        member = member.fget if type(member) is property else getattr(member, "__func__", member)
        written = isinstance(member, types.FunctionType) and is_users(member)
        if written or not (name.startswith("__") or type(member) is types.MemberDescriptorType):
            members.append((name, member))
    return members, everything
