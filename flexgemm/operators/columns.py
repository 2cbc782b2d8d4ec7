"""Several columns of the product in one thread, for epilogues that combine them."""

from typing import Any

import attrs

from .base import Core, Operator, Stage


@attrs.frozen
class Columns(Operator):
    """Runs `operator` on each of `count` selections of B's columns, whose planes are named `(selection, plane)`.

    For `acc[..., 0::2] * acc[..., 1::2]` the selections are the even and the odd columns. Each has its own accumulator,
    and A is loaded once for both.
    """

    operator: Operator
    count: int

    @property
    def accumulators(self) -> int:
        return self.count * self.operator.accumulators

    @property
    def tensor_cores(self) -> bool:  # type: ignore[override]
        return self.operator.tensor_cores

    def start(self, core: Core) -> Any:
        return [self.operator.start(core) for _ in range(self.count)]

    def step(self, state: Any, stage: Stage) -> None:
        for selection, sums in enumerate(state):
            b = {name: tile for (which, name), tile in stage.b.items() if which == selection}
            release = stage.release if selection == self.count - 1 else lambda: None
            self.operator.step(sums, attrs.evolve(stage, b=b, release=release))

    def finish(self, state: Any) -> Any:
        finished = [self.operator.finish(sums) for sums in state]
        return [x for sums in finished for x in sums] if self.operator.extras else finished
