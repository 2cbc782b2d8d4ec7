"""Posing a call: checking its arguments, and tracing the user's components into symbols.

The arguments come with a `Tensor` in place of each array, and a `Slot` or a `Long` in place of each scalar.
"""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from ..backends import Target
from ..component import Role
from ..lang import Tensor, dtypes
from ..lang.dtypes import PARTS, DType, boolean, f32, i64
from ..lang.functions import promote
from ..lang.graph import Graph
from ..lang.symbol import Symbol
from ..layouts import Compressed, Dual, Layout, Quantised
from ..operators import Operator, Types
from ..transforms.base import blocks_of, transformed_type
from .factors import Codes, Entries, Factors, product_type, rows_by_k
from .forms import Form, Member, product_sizes
from .passes import arrange
from .precision import with_method
from .problem import Job
from .results import results
from .sparse import entry_values, with_entries
from .spec import Spec
from .tracing import layout_shape, returned, symbolic
from .variants import Pattern, variants, written_out


@attrs.frozen
class Posed:
    job: Job
    written: tuple[Tensor, ...]  # the arrays that the results go to
    duals: tuple[bool, ...]  # for each result, whether it takes two of them
    several: bool  # the epilogue returns a tuple
    uses_sizes: bool  # the user's code may have, so that other sizes would give other formulas

    def assembled(self, arrays: Sequence[Any]) -> Any:
        """What the call returns, given new arrays for those that are written."""
        rest = iter(arrays)
        values = tuple(Dual(next(rest), next(rest)) if dual else next(rest) for dual in self.duals)
        return values if self.several else values[0]


def pose(
    spec: Spec, a: Any, b: Any, operands: tuple[Any, ...], out: Any, identity: object, free_slot: int, target: Target
) -> Posed:
    """If there is no `out`, the results' arrays take the slots from `free_slot` on."""
    graph, operator = Graph(), spec.operator
    entries: list[Entries] = []
    (a, a_pattern, a_codes), (b, b_pattern, b_codes) = _operand(graph, a, 0, entries), _operand(graph, b, 1, entries)
    if entries and type(spec.form) not in (Form, Member):
        raise TypeError("a sparse matrix can be an operand of matmul or gemm, but not of einsum or ragged_matmul")
    form = symbolic(graph, spec.form, Role.STATIC)
    with form.tracing(a, b):
        wide = part_types(operator, a, b).accumulator
        a = _transformed(a, widened(operator, a, wide), spec.transform_a, "transform_a")
        b = _transformed(b, widened(operator, b, wide), spec.transform_b, "transform_b")
        types = part_types(operator, a, b)
        acc, *extras = (
            form.accumulator(a, b, dtype, at)
            for at, dtype in enumerate((product_type(operator, a, b, types.accumulator), *operator.extras))
        )
        stored = attrs.evolve(types, result=spec.stored_type(types.result, _first_type(out)))
        values, several = _epilogue(operator.result(acc.copy(), stored), types, spec, operands)
        values, several = form.finished([*values, *(x.astype(x.dtype) for x in extras)]), several or bool(extras)

    names = [f"out[{at}]" if several else "out" for at in range(len(values))]
    found = results(spec, values, len(extras), types.result, out, names, free_slot)
    matrices = form.matrices(
        a, b, found.stores[0].place if _is_elementwise(values, acc) else None, not operator.is_product
    )
    if matrices.staged and spec.workspace is None:
        found.stage(matrices.staged)
    if matrices.slices and operator.group > 1:
        raise TypeError(f"{type(operator).__name__} packs K in words, so its groups cannot lie along K")
    if matrices.slices and type(operator).exponents is not Operator.exponents:
        raise TypeError(f"{type(operator).__name__} scales whole rows, so its groups cannot lie along K")
    a, a_pattern, a_codes = _as_matrices(matrices.left, a, a_pattern, a_codes)
    b, b_pattern, b_codes = _as_matrices(matrices.right, b, b_pattern, b_codes)
    batch = product_sizes(a.shape, b.shape)[0]
    plain = Factors(a, b, batch, acc.shape, matrices, operator, identity, types, (a_codes, b_codes))
    steps = arrange(_ways(spec, plain, (a_pattern, b_pattern), entries, target), found.stores)
    job = Job((*found.before, *steps, *found.after), graph.workspace_bytes)
    return Posed(
        job,
        tuple(found.written),
        tuple(found.duals),
        several,
        graph.uses_sizes or not type(operator).__module__.startswith("flexgemm."),
    )


def _first_type(out: Any) -> DType | None:
    """The type of the first `out`. A layout's is found by tracing it."""
    first = out[0] if type(out) is tuple and out else out
    first = symbolic(Graph(), first, Role.ARRAY, addresses=True) if isinstance(first, Layout) else first
    return getattr(first, "dtype", None)


def _ways(
    spec: Spec, plain: Factors, patterns: Sequence[Pattern | None], entries: Sequence[Entries], target: Target
) -> list[Factors]:
    if entries:
        return [with_entries(plain, entries, next((x.present for x in patterns if x), None))]
    ways = [] if any(patterns) or spec.schedule.given else written_out(plain)
    return ways or variants(with_method(spec, plain, target, dense=not any(patterns)), patterns, target.capability)


