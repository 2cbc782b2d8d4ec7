"""Kinds of product, lowered to launches of the grouped kernel. Its table is a parameter, so a graph captures it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ...backends import Target
from ...kernels.grouped import ACROSS, BODY, Dealing, Products, grouped
from ...lang import Launch, Size, Slot, ceil_div, launch, round_up
from ...lang.arguments import Argument, Table
from ...lang.dtypes import i32, u8, u64
from ...lang.tables import Column, Tabulated
from .bodies import Bodies
from .engines import BATCHINGS, Batching, Costs, batching, tiling

CAPACITIES = 4032, 16000, 32000  # bytes. Each is a kernel of its own, and a larger one takes the host longer to launch
MAX_BODIES = 12  # in a launch, for the sake of the time to compile it
MAX_TILES = 2**30


@attrs.frozen(eq=False, slots=False)
class Kind:
    """Products that differ only in their words and in some of their numbers.

    One was posed with a marker, a number that stands for no other, in place of each size and stride that differs.
    """

    bodies: Bodies
    members: Any  # their places in the call's lists
    slots: Any  # for each, the call's word for each of its own
    numbers: dict[int, Any]  # for each marker, the members' values

    def values(self, number: int) -> Any:
        return self.numbers[number] if number in self.numbers else np.full(len(self.members), number)

    @functools.cached_property
    def sizes(self) -> Any:
        return np.array([self.values(x) for x in (*self.bodies.problem.shape, self.bodies.problem.k)])


@attrs.frozen(eq=False)
class Grouped:
    """One launch, and what was chosen for it."""

    launch: Launch
    batching: Batching
    kinds: list[tuple[Kind, Any]]  # each with its members' schedules, by number


def lower_kinds(kinds: Sequence[Kind], target: Target, asked: str | None) -> list[Grouped]:
    """Products with no elements are left out."""
    kinds = [x if x.sizes[:2].all() else _some(x, x.sizes[:2].all(0)) for x in kinds if x.sizes[:2].all(0).any()]
    return list(_launches(kinds, target, asked)) if kinds else []


def _some(kind: Kind, which: Any) -> Kind:
    return Kind(kind.bodies, kind.members[which], kind.slots[which], {key: x[which] for key, x in kind.numbers.items()})


def _launches(kinds: Sequence[Kind], target: Target, asked: str | None) -> Iterator[Grouped]:
    """One, or if that would be too large, those of each half."""
    choices, costs, resident = tiling([(kind.bodies, kind.sizes) for kind in kinds], target)
    made = [_forms(*pair) for pair in zip(kinds, choices, strict=True)]
    forms = list(dict.fromkeys(form for bodies in made for form, _ in bodies.values()))
    columns = (column for bodies in made for _, leaves in bodies.values() for column in leaves)
    pitch, count, tiles = (
        round_up(max(x.offset + x.stored.itemsize for x in columns), 8),
        len(costs.tiles),
        int(costs.tiles.sum()),
    )
    if count > 1 and (count * (pitch + 4) + 4 > CAPACITIES[-1] or len(forms) > MAX_BODIES or tiles > MAX_TILES):
        for at in (0, 1):
            yield from _launches(
                [_some(kinds[0], slice(at, None, 2))] if len(kinds) == 1 else kinds[at::2], target, asked
            )
        return
    order, depths = np.argsort(-costs.latency, kind="stable"), np.concatenate([kind.sizes[2] for kind in kinds])
    may_batch = tiles > resident * target.sms and all(kind.bodies.is_light for kind in kinds)
    names = [asked] if asked else BATCHINGS if may_batch else ["none"]
    dealt = batching(Costs(*(x[order] for x in costs)), depths[order], resident, target, names)
    writer, rows = _Writer(costs.tiles[order], pitch), order.argsort()
    for kind, choice, bodies in zip(kinds, choices, made, strict=True):
        writer.write(
            kind, rows[: len(choice)], choice, {at: (forms.index(x), leaves) for at, (x, leaves) in bodies.items()}
        )
        rows = rows[len(choice) :]
    dealing = Dealing(*map(Size, (tiles, dealt.alone, dealt.turns(tiles)))) if dealt.blocks < tiles else None
    chosen = list(zip(kinds, choices, strict=True))
    yield Grouped(launch(grouped, dealt.blocks, tuple(forms), dealing, writer.products()), dealt, chosen)


def _forms(kind: Kind, choices: Any) -> dict[int, tuple[Tabulated, dict[Column, Argument]]]:
    """A template has every tile up to its largest, so that other sizes seldom need another kernel."""
    return {
        at: kind.bodies.form(at) for at in (range(choices.max() + 1) if kind.numbers else sorted(set(choices.tolist())))
    }


class _Writer:
    def __init__(self, tiles: Any, pitch: int) -> None:
        self.count, self.start, self.pitch = len(tiles), round_up(4 * len(tiles), 8), pitch
        self.data = np.zeros(next(x for x in CAPACITIES if x >= self.start + self.count * pitch), u8)
        self.data.view(i32)[: self.count] = tiles.cumsum() - tiles
        self.pointers: list[Any] = [np.empty((2, 0), int)]
        self.scalars: list[tuple[int, Slot]] = []

    def write(self, kind: Kind, rows: Any, choices: Any, bodies: dict[int, tuple[int, dict[Column, Argument]]]) -> None:
        """`bodies` has, for each schedule's number, its body's and what goes in its columns. Most have the same."""
        starts, schedules = self.start + rows * self.pitch, kind.bodies.schedules
        numbers = np.array([bodies.get(at, [0])[0] for at in range(len(schedules))])
        self._put(starts, BODY, numbers[choices])
        self._put(starts, ACROSS, ceil_div(kind.sizes[1], np.array([x.tile[1] for x in schedules])[choices]))
        layouts = [tuple(bodies[at][1].items()) if at in bodies else () for at in range(len(schedules))]
        for layout in set(layouts):
            which = np.array([x == layout for x in layouts])[choices]
            self._fill(kind if which.all() else _some(kind, which), starts[which], layout)

    def _put(self, starts: Any, column: Column, values: Any) -> None:
        self.data.view(column.stored)[(starts + column.offset) // column.stored.itemsize] = values

    def _fill(self, kind: Kind, starts: Any, layout: Sequence[tuple[Column, Any]]) -> None:
        for column, leaf in layout:
            if not isinstance(leaf, Slot):
                self._put(starts, column, kind.values(leaf))
            elif leaf.dtype == u64:
                self._put(starts, column, leaf.offset % 2**64)
                self.pointers.append(np.array([(starts + column.offset) // 8, kind.slots[:, leaf.index]]))
            else:
                slots = (Slot(index, leaf.dtype) for index in kind.slots[:, leaf.index].tolist())
                self.scalars += zip((starts + column.offset).tolist(), slots, strict=True)

    def products(self) -> Products:
        places, words = np.concatenate(self.pointers, 1)
        return Products(
            Table(self.data, places, words.tolist(), self.scalars), *map(Size, (self.count, self.start, self.pitch))
        )
