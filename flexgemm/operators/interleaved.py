"""Complex numbers multiplied from tiles that hold them as they lie in memory, so that nothing is packed."""

from typing import Any, ClassVar

import attrs

from ..lang import Tile, TileLayout, Value, variable
from ..lang.dtypes import c128, f64, u64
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


class _Sums:
    """An accumulator of complex numbers: the real parts' rows, and below them the imaginary parts'."""

    def __init__(self, core: Any) -> None:
        rows, columns = core.placement.held
        self.core, self.total = core, variable(0, core.dtype, shape=(2 * rows, columns), name="acc")

    def add_product(self, a: Tile, b: Tile) -> None:
        """On the tensor cores, parts lie side by side along K: the sums are `a . conj(b)` and `a . exchanged(b)`."""
        core, (real, imaginary) = self.core, _halves(self.total)
        if isinstance(core, ScalarCore):
            return core.multiply_complex(real, imaginary, *core.sides(a, b))
        core.multiply(real, *core.sides(_parts(a), _parts(b, function=_conjugated)))
        core.multiply(imaginary, *core.sides(_parts(a), _parts(b, exchanged=True)))

    def read(self) -> Value:
        return self.total

    def clear(self) -> None:
        self.total[...] = 0


def _halves(sums: Value) -> list[Value]:
    return [sums[: sums.shape[0] // 2], sums[sums.shape[0] // 2 :]]


class _ComplexCore:
    """To a real operator, a core that sums complex numbers looks like one with twice the rows."""

    def __init__(self, core: Core) -> None:
        rows, columns = core.placement.shape
        self.core, self.dtype = core, core.dtype
        self.placement = attrs.evolve(core.placement, shape=(2 * rows, columns))

    def accumulator(self) -> _Sums:
        return _Sums(self.core)

    pieces = WarpGrid.pieces  # which needs only `accumulator`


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
        return self.operator.start(_ComplexCore(core))  # type: ignore[arg-type]

    def step(self, state: Any, stage: Stage) -> None:
        self.operator.step(state, stage)

    def finish(self, state: Any) -> Any:
        return _halves(self.operator.finish(state))
