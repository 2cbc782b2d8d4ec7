"""Formulas: what a user's NumPy says about one element, as a function of that element's coordinates.

A formula is plain data. Two functions with the same meaning give equal formulas and so share a kernel, and no text of
the user's is left in one.
"""

import collections
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from .arguments import Long, Size
from .dtypes import DType, i32, i64
from .evaluation import evaluate
from .functions import MEANINGS
from .tensor import Tensor
from .value import Value, as_value

_WEIGHTS = {
    **dict.fromkeys(("divide", "sqrt", "exp", "exp2", "read", "digit"), 6),
    **dict.fromkeys(("logb", "scalb"), 12),
    **dict.fromkeys(("tanh", "erf", "expm1", "log", "log2", "log10", "log1p", "floor_divide", "remainder"), 20),
    **dict.fromkeys(("erfc", "power", "logaddexp", "hypot", "cbrt", "sin", "cos", "tan", "sinh", "cosh"), 40),
    **dict.fromkeys(("arcsin", "arccos", "arctan", "arctan2", "arcsinh", "arccosh", "arctanh"), 40),
}
_LINEAR: dict[str, Any] = {"add": operator.add, "subtract": operator.sub, "negative": operator.neg, "cast": int}


class Node(NamedTuple):
    """`op` is a function of the IR, or one of these, with its `detail`:

    coordinate: its axis, counted from the end.   constant: its bytes.   accumulator: which one; `args` are its index.
    argument: its position among the arguments.   read: the same for a tensor; `args` are the index.
    digit: the same for a `Digit`; `args` is the number that it is taken from.
    """

    op: str
    dtype: DType
    args: tuple[int, ...] = ()
    detail: Any = None

    @property
    def value(self) -> Any:
        """Of a constant."""
        return np.frombuffer(self.detail, self.dtype)[0]

    def is_coordinate(self, axis: int) -> bool:
        return self.op == "coordinate" and self.detail == axis


def needed(nodes: Sequence[Node], roots: Iterable[int]) -> list[int]:
    """The nodes that `roots` depend on, themselves included, in order."""
    live = set(roots)
    for number in range(max(live, default=-1), -1, -1):
        if number in live:
            live.update(nodes[number].args)
    return sorted(live)


def _fused(modes: Sequence[tuple[int, int, int]], length: int) -> int | None:
    """The one stride of an axis whose digits have these steps, counts and strides, if they lie as one run."""
    strides: collections.Counter[tuple[int, int]] = collections.Counter()
    for step, count, stride in modes:
        strides[step, count] += stride
    unit = strides[min(strides)]
    is_even = all(stride == step * unit for (step, _), stride in strides.items())
    return unit if is_even and math.prod(count for _, count in strides) == length else None


