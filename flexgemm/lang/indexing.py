"""Indexing a symbol: the coordinates that a key stands for, and what is found outside the array."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .arguments import Long
from .builder import TraceError
from .dtypes import i64
from .formula import Node

if TYPE_CHECKING:
    from .symbol import Symbol


def spelled_out(key: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    """A sound key, with a whole slice for each axis that it leaves to `...` or leaves out."""
    key = key if ... in key else (*key, ...)
    at, skipped = key.index(...), ndim - sum(item is not None for item in key) + 1
    return *key[:at], *[slice(None)] * skipped, *key[at + 1 :]


def sliced(x: "Symbol", key: tuple[Any, ...]) -> tuple[dict[int, int], tuple[int, ...]]:
    """For a key of ints, slices, `None` and `...`: a node for each of `x`'s coordinates, and the result's shape."""
    if not all(item is None or item is ... or isinstance(item, int | np.integer | slice) for item in key):
        raise TraceError("a traced array cannot be indexed by a list or a NumPy array; pass it as an operand")
    if any(isinstance(item, bool) for item in key):
        raise TraceError("a traced array cannot be indexed by True or False, which NumPy takes for a mask")
    shape = np.broadcast_to(0, x.shape)[key].shape  # NumPy checks the key
    old, new = iter(range(-x.ndim, 0)), iter(x.graph.indices(shape))
    coordinates: dict[int, int] = {}
    for item in spelled_out(key, x.ndim):
        if item is None:
            next(new)
            continue
        axis = next(old)
        picked = range(x.shape[axis])[item]
        if isinstance(picked, int):
            coordinates[axis] = x.graph.constant(picked, i64)
            continue
        position = next(new) if picked.step == 1 else next(new) * picked.step
        start = picked.start if picked.start <= abs(picked.step) else Long(picked.start)  # a size is not compiled in
        coordinates[axis] = (position + start if start else position).node
    return coordinates, shape


def permutation(axes: tuple[Any, ...], ndim: int) -> tuple[int, ...]:
    """The order that `transpose(*axes)` asks for, with NumPy's checks: each axis has its own number for its extent."""
    return tuple(np.broadcast_to(0, range(ndim)).transpose(*axes).shape)


def gathered(x: "Symbol", index: Sequence["Symbol"]) -> "Symbol":
    """`x` at traced indices, with zeros for those that are out of range."""
    graph, shape = x.graph, np.broadcast_shapes(*(item.shape for item in index))
    found, whole = x.at(index, shape), graph.nodes[x.node]
    if whole.op == "pair":  # each part stays a read
        return graph.paired(x.dtype, *(gathered(part, index) for part in x.parts))
    is_bare = whole.op == "read" and graph.arguments[whole.detail].shape == x.shape
    if is_bare and whole.args == tuple(i.node for i in graph.indices(x.shape)):
        return found  # a read checks its own array's bounds
    doubtful = [
        (item >= 0) & (item < Long(extent))
        for item, extent in zip(index, x.shape, strict=True)
        if graph.nodes[item.node].op != "coordinate" or item.shape[graph.nodes[item.node].detail] > extent
    ]
    if not doubtful:
        return found
    inside, read = functools.reduce(np.logical_and, doubtful).broadcast_to(shape), graph.nodes[found.node]
    if read.op != "read" or not read.args:
        return found.apply("where", inside, found, np.zeros_like(found)).converted(x.dtype)
    # It stays a read, so that it can still be written to: of an index that is outside its array.
    first = graph.add(Node("where", i64, (inside.node, read.args[0], graph.constant(-1, i64))))
    return type(x)(graph, graph.add(read._replace(args=(first, *read.args[1:]))), shape)
