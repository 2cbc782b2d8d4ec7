"""Complex and dual numbers that are stored as arrays of floats."""

from typing import Any

import attrs

from ..component import Array
from ..lang import as_complex, as_dual
from .base import Layout


def _common_shape(layout: Layout, first: Any, second: Any) -> tuple[int, ...]:
    if first is None or second is None:
        raise TypeError(f"{type(layout).__name__} needs two arrays; an operand with only one part is a plain array")
    shapes = [tuple(map(int, part.shape)) for part in (first, second)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the parts of {type(layout).__name__} must have one shape, not {shapes[0]} and {shapes[1]}")
    return shapes[0]


@attrs.frozen
class Interleaved(Layout):
    """The complex numbers `parts[..., 0] + 1j * parts[..., 1]`."""

    parts: Array

    @property
    def shape(self) -> tuple[int, ...]:
        if tuple(self.parts.shape[-1:]) != (2,):
            raise ValueError(f"Interleaved needs a last axis of 2, not an array of shape {tuple(self.parts.shape)}")
        return tuple(self.parts.shape[:-1])

    def address(self, *index: Any) -> tuple[Any, tuple[Any, ...]]:
        return as_complex(self.parts[..., 0], self.parts[..., 1]), index


@attrs.frozen
class Planar(Layout):
    """The complex numbers `real + 1j * imag`."""

    real: Array
    imag: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return _common_shape(self, self.real, self.imag)

    def address(self, *index: Any) -> tuple[Any, tuple[Any, ...]]:
        return as_complex(self.real, self.imag), index


@attrs.frozen
class Dual(Layout):
    """Dual numbers: each `value` with its derivative along some direction. A result that is dual comes as one too."""

    value: Array
    tangent: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return _common_shape(self, self.value, self.tangent)

    def address(self, *index: Any) -> tuple[Any, tuple[Any, ...]]:
        return as_dual(self.value, self.tangent), index
