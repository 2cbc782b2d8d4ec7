"""Where in the workspace the packed operands go: each in a place of its own, or panel after panel in one arena."""

import itertools
from collections.abc import Sequence

from ..kernels.packing import Packing
from ..lang import Tensor
from ..lang.graph import Graph
from .feeds import Feed
from .panels import Window, packed, windows


class NoRoom(Exception):
    """Even the least panels would not fit."""


class Shelves:
    """Whole operands, which later passes find still packed."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.bytes = graph, 0
        self.kept: dict[object, list[Tensor]] = {}

    def panels(self, whole: Window, feeds: Sequence[Feed]) -> list[Window]:
        return [whole]

    def planes(self, feed: Feed, panel: Window, packings: list[Packing]) -> list[Tensor]:
        """If they are not there yet, what packs them joins `packings`."""
        if (key := (feed.contents(panel), feed.problem.condition)) not in self.kept:
            self.kept[key] = packed(*feed.contents(panel), self.graph, packings)
            self.bytes += feed.bytes(panel)
        return self.kept[key]


class Arena:
    """The bytes from `start` to `stop`, which every pass uses anew. Each operand has its own share of them."""

    def __init__(self, start: int, stop: int) -> None:
        self.start, self.stop, self.bytes = start, stop, 0

    def panels(self, whole: Window, feeds: Sequence[Feed]) -> list[Window]:
        units = (*[1] * (len(whole.shape) - 2), *(feed.span for feed in feeds[:2]))
        panels = windows(whole.shape, units, lambda x: sum(feed.bytes(x) for feed in feeds), self.stop - self.start)
        if panels is None or (len(panels) > 1 and feeds[0].problem.groups):
            raise NoRoom
        *starts, end = itertools.accumulate((feed.bytes(panels[0]) for feed in feeds), initial=self.start)
        self.starts, self.bytes = dict(zip(feeds, starts, strict=True)), max(self.bytes, end - self.start)
        self.held: dict[Feed, tuple[object, list[Tensor]]] = {}
        return panels

    def planes(self, feed: Feed, panel: Window, packings: list[Packing]) -> list[Tensor]:
        contents = feed.contents(panel)
        if feed not in self.held or self.held[feed][0] != contents:
            self.held[feed] = contents, packed(*contents, Graph(self.starts[feed]), packings)
        return self.held[feed][1]
