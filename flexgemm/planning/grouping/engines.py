"""The two engines of "A coordinated tiling and batching framework for efficient GEMM on GPUs", on one model of time.

A tile takes some of an SM's time, its work, and cannot be done in less than its latency, which the other blocks on the
SM hide. Large tiles are less work in all, but take longer, and leave room for fewer blocks of any tile.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from ...backends import Target
from ...kernels.schedule import CORES
from ...kernels.specialised import REGISTER_FILE
from ...kernels.stages import stage_bytes
from ...lang import ceil_div
from ...lang.isa.threads import WARP
from ...memo import memoised
from ..routing import has_whole_rows, stage_layouts
from ..scheduling import constants as c
from ..scheduling.budgets import needed_registers
from ..scheduling.roofline import stored_size, term_times
from .bodies import Bodies

BATCHINGS = ("none", "threshold", "binary", "persistent")
THRESHOLD = 256  # the K that a block's tiles should add up to
DEADLINES = np.array([1, 1.6, 2.6, np.inf])[:, None, None, None]  # for the longest tile, over the least that it can be


class Rates(NamedTuple):
    """For each of a kind's schedules. Times are in microseconds."""

    tile: Any
    resident: Any  # blocks on an SM
    arithmetic: Any  # these three are for a step
    loads: Any  # for each row of A, and of B, that exists
    waiting: Any
    store: Any  # for an element


@memoised
def _rates(bodies: Bodies) -> Rates:
    problem, target, rows = bodies.problem, bodies.target, []
    for schedule in bodies.schedules:
        (m, n, k), (down, across), core = schedule.tile, schedule.warps, CORES.index(schedule.core)
        term = term_times(problem, target)[core] * target.sms * (1 + c.GROUP_SMALL[core] * (down / m + across / n) / 2)
        gathered = m * (not problem.a.is_copyable) + n * (not problem.b.is_copyable)
        registers = needed_registers(problem, schedule) + (160 if gathered else 100 if core == c.SCALAR else 76)
        room = target.shared_bytes // (schedule.stages * stage_bytes(stage_layouts(problem, schedule)) + 8192)
        resident = np.clip(min(REGISTER_FILE // (WARP * schedule.team_warps * min(registers, 255)), room), 1, 8)
        loads = [k * stored_size(x) * c.GROUP_LOAD for x in (problem.a, problem.b)]
        store = c.GROUP_STORE * sum(
            x.dtypes[0].itemsize * (1 if has_whole_rows(x) else c.GROUP_ODD) for x in problem.results
        )
        waiting = c.GROUP_GATHER_LATENCY if gathered else c.GROUP_LATENCY
        rows.append((schedule.tile, resident, m * n * k * term + gathered * k * c.GROUP_GATHER, loads, waiting, store))
    return Rates(*(np.array(x).T for x in zip(*rows, strict=True)))


class Costs(NamedTuple):
    """For each product, and each of its kind's schedules until one is chosen."""

    tiles: Any
    work: Any
    latency: Any

    def shares(self, resident: Any) -> Any:
        """Of an SM's time, for each tile."""
        return np.hypot(self.work, self.latency / resident)


def _costs(rates: Rates, sizes: Any) -> Costs:
    down, across, steps = counts = ceil_div(sizes[..., None], rates.tile[:, None])
    rows, columns = sizes[:2, :, None] / counts[:2]
    work = steps * np.hypot(rates.arithmetic, rows * rates.loads[0] + columns * rates.loads[1]) + c.GROUP_TILE
    work += (rates.tile[0] * rates.tile[1] + rows * columns) * rates.store
    return Costs(down * across, work, work + steps * rates.waiting)


class Tiling(NamedTuple):
    choices: list[Any]  # for each kind, its products' schedules, by number
    costs: Costs  # of all the products, in a row
    resident: int


def tiling(kinds: Sequence[tuple[Bodies, Any]], target: Target) -> Tiling:
    """For each kind, its bodies and its products' M, N and K.

    Under a cap on the tile's area and a deadline, each product takes the tile that costs least. The best pair wins.
    """
    rates = [_rates(bodies) for bodies, _ in kinds]
    costs, areas = (
        [_costs(x, sizes) for x, (_, sizes) in zip(rates, kinds, strict=True)],
        [x.tile[0] * x.tile[1] for x in rates],
    )
    caps = np.array(sorted({max(area, *(x[0] for x in areas)) for each in areas for area in each.tolist()}))[:, None]
    resident = np.min([np.where(area <= caps, x.resident, 64).min(1) for x, area in zip(rates, areas, strict=True)], 0)
    deadlines = DEADLINES * max(x.latency[:, 0].max() for x in costs)
    choices, total, longest = [], 0, 0
    for x, area in zip(costs, areas, strict=True):
        times = np.where(
            (x.latency <= deadlines) & (area <= caps)[:, None], x.tiles * x.shares(resident[:, None, None]), np.inf
        )
        choices.append(times.argmin(-1))
        total, longest = (
            total + times.min(-1).sum(-1),
            np.maximum(longest, x.latency[np.arange(len(x.tiles)), choices[-1]].max(-1)),
        )
    best = np.unravel_index(np.argmin((total / target.sms) ** 3 + longest**3), np.shape(total))
    choices = [x[best] for x in choices]
    picked = [[y[np.arange(len(y)), at] for y in x] for x, at in zip(costs, choices, strict=True)]
    return Tiling(choices, Costs(*map(np.concatenate, zip(*picked, strict=True))), int(resident[best[1]]))


@attrs.frozen
class Batching:
    """How tiles, from the longest to the shortest, go to blocks. See `Dealing`."""

    name: str
    alone: int
    blocks: int

    @classmethod
    def of(cls, name: str, tiles: Any, depths: Any, room: int) -> "Batching":
        """`room` is how many blocks the GPU holds."""
        total = int(tiles.sum())
        if name in ("none", "persistent"):
            return cls(name, 0, total if name == "none" else min(total, room))
        short = np.minimum.accumulate((depths < THRESHOLD)[::-1])[::-1]
        alone, depth = int(tiles[~short].sum()), int((tiles * np.maximum(depths, 1))[short].sum())
        sharers = (
            ceil_div(total - alone, 2)
            if name == "binary"
            else max(ceil_div(depth, THRESHOLD), min(total, room) - alone)
        )
        return cls(name, alone, alone + sharers)

    def turns(self, tiles: int) -> int:
        return int(max(ceil_div(tiles - self.alone, max(self.blocks - self.alone, 1)), 1))

    def time(self, costs: Costs, resident: int, target: Target) -> float:
        """Each block costs a little to start. If the last wave of them is not full, some SMs stand idle."""
        ends, sharers, shares = costs.tiles.cumsum(), self.blocks - self.alone, costs.shares(resident)
        turns = np.arange(self.turns(ends[-1]))
        numbers = self.alone + turns * sharers + turns % 2 * (sharers - 1)
        first = resident * shares[ends.searchsorted(numbers[numbers < ends[-1]], "right")].sum()
        mean = (costs.tiles @ shares + self.blocks * c.GROUP_BLOCK) / target.sms
        tail = first * c.GROUP_TAIL * (self.blocks > resident * target.sms)
        return float(max(mean, first) if len(turns) == 1 else max(mean, first) * c.GROUP_LOOP + tail)


def batching(costs: Costs, depths: Any, resident: int, target: Target, names: Sequence[str]) -> Batching:
    """The fastest of these ways."""
    options = [Batching.of(name, costs.tiles, depths, resident * target.sms) for name in names]
    return min(options, key=lambda option: option.time(costs, resident, target)) if len(options) > 1 else options[0]