@attrs.frozen
class Formula:
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    arguments: tuple[Any, ...]  # tensors and run-time scalars

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(self.nodes[output].dtype for output in self.outputs)

    def only(self, output: int, count: int = 1) -> "Formula":
        return self.giving(*self.outputs[output : output + count])

    def giving(self, *nodes: int) -> "Formula":
        """With these nodes as its outputs."""
        return Formula(self.nodes, nodes, self.arguments)

    def tensor(self, read: int) -> Any:
        """The array that a node reads."""
        return self.arguments[self.nodes[read].detail]

    def transposed(self, order: Sequence[int]) -> "Formula":
        """As `np.transpose`, for axes that are counted from the end."""
        moved = {old: new for new, old in enumerate(order, -len(order))}
        nodes = (x._replace(detail=moved.get(x.detail)) if x.op == "coordinate" else x for x in self.nodes)
        return attrs.evolve(self, nodes=tuple(nodes))

    # On the host

    @property
    def weight(self) -> int:
        """Roughly, the instructions that it takes for each element of the accumulator."""
        return self._instructions("accumulator")

    @property
    def instructions(self) -> int:
        """The same, with those that depend only on the coordinates."""
        return self._instructions("accumulator", "coordinate")

    def _instructions(self, *inputs: str) -> int:
        varying: set[int] = set()
        for number, node in enumerate(self.nodes):
            if node.op in inputs or not varying.isdisjoint(node.args):
                varying.add(number)
        nodes = (self.nodes[number] for number in varying if self.nodes[number].op not in inputs)
        return sum(_WEIGHTS.get(node.op, 1) * (2 if node.dtype.itemsize == 8 else 1) for node in nodes)

    def axes(self, *roots: int) -> set[int]:
        """The coordinates that these nodes depend on."""
        return {self.nodes[n].detail for n in needed(self.nodes, roots) if self.nodes[n].op == "coordinate"}

    def block(self, axis: int, *, digits: bool = False) -> int:
        """The length of the aligned runs along a coordinate over which it is constant; 0 if it never changes.

        Those of `digits` depend on the sizes, and count only if they are asked for.
        """
        length = 0
        for node in (self.nodes[number] for number in needed(self.nodes, self.outputs)):
            operands = [self.nodes[arg] for arg in node.args]
            if any(x.is_coordinate(axis) for x in operands):
                divides = node.op == "floor_divide" and operands[1].op == "constant"
                step = self.arguments[node.detail].step if digits and node.op == "digit" else 1
                length = math.gcd(length, max(int(operands[1].value), 1) if divides else step)
        return 1 if any(self.nodes[output].is_coordinate(axis) for output in self.outputs) else length

    def nearest_axis(self, among: Iterable[int]) -> int | None:
        """The coordinate along which neighbours are nearest in the largest array that is read, if that is clear."""
        reads = [node for node in self.nodes if node.op == "read"]
        for read in sorted(reads, key=lambda node: -self.arguments[node.detail].size):
            tensor = self.arguments[read.detail]
            moving = [axis for axis in range(tensor.ndim) if tensor.shape[axis] > 1 and tensor.strides[axis]]
            for axis in sorted(moving, key=lambda axis: abs(tensor.strides[axis])):
                if axes := self.axes(read.args[axis]).intersection(among):
                    modes = filter(None, map(self.mode, needed(self.nodes, [read.args[axis]])))
                    runs = [(count, along) for along, step, count in modes if step == 1 and along in axes]
                    return axes.pop() if len(axes) == 1 else max(runs)[1] if runs else None
        return None

    def uses_accumulator(self, root: int) -> bool:
        return any(self.nodes[number].op == "accumulator" for number in needed(self.nodes, [root]))

    @property
    def free_reads(self) -> list[int]:
        """The reads that can be made before the accumulator is known."""
        reads = (number for number in needed(self.nodes, self.outputs) if self.nodes[number].op == "read")
        return [number for number in reads if not self.uses_accumulator(number)]

    def given(self, known: Sequence[int], first: int) -> "Formula":
        """With these nodes' values to be passed as further accumulators, numbered from `first`."""
        nodes = list(self.nodes)
        for position, number in enumerate(known, first):
            nodes[number] = Node("accumulator", nodes[number].dtype, (), position)
        return attrs.evolve(self, nodes=tuple(nodes))

    def on_host(self, coordinates: Sequence[np.ndarray], accumulators: Sequence[Any] = ()) -> list[np.ndarray] | None:
        """The outputs at these coordinates, or None if they depend on anything else but sizes."""
        values: dict[int, np.ndarray] = {}
        for number in needed(self.nodes, self.outputs):
            op, dtype, args, detail = self.nodes[number]
            if op == "argument" and isinstance(self.arguments[detail], Size | Long):
                value = self.arguments[detail]
            elif op in ("coordinate", "accumulator"):
                value = (coordinates if op == "coordinate" else accumulators)[detail]
            elif op == "constant":
                value = self.nodes[number].value
            elif op in MEANINGS:
                value = MEANINGS[op](*(values[arg] for arg in args))
            else:
                return None
            values[number] = np.asarray(value).astype(dtype)
        return [values[output] for output in self.outputs]

    def view(self, shape: Sequence[int]) -> Tensor | None:
        """The strided array that a formula of one output is, if it is an affine read that is always in range."""
        node = self.nodes[self.outputs[0]]
        if node.op != "read":
            return None
        tensor, total = self.arguments[node.detail], [0] * (len(shape) + 1)
        forms, modes = self.affine_forms(len(shape), node.args), collections.defaultdict(list)
        for index, form, extent, stride in zip(node.args, forms, tensor.shape, tensor.strides, strict=True):
            if (mode := self.mode(index)) and mode[2] <= extent:
                modes[mode[0]].append((*mode[1:], stride))
                continue
            if form is None:
                return None
            ends = [x * (n - 1) for x, n in zip(form, shape, strict=False) if x]
            low, high = sum(x for x in ends if x < 0), sum(x for x in ends if x > 0)
            if 0 not in shape and not 0 <= form[-1] + low <= form[-1] + high < extent:
                return None
            total = [x + y * stride for x, y in zip(total, form, strict=True)]
        for axis, each in modes.items():
            if (stride := _fused(each, shape[axis])) is None:
                return None
            total[axis - 1] += stride
        return Tensor.of(tensor.pointer + total[-1] * tensor.dtype.itemsize, tensor.dtype, shape, total[:-1])

    def mode(self, number: int) -> tuple[int, int, int] | None:
        """If the node is a digit of a coordinate: that axis, its step and its count."""
        node = self.nodes[number]
        if node.op != "digit" or self.nodes[node.args[0]].op != "coordinate":
            return None
        digit = self.arguments[node.detail]
        return self.nodes[node.args[0]].detail, int(digit.step), int(digit.count)

    def affine_forms(self, rank: int, roots: Sequence[int]) -> list[list[int] | None]:
        """For each node, its coefficients of the coordinates and then its constant; None if it is not affine."""
        forms: dict[int, Any] = {}
        for number in needed(self.nodes, roots):
            op, dtype, args, detail = self.nodes[number]
            terms, form = [forms[arg] for arg in args], None
            if dtype not in (i64, i32) or None in terms:
                pass
            elif op == "coordinate":
                form = [int(axis == detail) for axis in (*range(-rank, 0), None)]
            elif op == "constant":
                form = [*[0] * rank, int(self.nodes[number].value)]
            elif op == "argument" and isinstance(self.arguments[detail], Size | Long):
                form = [*[0] * rank, int(self.arguments[detail])]
            elif dtype == i64 and op in _LINEAR:
                form = list(map(_LINEAR[op], *terms))
            elif dtype == i64 and op == "multiply" and not all(any(term[:-1]) for term in terms):
                line, factor = terms if any(terms[0][:-1]) else terms[::-1]
                form = [x * factor[-1] for x in line]
            forms[number] = form
        return [forms[root] for root in roots]

    # Inside a kernel

    def __call__(
        self, coordinates: Sequence[Any], accumulators: Sequence[Value] = (), run: tuple[int, int] = (-1, 1)
    ) -> list[Value]:
        """The outputs at these coordinates, which broadcast against each other.

        `run=(axis, n)` promises that along its values' last axis, that coordinate counts up in aligned runs of n.
        """
        values = self._evaluate(self.outputs, coordinates, accumulators, run)
        shape = np.broadcast_shapes(*map(np.shape, coordinates))
        return [as_value(values[output], self.nodes[output].dtype).broadcast_to(shape) for output in self.outputs]

    def location(self, coordinates: Sequence[Any]) -> tuple[Tensor, list[Any]]:
        """The tensor and the index that this formula, a read, would read."""
        node = self.nodes[self.outputs[0]]
        values = self._evaluate(node.args, coordinates, (), (-1, 1))
        return self.arguments[node.detail], [values[arg] for arg in node.args]

    def _evaluate(self, roots: Iterable[int], *inputs: Any) -> dict[int, Any]:
        """An accumulator's index is not worked out: the kernel has just that element."""
        nodes = [node._replace(args=()) if node.op == "accumulator" else node for node in self.nodes]
        return evaluate(self, needed(nodes, roots), *inputs)
