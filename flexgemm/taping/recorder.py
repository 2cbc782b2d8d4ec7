"""Recording a tape. The user's function gets stand-ins, and a symbol within each checks and types what it does."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from ..lang import Slot, Tensor, TraceError
from ..lang.digits import Digit
from ..lang.dtypes import DType
from ..lang.indexing import permutation, spelled_out
from ..lang.reductions import FUNCTIONS
from ..lang.symbol import Symbol
from ..lang.traced import Traced
from .tape import OPERATIONS, WHOLE, Key, Part, Step, Tape, performed, upstream

_ALIGNED = ("like", "times", "paired", "gathered")  # beside the elementwise functions, these broadcast their arguments
_REDUCTIONS = {"amax": "max", "amin": "min", "add.reduce": "sum", "multiply.reduce": "prod"}
_REDUCTIONS |= {"maximum.reduce": "max", "minimum.reduce": "min"}


class Recorder:
    """Equal steps are stored once."""

    def __init__(self, inputs: Sequence[Symbol]) -> None:
        self.steps: list[Step] = []
        self.symbols: list[Symbol] = []  # for each step's type and shape
        self.measured: set[tuple[int, int]] = set()  # the steps and axes whose sizes the function has looked at
        self._numbers: dict[Step, int] = {}
        self.inputs = [self._kept(Step("input", (), (at,)), x) for at, x in enumerate(inputs)]

    def _kept(self, step: Step, symbol: Symbol) -> "Recorded":
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
            self.symbols.append(symbol.copy())
        return Recorded(self, self._numbers[step], symbol)

    def __getitem__(self, number: int) -> "Recorded":
        return Recorded(self, number, self.symbols[number].copy())

    def value(self, x: Any) -> "Recorded":
        if isinstance(x, Recorded):
            if x.graph is not self:
                raise TraceError("a traced value was kept from an earlier call")
            return x
        symbol, number = self.symbols[0].constant(x), x[()] if isinstance(x, np.ndarray) else x
        return self._kept(Step("constant", (), (number, repr(number))), symbol)  # 0, 0.0 and -0.0 are not the same

    def add(self, step: Step, args: Sequence[Any]) -> "Recorded":
        values = list(map(self.value, args))
        symbol = performed(step, [x.symbol for x in values])
        if step.op not in OPERATIONS or step.op in _ALIGNED:
            first = step.op == "gathered"
            values[first:] = (self._aligned(x, symbol.ndim) for x in values[first:])
        return self._kept(step._replace(args=tuple(x.number for x in values)), symbol)

    def _aligned(self, x: "Recorded", rank: int) -> "Recorded":
        """With any missing axes made, so that further ones in front would still meet each other."""
        if x.ndim == rank or x.symbol.weak or self.steps[x.number].op == "constant":
            return x
        return x.copy().then("picked", (*[None] * (rank - x.ndim), *[WHOLE] * x.ndim))

    def given(self, step: Step, dtype: DType, shape: Sequence[int]) -> "Recorded":
        """A step whose value will come from outside any kernel."""
        return self._kept(step, self.symbols[0].graph.symbol(Tensor.of(Slot(0), dtype, shape)))

    def paired(self, dtype: DType, first: Any, second: Any) -> "Recorded":
        return self.add(Step("paired", (), (dtype,)), [first, second])

    def digit(self, x: "Recorded", digit: Digit) -> "Recorded":
        return x.then("digit", digit)

    def tape(self, outputs: Sequence[int], inputs: Mapping[int, int] | None = None, *, several: bool = True) -> Tape:
        """`inputs` has the steps that it is to be given, and their places. They may be stored in a narrower type."""
        steps: list[Step] = []
        numbers: dict[int, int] = {}
        for number in upstream(self.steps, outputs, inputs or ()):
            step = self.steps[number]
            if inputs and number in inputs:
                steps.append(Step("input", (), (inputs[number],)))
                if not self.symbols[number].weak:
                    steps.append(Step("converted", (len(steps) - 1,), (self.symbols[number].dtype,)))
            else:
                steps.append(step._replace(args=tuple(numbers[at] for at in step.args)))
            numbers[number] = len(steps) - 1
        return Tape(tuple(steps), tuple(numbers[at] for at in outputs), several)


class _Shape(tuple[int, ...]):
    """A shape that notes which of its sizes are looked at."""

    note: Callable[[Any], None]

    def __getitem__(self, at: Any) -> Any:
        self.note(at)
        return super().__getitem__(at)

    def __iter__(self) -> Iterator[int]:
        self.note(slice(None))
        return super().__iter__()


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "mul", "rmul", "contains", "hash"):
    setattr(_Shape, f"__{_name}__", lambda self, *rest, _name=_name: getattr(self[:], f"__{_name}__")(*rest))
setattr(_Shape, "__radd__", lambda self, other: other + self[:])  # noqa: B010


class Recorded(Traced):
    __slots__ = ("graph", "number", "symbol")

    def __init__(self, graph: Recorder, number: int, symbol: Symbol) -> None:
        self.graph, self.number, self.symbol = graph, number, symbol

    def then(self, op: str, *static: Any) -> "Recorded":
        return self.graph.add(Step(op, (), static), [self])

    @property
    def dtype(self) -> DType:
        return self.symbol.dtype

    @property
    def ndim(self) -> int:
        return self.symbol.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        shape, axes, number = _Shape(self.symbol.extents), np.arange(self.ndim), self.number
        shape.note = lambda at: self.graph.measured.update((number, axis) for axis in np.ravel(axes[at]).tolist())
        return shape

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if name in ("real", "imag", "value", "tangent"):
            return self.then("part", name)
        if name not in FUNCTIONS or not hasattr(np.ndarray, name):
            return getattr(self.symbol, name) if hasattr(np.ndarray, name) else object.__getattribute__(self, name)
        return lambda *operands, **options: self._call(name, (self, *operands), options)

    # Arithmetic

    def apply(self, function: str, *operands: Any) -> "Recorded":
        return self.graph.add(Step(function), operands)

    def constant(self, value: Any) -> "Recorded":
        return self.graph.value(value)

    def filled(self, value: Any) -> "Recorded":
        return self.apply("like", self, value)

    def copy(self) -> "Recorded":
        return Recorded(self.graph, self.number, self.symbol.copy())

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "Recorded":
        return self.then("astype", self.symbol.astype(dtype, copy).dtype)

    def converted(self, dtype: DType) -> "Recorded":
        return self.then("converted", dtype)

    def conjugate(self) -> "Recorded":
        return self.then("conjugate")

    conj = conjugate

    def updated(self, result: "Recorded") -> "Recorded":
        if not self.ndim:
            return result
        self.symbol.updated(result.symbol)
        self.number = self.filled(result).converted(self.dtype).number
        return self

    def __setitem__(self, mask: Any, value: Any) -> None:
        value = self.constant(value)
        self.symbol.copy()[getattr(mask, "symbol", mask)] = value.symbol
        mask = mask.copy()[..., *[None] * (self.ndim - mask.ndim)]
        self.updated(self.apply("where", mask, value.converted(self.dtype), self))

    def _call(self, name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if name not in FUNCTIONS:
            return super()._call(name, operands, options)
        x, *rest = operands
        x.symbol._call(name, (x.symbol, *rest), options)  # which refuses what it cannot do
        if name == "split":
            return FUNCTIONS[name](*operands, **options)
        options = {"axis": 0 if "." in name else None} | dict(zip(("axis", "dtype"), rest, strict=False)) | options
        axis, name, dtype = options["axis"], _REDUCTIONS.get(name, name), options.get("dtype")
        axes = tuple(at - x.ndim for at in normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim))
        along = axes if not name.startswith("arg") else axes[0] if len(axes) == 1 else None
        return x.then("reduced", name, along, bool(options.get("keepdims")), None if dtype is None else np.dtype(dtype))

    # Indexing

    def indices(self) -> tuple["Recorded", ...]:
        return tuple(self.then("coordinate", axis) for axis in range(-self.ndim, 0))

    def broadcast_to(self, shape: Sequence[int]) -> "Recorded":
        wanted = self.symbol.broadcast_to(tuple(shape)).extents
        return self.graph._aligned(self, len(wanted)).then("stretched", wanted)

    def transpose(self, *axes: Any) -> "Recorded":
        return self.then("transposed", tuple(axis - self.ndim for axis in permutation(axes, self.ndim)))

    def __getitem__(self, key: Any) -> "Recorded":
        key = key if isinstance(key, tuple) else (key,)
        self.symbol[tuple(getattr(item, "symbol", item) for item in key)]  # which refuses a bad key
        if any(isinstance(item, Recorded) for item in key):
            return self.graph.add(Step("gathered"), [self, *key])
        return self.then("picked", _spelled(key, self.symbol.extents))


def _spelled(key: tuple[Any, ...], shape: Sequence[int]) -> Key:
    extents, items = iter(shape), list[Any]()
    for item in spelled_out(key, len(shape)):
        extent = 0 if item is None else int(next(extents))
        items.append(None if item is None else WHOLE if item == slice(None) else Part(range(extent)[item], extent))
    return tuple(items)
