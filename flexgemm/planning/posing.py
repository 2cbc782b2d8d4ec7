"""Posing a problem: checking a call's arguments, and tracing the user's components into formulas.

The arguments come with a `Tensor` in place of each array, and a `Slot` or a `Long` in place of each scalar.
"""

import operator as builtin
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..component import Role, map_arguments
from ..lang import Slot, Tensor, TraceError, dtypes
from ..lang.dtypes import FLOATS, DType, boolean
from ..lang.formula import Node
from ..lang.symbol import Graph, Symbol
from ..layouts import Layout
from ..operators import Operator, Types
from ..transforms.base import transformed_type
from .problem import Matrix, Problem
from .spec import Spec

MAX_EXTENT = 2**31 - 2**16  # sizes are int32 in kernels, with room for a tile's overhang


@attrs.frozen
class Posed:
    problem: Problem
    new_results: tuple[tuple[tuple[int, ...], DType], ...]  # the shape and type of each array to allocate
    several: bool  # the epilogue returns a tuple


def pose(spec: Spec, a: Any, b: Any, operands: tuple[Any, ...], out: Any, identity: object, free_slot: int) -> Posed:
    """New arrays take the slots from `free_slot` on."""
    graph, operator = Graph(), spec.operator
    a, b = _symbolic(graph, (a, b), Role.ARRAY)
    batch, m, n, k = product_sizes(a.shape, b.shape)
    shape = (*batch, *[m][: a.ndim - 1], *[n][: b.ndim - 1])
    widened = operator.types(a.dtype, b.dtype).accumulator
    a = _transformed(a, spec.transform_a, widened, "transform_a")
    b = _transformed(b, spec.transform_b, widened, "transform_b")
    types = operator.types(a.dtype, b.dtype)

    # Vectors become matrices for the kernel, while the epilogue sees the shape that the caller gets.
    dropped = (..., slice(None) if a.ndim > 1 else 0, slice(None) if b.ndim > 1 else 0)
    restored = (..., slice(None) if a.ndim > 1 else None, slice(None) if b.ndim > 1 else None)
    acc = graph.array("accumulator", types.accumulator, (*batch, m, n))[dropped]
    values, several = _epilogue(acc, types, spec, operands)

    outs = [] if out is None else _each(out, len(values), "out")
    places = [_place(graph, x, shape, f"out[{at}]" if several else "out") for at, x in enumerate(outs)]
    kinds = _result_types(values, places, types, spec.out_dtype)
    new = [] if places else [Tensor.of(Slot(free_slot + at), dtype, shape) for at, dtype in enumerate(kinds)]
    places = places or [graph.symbol(tensor) for tensor in new]

    epilogue = graph.formula(*(value.astype(dtype)[restored] for value, dtype in zip(values, kinds, strict=True)))
    if not _uses_accumulator(epilogue.nodes, (*batch, m, n)):
        k = 0
    left, right = (
        _planes(x, operator, types, batch) for x in (a if a.ndim > 1 else a[None], b.mT if b.ndim > 1 else b[None])
    )
    problem = Problem(
        batch, m, n, k,
        Matrix.of(graph.formula(*left.values()), (*batch, m, k)),
        Matrix.of(graph.formula(*right.values()), (*batch, n, k)),
        (tuple(left), tuple(right)), operator, identity, types.accumulator, epilogue,
        tuple(Matrix.of(graph.formula(place[restored]), (*batch, m, n)) for place in places),
        free_slot + len(new),
    )  # fmt: skip
    return Posed(problem, tuple((shape, tensor.dtype) for tensor in new), several)


def layout_shape(layout: Layout) -> tuple[int, ...]:
    shape = tuple(map(builtin.index, layout.shape))
    if min(shape, default=0) < 0:
        raise ValueError(f"{type(layout).__name__} has the shape {shape}, with a negative size")
    return shape


def _symbolic(graph: Graph, tree: Any, role: Role) -> Any:
    """`tree` with symbols for its arguments. A layout that stands for an array becomes one symbol."""

    def as_array(concrete: Any, traced: Any, role: Role) -> Any:
        if role is Role.STATIC or not isinstance(traced, Layout):
            return traced
        shape = layout_shape(concrete)
        return graph.symbol(traced.element(*graph.indices(shape))).broadcast_to(shape)

    return map_arguments(lambda leaf, role, name: graph.symbol(leaf), tree, role, "", as_array)


def product_sizes(a: Sequence[int], b: Sequence[int]) -> tuple[tuple[int, ...], int, int, int]:
    """The batch, M, N and K of a product of these shapes, by the rules of `numpy.matmul`."""
    a, b = tuple(map(int, a)), tuple(map(int, b))
    for shape, name in ((a, "a"), (b, "b")):
        if not shape:
            raise ValueError(f"{name} is a scalar, but a matrix product needs at least one axis")
        if max(shape) > MAX_EXTENT:
            raise ValueError(f"{name} has shape {shape}, but no axis may be longer than {MAX_EXTENT}")
    (m, k), (depth, n) = (1, *a)[-2:], b[-2:] if len(b) > 1 else (*b, 1)
    if k != depth:
        raise ValueError(f"a has shape {a} and b has shape {b}, but their inner sizes differ: {k} and {depth}")
    try:
        return np.broadcast_shapes(a[:-2], b[:-2]), m, n, k
    except ValueError:
        raise ValueError(f"a has shape {a} and b has shape {b}, but their batches do not broadcast") from None


