"""Where a call's results go, and as what types."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..component import Role
from ..lang import Slot, Tensor, dtypes, pairs
from ..lang.dtypes import FLOATS, INTEGERS, PARTS, DType, c64
from ..lang.formula import Node
from ..lang.functions import promote
from ..lang.graph import Graph
from ..lang.symbol import Symbol
from ..layouts import Layout, Scatter
from .passes import pieces
from .problem import Fold, Step
from .scattering import scattered
from .spec import Spec
from .sweep import Store
from .tracing import symbolic


@attrs.define
class Results:
    stores: list[Store] = attrs.Factory(list)
    before: list[Step] = attrs.Factory(list)  # steps that come before those of the stores, and after them
    after: list[Step] = attrs.Factory(list)
    written: list[Tensor] = attrs.Factory(list)
    duals: list[bool] = attrs.Factory(list)  # for each result, whether it is two arrays

    def stage(self, order: Sequence[int]) -> None:
        """Store each in the workspace, with its axes in this order, and copy it from there before any later step."""
        for at, store in enumerate(self.stores):
            graph, shape = store.place.graph, store.shape
            room = graph.symbol(graph.scratch(store.place.dtype, [shape[axis] for axis in order]))
            self.stores[at] = Store(store.terms, room := room.transpose(np.argsort(order)))
            self.after.insert(at, Fold(graph.formula(room), None, graph.formula(store.place), shape, shape))


def results(
    spec: Spec, values: Sequence[Symbol], extras: int, product: DType, out: Any, names: Sequence[str], free_slot: int
) -> Results:
    """`product` is the type of a plain result's parts. With no `out`, new arrays take the slots from `free_slot` on."""
    graph, found, slots = values[0].graph, Results(), itertools.count(free_slot)
    outs = [None] * len(values) if out is None else _each(out, len(values), "out")
    for value, given, name, wanted in zip(values, outs, names, _wanted(spec, values, extras), strict=True):
        natural, layouts = _natural_type(value, product, spec), list[Any]()
        if out is None:
            place = _new(graph, natural if wanted is None else wanted, value.shape, slots)
        else:
            place = _place(graph, given, value.shape, name, layouts)
            _check_type(place.dtype, natural, wanted, name)
        found.written += dict.fromkeys(graph.arguments[read.detail] for read in _reads(place))
        found.duals.append(dtypes.is_dual(place.dtype))
        if isinstance(given, Scatter):
            before, stores, after = scattered(layouts[-1], value)
        else:
            before, stores, after = [], pieces(value, place), []
        found.stores += [Store((piece,), where) for piece, where in stores]
        found.before += before
        found.after += after
    return found


def _each(given: Any, count: int, name: str) -> list[Any]:
    items = list(given) if type(given) is tuple else [given]
    if len(items) != count:
        raise ValueError(f"{name} has {len(items)} entries, but the epilogue returns {count}")
    return items


def _new(graph: Graph, dtype: DType, shape: tuple[int, ...], slots: Any) -> Symbol:
    if dtypes.is_dual(dtype):
        return graph.paired(dtype, *(_new(graph, dtypes.part(dtype), shape, slots) for _ in range(2)))
    return graph.symbol(Tensor.of(Slot(next(slots)), dtype, shape))


def _place(graph: Graph, out: Any, shape: tuple[int, ...], name: str, layouts: list[Any]) -> Symbol:
    """`out` as a symbol that reads each element from where it is to be written."""
    if not isinstance(out, Layout | Tensor):
        raise TypeError(f"{name} must be an array or a layout, not {type(out).__name__}")
    place: Symbol = symbolic(graph, out, Role.ARRAY, addresses=True, found=layouts)
    if place.shape != shape:
        raise ValueError(f"{name} has shape {place.shape}, but the result has shape {shape}")
    if any(read.op != "read" for read in _reads(place)):
        if place.dtype in PARTS:
            raise TypeError(f"the parts of {name} must be arrays of one float type, of 16 bits or more")
        raise TypeError(f"the `address` of {name} must be an element of one of its array fields")
    if any(isinstance(inner, Scatter) for inner in layouts[:-1]):
        raise TypeError(f"Scatter decides about repeated rows, so it cannot be inside {type(out).__name__}")
    return place


def _reads(place: Symbol) -> list[Node]:
    return [place.graph.nodes[piece.node] for _, piece in pieces(place, place)]


def _is_rounded(value: Symbol) -> bool:
    """Whether a float result takes the product's type: all do but reductions, and those that end in `astype`."""
    is_reduction = bool(value.graph.derived_in(value)) and not value.graph.uses_accumulator(value)
    return dtypes.part(value.dtype) in FLOATS and not value.final and not is_reduction


def _natural_type(value: Symbol, product: DType, spec: Spec) -> DType:
    plain = spec.epilogue is None and not value.final
    if not plain and not (product in FLOATS and _is_rounded(value)):
        return value.dtype
    return promote(c64, product) if dtypes.is_complex(value.dtype) else dtypes.like(value.dtype, product)


def _wanted(spec: Spec, values: Sequence[Symbol], extras: int) -> list[DType | None]:
    """Among several results, a single `out_dtype` is for those that would be rounded to the product's type."""
    if type(spec.out_dtype) is tuple:
        wanted = _each(spec.out_dtype, len(values), "out_dtype")
    else:
        own = values[: len(values) - extras]
        wanted = [spec.out_dtype if len(own) == 1 or _is_rounded(value) else None for value in own] + [None] * extras
    for value, dtype in zip(values, wanted, strict=True):
        if dtype is not None and dtypes.is_complex(value.dtype) and dtype in (*INTEGERS, *FLOATS):
            raise TypeError(f"out_dtype is {dtype}, but the result is complex; an epilogue can take its real part")
    return [None if dtype is None else pairs.cast_type(x.dtype, dtype) for x, dtype in zip(values, wanted, strict=True)]


def _check_type(given: DType, natural: DType, wanted: DType | None, name: str) -> None:
    has = f"{name} has type {dtypes.name(given)}"
    if wanted is not None and given != wanted:
        raise TypeError(f"{has}, but out_dtype is {dtypes.name(wanted)}")
    if wanted is None and dtypes.kind(given) < dtypes.kind(natural):
        remedy = "; set out_dtype to cast" * (dtypes.part(natural) == natural)
        raise TypeError(f"{has}, which cannot hold a {dtypes.name(natural)} result{remedy}")
