"""The route that takes any layout and any transform: a group of threads computes each element from its formula."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import Tensor, Tile, TileLayout, Value, arange, empty, when
from ..lang.formula import Formula
from ..lang.isa import memory
from .group import Group
from .routes_in import RouteIn, Source

AT_ONCE = 16


@attrs.frozen
class Gathered(RouteIn):
    planes: tuple[TileLayout, ...]  # they share their reads
    formula: Formula  # with an output for each round of each plane
    shape: tuple[Any, ...]  # the operand's rows and its K
    vector: int = 1  # neighbours that one thread takes
    ahead: bool = False  # what it reads waits in registers, while the last stage is multiplied
    # If the planes are functions of one strided array, and are zero where it is: that, which is the formula's
    # accumulator. It takes a third of the instructions.
    array: Tensor | None = None
    at_once: int = AT_ONCE  # elements that a thread loads before it stores any, unless it reads ahead

    @property
    def layout(self) -> TileLayout:  # type: ignore[override]
        return self.planes[0]

    @property
    def layouts(self) -> tuple[TileLayout, ...]:
        return self.planes

    def load(self, tiles: Sequence[Tile], source: Source, k: Any, group: Group) -> None:
        for i, j in group.cover(self.layout, self.vector, at_once=max(self.at_once // self.vector, 1)):
            self._store(tiles, i, j, self._elements(source, k, *self._runs(i, j)))

    def begin(self, tiles: Sequence[Tile], source: Source, k: Any, group: Group, wanted: Any) -> Callable[[], None]:
        """`load` in two halves, if it is `wanted`. This one only reads, and gives the other."""
        ((i, j),) = group.cover(self.layout, self.vector)
        runs, dtypes = self._runs(i, j), self._reading.dtypes if self.array is None else [self.array.dtype]
        held = [empty(np.broadcast_shapes(*map(np.shape, runs)), dtype, name="held") for dtype in dtypes]
        with when(wanted):
            for registers, values in zip(held, self._read(source, k, *runs), strict=True):
                registers[...] = values

        def finish() -> None:
            with when(wanted):
                self._store(tiles, i, j, self._elements(source, k, *runs, held))

        return finish

    def unstaged(self, source: Source, k: Any) -> Tile:
        return _Unstaged(self.layout, k, function=functools.partial(self._elements, source, k))

    @property
    def _reading(self) -> Formula:
        return self.formula.giving(*self.formula.free_reads)

    def _runs(self, i: Value, j: Value) -> tuple[Any, Any]:
        """The coordinates of the vectors' elements."""
        inner, outer = self.layout.ordered(i, j)
        return self.layout.ordered((inner[:, None] + arange(self.vector)).reshape(-1), outer)

    def _index(self, source: Source, k: Any, i: Any, j: Any) -> tuple[tuple[Any, ...], Any]:
        """And which of it is inside the operand."""
        rows, ks, problem = source.row + i, k + j, source.problem[len(self.formula.outputs) > len(self.planes) :]
        return (*problem, rows, ks), (rows < self.shape[0]) & (
            ks < (self.shape[1] if source.end is None else source.end)
        )

    def _read(self, source: Source, k: Any, i: Any, j: Any) -> list[Value]:
        if self.array is None:
            return self._reading(self._index(source, k, i, j)[0], (), (self.layout.inner - 2, self.vector))
        (index, inside), array, count = self._index(source, k, i, j), self.array, self.vector
        firsts = array.nearby_addresses([x[::count] if np.ndim(x) == 1 else x for x in index])
        if array.whole:
            values = memory.load("global", firsts, array.dtype, count, inside[:, ::count])
        else:  # last, so that these steps are folded into the loads
            step = array.strides[self.layout.inner - 2] * array.dtype.itemsize
            addresses = firsts[..., None] + (np.arange(count) * step).view(np.uint64)
            values = memory.load("global", addresses, array.dtype, 1, inside.reshape(*addresses.shape))
        return [values.reshape(values.shape[0], -1)]

    def _elements(self, source: Source, k: Any, i: Any, j: Any, reads: Sequence[Value] | None = None) -> list[Any]:
        """Of each plane."""
        reads, (index, inside) = self._read(source, k, i, j) if reads is None else reads, self._index(source, k, i, j)
        outputs, planes = self.formula.given(self.formula.free_reads, 0)(index, reads), []
        for first in range(0, len(outputs), rounds := len(outputs) // len(self.planes)):
            values: Any = outputs[first]
            for number in range(1, rounds):
                values = np.where(source.problem[0] == number, outputs[first + number], values)
            planes.append(np.where(inside, values, np.zeros((), values.dtype)) if self.array is None else values)
        return planes

    def _store(self, tiles: Sequence[Tile], i: Value, j: Value, planes: Sequence[Value]) -> None:
        for tile, values in zip(tiles, planes, strict=True):
            tile.write(i, j, values.reshape(values.shape[0], -1, self.vector))


@attrs.frozen(eq=False)
class _Unstaged(Tile):
    function: Any = None  # of a row and a column

    def read(self, i: Any, j: Any, count: int = 1) -> Value:
        values: Value = self.function(*self.run_from(i, j, count))[0]
        return -values if self.negated else values
