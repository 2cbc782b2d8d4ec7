"""A row's columns as a trie of bitmaps in shared memory. It needs no hashing, and gives them in order.

Each node has 32 bits. A leaf's are the columns of one word, and any other's are its children. The top level has a
node for every place, and the rest only for those in use. So a node's children lie together, and the one for a bit is
found by counting the bits under it:

    top      0110 0000 1000         each level is made by marking its bits, and then counting them
    leaves   0011 1001 0100
    columns  4 5  8 11  46          (drawn with four bits to a node, the lowest on the right)

A trie covers a window of words. If a level would overflow, the window is cut short there, and the rest has another.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ... import lang
from ...lang import Pointer, Value, loop_while, stack, variable, when
from ...lang.dtypes import i32, u32
from ...lang.isa.bits import bits_below, count_bits, highest_bit, one_bit
from .team import Team

GROWTH = 4  # of a window, over the last
Marks = Callable[[], Iterator[tuple[Value, Value]]]  # a kernel loop over words in the window: their numbers and bits


class Trie:
    """Beside its bits, a node has its key until its level is counted, and then where its first child is."""

    def __init__(self, team: Team, capacity: int, reach: tuple[Any, Any]) -> None:
        self.team, self.capacity, self.reach = team, capacity, reach  # the words that terms can fall in
        self.nodes, self.cut = team.shared(2 * capacity, i32, "nodes"), team.shared(2, i32, "cut")
        self.low, self.high = (variable(0, name=name) for name in ("low", "high"))
        self.top = variable(0, name="top")  # a node of the top level covers 2 ** this many words
        self.first, self.count = (variable(0, name=name) for name in ("first", "count"))  # of the latest level

    def windows(self, low: Value, high: Value) -> Iterator[None]:
        self.low[...], self.high[...] = low, high
        for _ in loop_while(lambda: self.low < high):
            yield
            following = np.minimum(self.high + GROWTH * (self.high - self.low), high)
            self.low[...] = self.high
            self.high[...] = following

    def within(
        self, keys: Pointer, start: Value, stop: Value, unit: int, pitch: int = 1, *, sure: bool = True
    ) -> tuple[Value, Value]:
        """Those of some sorted keys that are in the window. They are `sure` to be within the reach."""
        start, stop = variable(start, name="start"), variable(stop, name="stop")
        with when(not sure or self.low > self.reach[0]):
            start[...] = keys.search(start, stop, self.low * unit, pitch)
        with when(not sure or self.high < self.reach[1]):
            stop[...] = keys.search(start, stop, self.high * unit, pitch)
        return start, stop

    def grow(self, marks: Marks, on_cut: Callable[[], None]) -> None:
        """Make every level, and mark the leaves."""
        last = self.high - self.low - 1
        self.top[...] = np.where(last < self.capacity, 0, 5)
        for _ in loop_while(lambda: (self.top > 0) & (last >> self.top >= self.capacity // 2)):
            self.top += 5
        self.first[...], self.count[...] = 0, (last >> self.top) + 1
        for node in self.team.each(self.count):
            self.nodes.write(node, stack([0 * node, node]))
        self.team.sync()
        shift = variable(self.top, name="shift")
        for _ in loop_while(lambda: shift >= 0):
            for word, bits in marks():
                place = word - self.low
                child = one_bit(place >> (shift - 5 & 31) & 31)
                self.mark("or", self.node(place, shift)[0], np.where(shift > 0, child, bits))
            self.team.sync()
            with when(shift > 0):
                used = self.first + self.count
                room = ((self.capacity - used).view(u32) * 5 // shift.view(u32)).view(i32)
                children = self.branch(
                    shift, used, room, lambda at, key: self.nodes.write(at, stack([0 * key, key])), on_cut
                )
                self.first[...], self.count[...] = used, children
            shift -= 5

    def mark(self, operation: str, node: Value, bits: Any) -> None:
        self.nodes.view(u32).atomic(operation, 2 * node, bits)

    def node(self, place: Value, shift: Any = 0, *, sure: bool = True) -> tuple[Value, Any]:
        """The node of a level that covers a word, counted from the window's first; and whether there is one."""
        node, level = variable(place >> (self.top & 31), name="node"), variable(self.top, name="level")
        found: Any = True if sure else variable(True, shape=place.shape, name="found")
        for _ in loop_while(lambda: level > shift):
            level -= 5
            child, has = self.child(node, place >> (level & 31))
            if not sure:
                found &= has
            node[...] = child if sure else np.where(found, child, 0)
        return node, found

    def child(self, node: Value, digit: Value) -> tuple[Value, Any]:
        record = self.nodes.read(node, 2)
        bits = record[..., 0].view(u32)
        return record[..., 1] + count_bits(bits_below(bits, digit)), bits & one_bit(digit & 31) != 0

    def _bits(self) -> tuple[Value, Value, Value]:
        """This thread's nodes of the latest level, an odd number for the sake of the banks; and their bits."""
        each = lang.ceil_div(self.count, self.team.threads) | 1
        start, stop = (self.first + np.minimum((self.team.rank + at) * each, self.count) for at in (0, 1))
        bits = variable(0, name="bits")
        for node in lang.loop(start, stop, name="node"):
            bits += count_bits(self.nodes.view(u32)[2 * node])
        return start, stop, bits.copy()

    def columns(self) -> Value:
        """How many the leaves have."""
        total = self.team.scan(self._bits()[2])[1]
        self.team.sync()
        return total

    def branch(
        self, shift: Any, base: Any, room: Any, put: Callable[..., None], on_cut: Callable[[], None] = lambda: None
    ) -> Value:
        """Number the latest level's children from `base`, `put` each one's key, and give how many fit the `room`."""
        start, stop, bits = self._bits()
        earlier, total = (variable(x, name="children") for x in self.team.scan(bits))
        for node in lang.loop(start, stop, name="node"):
            left, key = (variable(x, name="left") for x in self.nodes.read(node, 2))
            self.nodes[2 * node + 1] = base + earlier
            end = earlier + count_bits(left.view(u32))
            self.cut.write(0, stack([key, earlier]), (earlier <= room) & (end > room))
            for at in lang.loop(earlier, np.where(end > room, earlier, end), name="at"):
                digit = highest_bit(left.view(u32))
                left ^= one_bit(digit).view(i32)
                put(base + earlier + end - 1 - at, key * 32 + digit)
            earlier[...] = end
        self.team.sync()
        with when(total > room):
            key, total[...] = self.cut.read(0, 2)
            self.high[...] = self.low + (key << shift)
            on_cut()
        return total

    def slot(self, column: Value, *, sure: bool) -> tuple[Value, Any]:
        """A column's place among the window's, once the leaves have branched; and whether it has one."""
        leaf, found = self.node((column >> 5) - self.low, sure=sure)
        slot, has = self.child(leaf, column)
        return slot, True if sure else found & has
