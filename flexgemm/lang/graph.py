"""The graph of one call: the nodes that its symbols stand for, its arguments, and its arrays in the workspace."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from . import dtypes
from .arguments import WORKSPACE, Long, Size, Slot
from .builder import TraceError
from .digits import Digit
from .dtypes import FLOATS, INTEGERS, PARTS, DType, boolean, i64
from .formula import Formula, Node, needed
from .monoids import Monoid
from .reductions import Derived
from .shared import round_up
from .symbol import Symbol
from .tensor import Conjugated, Tensor

MAX_NODES = 8000


class Graph:
    """Equal nodes are stored once."""

    def __init__(self, workspace_bytes: int = 0) -> None:
        self.nodes: list[Node] = []
        self.arguments: list[Any] = []
        self.derived: list[Derived] = []
        self.workspace_bytes = workspace_bytes
        self.measurements = 0  # see `Symbol.shape`
        self.uses_sizes = False
        self._numbers: dict[Node, int] = {}
        self._made: dict[object, int] = {}
        self._rewritten: dict[object, dict[int, int]] = {}

    def called(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """A user's function of symbols. If it has not looked at a shape, its formula holds for any sizes."""
        before, result = self.measurements, function(*arguments)
        self.uses_sizes |= self.measurements > before
        return result

    def scratch(self, dtype: DType, shape: Sequence[int]) -> Tensor:
        """A new array in the workspace."""
        tensor = Tensor.of(WORKSPACE + self.workspace_bytes, dtype, shape)
        self.workspace_bytes += round_up(math.prod(shape) * dtype.itemsize or 1, 256)
        return tensor

    def derive(self, dtype: DType, shape: tuple[int, ...], monoid: Monoid | None, terms: tuple[Symbol, ...]) -> Symbol:
        """An array that an earlier step will make; see `Derived`. Equal ones are made once."""
        key = dtype, shape, monoid, *((term.node, term.shape) for term in terms)
        if key not in self._made:
            self.derived.append(Derived(self.scratch(dtype, shape), monoid, terms))
            self._made[key] = self.symbol(self.derived[-1].tensor).node
        return Symbol(self, self._made[key], shape)

    def add(self, node: Node) -> int:
        if node not in self._numbers:
            if len(self.nodes) == MAX_NODES:
                raise TraceError(f"the traced functions have more than {MAX_NODES} operations")
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]

    def coordinate(self, axis: int) -> int:
        return self.add(Node("coordinate", i64, (), axis))

    def constant(self, value: Any, dtype: DType) -> int:
        exact = type(value) is int and dtype in INTEGERS  # NumPy refuses an int that does not fit
        return self.add(
            Node("constant", dtype, (), (np.asarray(value, dtype) if exact else dtypes.cast(value, dtype)).tobytes())
        )

    def indices(self, shape: Sequence[int]) -> tuple[Symbol, ...]:
        """As `np.indices(shape, sparse=True)`."""
        axes = range(-len(shape), 0)
        return tuple(Symbol(self, self.coordinate(axis), [shape[a] if a == axis else 1 for a in axes]) for axis in axes)

    def digit(self, x: Symbol, digit: Digit) -> Symbol:
        if (key := (number := x.converted(i64).node, digit)) not in self._made:
            self.arguments.append(digit)
            self._made[key] = self.add(Node("digit", i64, (number,), len(self.arguments) - 1))
        return Symbol(self, self._made[key], x.extents)

    def array(self, op: str, dtype: DType, shape: Sequence[int], detail: Any = None) -> Symbol:
        index = tuple(self.coordinate(axis) for axis in range(-len(shape), 0))
        return Symbol(self, self.add(Node(op, dtype, index, detail)), shape)

    def accumulator(self, dtype: DType, shape: Sequence[int], number: int) -> Symbol:
        """An array that the kernel will have in registers. A pair is two of them."""
        if dtype in PARTS:
            return self.paired(dtype, *(self.accumulator(PARTS[dtype], shape, number + at) for at in (0, 1)))
        return self.array("accumulator", dtype, shape, number)

    def symbol(self, x: Any) -> Symbol:
        """A symbol for a tensor, a run-time scalar or a constant."""
        if isinstance(x, Symbol):
            if x.graph is not self:
                raise TraceError("a traced value was kept from an earlier call")
            return x
        if isinstance(x, Conjugated):
            return self.symbol(Tensor(*attrs.astuple(x, recurse=False))).conjugate()
        if isinstance(x, Tensor | Slot | Size | Long):
            self.arguments.append(x)
            if isinstance(x, Tensor):
                return self.array("read", x.dtype, x.shape, len(self.arguments) - 1)
            node = self.add(Node("argument", x.dtype, (), len(self.arguments) - 1))
            return Symbol(self, node, (), weak=x.dtype != boolean)
        if not (np.isscalar(x) or isinstance(x, np.generic)) and not (isinstance(x, np.ndarray) and x.ndim == 0):
            raise TraceError(
                f"a traced function used a {type(x).__name__} that it was not given; "
                "pass arrays as operands, or as `fg.Array` fields of a component"
            )
        dtype = dtypes.supported(np.asarray(x).dtype, "a constant")
        if dtype in PARTS:
            number = np.asarray(x, complex)
            return Symbol(self, self.paired(dtype, number.real, number.imag).node, (), weak=True)
        return Symbol(self, self.constant(x, dtype), (), weak=type(x) is int or dtype in FLOATS)

    def paired(self, dtype: DType, first: Any, second: Any) -> Symbol:
        """The complex or dual numbers with these parts. Parts that lie side by side in memory become one read."""
        parts = [self.symbol(part) for part in (first, second)]
        shape = np.broadcast_shapes(*(part.extents for part in parts))
        numbers = tuple(part.broadcast_to(shape).converted(PARTS[dtype]).node for part in parts)
        real, imag = (self.nodes[number] for number in numbers)
        neighbours = [real._replace(args=(*real.args[:-1], self.constant(at, i64))) for at in (0, 1)]
        adjacent = dtypes.is_complex(dtype) and real.op == "read" and [real, imag] == neighbours
        if adjacent and (whole := self.arguments[real.detail].as_complex()) is not None:
            self.arguments.append(whole)
            return Symbol(self, self.add(Node("read", dtype, real.args[:-1], len(self.arguments) - 1)), shape)
        return Symbol(self, self.add(Node("pair", dtype, numbers)), shape)

    def rewrite(self, root: int, change: Callable[[Node], Node], key: object = None) -> int:
        """The node that `root` becomes when each node under it is changed.

        Changes with one `key` are the same, and meet each node once, so that a loop of views takes linear time.
        """
        new = {} if key is None else self._rewritten.setdefault(key, {})
        unseen, waiting = set(), [root]
        while waiting:
            if (number := waiting.pop()) not in new and number not in unseen:
                unseen.add(number)
                waiting += self.nodes[number].args
        for number in sorted(unseen):
            node = self.nodes[number]._replace(args=tuple(new[arg] for arg in self.nodes[number].args))
            new[number] = self.add(change(node))
        return new[root]

    def nodes_in(self, *symbols: Symbol) -> list[Node]:
        return [self.nodes[number] for number in needed(self.nodes, (symbol.node for symbol in symbols))]

    def uses_accumulator(self, *symbols: Symbol) -> bool:
        return any(node.op == "accumulator" for node in self.nodes_in(*symbols))

    def derived_in(self, *symbols: Symbol) -> set[Derived]:
        """The arrays in the workspace that these symbols read."""
        nodes = self.nodes_in(*symbols) if self.derived else []
        read = [self.arguments[node.detail] for node in nodes if node.op == "read"]
        return {derived for derived in self.derived if derived.tensor in read}

    def formula(self, *outputs: Symbol) -> Formula:
        """The part of the graph that `outputs` need."""
        numbers: dict[int, int] = {}
        positions: dict[int, int] = {}
        nodes: list[Node] = []
        for number in needed(self.nodes, (output.node for output in outputs)):
            op, dtype, args, detail = self.nodes[number]
            if op in ("read", "argument", "digit"):
                detail = positions.setdefault(detail, len(positions))
            numbers[number] = len(nodes)
            nodes.append(Node(op, dtype, tuple(numbers[arg] for arg in args), detail))
        arguments = tuple(self.arguments[position] for position in positions)
        return Formula(tuple(nodes), tuple(numbers[output.node] for output in outputs), arguments)
