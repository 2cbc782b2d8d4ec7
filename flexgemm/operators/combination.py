"""Several sums in one pass, each of products of several matrices."""

from typing import Any

import attrs

from ..lang.dtypes import boolean
from .base import Core, Operator, Stage

Term = tuple[int, int, int]  # one of A's matrices, one of B's, and a sign


@attrs.frozen
class Combination(Operator):
    """Runs `operator` on each term of each sum. A matrix's planes are named `(matrix, plane)`, and loaded only once.

    For complex numbers the matrices are the real and imaginary parts, and there are two sums of two terms. For the
    epilogue `acc[..., 0::2] * acc[..., 1::2]` they are B's even and odd columns, and there are two sums of one.
    """

    operator: Operator
    sums: tuple[tuple[Term, ...], ...]

    @property
    def accumulators(self) -> int:
        return len(self.sums) * self.operator.accumulators

    @property
    def scratch(self) -> int:  # type: ignore[override]
        return self.operator.scratch

    @property
    def products(self) -> int:
        return sum(map(len, self.sums)) * self.operator.products

    @property
    def is_product(self) -> bool:  # type: ignore[override]
        return self.operator.is_product

    @property
    def rounds(self) -> int:
        return self.operator.rounds

    @property
    def tensor_cores(self) -> bool:  # type: ignore[override]
        return self.operator.tensor_cores

    def start(self, core: Core) -> Any:
        return [self.operator.start(core) for _ in self.sums]

    def step(self, state: Any, stage: Stage) -> None:
        steps = [(total, term) for total, terms in zip(state, self.sums, strict=True) for term in terms]
        for number, (total, (left, right, sign)) in enumerate(steps, 1):
            a, b = _planes(stage.a, left), _planes(stage.b, right)
            a = {name: -tile if sign < 0 and tile.dtype != boolean else tile for name, tile in a.items()}
            release = stage.release if number == len(steps) else lambda: None
            self.operator.step(total, attrs.evolve(stage, a=a, b=b, release=release))

    def finish(self, state: Any) -> Any:
        finished = (self.operator.finish(total) for total in state)
        return [x for results in finished for x in (results if isinstance(results, list | tuple) else [results])]


def _planes(planes: dict[Any, Any], matrix: int) -> dict[Any, Any]:
    """Those named `(None, plane)` belong to every matrix."""
    return {name: tile for (owner, name), tile in planes.items() if owner in (matrix, None)}
