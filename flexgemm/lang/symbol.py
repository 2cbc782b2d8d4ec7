"""Symbols: the whole arrays that a user's function is called with, so that it writes down a formula."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from . import dtypes
from .arguments import Long, Size, Slot
from .builder import TraceError
from .dtypes import FLOATS, INTEGERS, DType, boolean, i64
from .formula import Formula, Node, needed
from .functions import Weak, signature
from .tensor import Tensor
from .traced import Traced

MAX_NODES = 2000


class Graph:
    """The nodes that symbols stand for. Equal nodes are stored once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.arguments: list[Any] = []
        self._numbers: dict[Node, int] = {}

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

    def indices(self, shape: Sequence[int]) -> tuple["Symbol", ...]:
        """As `np.indices(shape, sparse=True)`."""
        axes = range(-len(shape), 0)
        return tuple(Symbol(self, self.coordinate(axis), [shape[a] if a == axis else 1 for a in axes]) for axis in axes)

    def array(self, op: str, dtype: DType, shape: Sequence[int], detail: Any = None) -> "Symbol":
        index = tuple(self.coordinate(axis) for axis in range(-len(shape), 0))
        return Symbol(self, self.add(Node(op, dtype, index, detail)), shape)

    def symbol(self, x: Any) -> "Symbol":
        """A symbol for a tensor, a run-time scalar or a constant."""
        if isinstance(x, Symbol):
            if x.graph is not self:
                raise TraceError("a traced value was kept from an earlier call")
            return x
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
        return Symbol(self, self.constant(x, dtype), (), weak=type(x) is int or dtype in FLOATS)

    def substitute(self, root: int, coordinates: dict[int, int]) -> int:
        """The node that `root` becomes with these nodes in place of its coordinates, by axis."""
        new: dict[int, int] = {}
        for number in needed(self.nodes, [root]):
            node = self.nodes[number]
            if node.op == "coordinate":
                new[number] = coordinates.get(node.detail, number)
            else:
                new[number] = self.add(node._replace(args=tuple(new[arg] for arg in node.args)))
        return new[root]

    def formula(self, *outputs: "Symbol") -> Formula:
        """The part of the graph that `outputs` need."""
        numbers: dict[int, int] = {}
        positions: dict[int, int] = {}
        nodes: list[Node] = []
        for number in needed(self.nodes, (output.node for output in outputs)):
            op, dtype, args, detail = self.nodes[number]
            if op in ("read", "argument"):
                detail = positions.setdefault(detail, len(positions))
            numbers[number] = len(nodes)
            nodes.append(Node(op, dtype, tuple(numbers[arg] for arg in args), detail))
        arguments = tuple(self.arguments[position] for position in positions)
        return Formula(tuple(nodes), tuple(numbers[output.node] for output in outputs), arguments)


