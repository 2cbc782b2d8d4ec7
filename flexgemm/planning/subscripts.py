"""The subscripts of `einsum`, as NumPy reads them."""

import collections
import numbers
import re
import string
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..memo import memoised

Labels = str  # a character for each axis
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # by their numbers in a sublist
_UNNAMED = 0x1000  # the axes of an ellipsis are labelled from this character down, the last first


@attrs.frozen
class Subscripts:
    operands: tuple[str, ...]
    result: str | None  # None if it is implicit

    def resolved(self, shapes: Sequence[Sequence[int]]) -> tuple[list[Labels], dict[str, int]]:
        """A label for each axis of each operand, and then of the result; and each label's size."""
        terms = [_spelled(*each) for each in zip(self.operands, shapes, range(len(shapes)), strict=True)]
        counts = collections.Counter("".join(terms))
        unnamed = "".join(sorted(counts.keys() - set("".join(self.operands))))
        if self.result is None:
            result = unnamed + "".join(sorted(x for x in counts if counts[x] == 1 and x not in unnamed))
        elif unnamed and "..." not in self.result:
            raise ValueError("the operands have axes in '...', so the output's subscripts must have '...' too")
        else:
            result = self.result.replace("...", unnamed)
        return [*terms, result], _sizes(terms, shapes)


@memoised
def parsed(text: str) -> Subscripts:
    given, arrow, result = text.replace(" ", "").partition("->")
    operands = tuple(given.split(","))
    for term in (*operands, result):
        if not _TERM.fullmatch(term):
            raise ValueError(f"the subscripts {text!r:.80} have {term!r:.40}; a term is letters and at most one '...'")
    for label in result.replace("...", ""):
        if result.count(label) > 1:
            raise ValueError(f"the output has the subscript {label!r} more than once")
        if label not in given:
            raise ValueError(f"the output has the subscript {label!r}, which no operand has")
    return Subscripts(operands, result if arrow else None)


def from_sublists(given: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts and the operands, from each operand followed by its axes' numbers, and perhaps the result's."""
    end = len(given) // 2 * 2
    if not end:
        raise TypeError(f"subscripts must be a str, such as 'ij,jk->ik', not {given[0]!r:.60}")
    return "->".join([",".join(map(_lettered, given[1:end:2])), *map(_lettered, given[end:])]), given[:end:2]


def _lettered(sublist: Any) -> str:
    axes = sublist.tolist() if isinstance(sublist, np.ndarray) else sublist
    if not isinstance(axes, Sequence) or not all(x is ... or isinstance(x, numbers.Integral) for x in axes):
        raise TypeError(
            "subscripts must be a str, such as 'ij,jk->ik', or else follow each operand as a list of ints and "
            f"Ellipsis, not {sublist!r:.60}"
        )
    if not all(x is ... or 0 <= x < len(_LETTERS) for x in axes):
        raise ValueError(f"the subscripts {sublist!r:.60} must be from 0 to {len(_LETTERS) - 1}")
    return "".join("..." if x is ... else _LETTERS[x] for x in axes)


def _spelled(term: str, shape: Sequence[int], number: int) -> Labels:
    others = len(shape) - len(term.replace("...", ""))
    if others < 0 or (others and "..." not in term):
        raise ValueError(f"operand {number} has shape {tuple(map(int, shape))}, but its subscripts are {term!r}")
    return term.replace("...", "".join(chr(_UNNAMED - at) for at in range(others, 0, -1)))


def _sizes(terms: Sequence[Labels], shapes: Sequence[Sequence[int]]) -> dict[str, int]:
    """A size of 1 broadcasts between operands, but not within one."""
    sizes: dict[str, int] = {}
    for number, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        for label, size in zip(term, map(int, shape), strict=True):
            name = f"the subscript {label!r}" if label.isascii() else "an axis of '...'"
            if size != (first := int(shape[term.index(label)])):
                raise ValueError(f"operand {number} repeats {name} with the sizes {first} and {size}")
            if size != 1 and sizes.get(label, 1) not in (1, size):
                raise ValueError(f"{name} has size {size} in operand {number}, but {sizes[label]} in an earlier one")
            sizes[label] = size if size != 1 else sizes.get(label, 1)
    return sizes
