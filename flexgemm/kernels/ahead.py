"""The epilogue's loads that are begun before the products, as far as spare registers allow, to hide their latency."""

import itertools
from typing import Any

import attrs

from ..lang import Value, arange, ceil_div, comment, lane_index, shuffle
from ..lang.formula import Formula
from ..lang.fragment import Patch, Placement
from ..lang.isa.threads import WARP
from .order import Work


@attrs.frozen(eq=False)
class Held:
    """Each lane has the values that it will need."""

    node: int
    values: Value

    def part(self, placement: Placement, number: int, width: int) -> Value:
        return self.values[placement.part(number, width)]

    def of(self, patch: Patch, part: Value) -> Value:
        return part


@attrs.frozen(eq=False)
class Dealt(Held):
    """For a row of values, of which eight lanes would hold each: one has it, and hands it on in the epilogue."""

    def part(self, placement: Placement, number: int, width: int) -> Value:
        return self.values[number % (placement.shape[1] // width)]

    def of(self, patch: Patch, part: Value) -> Value:
        _, columns = patch.arrangement.coordinates(patch.shape)
        return shuffle(part[arange(columns.size) * patch.arrangement.columns.lanes // WARP], columns % WARP)


def read_ahead(
    formula: Formula,
    reads: list[int],
    work: Work,
    placement: Placement,
    along: int,
    run: int,
    *,
    width: int,
    spare: int,
) -> list[Held]:
    """`along` is the coordinate that the tile's columns are."""
    rows, columns = placement.held
    dealt = arange(0, placement.shape[1], width)[:, None] + arange(ceil_div(width, WARP)) * WARP

    def registers(number: int, kind: type[Held]) -> float:
        axes, tensor = formula.axes(number), formula.tensor(number)
        if kind is Dealt:
            return float(dealt.size * ceil_div(tensor.dtype.itemsize, 4))
        paired = tensor.whole and along in axes and run > 1 and tensor.is_contiguous_along(max(along, -tensor.ndim))
        count = (columns if along in axes else 1) * (rows if -3 - along in axes else 1)
        return float(count * max(tensor.dtype.itemsize, 2 if paired else 4) / 4)

    def load(number: int, kind: type[Held]) -> Held:
        i, j = placement.coordinates()
        offsets: Any = (0, placement.origin[1] + lane_index() + dealt) if kind is Dealt else (i, j)
        index = [origin + x for origin, x in zip(work.origin, offsets, strict=True)][:: 1 if along == -1 else -1]
        read = formula.giving(number)
        return kind(number, *read((*work.problem, *index), run=(along, 1 if kind is Dealt else run)))

    lines = [number for number in reads if formula.axes(number) & {-1, -2} != {-1, -2}]
    crowded = sum(registers(number, Held) for number in lines) > spare
    ways = [(x, Dealt if crowded and x in lines and along in formula.axes(x) else Held) for x in reads]
    ways.sort(key=lambda way: registers(*way))
    totals = itertools.accumulate(itertools.starmap(registers, ways))
    if early := [way for way, total in zip(ways, totals, strict=True) if total <= spare]:
        comment("The epilogue's operands")
    return list(itertools.starmap(load, early))
