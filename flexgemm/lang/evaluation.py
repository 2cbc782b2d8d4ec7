"""A formula inside a kernel: the instructions that each of its nodes becomes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .dtypes import NARROW_FLOATS, f32, i32, i64, u32, unsigned
from .isa.approximate import EXPONENTIALS, approximate_divide, exponential, flushing_reciprocal, negligible_exponential
from .tensor import Tensor
from .value import Value, apply, as_value, pair

if TYPE_CHECKING:
    from .formula import Formula, Node

_WRAPPING = ("add", "subtract", "multiply", "negative")  # C's ints need not wrap; NumPy's do


def evaluate(
    formula: "Formula",
    live: Iterable[int],
    coordinates: Sequence[Any],
    accumulators: Sequence[Value],
    run: tuple[int, int],
) -> dict[int, Any]:
    """The values of the `live` nodes, by their numbers. See `Formula.__call__`."""
    values: dict[int, Any] = {}
    value: Any
    # What ends in 16 bits or fewer cannot show an error in the last bits of a float32.
    is_epilogue = any(node.op == "accumulator" and node.args for node in formula.nodes)
    approximate = is_epilogue and all(dtype in NARROW_FLOATS for dtype in formula.dtypes)
    for number in live:
        op, dtype, args, detail = node = formula.nodes[number]
        operands = [] if op == "accumulator" else [values[arg] for arg in args]
        if op == "coordinate":
            value = as_value(coordinates[detail], dtype)
        elif op == "constant":
            value = np.frombuffer(detail, dtype).reshape(())
        elif op == "accumulator":
            value = accumulators[detail]
        elif op == "argument":
            value = formula.arguments[detail]
        elif op == "read":
            value = _read(formula, node, operands, *run)
        elif op == "cast":
            value = as_value(operands[0], dtype)
        elif op == "digit":
            value = formula.arguments[detail](as_value(operands[0], u32)).astype(dtype)
        elif op == "pair":
            value = pair(dtype, *operands)
        elif op in ("real", "imag"):
            value = getattr(operands[0], op)
        elif op in _WRAPPING and dtype in (i32, i64):
            value = apply(op, *(x.view(unsigned(dtype.itemsize)) for x in operands)).view(dtype)
        elif approximate and dtype == f32 and op in EXPONENTIALS:
            value = exponential(op, *operands)
        elif approximate and dtype == f32 and op == "divide":
            value = _quotient(formula.nodes, node, values)
        else:
            value = apply(op, *operands)
        values[number] = value
    return values


def _quotient(nodes: Sequence["Node"], node: "Node", values: dict[int, Any]) -> Any:
    """Most activations divide by `1 + exp(x)`, which needs no care for tiny divisors."""
    numerator, divisor = values[node.args[0]], nodes[node.args[1]]
    for one, power in (divisor.args, divisor.args[::-1]) if divisor.op == "add" else ():
        if nodes[one].op == "constant" and values[one] == 1 and nodes[power].op in EXPONENTIALS:
            name, (x,) = nodes[power].op, nodes[power].args
            return numerator * flushing_reciprocal(1 + negligible_exponential(name, values[x]))
    return approximate_divide(numerator, values[node.args[1]])


def _read(formula: "Formula", node: "Node", index: list[Any], axis: int, run: int) -> Value:
    tensor: Tensor = formula.arguments[node.detail]
    varying = [at for at, position in enumerate(index) if np.shape(position)[-1:] > (1,)]
    at = varying[0] if len(varying) == 1 and tensor.is_contiguous_along(varying[0]) else None
    if at is None or run == 1 or not formula.nodes[node.args[at]].is_coordinate(axis):
        return tensor[tuple(index)]
    run = min(run, 16 // tensor.dtype.itemsize)
    runs = tensor.read_runs([*index[:at], index[at][..., ::run], *index[at + 1 :]], at, run)
    return runs.reshape(*runs.shape[:-2], -1)
