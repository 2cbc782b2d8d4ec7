"""Schedules: how a product is laid over the hardware. A schedule changes the speed, never the meaning."""

from collections.abc import Callable
from typing import Any

import attrs
from attrs.validators import and_, in_, instance_of, optional

from ..compilable import Compilable
from ..lang import Padded, Swizzled

LOOPS = ("specialised", "multistage")
MAX_FIELD = 2**20
CORES = ("wgmma", "mma", "dmma", "scalar")


def _counts(name: str, count: int | None = None, least: int = 1) -> Any:
    def convert(value: Any) -> Any:
        items = [value] if count is None else value
        if value is None:
            return None
        if not (
            isinstance(items, list | tuple)
            and len(items) == (count or 1)
            and all(type(x) is int and least <= x <= MAX_FIELD for x in items)
        ):
            wanted = f"{count} positive ints" if count else f"an int of {least} or more"
            raise ValueError(f"a schedule's {name} must be {wanted}, up to {MAX_FIELD:,}, not {value!r:.60}")
        return tuple(items) if count else value

    return attrs.field(default=None, converter=convert)


def _choice(validator: Callable[..., Any]) -> Any:
    return attrs.field(default=None, validator=optional(validator))


@attrs.frozen(kw_only=True)
class Schedule(Compilable):
    """Give any of the fields, and the planner chooses the rest. In `plan.schedule` all are filled in.

    loop:     "specialised" (sm_90a: a producer feeds consumers through TMA) or "multistage" (`cp.async`).
    core:     the multiply instruction: "wgmma" or "mma" for 32 bits or fewer, "dmma" for float64, or "scalar".
    tile:     what a block computes at a time, (M, N, K).
    warps:    the grid of warps that shares a tile, (M, N).
    stages:   tiles of A and B in flight in shared memory. With 0, the scalar core reads them where they are.
    cluster:  blocks along (M, N) that share their loads by multicast.
    pingpong: two sets of warps take tiles in turn, so that one's epilogue runs under the other's products.
    band:     rows of tiles that are walked together, column by column, for the sake of the L2 cache.
    zorder:   within a band, tiles go in Z-order.
    split:    parts that K is cut into, each for another block. Their sums are added in order, before the epilogue.
    stream:   the waves of tiles, the partly filled one and any before it, whose steps are dealt evenly to all the SMs.
    swap:     compute B.T @ A.T and store it transposed. The other fields then describe that product.
    pack:     copy an operand that cannot be loaded directly to a workspace first; otherwise gather it in the loop.
    inline:   make the left operand in registers, on its way from shared memory, if that can be done.
    vector:   the most bytes that a thread copies at once: 4, 8 or 16; or 1, for an element at a time.
    shared:   how tiles lie in shared memory: `fg.layouts.Swizzled()` or, in the multistage loop, `Padded()`.
    """

    loop: str = _choice(in_(LOOPS))
    core: str = _choice(in_(CORES))
    tile: tuple[int, int, int] = _counts("tile", 3)
    warps: tuple[int, int] = _counts("warps", 2)
    stages: int = _counts("stages", least=0)
    cluster: tuple[int, int] = _counts("cluster", 2)
    pingpong: bool = _choice(instance_of(bool))
    band: int = _counts("band")
    zorder: bool = _choice(instance_of(bool))
    split: int = _counts("split")
    stream: int = _counts("stream", least=0)
    swap: bool = _choice(instance_of(bool))
    pack: bool = _choice(instance_of(bool))
    inline: bool = _choice(instance_of(bool))
    vector: int = _choice(and_(instance_of(int), in_((1, 4, 8, 16))))
    shared: Swizzled | Padded = _choice(instance_of((Swizzled, Padded)))  # noqa: RUF009

    @property
    def team_warps(self) -> int:
        """The warps that share a tile."""
        return self.warps[0] * self.warps[1]

    @property
    def teams(self) -> int:
        return 2 if self.pingpong else 1

    @property
    def cluster_blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def shares_k(self) -> bool:
        return self.split > 1 or self.stream > 0

    @property
    def given(self) -> dict[str, Any]:
        """The fields that are not left open."""
        return {name: x for name, x in attrs.asdict(self, recurse=False).items() if x is not None}

    def has(self, wanted: "Schedule") -> bool:
        """Whether it agrees with every field that `wanted` gives."""
        return wanted.given.items() <= self.given.items()
