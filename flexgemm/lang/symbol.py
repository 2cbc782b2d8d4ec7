"""Symbols: the whole arrays that a user's function is called with, so that it writes down a formula."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from . import dtypes, pairs
from .builder import TraceError
from .dtypes import FLOATS, INTEGERS, PARTS, DType, boolean, i32, i64, u64
from .formula import Node
from .functions import Weak, promote, signature
from .indexing import gathered, permutation, sliced
from .reductions import FUNCTIONS
from .traced import Traced

if TYPE_CHECKING:
    from .graph import Graph

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


class Symbol(Traced):
    """An array, known by the formula for its element at any coordinates. Indexing substitutes into that formula."""

    __slots__ = ("extents", "final", "graph", "node", "viewed", "weak")

    def __init__(
        self, graph: "Graph", node: int, shape: Sequence[int], *, weak: bool = False, final: bool = False
    ) -> None:
        self.graph, self.node, self.extents = graph, node, tuple(shape)
        self.weak = weak  # it comes from scalars, and so widens no float
        self.final = final  # its type was chosen by `astype`
        self.viewed = False  # in NumPy it would share its memory with another array

    @property
    def dtype(self) -> DType:
        return self.graph.nodes[self.node].dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """Each look is counted. What cannot depend on the sizes, as broadcasting does not, uses `extents` instead."""
        self.graph.measurements += 1
        return self.extents

    @property
    def ndim(self) -> int:
        return len(self.extents)

    def filled(self, value: Any) -> "Symbol":
        return self.constant(value).broadcast_to(self.extents)

    def __repr__(self) -> str:
        return f"Symbol({self.dtype}, {self.shape})"

    def __len__(self) -> int:
        return self.shape[0]

    def _call(self, name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if name not in FUNCTIONS:
            return super()._call(name, operands, options)
        if unknown := options.keys() - {"axis", "keepdims", *["dtype"] * (name in ("sum", "prod"))}:
            raise TraceError(f"{name} cannot be traced with {unknown.pop()}=; use np.where and astype before it")
        return FUNCTIONS[name](*operands, **options)

    def __getattr__(self, name: str) -> Any:
        if name in FUNCTIONS and hasattr(np.ndarray, name):
            return lambda *operands, **options: self._call(name, (self, *operands), options)
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise TraceError(f"`.{name}` cannot be traced; use arithmetic, comparisons, np.where and ufuncs")
        raise AttributeError(name)

    # Arithmetic

    def copy(self) -> "Symbol":
        return Symbol(self.graph, self.node, self.extents, weak=self.weak, final=self.final)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "Symbol":
        dtype = (
            dtype if isinstance(dtype, np.dtype) and dtype in PARTS else dtypes.supported(dtype, "astype's argument")
        )
        result = Symbol(self.graph, self._as(dtype), self.extents, final=True)
        if not copy and result.node == self.node:
            self.viewed = result.viewed = True
        return result

    def converted(self, dtype: DType) -> "Symbol":
        return Symbol(self.graph, self._as(dtype), self.extents)

    def constant(self, value: Any) -> "Symbol":
        return self.graph.symbol(value)

    def _as(self, dtype: DType) -> int:
        node = self.graph.nodes[self.node]
        if dtype != node.dtype and (dtype in PARTS or node.dtype in PARTS):
            return int(pairs.converted(self, dtype).node)
        if node.op == "constant":
            return self.graph.constant(int(node.value) if self.weak and node.dtype in INTEGERS else node.value, dtype)
        return self.node if dtype == node.dtype else self.graph.add(Node("cast", dtype, (self.node,)))

    def _type(self, function: str, others: Sequence["Symbol"]) -> DType | Weak:
        """NumPy refuses an int that does not fit its partner. One whose value is not known yet widens it instead."""
        if not self.weak or self.dtype not in INTEGERS:
            return self.dtype if not self.weak else float if self.dtype in FLOATS else complex
        if any(dtypes.part(other.dtype) in FLOATS or other.dtype == u64 for other in others):
            return int
        if all(other.weak for other in others):  # among themselves, Python's ints do not wrap at 32 bits
            return i64
        if function in _COMPARISONS:
            return self.dtype if all(other.dtype != i32 for other in others) or not self._fits(i32) else int
        return int if self.graph.nodes[self.node].op == "constant" else self.dtype

    def _fits(self, dtype: DType) -> bool:
        node = self.graph.nodes[self.node]
        return node.op == "constant" and abs(int(node.value)) <= np.iinfo(dtype).max

    def apply(self, function: str, *operands: Any) -> "Symbol":
        symbols = [self.graph.symbol(x) for x in operands]
        try:
            shape = np.broadcast_shapes(*(x.extents for x in symbols))
        except ValueError:
            shapes = " and ".join(str(x.extents) for x in symbols)
            raise ValueError(f"operands of {function} with shapes {shapes} do not broadcast") from None
        symbols = [x.broadcast_to(shape) for x in symbols]
        if any(x.dtype in PARTS for x in symbols[function == "where" :]):
            numbers = symbols[function == "where" :]
            result: Symbol = pairs.apply(function, promote(*(x._type(function, numbers) for x in numbers)), symbols)
            result.weak = result.dtype != boolean and all(x.weak for x in numbers)
            return result
        signed = [x for x in symbols if x.dtype.kind == "i"]
        if function in _COMPARISONS and signed and any(x.dtype == u64 for x in symbols):  # no type holds both
            if_negative = getattr(np, function)(*(-1 if x is signed[0] else 0 for x in symbols))
            plain = self.apply(
                function, *(x.converted(u64) if x.dtype == u64 else x.converted(i64).converted(u64) for x in symbols)
            )
            return self.apply("where", signed[0] < 0, bool(if_negative), plain)
        condition = [symbols.pop(0)._as(boolean)] if function == "where" else []
        taken, given = signature(function, *(x._type(function, symbols) for x in symbols))
        node = self.graph.add(Node(function, given, (*condition, *(x._as(taken) for x in symbols))))
        return Symbol(self.graph, node, shape, weak=given != boolean and all(x.weak for x in symbols))

    def updated(self, result: "Symbol") -> "Symbol":
        if not self.extents:  # a scalar, which is never changed in place
            return result
        if dtypes.kind(result.dtype) > dtypes.kind(self.dtype):
            raise TypeError(
                f"a {dtypes.name(result.dtype)} result cannot be stored in place in an array of {self.dtype}"
            )
        if self.viewed:
            raise TraceError("an array that is a view, or has one, cannot be changed in place; write x = x * y")
        self.node, self.final, self.weak = result.broadcast_to(self.extents)._as(self.dtype), False, False
        return self

    def __setitem__(self, mask: Any, value: Any) -> None:
        fits = isinstance(mask, Symbol) and mask.dtype == boolean and mask.extents == self.extents[: mask.ndim]
        if not fits or np.ndim(value) or not self.extents:
            raise TraceError("only `x[mask] = scalar` can be traced; use np.where for any other assignment")
        mask = mask.copy()[..., *[None] * (self.ndim - mask.ndim)]  # it selects along the first axes
        self.updated(self.apply("where", mask, self.constant(value).converted(self.dtype), self))

    # Complex and dual numbers

    @property
    def parts(self) -> tuple["Symbol", ...]:
        """A pair's two real arrays. Any other array is its own only part."""
        graph, node = self.graph, self.graph.nodes[self.node]
        if node.dtype not in PARTS:
            return (self,)
        taken = (graph.add(Node(op, PARTS[node.dtype], (self.node,))) for op in ("real", "imag"))
        return tuple(
            Symbol(graph, n, self.extents, weak=self.weak) for n in (node.args if node.op == "pair" else taken)
        )

    def _part(self, name: str) -> "Symbol":
        """As a view. A number that is not complex is its own real part."""
        parts: Any = self.parts
        if name in ("value", "tangent") and not dtypes.is_dual(self.dtype):
            raise AttributeError(name)
        if name in ("real", "imag") and not dtypes.is_complex(self.dtype):
            parts = self.copy(), np.zeros_like(self)
        part: Symbol = parts[name in ("imag", "tangent")]
        self.viewed = part.viewed = True
        return part

    def _set_part(self, value: Any) -> None:
        raise TraceError("a part cannot be assigned to; make new numbers with fg.lang.as_complex or fg.lang.as_dual")

    real = property(lambda self: self._part("real"), _set_part)
    imag = property(lambda self: self._part("imag"), _set_part)
    value = property(lambda self: self._part("value"), _set_part)
    tangent = property(lambda self: self._part("tangent"), _set_part)

    def conjugate(self) -> "Symbol":
        if not dtypes.is_complex(self.dtype):
            return self.copy()
        real, imag = self.parts
        return Symbol(self.graph, self.graph.paired(self.dtype, real, -imag).node, self.extents, weak=self.weak)

    conj = conjugate

    # Indexing

    def indices(self) -> tuple["Symbol", ...]:
        return self.graph.indices(self.extents)

    def rewritten(self, change: Callable[[Node], Node]) -> "Symbol":
        return Symbol(self.graph, self.graph.rewrite(self.node, change), self.extents)

    def _at(self, coordinates: dict[int, int], shape: Sequence[int]) -> "Symbol":
        """With these nodes in place of its coordinates, by axis."""

        def substituted(node: Node) -> Node:
            is_moved = node.op == "coordinate" and node.detail in coordinates
            return self.graph.nodes[coordinates[node.detail]] if is_moved else node

        node = self.graph.rewrite(self.node, substituted, tuple(coordinates.items())) if coordinates else self.node
        return Symbol(self.graph, node, shape, weak=self.weak, final=self.final)

    def _view(self, coordinates: dict[int, int], shape: Sequence[int]) -> "Symbol":
        view = self._at(coordinates, shape)
        self.viewed = view.viewed = True
        return view

    def at(self, index: Sequence["Symbol"], shape: Sequence[int]) -> "Symbol":
        """Its elements at an index that is known to be in range."""
        return self._at({axis: item.broadcast_to(shape)._as(i64) for axis, item in enumerate(index, -self.ndim)}, shape)

    def broadcast_to(self, shape: Sequence[int]) -> "Symbol":
        if self.extents != shape and np.broadcast_shapes(self.extents, shape) != tuple(shape):
            raise ValueError(f"an array of shape {self.extents} does not broadcast to {tuple(shape)}")
        stretched = [axis for axis in range(-self.ndim, 0) if self.extents[axis] != shape[axis]]
        return self._at({axis: self.graph.constant(0, i64) for axis in stretched}, shape)

    def transpose(self, *axes: Any) -> "Symbol":
        order = permutation(axes, self.ndim)
        moved = {old - self.ndim: self.graph.coordinate(new - self.ndim) for new, old in enumerate(order)}
        return self._view(moved, [self.shape[axis] for axis in order])

    def __getitem__(self, key: Any) -> "Symbol":
        """Slices, `None` and `...`; or one integer, traced or not, for every axis."""
        key = key if isinstance(key, tuple) else (key,)
        if not any(isinstance(item, Symbol) for item in key):
            return self._view(*sliced(self, key))
        if len(key) != self.ndim or any(item is None or item is ... or isinstance(item, slice) for item in key):
            raise TraceError(f"a traced index needs an integer for each axis of this array of shape {self.shape}")
        index = [self.graph.symbol(item) for item in key]
        if any(item.dtype not in INTEGERS for item in index):
            raise TraceError(f"indices must be integers, not {', '.join(str(item.dtype) for item in index)}")
        return gathered(self, index)


def indices(x: Any) -> tuple[Any, ...]:
    """The coordinates of `x`'s elements, one array for each axis, shaped to broadcast against it."""
    return x.indices() if isinstance(x, Traced) else np.indices(np.shape(x), sparse=True)
