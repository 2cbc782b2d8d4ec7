"""Matrices that are stored in few bits, with scales."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ..component import Array, Operand
from ..lang import ceil_div
from ..lang.dtypes import FLOATS, f32, i32, u8
from .base import Layout

CHUNK = 128  # bits of codes, in four words, within which their order is the tensor cores'


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(map(int, getattr(x, "shape", ())))


def _block(value: Any) -> Any:
    sizes = value if isinstance(value, tuple | list) else ()
    if value is not None and (len(sizes) != 2 or not all(isinstance(x, int | np.integer) and x > 0 for x in sizes)):
        raise ValueError(f"Scaled's block must be two positive ints, or None, not {value!r:.60}")
    return tuple(map(int, sizes)) or None


def _whole(name: str, default: Any, accepts: Callable[[int], bool], accepted: str) -> Any:
    def convert(value: Any) -> int:
        if not isinstance(value, int | np.integer) or not accepts(int(value)):
            raise ValueError(f"{name} must be {accepted}, not {value!r:.60}")
        return int(value)

    return attrs.field(default=default, converter=convert)


@attrs.frozen
class Scaled(Layout):
    """`values` times `scales`, in float32. There is a scale for each `block`; with none, they broadcast as in NumPy."""

    values: Array
    scales: Operand
    block: tuple[int, int] | None = attrs.field(default=None, converter=_block)

    @property
    def shape(self) -> tuple[int, ...]:
        shape, given = _shape(self.values), _shape(self.scales)
        if len(shape) < 2:
            raise ValueError(f"Scaled needs a matrix, not an array of shape {shape}")
        grid = (*shape[:-2], *map(ceil_div, shape[-2:], self.block or (1, 1)))
        fits = len(given) <= len(grid) and all(n in (1, m) for n, m in zip(given[::-1], grid[::-1], strict=False))
        if not fits or (self.block and given[-2:] != grid[-2:]):
            raise ValueError(
                f"Scaled has scales of shape {given}. For values of shape {shape}, it accepts () for one scale, "
                f"{(shape[-2], 1)} for each row's, {(1, shape[-1])} for each column's, or with block=(r, c), "
                "one for each block" + f": {grid[-2:]} for block={self.block}" * bool(self.block)
            )
        return shape

    def element(self, *index: Any) -> Any:
        cells = *index[:-2], *(i // size for i, size in zip(index[-2:], self.block or (1, 1), strict=True))
        extents = np.shape(self.scales)
        at = tuple(cell if n != 1 else 0 for cell, n in zip(cells[len(cells) - len(extents) :], extents, strict=True))
        scales = self.scales[at] if at else self.scales
        return self.values[index].astype(f32) * (scales.astype(f32) if hasattr(scales, "astype") else f32.type(scales))


@attrs.frozen
class Quantised(Layout):
    """Weights of `bits` bits: each is `(code - zero) * scale`, rounded to the scales' type. See `fg.quantise`.

    `axis`, of `length` elements, is cut into groups that share a scale and a zero. `scales` and `zeros` (uint8) have a
    row for each group. `words` (int32) has that axis last: in each 4 words, word q holds the codes 8t + 2q + e,
    at bit 16e + t * bits.
    """

    words: Array
    scales: Array
    zeros: Array
    length: int = _whole("length", attrs.NOTHING, lambda n: n >= 0, "an int that is not negative")
    bits: int = _whole("bits", 4, (4, 8).__contains__, "4 or 8")
    group: int = _whole("group", 128, lambda n: n > 0, "a positive int")
    axis: int = _whole("axis", -2, (-2, -1).__contains__, "one of the last two, -2 or -1")

    @property
    def T(self) -> "Quantised":
        """With its last two axes exchanged."""
        return attrs.evolve(self, axis=-3 - self.axis)

    @property
    def shape(self) -> tuple[int, ...]:
        others, given = _shape(self.words)[:-1], [_shape(x) for x in (self.words, self.scales, self.zeros)]
        groups = (*others[:-1], ceil_div(self.length, self.group), *others[-1:])
        wanted = [(*others, 4 * ceil_div(self.length * self.bits, CHUNK)), groups, groups]
        if not others or given != wanted:
            raise ValueError(
                f"Quantised has words, scales and zeros of shapes {given}. For {self.length} codes of {self.bits} "
                f"bits in groups of {self.group}, it accepts matrices of shapes {wanted}"
            )
        return (*others, self.length) if self.axis == -1 else (*others[:-1], self.length, others[-1])

    def parameters(self, *index: Any) -> tuple[Any, Any]:
        """An element's scale and zero."""
        if (self.words.dtype, self.zeros.dtype) != (i32, u8) or self.scales.dtype not in FLOATS:
            raise TypeError("Quantised needs words of int32, scales of floats and zeros of uint8")
        at = *index[:-2], 0 if 0 < self.length <= self.group else index[self.axis] // self.group, index[-3 - self.axis]
        return self.scales[at], self.zeros[at]

    def element(self, *index: Any) -> Any:
        (scale, zero), (word, shift) = self.parameters(*index), code_place(index[self.axis], self.bits)
        code = self.words[(*index[:-2], index[-3 - self.axis], word)] >> shift.astype(i32)
        mask = 2**self.bits - 1
        return ((code & mask) - (zero & mask)).astype(scale.dtype) * scale


def code_place(k: Any, bits: int) -> tuple[Any, Any]:
    """The word that holds code k, and its first bit."""
    count = CHUNK // bits
    return k // count * 4 + k % 8 // 2, k % 2 * 16 + k % count // 8 * bits
