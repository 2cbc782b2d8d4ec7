"""A kernel's arguments as the host has them, and the quickest way to get their words."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ..lang import Pointer, Slot
from ..lang.arguments import rebuilt
from ..lang.dtypes import DType, i32


class Vector:
    """Elements that lie in a row on a device. Its `owner` keeps them there."""

    __slots__ = ("address", "dtype", "length", "owner")

    def __init__(self, address: int, dtype: DType, length: int, owner: Any) -> None:
        self.address, self.dtype, self.length, self.owner = address, dtype, length, owner

    def part(self, start: int, length: int, dtype: DType | None = None) -> "Vector":
        return Vector(
            self.address + start * self.dtype.itemsize, self.dtype if dtype is None else dtype, length, self.owner
        )


class Binding:
    """Ints and vectors become words, also within records that can change. Anything else is compiled in.

    `words(*arguments)` gives those of like arguments, and None for others. It is generated, as one expression, since
    walking the records would take longer than the launch. Only the names of their fields reach its source.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._paths: list[str] = []
        self._tests: list[str] = []
        self._scope: dict[str, Any] = {}
        names = [f"x{at}" for at in range(len(arguments))]
        self.trees = list(map(self._slotted, arguments, names))
        source = f"lambda {', '.join(names)}: [{', '.join(self._paths)}] if {' and '.join(self._tests)} else None"
        self.words: Callable[..., list[int] | None] = eval(source, self._scope)

    def _slotted(self, x: Any, path: str) -> Any:
        kind = type(x)
        self._require(f"{path}.__class__ is", kind)
        if kind is int:
            return Slot(self._word(path), i32)
        if kind is Vector:
            self._require(f"{path}.dtype ==", x.dtype)
            return Pointer(Slot(self._word(f"{path}.address")), x.dtype)
        if attrs.has(kind) and kind.__setattr__ is object.__setattr__:
            fields = attrs.fields_dict(kind)
            return rebuilt(x, **{name: self._slotted(getattr(x, name), f"{path}.{name}") for name in fields})
        if x is not None:
            self._require(f"{path} in", (x,))  # which tries identity first
        return x

    def _word(self, path: str) -> int:
        self._paths.append(path)
        return len(self._paths) - 1

    def _require(self, test: str, value: Any) -> None:
        self._scope[name := f"c{len(self._tests)}"] = value
        self._tests.append(f"{test} {name}")
