"""Posing a call: checking its arguments, and tracing the user's components into symbols.

The arguments come with a `Tensor` in place of each array, and a `Slot` or a `Long` in place of each scalar.
"""

import operator as builtin
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..component import Role, map_arguments
from ..lang import Slot, Tensor, dtypes
from ..lang.dtypes import FLOATS, DType, boolean, i64
from ..lang.reductions import Derived
from ..lang.symbol import Graph, Symbol
from ..layouts import Layout
from ..layouts.base import addressed, check_nesting, elements
from ..operators import Types
from ..transforms.base import blocks_of, transformed_type
from .factors import Pattern, variants
from .passes import Store, arrange
from .problem import Job
from .spec import Spec

MAX_EXTENT = 2**31 - 2**16  # sizes are int32 in kernels, with room for a tile's overhang


@attrs.frozen
class Posed:
    job: Job
    written: tuple[Tensor, ...]  # the array that each result goes to
    several: bool  # the epilogue returns a tuple


def pose(spec: Spec, a: Any, b: Any, operands: tuple[Any, ...], out: Any, identity: object, free_slot: int) -> Posed:
    """If there is no `out`, the results' arrays take the slots from `free_slot` on."""
    graph, operator = Graph(), spec.operator
    (a, a_pattern), (b, b_pattern) = _operand(graph, a, "columns_of"), _operand(graph, b, "rows_of")
    batch, m, n, _ = product_sizes(a.shape, b.shape)
    widened = operator.types(a.dtype, b.dtype).accumulator
    a = _transformed(a, operator.widened(a, widened), spec.transform_a, "transform_a")
    b = _transformed(b, operator.widened(b, widened), spec.transform_b, "transform_b")
    types = operator.types(a.dtype, b.dtype)

    # Vectors become matrices for the kernel, while the epilogue sees the shape that the caller gets.
    acc, *extras = (
        graph.array("accumulator", dtype, (*batch, m, n), at)[..., *(slice(None) if x.ndim > 1 else 0 for x in (a, b))]
        for at, dtype in enumerate((types.accumulator, *operator.extras))
    )
    stored = attrs.evolve(
        types,
        result=spec.stored_type(types.result, getattr(out[0] if type(out) is tuple and out else out, "dtype", None)),
    )
    values, several = _epilogue(operator.result(acc.copy(), stored), types, spec, operands)
    wanted_types = _wanted(spec, values, len(extras))
    values, several = [*values, *(extra.astype(extra.dtype) for extra in extras)], several or bool(extras)

    names = [f"out[{at}]" if several else "out" for at in range(len(values))]
    outs = [None] * len(values) if out is None else _each(out, len(values), "out")
    stores = []
    for at, (value, given, name, wanted) in enumerate(zip(values, outs, names, wanted_types, strict=True)):
        natural = _natural_type(value, types, spec)
        if out is None:
            place = graph.symbol(Tensor.of(Slot(free_slot + at), natural if wanted is None else wanted, value.shape))
        else:
            place = _place(graph, given, value.shape, name)
            _check_type(place.dtype, natural, wanted, name)
        stores.append(Store((value.astype(place.dtype),), place))
    job = arrange(variants(a, b, (a_pattern, b_pattern), batch, operator, identity, types), stores)
    return Posed(job, tuple(graph.arguments[graph.nodes[store.place.node].detail] for store in stores), several)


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


def layout_shape(layout: Layout) -> tuple[int, ...]:
    shape = tuple(map(builtin.index, layout.shape))
    if min(shape, default=0) < 0:
        raise ValueError(f"{type(layout).__name__} has the shape {shape}, with a negative size")
    return shape


def _symbolic(
    graph: Graph, tree: Any, role: Role, *, addresses: bool = False, found: list[Layout] | None = None
) -> Any:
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


def _operand(graph: Graph, x: Any, k_range: str) -> tuple[Symbol, Pattern | None]:
    layouts: list[Layout] = []
    symbol = _symbolic(graph, x, Role.ARRAY, found=layouts)
    if not layouts or not hasattr(layout := layouts[-1], "stored"):
        return symbol, None
    present = graph.symbol(layout.stored(*graph.indices(symbol.shape))).converted(boolean).broadcast_to(symbol.shape)
    ends = getattr(layout, k_range)(*graph.indices((1, 1))) if hasattr(layout, k_range) else ()
    return symbol, Pattern(type(layout).__name__, present, tuple(graph.symbol(end).converted(i64) for end in ends))


