"""Split-K and stream-K: the steps of some tiles are laid end to end, and cut into equal lengths, one to a worker.

    tiles    |0 0 0 0 0|1 1 1 1 1|2 2 2 2 2|     split:  each tile is padded to whole lengths
    workers  |a a a a|b b b b|c c c c|d d d|     stream: a worker may end one tile and begin the next

A worker is a block, or a cluster. The tiles that follow are computed whole.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np

from ..lang import Size, block_count, block_index, ceil_div, loop
from .order import Banded, Share, Work

MAX_PARTS = 128  # of a tile
LEAST_STEPS = 4  # in a part, unless a schedule asks for a number of parts


class Cuts(NamedTuple):
    """These are NumPy's functions of the sizes, so that the cost model can have them for many schedules at once."""

    tiles: Any  # that are shared
    pitch: Any  # the steps that each counts for
    length: Any

    @classmethod
    def of(cls, tiles: Any, steps: Any, workers: Any, split: Any, stream: Any) -> "Cuts":
        rest, steps = tiles % workers, np.maximum(steps, 1)
        shared = np.where(stream, np.minimum(tiles, rest + (stream - 1) * workers) * (rest > 0), tiles)
        each = workers // np.maximum(shared, 1)
        parts = np.where(stream, np.clip(np.minimum(each, steps // LEAST_STEPS), 1, MAX_PARTS), split)
        # Workers at the same k share their loads, so where each tile can have several, they are kept in step.
        padded = (stream == 0) | (each > 1)
        length = np.where(padded, ceil_div(steps, parts), ceil_div(np.maximum(shared, 1) * steps, workers))
        return cls(shared, np.where(padded, ceil_div(steps, length) * length, steps), length)

    @property
    def workers(self) -> Any:
        return ceil_div(self.tiles * self.pitch, self.length)


@attrs.frozen
class Streamed:
    order: Banded
    depth: int
    tiles: Any  # these four are those of `Cuts`
    pitch: Any
    length: Any
    workers: Any
    total: Any  # of the workers and the whole tiles

    @classmethod
    def over(cls, order: Banded, depth: int, cuts: Cuts) -> "Streamed":
        return cls(order, depth, *map(Size, (*cuts, cuts.workers, cuts.workers + order.total - cuts.tiles)))

    def works(self) -> Iterator[Work]:
        blocks, pitch, length = self.order.blocks, self.pitch, self.length
        rank = block_index() % blocks
        for worker in loop(block_index() // blocks, self.total, block_count() // blocks, name="worker"):
            whole, later = worker >= self.workers, self.tiles + worker - self.workers
            low = np.where(whole, 0, worker) * length
            first = np.where(whole, later, low // pitch)
            stop = np.where(whole, later + 1, np.minimum(ceil_div(low + length, pitch), self.tiles))
            for tile in loop(first, stop, name="tile"):
                work, start = self.order.at(tile, rank), np.where(whole, 0, tile) * pitch
                ends = np.maximum(low - start, 0), np.where(whole, pitch, np.minimum(low + length - start, pitch))
                k_range = (ends[0] * self.depth).named("start"), np.minimum(ends[1] * self.depth, work.k_range[1])
                opener, is_part = start // length, ends[1] - ends[0] < pitch
                parts = (start + pitch - 1) // length + 1 - opener
                share = Share(tile, opener + tile, worker - opener, parts, is_part, tile > first)
                yield attrs.evolve(work, k_range=k_range, share=share)
