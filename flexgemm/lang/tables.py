"""Arguments that differ from one row of a table to the next. A kernel picks the row at run time."""

import functools
from typing import Any

import attrs
import numpy as np

from .arguments import map_leaves, split
from .dtypes import DType, u64, unsigned
from .isa.memory import load_parameter
from .value import Value


@attrs.frozen
class Column:
    """It stands in a tree for an argument, which is `offset` bytes into each row."""

    offset: int
    stored: DType
    dtype: DType

    def read(self, row: Value) -> Value:
        size = max(self.stored.itemsize, 4)
        words = load_parameter(unsigned(min(size, 8)))(row + np.arange(self.offset, self.offset + size, 8, dtype=u64))
        value: Value = words.view(self.stored)[0].astype(self.dtype)
        return value


class Tabulated:
    """A tree with columns for its arguments. It is one static value, so that a launch need not look inside."""

    def __init__(self, tree: Any, column: Any) -> None:
        """`column` gives the `Column` for each argument."""
        self._tree = map_leaves(lambda leaf, name: column(leaf), tree, "")
        self._static = split(self._tree)[0]
        self._hash = hash(self._static)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Tabulated) and self._static == other._static)

    def __hash__(self) -> int:
        return self._hash

    def filled(self, row: Value) -> Any:
        """In a kernel, the tree with the arguments that are at this address."""
        read = functools.cache(lambda column: column.read(row))
        return map_leaves(lambda column, name: read(column), self._tree, "", Column)