def _returned(graph: Graph, value: Any, name: str, shape: tuple[int, ...] | None = None) -> Symbol:
    if value is None or isinstance(value, tuple | list):
        raise TypeError(f"{name} must return an array, not {type(value).__name__}")
    symbol = graph.symbol(value)
    try:
        return symbol if shape is None else symbol.broadcast_to(shape)
    except ValueError:
        raise ValueError(f"{name} returned the shape {symbol.shape}, which does not broadcast to {shape}") from None


def _transformed(x: Symbol, widened: Symbol, transform: Any, name: str) -> Symbol:
    if transform is None:
        return x
    graph, function = x.graph, _symbolic(x.graph, transform, Role.STATIC)
    if getattr(transform, "block", None) is None:
        result = _returned(graph, function(widened), name, x.shape)
        return result.astype(transformed_type(x.dtype, result.dtype))
    # Each block is computed once, by one thread, into the workspace. Its elements lie side by side there.
    axis, parts = blocks_of(widened, transform, name)
    results = [_returned(graph, part, name, parts[0].shape) for part in function(parts)]
    if len(results) != len(parts):
        raise ValueError(f"{name} returned {len(results)} arrays for a block of {len(parts)}")
    dtype, order = transformed_type(x.dtype, results[0].dtype), [*range(axis), *range(axis + 1, x.ndim), axis]
    tensor = graph.scratch(dtype, [x.shape[at] for at in order])
    terms = tuple(result.astype(dtype).transpose(order) for result in results)
    graph.derived.append(Derived(tensor, None, terms))
    return graph.symbol(tensor).transpose(np.argsort(order).tolist())


def _epilogue(acc: Symbol, types: Types, spec: Spec, operands: tuple[Any, ...]) -> tuple[list[Symbol], bool]:
    graph, epilogue = acc.graph, spec.epilogue
    if types.result == boolean and not spec.counts_booleans:
        acc = acc if acc.dtype == boolean else acc != 0
    if epilogue is None and operands:
        raise TypeError(f"{len(operands)} operands were given after a and b, but no epilogue to take them")
    if epilogue is None:
        return [acc], False
    try:
        result = _symbolic(graph, epilogue, Role.STATIC)(acc, *_symbolic(graph, operands, Role.OPERAND))
    except ValueError as error:
        shapes = "".join(f"; operands[{at}] has {getattr(x, 'shape', ())}" for at, x in enumerate(operands))
        raise ValueError(f"{error}. In the epilogue, acc has shape {acc.shape}{shapes}") from error
    if (several := isinstance(result, tuple)) and not result:
        raise TypeError("epilogue must return at least one array")
    return [_returned(graph, value, "epilogue") for value in (result if several else [result])], several


def _each(given: Any, count: int, name: str) -> list[Any]:
    items = list(given) if type(given) is tuple else [given]
    if len(items) != count:
        raise ValueError(f"{name} has {len(items)} entries, but the epilogue returns {count}")
    return items


def _place(graph: Graph, out: Any, shape: tuple[int, ...], name: str) -> Symbol:
    """`out` as a symbol that reads each element from where it is to be written."""
    if not isinstance(out, Layout | Tensor):
        raise TypeError(f"{name} must be an array or a layout, not {type(out).__name__}")
    place: Symbol = _symbolic(graph, out, Role.ARRAY, addresses=True)
    if place.shape != shape:
        raise ValueError(f"{name} has shape {place.shape}, but the result has shape {shape}")
    if graph.nodes[place.node].op != "read":
        raise TypeError(f"the `address` of {name} must be an element of one of its array fields")
    return place


def _is_rounded(value: Symbol) -> bool:
    """Whether a float result takes the product's type: all do but reductions, and those that end in `astype`."""
    is_reduction = bool(value.graph.derived_in(value)) and not value.graph.uses_accumulator(value)
    return value.dtype in FLOATS and not value.final and not is_reduction


def _natural_type(value: Symbol, types: Types, spec: Spec) -> DType:
    plain = spec.epilogue is None and not value.final
    return types.result if plain or (types.result in FLOATS and _is_rounded(value)) else value.dtype


def _wanted(spec: Spec, values: Sequence[Symbol], extras: int) -> list[DType | None]:
    """Among several results, a single `out_dtype` is for those that would be rounded to the product's type."""
    if type(spec.out_dtype) is tuple:
        return _each(spec.out_dtype, len(values) + extras, "out_dtype")
    return [spec.out_dtype if len(values) == 1 or _is_rounded(value) else None for value in values] + [None] * extras


def _check_type(given: DType, natural: DType, wanted: DType | None, name: str) -> None:
    if wanted is not None and given != wanted:
        raise TypeError(f"{name} has type {given}, but out_dtype is {wanted}")
    if wanted is None and dtypes.kind(given) < dtypes.kind(natural):
        raise TypeError(f"{name} has type {given}, which cannot hold a {natural} result; set out_dtype to cast")
