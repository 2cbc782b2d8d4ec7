"""As for one product, a warm call is a dictionary look-up and a launch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ...backends import Device, device_for_host_arrays
from ...component import Role, map_arguments
from ...interop.base import stream_handle
from ...interop.mirror import Mirror, Uploads
from ...memo import Bounded
from ..arguments import Arguments, Found
from ..borrowing import call_on_loan, has_foreign
from ..dispatch import call, is_unready, operation_for, shortcuts
from ..prepared import anchor, noter
from .group import Group, Reading
from .overlaps import Overlaps
from .sorting import Sorting, alike, blaming

_groups: Bounded["GroupCall"] = Bounded(64)


class GroupCall:
    def __init__(self, sorting: Sorting, home: Found) -> None:
        framework, like, device, group = home.framework, home.array, home.device, sorting.group
        assert device is not None
        device.check_size(sorting.operations)
        self.launch, self.alone = device.load([x.launch for x in sorting.launches]), sorting.alone
        self.pointer, self.note_written = framework.pointer, framework.written
        self.current_stream, self.on_stream = framework.stream_getter(like), framework.stream_setter(like)
        self.overlaps = Overlaps(sorting.kinds, sorting.slots) if group.has_out else None
        self.written = sorted(
            word
            for kind, slots in zip(sorting.kinds, sorting.slots, strict=True)
            for x in (kind.posed.written if group.has_out else ())
            for word in slots[:, x.pointer.index].tolist()
        )
        self.apart: Sequence[Any] = ()  # words with which nothing was found to overlap
        wanted: list[tuple[int, int, Any, Any]] = []  # the product, the place among its results, the shape and the type
        self.assembled: dict[int, tuple[int, Callable[..., Any]]] = {}  # for those that are not just one array
        for kind in (kind for kind in sorting.kinds if kind.bodies and not group.has_out):
            posed, members = kind.posed, kind.members.tolist()
            for at, (shapes, x) in enumerate(zip(kind.result_shapes, posed.written, strict=True)):
                wanted += zip(members, itertools.repeat(at), shapes, itertools.repeat(x.dtype))
            if posed.several or len(posed.written) > 1:
                self.assembled |= dict.fromkeys(members, (len(posed.written), posed.assembled))
        wanted.sort()
        self.allocate = framework.list_allocator(like, [x[2] for x in wanted], [x[3] for x in wanted])

    def on(self, stream: Any, words: list[Any], group: Group) -> list[Any]:
        if stream is None:
            return self.run(words, group)
        with self.on_stream(stream_handle(stream)):
            return self.run(words, group)

    def run(self, words: list[Any], group: Group) -> list[Any]:
        alone: Sequence[int] = self.alone
        if self.overlaps is None:
            results = self.allocate()
            self.launch([*words, *map(self.pointer, results)], self.current_stream())
            results = self._arranged(results, len(group)) if alone or self.assembled else results
        elif words is not self.apart and words != self.apart and self.overlaps.within_products(words):
            results, alone = list(group.columns[-1]), range(len(group))  # a call of its own copies what it must
        else:
            self.apart, results = words, list(group.columns[-1])
            self.note_written([x for at, x in enumerate(results) if at not in alone] if alone else results)
            self.launch(words, self.current_stream())
        for at in alone:
            with blaming(at):
                results[at] = call(*group.product(at), None)
        return results

    def _arranged(self, arrays: list[Any], count: int) -> list[Any]:
        """An item for each product, with room for those that are alone."""
        rest, results = iter(arrays), []
        for at in range(count):
            size, assembled = self.assembled.get(at, (1, lambda x: x[0]))
            results.append(None if at in self.alone else assembled([next(rest) for _ in range(size)]))
        return results


def call_group(group: Group, stream: Any) -> list[Any]:
    if not len(group):
        return []
    reading = group.read()
    key = _key(group, reading)
    if (prepared := _groups.get(key)) is None and (results := _taken_over(key, group, reading, stream)) is not None:
        return results
    if (prepared := prepared or _prepared(group, reading)) is not None:
        return prepared.on(stream, reading.words, group)
    if has_foreign(given := group.arguments):
        return list(call_on_loan(given, stream, lambda views: tuple(call_group(group.replaced(views), stream))))
    arguments = given.checked()
    with (home := arguments.home()).on_stream(None if stream is None else stream_handle(stream)):
        if home.device is None:
            return _mirrored(group, arguments, home, device_for_host_arrays())
        return _run(group.replaced(arguments.resolved()), home)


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
    return lambda stream: prepared.on(stream, reading.words, group)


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


def _mirrored(group: Group, arguments: Arguments, home: Found, device: Device) -> list[Any]:
    uploads: Uploads = {}
    mirrors = arguments.map_arrays(lambda found: Mirror.of(found.framework.to_numpy(found.array), device, uploads))
    mirrored = group.replaced(mirrors)
    prepared = _prepared(mirrored, reading := mirrored.read(), anchor(device))
    assert prepared is not None
    note_written = noter(arguments, prepared.written)  # the outs' words come last, in both orders
    results = prepared.run(reading.words, mirrored)
    if not group.has_out:

        def fetched(x: Any, role: Role, name: str) -> Any:
            return home.framework.from_numpy(x.to_numpy()) if isinstance(x, Mirror) else x

        return list(map_arguments(fetched, tuple(results), Role.ARRAY, ""))
    copies, arrays = mirrors.arrays(), arguments.arrays()
    for slot in prepared.written:
        copies[slot].array.copy_to(arrays[slot].framework.to_numpy(arrays[slot].array))
    note_written(arguments.values["out"])
    return list(group.columns[-1])