class Symbol(Traced):
    """An array, known by the formula for its element at any coordinates. Indexing substitutes into that formula."""

    __slots__ = ("_shape", "final", "graph", "node", "weak")

    def __init__(
        self, graph: Graph, node: int, shape: Sequence[int], *, weak: bool = False, final: bool = False
    ) -> None:
        self.graph, self.node, self._shape = graph, node, tuple(shape)
        self.weak = weak  # a scalar that widens nothing
        self.final = final  # its type was chosen by `astype`

    @property
    def dtype(self) -> DType:
        return self.graph.nodes[self.node].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def __repr__(self) -> str:
        return f"Symbol({self.dtype}, {self.shape})"

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise TraceError(f"`.{name}` cannot be traced; use arithmetic, comparisons, np.where and ufuncs")
        raise AttributeError(name)

    # Arithmetic

    def astype(self, dtype: DTypeLike) -> "Symbol":
        return Symbol(self.graph, self._as(dtypes.supported(dtype, "astype's argument")), self.shape, final=True)

    def _as(self, dtype: DType) -> int:
        node = self.graph.nodes[self.node]
        if node.op == "constant":
            value = np.frombuffer(node.detail, node.dtype)[0]
            return self.graph.constant(int(value) if self.weak and node.dtype in INTEGERS else value, dtype)
        return self.node if dtype == node.dtype else self.graph.add(Node("cast", dtype, (self.node,)))

    def _type(self) -> DType | Weak:
        return (float if self.dtype in FLOATS else int) if self.weak else self.dtype

    def apply(self, function: str, *operands: Any) -> "Symbol":
        symbols = [self.graph.symbol(x) for x in operands]
        try:
            shape = np.broadcast_shapes(*(x.shape for x in symbols))
        except ValueError:
            shapes = " and ".join(str(x.shape) for x in symbols)
            raise ValueError(f"operands of {function} with shapes {shapes} do not broadcast") from None
        symbols = [x.broadcast_to(shape) for x in symbols]
        condition = [symbols.pop(0)._as(boolean)] if function == "where" else []
        taken, given = signature(function, *(x._type() for x in symbols))
        node = self.graph.add(Node(function, given, (*condition, *(x._as(taken) for x in symbols))))
        return Symbol(self.graph, node, shape, weak=given != boolean and all(x.weak for x in symbols))

    def constant(self, value: Any) -> "Symbol":
        return self.graph.symbol(value)

    def updated(self, result: "Symbol") -> "Symbol":
        return Symbol(self.graph, result._as(self.dtype), result.shape)

    # Indexing

    def _at(self, coordinates: dict[int, int], shape: Sequence[int]) -> "Symbol":
        node = self.graph.substitute(self.node, coordinates) if coordinates else self.node
        return Symbol(self.graph, node, shape, weak=self.weak, final=self.final)

    def broadcast_to(self, shape: Sequence[int]) -> "Symbol":
        if np.broadcast_shapes(self.shape, shape) != tuple(shape):
            raise ValueError(f"an array of shape {self.shape} does not broadcast to {tuple(shape)}")
        stretched = [axis for axis in range(-self.ndim, 0) if self.shape[axis] != shape[axis]]
        return self._at({axis: self.graph.constant(0, i64) for axis in stretched}, shape)

    def transpose(self, *axes: int) -> "Symbol":
        order = [axis % self.ndim for axis in axes] or list(range(self.ndim))[::-1]
        moved = {old - self.ndim: self.graph.coordinate(new - self.ndim) for new, old in enumerate(order)}
        return self._at(moved, [self.shape[axis] for axis in order])

    @property
    def T(self) -> "Symbol":
        return self.transpose()

    @property
    def mT(self) -> "Symbol":
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def __getitem__(self, key: Any) -> "Symbol":
        """Slices, `None` and `...`; or one integer, traced or not, for every axis."""
        key = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(item, Symbol) for item in key):
            return self._sliced(key)
        if len(key) != self.ndim or any(item is None or item is ... or isinstance(item, slice) for item in key):
            raise TraceError(f"a traced index needs an integer for each axis of this array of shape {self.shape}")
        index = [self.graph.symbol(item) for item in key]
        if any(item.dtype not in INTEGERS for item in index):
            raise TraceError(f"indices must be integers, not {', '.join(str(item.dtype) for item in index)}")
        shape = np.broadcast_shapes(*(item.shape for item in index))
        return self._at({axis: item.broadcast_to(shape)._as(i64) for axis, item in enumerate(index, -self.ndim)}, shape)

    def _sliced(self, key: tuple[Any, ...]) -> "Symbol":
        if not all(item is None or item is ... or isinstance(item, int | np.integer | slice) for item in key):
            raise TraceError("a traced array cannot be indexed by a list or a NumPy array; pass it as an operand")
        key = key if ... in key else (*key, ...)
        shape = np.broadcast_to(0, self.shape)[key].shape  # NumPy checks the key
        at, skipped = key.index(...), self.ndim - sum(item is not None for item in key) + 1
        old, new = iter(range(-self.ndim, 0)), iter(range(-len(shape), 0))
        coordinates: dict[int, int] = {}
        for item in (*key[:at], *[slice(None)] * skipped, *key[at + 1 :]):
            if item is None:
                next(new)
                continue
            axis = next(old)
            picked = range(self.shape[axis])[item]
            if isinstance(picked, int):
                coordinates[axis] = self.graph.constant(picked, i64)
                continue
            position = Symbol(self.graph, self.graph.coordinate(next(new)), ())
            position = position if picked.step == 1 else position * picked.step
            coordinates[axis] = (position + Long(picked.start) if picked.start else position).node
        return self._at(coordinates, shape)


def indices(x: Any) -> tuple[Any, ...]:
    """The coordinates of `x`'s elements, one array for each axis, shaped to broadcast against it."""
    return x.graph.indices(x.shape) if isinstance(x, Symbol) else np.indices(np.shape(x), sparse=True)
