"""What the cores share: a grid of warps over the block's tile."""

from collections.abc import Iterator
from typing import Any

from ...lang import Tile, TileLayout, Value, variable
from ...lang.dtypes import DType
from ...lang.fragment import TENSOR_CORE, Placement
from ..base import Accumulator


class WarpGrid:
    """A core. `left` and `right` are laid out as the tiles whose rows become the block tile's rows, and its columns.

    Those are tiles of B and of A if the operands are swapped. Operators need not know: `sides` puts them in order.
    """

    busy = False

    def __init__(
        self, warp: Value, warps: tuple[int, int], left: TileLayout, right: TileLayout, dtype: DType, swap: bool
    ) -> None:
        self.warp, self.warps, self.left, self.right, self.dtype, self.swap = warp, warps, left, right, dtype, swap
        self.shape = left.shape[0] // warps[0], right.shape[0] // warps[1]
        self.origin = warp % warps[0] * self.shape[0], warp // warps[0] * self.shape[1]
        self.depth = left.shape[1]

    @property
    def placement(self) -> Placement:
        return Placement(TENSOR_CORE, self.origin, self.shape)

    def sides(self, a: Any, b: Any) -> tuple[Any, Any]:
        return (b, a) if self.swap else (a, b)

    def accumulator(self) -> Accumulator:
        return Registers(self)

    def multiply(self, total: Value, left: Tile, right: Tile) -> None:
        """Add this thread's share of `left @ right.T` to `total`."""
        raise NotImplementedError

    def terms(self, a: Any, b: Any, depth: Any, *, compact: bool = False) -> Iterator[tuple[Any, Any, Any]]:
        raise TypeError("only the scalar core has `terms`: give the operator `tensor_cores = False`")

    def settle(self, pending: int = 0) -> None:
        pass


class Registers:
    """The accumulator of a core whose products are done as soon as they are issued."""

    def __init__(self, core: WarpGrid) -> None:
        self.core = core
        self.total = variable(0, core.dtype, shape=core.placement.held, name="acc")

    def add_product(self, a: Tile, b: Tile) -> None:
        self.core.multiply(self.total, *self.core.sides(a, b))

    def read(self) -> Value:
        return self.total

    def clear(self) -> None:
        self.total[...] = 0
