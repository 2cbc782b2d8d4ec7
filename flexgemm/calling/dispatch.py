"""A warm call is a dictionary look-up and a launch. Any other is checked, planned, and remembered."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from ..backends import device_for_host_arrays
from ..component import Role, map_arguments
from ..interop import UNREADY, framework_of
from ..interop.base import stream_handle
from ..interop.mirror import FRAMEWORK as MIRRORS
from ..interop.mirror import Mirror
from ..interop.numpy import FRAMEWORK as NUMPY
from .arguments import Arguments, Found
from .fingerprint import Volatile
from .keys import READERS, read_static
from .prepared import Prepared

MAX_CALLS = 4096
_calls: dict[Any, Prepared] = {}


def call(a: Any, b: Any, operands: tuple[Any, ...], fields: dict[str, Any], out: Any, stream: Any) -> Any:
    words: list[Any] = []
    try:
        key: Any = READERS[type(a)](a, words), READERS[type(b)](b, words)
        if operands or fields or out is not None:
            key += (READERS[tuple](operands, words),)
            for name, value in fields.items():
                key += name, read_static(value, words)
            key += (READERS[type(out)](out, words),)
    except Volatile:
        key = None
    prepared = _calls.get(key)
    if prepared is None:
        result = _cold_call(Arguments.of(a, b, operands, fields, out), stream, key)
    elif stream is None:
        result = prepared(words, out)
    else:
        with prepared.on_stream(stream_handle(stream)):
            result = prepared(words, out)
    if out is not None:
        map_arguments(_note_written, out, Role.ARRAY, "out")
    return result


def _note_written(x: Any, role: Role, name: str) -> None:
    if framework := framework_of(type(x)):
        framework.written(x)


def _cold_call(given: Arguments, stream: Any, key: Any) -> Any:
    arguments, out = given.checked(), given.values["out"]
    home, handle = arguments.home(), None if stream is None else stream_handle(stream)
    if home is None or home.device is None:
        result = _host_call(arguments, home, handle or 0)
        return result if out is None else out
    with nullcontext() if handle is None else home.framework.stream_setter(home.array)(handle):
        arguments = arguments.map_arrays(lambda found: found.framework.resolved(found.array))
        posed, wanted, words = arguments.posed()
        prepared = Prepared(posed, wanted, home)
        if key is not None and not _is_unready(key):
            if len(_calls) >= MAX_CALLS:
                _calls.clear()
            _calls[key] = prepared
        return prepared(words, out)


def _is_unready(key: Any) -> bool:
    return key is UNREADY or (type(key) is tuple and any(map(_is_unready, key)))


def _host_call(arguments: Arguments, home: Found | None, stream: int) -> Any:
    """Mirror the arrays on a device, make the call there, and bring back what it wrote."""
    device = device_for_host_arrays()
    mirrors: dict[int, Mirror] = {}

    def mirror(found: Found) -> Mirror:
        if id(found.array) not in mirrors:
            overwritten = found.written and "." not in found.name  # whereas a layout may leave some elements alone
            array = found.framework.to_numpy(found.array)
            mirrors[id(found.array)] = Mirror.of(array, device, stream, found.name, copy=not overwritten)
        return mirrors[id(found.array)]

    mirrored = arguments.map_arrays(mirror)
    if home is None:  # layouts that need no storage
        posed, wanted, words = mirrored.posed()
        anchor = Found(Mirror.empty(device, stream, (), np.dtype("u1")), "", MIRRORS)
        result = Prepared(posed, wanted, anchor)(words, None)
    else:
        result = call(*mirrored.parts(), None)
    if arguments.values["out"] is None:
        convert = (home.framework if home else NUMPY).from_numpy
        return tuple(convert(x.to_numpy()) for x in result) if type(result) is tuple else convert(result.to_numpy())
    for found in arguments.arrays():
        if found.written:
            mirrors[id(found.array)].copy_to(found.framework.to_numpy(found.array))
    return None
