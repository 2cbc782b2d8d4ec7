"""Handing symbols to the user's components, and checking what comes back."""

import operator
from typing import Any

from ..component import Role, map_arguments
from ..lang.graph import Graph
from ..lang.symbol import Symbol
from ..layouts import Layout
from ..layouts.base import addressed, check_nesting, elements


def layout_shape(layout: Layout) -> tuple[int, ...]:
    shape = tuple(map(operator.index, layout.shape))
    if min(shape, default=0) < 0:
        raise ValueError(f"{type(layout).__name__} has the shape {shape}, with a negative size")
    return shape


def symbolic(graph: Graph, tree: Any, role: Role, *, addresses: bool = False, found: list[Any] | None = None) -> Any:
    """`tree` with symbols for its arguments. A layout that stands for an array becomes one symbol.

    The layouts themselves, with symbols in their fields, are added to `found`, the outermost last.
    """

    def as_array(concrete: Any, traced: Any, role: Role) -> Any:
        if role is Role.STATIC or not isinstance(traced, Layout):
            return traced
        shape = layout_shape(concrete)
        index = graph.indices(shape)
        check_nesting(concrete)
        if found is not None:
            found.append(traced)
        return graph.symbol((addressed if addresses else elements)(traced, index)).broadcast_to(shape)

    return map_arguments(lambda leaf, role, name: graph.symbol(leaf), tree, role, "", as_array)


def returned(graph: Graph, value: Any, name: str, shape: tuple[int, ...] | None = None) -> Symbol:
    if value is None or isinstance(value, tuple | list):
        raise TypeError(f"{name} must return an array, not {type(value).__name__}")
    symbol = graph.symbol(value)
    try:
        return symbol if shape is None else symbol.broadcast_to(shape)
    except ValueError:
        raise ValueError(f"{name} returned the shape {symbol.shape}, which does not broadcast to {shape}") from None
