"""Complex numbers multiplied from tiles that hold them as they lie in memory, so that nothing is packed."""

from typing import Any, ClassVar

import attrs

from ..lang import Tile, TileLayout, Value
from ..lang.dtypes import c128, f64, u64
from ..lang.fragment import Placement
from .base import Core, Operator, Stage
from .cores.base import WarpGrid
from .cores.scalar import ScalarCore
from .product import Product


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


def _halves(sums: Value) -> list[Value]:
    return [sums[: sums.shape[0] // 2], sums[sums.shape[0] // 2 :]]


class _ComplexCore(WarpGrid):
    """To a real operator, it is `core` with twice the rows: the real parts', and below them the imaginary parts'."""

    def __init__(self, core: Any) -> None:
        self.core, self.dtype, self.swap = core, core.dtype, False  # `core` puts the sides in order

    @property
    def placement(self) -> Placement:
        real: Placement = self.core.placement
        return attrs.evolve(real, shape=(2 * real.shape[0], real.shape[1]))

    def multiply(self, total: Value, a: Tile, b: Tile) -> None:
        """On the tensor cores, parts lie side by side along K: the sums are `a . conj(b)` and `a . exchanged(b)`."""
        core, (real, imaginary) = self.core, _halves(total)
        if isinstance(core, ScalarCore):
            return core.multiply_complex(real, imaginary, *core.sides(a, b))
        core.multiply(real, *core.sides(_parts(a), _parts(b, function=_conjugated)))
        core.multiply(imaginary, *core.sides(_parts(a), _parts(b, exchanged=True)))


@attrs.frozen
class InterleavedProduct(Operator):
    """Runs `operator`, which says how the sums are taken, on complex64 or complex128."""

    operator: Operator = attrs.Factory(Product)

    is_product: ClassVar[bool] = True
    takes_pairs: ClassVar[bool] = True

    @property
    def accumulators(self) -> int:
        return 2 * self.operator.accumulators

    @property
    def scratch(self) -> int:  # type: ignore[override]
        return 2 * self.operator.scratch

    @property
    def products(self) -> int:
        return 4

    def start(self, core: Core) -> Any:
        return self.operator.start(_ComplexCore(core))

    def step(self, state: Any, stage: Stage) -> None:
        self.operator.step(state, stage)

    def finish(self, state: Any) -> Any:
        return _halves(self.operator.finish(state))
