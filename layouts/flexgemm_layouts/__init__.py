"""Structured matrices. Once this package is installed, they are also found under `fg.layouts`."""

from typing import Any

import attrs

import flexgemm as fg


@attrs.frozen
class Toeplitz(fg.Layout):
    """A matrix that is constant along each diagonal. `diagonals` runs from the top right to the bottom left."""

    diagonals: fg.Array
    columns: fg.Scalar

    @property
    def shape(self) -> tuple[int, int]:
        (count,) = self.diagonals.shape
        return count - self.columns + 1, self.columns

    def element(self, i: Any, j: Any) -> Any:
        return self.diagonals[i - j + self.columns - 1]


@attrs.frozen
class BlockDiagonal(fg.Layout):
    """The matrices `blocks[0]`, `blocks[1]`, ... down the diagonal, and nothing elsewhere."""

    blocks: fg.Array

    @property
    def shape(self) -> tuple[int, int]:
        count, height, width = self.blocks.shape
        return count * height, count * width

    def element(self, i: Any, j: Any) -> Any:
        _, height, width = self.blocks.shape
        return self.blocks[i // height, i % height, j % width]

    def stored(self, i: Any, j: Any) -> Any:
        _, height, width = self.blocks.shape
        return i // height == j // width

    def columns_of(self, first: Any, last: Any) -> tuple[Any, Any]:
        _, height, width = self.blocks.shape
        return first // height * width, (last // height + 1) * width - 1

    def rows_of(self, first: Any, last: Any) -> tuple[Any, Any]:
        _, height, width = self.blocks.shape
        return first // width * height, (last // width + 1) * height - 1
