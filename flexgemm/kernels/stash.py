"""Where the rounds of a tile wait for the last one: global memory that belongs to one thread."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import Tensor, Value, arange, block_index, loop, thread_index, variable
from ..lang.dtypes import DType, u32
from ..lang.isa import memory


@attrs.frozen
class Stash:
    words: Tensor  # by block, sum, round, patch, vector, thread, and word of a vector
    dtype: DType
    rounds: int

    @staticmethod
    def shape(blocks: int, sums: int, rounds: int, patches: int, threads: int, patch_bytes: int) -> tuple[int, ...]:
        """`patch_bytes` is one thread's share of one sum in one patch."""
        vector = math.gcd(patch_bytes, 16)
        return blocks, sums, rounds, patches, patch_bytes // vector, threads, vector // 4

    def put(self, turn: Value, parts: Sequence[Sequence[Value]]) -> None:
        """`parts` has each sum, for each patch."""
        for patch, sums in enumerate(parts):
            for which, values in enumerate(sums):
                words = values.astype(self.dtype).reshape(-1).view(u32)
                words = words.reshape(-1, math.gcd(words.size, 4))
                index = block_index(), which, turn, patch, arange(words.shape[0]), thread_index(), 0
                memory.store("global", self.words.address(index), words)

    def patches(self, parts: Sequence[Sequence[Value]]) -> Iterator[tuple[Value, list[Value]]]:
        """A kernel loop over the patches, with every round of each sum. It reads one patch ahead."""
        shape, count = parts[0][0].shape, parts[0][0].size * self.dtype.itemsize // 4
        vector = math.gcd(count, 4)

        def read(patch: Any) -> Value:
            sums, rounds = arange(len(parts[0]))[:, None, None], arange(self.rounds)[:, None]
            index = block_index(), sums, rounds, patch, arange(count // vector), thread_index(), 0
            return memory.load("global", self.words.address(index), u32, vector).reshape(-1, count)

        coming = variable(read(0), name="coming")
        for patch in loop(0, len(parts), name="patch"):
            words = coming.copy()
            coming[...] = read(np.minimum(patch + 1, len(parts) - 1))
            yield patch, [x.view(self.dtype).reshape(*shape) for x in words]
