"""A group's call that is ready to launch, on a device's arrays or on the host's."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ...backends import Device
from ...component import Role, map_arguments
from ...interop.mirror import Mirror, current_stream
from ..arguments import Found
from ..crossing import Crossing
from ..dispatch import call
from ..prepared import noter
from .group import Group
from .overlaps import Overlaps
from .sorting import Sorting, blaming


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
        self.new = [(shape, dtype) for *_, shape, dtype in wanted]
        self.allocate = framework.list_allocator(like, [x[2] for x in wanted], [x[3] for x in wanted])

    def run(self, words: list[Any], group: Group) -> list[Any]:
        alone: Sequence[int] = self.alone
        if self.overlaps is None:
            results = self.allocate()
            self.launch([*words, *map(self.pointer, results)], self.current_stream())
            results = self.arranged(results, len(group))
        elif words is not self.apart and words != self.apart and self.overlaps.within_products(words):
            results, alone = list(group.columns[-1]), range(len(group))  # a call of its own copies what it must
        else:
            self.apart, results = words, list(group.columns[-1])
            self.note_written([x for at, x in enumerate(results) if at not in alone] if alone else results)
            self.launch(words, self.current_stream())
        for at in alone:
            results[at] = _alone(group, at)
        return results

    def arranged(self, arrays: list[Any], count: int) -> list[Any]:
        """An item for each product, with room for those that are alone."""
        if not (self.alone or self.assembled):
            return arrays
        rest, results = iter(arrays), []
        for at in range(count):
            size, assembled = self.assembled.get(at, (1, lambda x: x[0]))
            results.append(None if at in self.alone else assembled([next(rest) for _ in range(size)]))
        return results


class HostGroupCall:
    """Mirrors the arrays on a device, makes the call there, and brings back what it wrote."""

    def __init__(self, group: Group, home: Found, device: Device, inner: GroupCall) -> None:
        """`inner` is for the outlines of its arrays."""
        self.inner, self.on_stream, self.from_numpy = inner, inner.on_stream, home.framework.from_numpy
        self.note_written = noter(arguments := group.in_order, inner.written)
        self.crossing = Crossing(arguments, device, inner.written, inner.new)

    def run(self, words: list[Any], group: Group) -> list[Any]:
        inner, alone = self.inner, {}

        def launch(words: list[Any]) -> None:
            if group.has_out:
                inner.run(words, self._mirrored(words, group))
                return
            inner.launch(words, current_stream())
            if inner.alone:
                mirrored = self._mirrored(words, group)
                alone.update({at: _alone(mirrored, at) for at in inner.alone})

        arrays = self.crossing.run(words, launch)
        if group.has_out:
            self.note_written(group.columns[-1])
            return list(group.columns[-1])
        results = inner.arranged(list(map(self.from_numpy, arrays)), len(group))
        for at, result in alone.items():
            results[at] = map_arguments(lambda x, role, name: self.from_numpy(x.to_numpy()), result, Role.ARRAY, "")
        return results

    def _mirrored(self, words: list[Any], group: Group) -> Group:
        mirrors = (Mirror.at(words[at], x.info, self.crossing.device) for at, x in self.crossing.passages.items())
        return group.replaced(group.in_order.map_arrays(lambda found: next(mirrors)))


def _alone(group: Group, at: int) -> Any:
    with blaming(at):
        return call(*group.product(at), None)
