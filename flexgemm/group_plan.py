"""The plan of a `grouped_matmul`, laid open and bound to its arrays."""

import functools
from collections.abc import Callable
from typing import Any

import attrs

from .backends import Target
from .calling.groups.dispatch import bound, call_group
from .calling.groups.group import Group
from .calling.groups.sorting import Sorting, alike
from .kernels.schedule import Schedule
from .plan import PlannedKernel


class GroupPlan:
    """The launches for lists of products. Nothing is compiled until it is asked for, and no GPU is needed.

    `schedules` has each product's, or None for one that is empty or takes a call of its own, as those in `alone` do.
    `batchings` says how each of the `kernels` deals its tiles.
    """

    def __init__(self, group: Group, outlined: Group, target: Target) -> None:
        self._group, self.target = attrs.evolve(group, columns=list(map(list, group.columns))), target
        sorting = Sorting(outlined, reading := outlined.read(), alike(outlined, reading), target)
        self.kernels = tuple(PlannedKernel(x.launch, target) for x in sorting.launches)
        self.batchings, self.alone = tuple(x.batching.name for x in sorting.launches), tuple(sorting.alone)
        self.schedules: list[Schedule | None] = [None] * len(group)
        for kind, choices in (pair for launch in sorting.launches for pair in launch.kinds):
            for at, number in zip(kind.members, choices, strict=True):
                self.schedules[at] = kind.bodies.schedules[number]

    @functools.cached_property
    def _bound(self) -> Callable[[Any], list[Any]]:
        return bound(self._group)

    def __call__(self, *arguments: Any, out: Any = None, stream: Any = None) -> list[Any]:
        """Run it on other lists or, with none, on its own, whose memory must not have moved."""
        if not arguments and out is None:
            return self._bound(stream)
        if len(arguments) < 2:
            raise TypeError("a plan takes lefts, rights and any operands, or no arrays at all")
        lefts, rights, *operands = arguments
        return call_group(Group.of(lefts, rights, operands, out, self._group.fields, self._group.batching), stream)

    def explain(self) -> str:
        """Which products have each tile, and what each launch uses."""
        tiles: dict[Any, list[int]] = {}
        for at, schedule in enumerate(self.schedules):
            tiles.setdefault(schedule and f"{schedule.core} {schedule.tile}", []).append(at)
        lines = [f"{'tile':<13}{tile}: products {members}" for tile, members in tiles.items() if tile]
        lines += [f"{'alone':<13}products {list(self.alone)}"] * bool(self.alone)
        pairs = zip(self.kernels, self.batchings, strict=True)
        return "\n".join([*lines, *(f"{x.name:<13}{x.resources}; batching: {name}" for x, name in pairs)])
