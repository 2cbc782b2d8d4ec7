"""As for one product, a warm call is a dictionary look-up and a launch."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from ...backends import device_for_host_arrays
from ...interop.base import stream_handle
from ...memo import Bounded
from ..arguments import Found
from ..borrowing import call_on_loan, has_foreign
from ..dispatch import host_groups, operation_for, shortcuts
from ..keys import is_unready
from ..prepared import anchor, run_on
from .group import Group, Reading
from .prepared import GroupCall, HostGroupCall
from .sorting import Sorting, alike

_groups: Bounded[GroupCall] = Bounded(64)


def call_group(group: Group, stream: Any) -> list[Any]:
    if not len(group):
        return []
    key = _key(group, reading := group.read())
    prepared = _groups.get(key) or host_groups.get(key)
    if prepared is None and (results := _taken_over(key, group, reading, stream)) is not None:
        return results
    if (prepared := prepared or _prepared(group, reading)) is not None:
        made: list[Any] = run_on(prepared, reading.words, group, stream)
        return made
    if has_foreign(given := group.arguments):
        return list(call_on_loan(given, stream, lambda views: tuple(call_group(group.replaced(views), stream))))
    arguments = given.checked()
    with (home := arguments.home()).on_stream(None if stream is None else stream_handle(stream)):
        return (_run_on_host if home.device is None else _run)(group.replaced(arguments.resolved()), home)


def _taken_over(key: object, group: Group, reading: Reading, stream: Any) -> list[Any] | None:
    """The results, if it is an operation of its arrays' framework."""
    if stream is not None or (shortcut := shortcuts.get(key)) is None:
        if (module := operation_for(group.arguments.values)) is None:
            return None
        is_keyed = reading.shared is not None and not group.has_out and stream is None
        if not is_keyed or (shortcut := module.group_shortcut(group, reading)) is None or is_unready(key):
            return list(module.call_group(group, stream))
        shortcuts[key] = shortcut
    return list(shortcut(reading.words, group))


def bound(group: Group) -> Callable[[Any], list[Any]]:
    """A function of the stream that makes this call. If the arrays are on a device, it does not look at them again."""
    is_plain = len(group) and not operation_for(group.arguments.values)
    prepared = _prepared(group, reading := group.read()) if is_plain else None
    if prepared is None:
        return functools.partial(call_group, group)
    return functools.partial(run_on, prepared, reading.words, group)


def _key(group: Group, reading: Reading) -> object:
    return reading.shared, reading.keys, group.has_out, group.batching


def _prepared(group: Group, reading: Reading, home: Found | None = None) -> GroupCall | None:
    """With no `home`, None unless the arrays are on a device and ready for a kernel."""
    if (prepared := _groups.get(key := _key(group, reading))) is None:
        sets = alike(group, reading)
        if (home := home or _ready_home(group, reading, [members[0] for members in sets])) is None:
            return None
        assert home.device is not None
        prepared = GroupCall(Sorting(group, reading, sets, home.device.target), home)
        if reading.shared is not None:
            _groups[key] = prepared
    return prepared


def _ready_home(group: Group, reading: Reading, examples: list[int]) -> Found | None:
    """What is wrong with them is left for a check of all the arrays to find, and name."""
    if not is_unready((reading.shared, *(keys[at] for keys in reading.keys for at in examples))):
        some = Group([[column[at] for at in examples] for column in group.columns], group.has_out, group.fields, None)
        with contextlib.suppress(TypeError, ValueError):
            return home if (home := some.arguments.checked().home()).device else None
    return None


def _run(group: Group, home: Found) -> list[Any]:
    prepared = _prepared(group, reading := group.read(), home)
    assert prepared is not None
    return prepared.run(reading.words, group)


def _run_on_host(group: Group, home: Found) -> list[Any]:
    reading = group.read()
    if (prepared := host_groups.get(key := _key(group, reading))) is None:
        outlines = group.replaced(group.arguments.outlined(device := device_for_host_arrays()))
        inner = _prepared(outlines, outlines.read(), anchor(device))
        assert inner is not None
        prepared = HostGroupCall(group, home, device, inner)
        if reading.shared is not None and not is_unready(key):
            host_groups[key] = prepared
    results: list[Any] = prepared.run(reading.words, group)
    return results