def part_types(operator: Operator, a: Any, b: Any) -> Types:
    """The operator's types, for the operands' parts. A complex product is never narrower than complex64."""
    types = operator.types(dtypes.part(a.dtype), dtypes.part(b.dtype))
    is_complex = dtypes.is_complex(a.dtype) or dtypes.is_complex(b.dtype)
    return attrs.evolve(types, result=promote(types.result, f32)) if is_complex else types


def widened(operator: Operator, x: Any, dtype: DType) -> Any:
    if x.dtype in PARTS:
        return x.astype(dtypes.like(x.dtype, promote(PARTS[x.dtype], dtype)))
    return operator.widened(x, dtype)


def _operand(graph: Graph, x: Any, side: int, entries: list[Entries]) -> tuple[Symbol, Pattern | None, Codes | None]:
    if isinstance(x, Compressed):
        return entry_values(symbolic(graph, x, Role.STATIC), layout_shape(x), side, entries), None, None
    layouts: list[Layout] = []
    symbol = symbolic(graph, x, Role.ARRAY, found=layouts)
    layout, index = layouts[-1] if layouts else None, graph.indices(symbol.shape)
    if isinstance(layout, Quantised) and layout.axis == -1 - side:
        parameters = tuple(rows_by_k(y.broadcast_to(symbol.shape), side) for y in layout.parameters(*index))
        return symbol, None, Codes(rows_by_k(symbol, side), layout.words, layout.bits, parameters)
    if layout is None or not hasattr(layout, "stored"):
        return symbol, None, None
    present = graph.symbol(layout.stored(*index)).converted(boolean).broadcast_to(symbol.shape)
    k_range = getattr(layout, ("columns_of", "rows_of")[side], lambda first, last: ())
    ends = tuple(graph.symbol(end).converted(i64) for end in k_range(*graph.indices((1, 1))))
    return symbol, Pattern(type(layout).__name__, present, ends), None


def _as_matrices(
    function: Callable[[Symbol], Symbol], x: Symbol, pattern: Pattern | None, codes: Codes | None
) -> tuple[Symbol, Pattern | None, Codes | None]:
    """If the axes move, what the layout said about its rows and columns no longer holds."""
    if ((moved := function(x)).node, moved.shape) == (x.node, x.shape):
        return x, pattern, codes
    return moved, pattern and Pattern(pattern.layout, function(pattern.present), ()), None


def _is_elementwise(values: Sequence[Symbol], acc: Symbol) -> bool:
    graph = acc.graph
    uses = {node.args for node in graph.nodes_in(*values, acc) if node.op == "accumulator"}
    reduced = any(graph.uses_accumulator(*derived.terms) for derived in graph.derived)
    return len(uses) == 1 and not reduced and all(x.shape == acc.shape for x in values)


def _transformed(x: Symbol, wide: Symbol, transform: Any, name: str) -> Symbol:
    if transform is None:
        return x
    graph, function = x.graph, symbolic(x.graph, transform, Role.STATIC)
    if getattr(transform, "block", None) is None:
        result = returned(graph, graph.called(function, wide), name, x.shape)
        return result.astype(transformed_type(x.dtype, result.dtype))
    # Each block is computed once, by one thread, into the workspace. Its elements lie side by side there.
    axis, parts = blocks_of(wide, transform, name)
    blocks = [returned(graph, part, name, parts[0].shape) for part in function(parts)]
    if len(blocks) != len(parts):
        raise ValueError(f"{name} returned {len(blocks)} arrays for a block of {len(parts)}")
    dtype, order = transformed_type(x.dtype, blocks[0].dtype), [*range(axis), *range(axis + 1, x.ndim), axis]
    planes = []
    for terms in zip(*(block.astype(dtype).transpose(order).parts for block in blocks), strict=True):
        plane = graph.derive(terms[0].dtype, tuple(x.shape[at] for at in order), None, terms)
        planes.append(plane.transpose(np.argsort(order).tolist()))
    return graph.paired(dtype, *planes) if dtype in PARTS else planes[0]


def _epilogue(acc: Symbol, types: Types, spec: Spec, operands: tuple[Any, ...]) -> tuple[list[Symbol], bool]:
    graph, epilogue = acc.graph, spec.epilogue
    if types.result == boolean and not spec.counts_booleans:
        acc = acc if acc.dtype == boolean else acc != 0
    if epilogue is None and operands:
        raise TypeError(f"{len(operands)} operands were given after a and b, but no epilogue to take them")
    if epilogue is None:
        return [acc], False
    try:
        result = graph.called(symbolic(graph, epilogue, Role.STATIC), acc, *symbolic(graph, operands, Role.OPERAND))
    except ValueError as error:
        shapes = "".join(f"; operands[{at}] has {getattr(x, 'shape', ())}" for at, x in enumerate(operands))
        raise ValueError(f"{error}. In the epilogue, acc has shape {acc.shape}{shapes}") from error
    if (several := isinstance(result, tuple)) and not result:
        raise TypeError("epilogue must return at least one array")
    return [returned(graph, value, "epilogue") for value in (result if several else [result])], several
