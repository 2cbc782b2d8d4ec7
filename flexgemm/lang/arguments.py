"""Kernel arguments: trees of attrs instances and tuples, in which only the leaves defined here exist at run time.

Everything else in a tree is static: it is part of the kernel's identity, and the traced code sees it as it is.
"""

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from ..memo import memoised
from . import ir
from .dtypes import DType, i32, i64, u8, u64


class Size(int):
    """An int that a kernel receives at run time, in 32 bits, so that a new size compiles nothing."""

    dtype: DType = i32


class Long(int):
    """An int that a kernel receives at run time, in 64 bits."""

    dtype: DType = i64


@attrs.frozen
class Slot:
    """A value that is known only when a plan is called: word `index` of the call, plus `offset` if it is a pointer."""

    index: int
    dtype: DType = u64
    offset: int = 0
    residue: int = 0  # the address modulo 16, which is the same in every call of the plan

    def __add__(self, offset: int) -> "Slot":
        return Slot(self.index, self.dtype, self.offset + offset, (self.residue + offset) % 16)


WORKSPACE = Slot(-1)  # a plan's workspace is the last word of its call


@attrs.frozen
class TensorMap:
    """How the copy engine (TMA) sees an array. As in the hardware, axes are listed innermost first."""

    pointer: Slot
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for every axis but the innermost
    box: tuple[int, ...]  # what one copy moves
    swizzle: int = 16  # past 16, a box's rows lie this many bytes apart in shared memory, as `copies.swizzle` says
    tf32: bool = False  # float32 elements are rounded to tf32 as they are loaded

    @property
    def dtype(self) -> DType:
        return ir.TENSOR_MAP


@attrs.frozen(eq=False)
class Table:
    """Bytes that a kernel can index at run time, from their address. Only their number is compiled in."""

    data: np.ndarray
    places: np.ndarray  # of pointers, in words of 8 bytes. Each holds an offset, to which a word of the call is added
    pointers: Sequence[int]  # those words
    scalars: Sequence[tuple[int, Slot]]  # the others, each with the byte that it goes to

    @property
    def dtype(self) -> DType:
        return np.dtype((u8, len(self.data)))

    def filler(self, data: np.ndarray) -> Callable[[Sequence[Any]], None]:
        """A function that puts a call's words in this copy of the `data`."""
        longs, offsets = data.view(i64), self.data.view(i64)[self.places]
        picked, pack = np.empty_like(offsets), struct.Struct(f"{len(offsets)}q").pack_into

        def fill(words: Sequence[Any]) -> None:
            pack(picked, 0, *[words[at] for at in self.pointers])
            longs[self.places] = offsets + picked
            for start, slot in self.scalars:
                word = words[slot.index]
                word = word if type(word) is bytes else struct.pack(slot.dtype.char, word)
                data.data[start : start + len(word)] = word

        return fill


Argument = Size | Long | Slot | TensorMap | Table
_LEAVES = (Size, Long, Slot, TensorMap, Table)


@memoised
def _fields(cls: type) -> tuple[str, ...] | None:
    return tuple(field.name for field in attrs.fields(cls)) if attrs.has(cls) else None


def rebuilt(instance: Any, **fields: Any) -> Any:
    """A copy of an attrs instance with some fields replaced, past any converters and validators."""
    copy = object.__new__(type(instance))
    getattr(copy, "__dict__", {}).update(getattr(instance, "__dict__", {}))
    for name in _fields(type(instance)) or ():
        object.__setattr__(copy, name, fields[name] if name in fields else getattr(instance, name))
    return copy


def map_leaves(function: Callable[[Any, str], Any], tree: Any, name: str, leaves: Any = _LEAVES) -> Any:
    """`tree` with `function(leaf, name)` in place of each argument. Names are made of field names."""
    if isinstance(tree, leaves):
        return function(tree, name)
    if type(tree) is tuple:
        return tuple([map_leaves(function, item, name, leaves) for item in tree])
    if (fields := _fields(type(tree))) is None:
        return tree
    prefix = name.partition("_")[0] + "_"
    return rebuilt(tree, **{key: map_leaves(function, getattr(tree, key), prefix + key, leaves) for key in fields})


def split(tree: Any) -> tuple[tuple[Any, ...], tuple[Argument, ...]]:
    """All that is static in `tree`, laid flat, and its arguments in order."""
    static: list[Any] = []
    arguments: list[Argument] = []

    def visit(items: Iterable[Any]) -> None:
        for item in items:
            if (kind := type(item)) in _LEAVES:
                arguments.append(item)
                static.append((Slot, item.dtype))
            elif kind is tuple:
                static.append((tuple, len(item)))
                visit(item)
            elif fields := _fields(kind):
                static.append(kind)
                visit([getattr(item, name) for name in fields])
            else:
                static.append(item)

    visit([tree])
    return tuple(static), tuple(arguments)
