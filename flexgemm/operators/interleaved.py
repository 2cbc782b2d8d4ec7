"""complex128 on the tensor cores, from tiles that hold it as it lies in memory, so that nothing is packed."""

from typing import Any, ClassVar

import attrs

from ..lang import Tile, TileLayout, Value
from ..lang.dtypes import c128, f64, u64
from .base import Core, Operator, Stage


@attrs.frozen
class _Parts(TileLayout):
    """A tile of complex numbers, as a real one in which each k has become two: its parts, perhaps exchanged."""

    exchanged: bool = False

    def offset(self, i: Any, j: Any, *, swizzled: bool = True) -> Any:
        whole = TileLayout(c128, (self.shape[0], self.shape[1] // 2), self.inner, self.form)
        return whole.offset(i, j // 2, swizzled=swizzled) + (j % 2 ^ (self.exchanged and swizzled)) * f64.itemsize


def _parts(tile: Tile, *, exchanged: bool = False, function: Any = None) -> Tile:
    (rows, depth), inner, form = tile.layout.shape, tile.layout.inner, tile.layout.form
    return Tile(_Parts(f64, (rows, 2 * depth), inner, form, exchanged), tile.address, function=function)


def _conjugated(parts: Value, i: Any, j: Any) -> Any:
    """By the sign bit, since multiplying would take turns with the tensor cores."""
    return (parts.view(u64) ^ (j % 2).astype(u64) << 63).view(f64)


@attrs.frozen
class InterleavedProduct(Operator):
    """With parts side by side along K, the real part is `a . conj(b)`, and the imaginary is `a . exchanged(b)`."""

    is_product: ClassVar[bool] = True
    takes_pairs: ClassVar[bool] = True

    @property
    def accumulators(self) -> int:
        return 2

    @property
    def products(self) -> int:
        return 4

    def start(self, core: Core) -> Any:
        return core.accumulator(), core.accumulator()

    def step(self, state: Any, stage: Stage) -> None:
        a, b = stage.a["value"], stage.b["value"]
        state[0].add_product(_parts(a), _parts(b, function=_conjugated))
        state[1].add_product(_parts(a), _parts(b, exchanged=True))

    def finish(self, state: Any) -> Any:
        return [part.read() for part in state]