def _fitted(value: Any, like: Symbol, name: str) -> Symbol:
    if value is None or isinstance(value, tuple | list):
        raise TypeError(f"{name} must return an array, not {type(value).__name__}")
    symbol = like.graph.symbol(value)
    if len(symbol.shape) > like.ndim or any(
        x not in (1, y) for x, y in zip(symbol.shape[::-1], like.shape[::-1], strict=False)
    ):
        raise ValueError(f"{name} returned the shape {symbol.shape}, which does not broadcast to {like.shape}")
    return symbol.broadcast_to(like.shape)


def _transformed(x: Symbol, transform: Any, widened: DType, name: str) -> Symbol:
    if transform is None:
        return x
    result = _fitted(_symbolic(x.graph, transform, Role.STATIC)(x.astype(widened)), x, name)
    return result.astype(transformed_type(x.dtype, result.dtype))


def _planes(x: Symbol, operator: Operator, types: Types, batch: tuple[int, ...]) -> dict[str, Symbol]:
    planes = operator.planes(x, types)
    return {name: x.graph.symbol(plane).broadcast_to((*batch, *x.shape[-2:])) for name, plane in planes.items()}


def _epilogue(acc: Symbol, types: Types, spec: Spec, operands: tuple[Any, ...]) -> tuple[list[Symbol], bool]:
    graph, epilogue = acc.graph, spec.epilogue
    if types.result == boolean and not spec.counts_booleans:
        acc = acc != 0
    if epilogue is None and operands:
        raise TypeError(f"{len(operands)} operands were given after a and b, but no epilogue to take them")
    if epilogue is None:
        return [acc], False
    try:
        result = _symbolic(graph, epilogue, Role.STATIC)(acc, *_symbolic(graph, operands, Role.OPERAND))
        several = isinstance(result, tuple)
        if several and not result:
            raise TypeError("epilogue must return at least one array")
        return [_fitted(value, acc, "epilogue") for value in (result if several else [result])], several
    except ValueError as error:
        shapes = "".join(f"; operands[{at}] has {getattr(x, 'shape', ())}" for at, x in enumerate(operands))
        raise ValueError(f"{error}. In the epilogue, acc has shape {acc.shape}{shapes}") from error


def _each(given: Any, count: int, name: str) -> list[Any]:
    items = list(given) if type(given) is tuple else [given]
    if len(items) != count:
        raise ValueError(f"{name} has {len(items)} entries, but the epilogue returns {count}")
    return items


def _place(graph: Graph, out: Any, shape: tuple[int, ...], name: str) -> Symbol:
    """`out` as a symbol that reads each element from where it is to be written."""
    given = layout_shape(out) if isinstance(out, Layout) else tuple(map(int, out.shape))
    if given != shape:
        raise ValueError(f"{name} has shape {given}, but the result has shape {shape}")

    def addressed(concrete: Any, traced: Any, role: Role) -> Any:
        if not isinstance(traced, Layout):
            return traced
        array, index = traced.address(*graph.indices(layout_shape(concrete)))
        return array[index].broadcast_to(layout_shape(concrete))

    place: Symbol = map_arguments(lambda leaf, role, name: graph.symbol(leaf), out, Role.ARRAY, name, addressed)
    if graph.nodes[place.node].op != "read":
        raise TypeError(f"the `address` of {name} must be an element of one of its array fields")
    return place


def _result_types(values: Sequence[Symbol], places: Sequence[Symbol], types: Types, out_dtype: Any) -> list[DType]:
    asked = _each(out_dtype, len(values), "out_dtype") if type(out_dtype) is tuple else None
    result = []
    for at, value in enumerate(values):
        rounds = (
            types.result in FLOATS
            if value.dtype in FLOATS
            else value.dtype == types.accumulator and types.result != boolean
        )
        natural = types.result if rounds and not value.final else value.dtype
        # One `out_dtype` among several results is for those that would otherwise be rounded to the product's type.
        wanted = asked[at] if asked else out_dtype if len(values) == 1 or (rounds and not value.final) else None
        if places and wanted is not None and places[at].dtype != wanted:
            raise TypeError(f"out has type {places[at].dtype}, but out_dtype is {wanted}")
        if places and wanted is None and dtypes.kind(places[at].dtype) < dtypes.kind(natural):
            raise TypeError(
                f"out has type {places[at].dtype}, which cannot hold a {natural} result; set out_dtype to cast"
            )
        result.append(places[at].dtype if places else natural if wanted is None else wanted)
    return result


def _uses_accumulator(nodes: Sequence[Node], shape: tuple[int, ...]) -> bool:
    uses = [node for node in nodes if node.op == "accumulator"]
    for use in uses:
        for axis, (arg, extent) in enumerate(zip(use.args, shape, strict=True), -len(shape)):
            if extent > 1 and (nodes[arg].op, nodes[arg].detail) != ("coordinate", axis):
                raise TraceError("an epilogue can use each element of acc only for the result at the same index")
    return bool(uses)
