"""Routes that end in registers: another route brings an array, and whatever reads the tile makes the plane from it."""

from typing import Any

import attrs
import numpy as np

from ..lang import Tile, Value, arange, lane_index, stack
from ..lang.dtypes import DType, bf16, f16, f32, u16, u32
from ..lang.formula import Formula
from ..lang.isa.convert import and_or, fma_pairs
from ..lang.isa.matrix import load_matrices
from .order import Work
from .routes_in import Through

BASES = {f16: 1024, bf16: 128}  # the float whose last place is worth 1, so that a code can be put among its bits


@attrs.frozen
class Inlined(Through):
    """The plane is any function of the array."""

    depth: Any  # K, or None if no tile overhangs it
    formula: Formula  # with that array's element as its accumulator

    def plane(self, tile: Tile, work: Work, k: Value, coarse: list[Value]) -> Tile:
        def element(stored: Value, i: Any, j: Any) -> Any:
            (values,) = self.formula((*work.problem, work.origin[0] + i, k + j), [stored])
            return values if self.depth is None else np.where(k + j < self.depth, values, np.zeros((), values.dtype))

        return attrs.evolve(tile, function=element, made=self.formula.dtypes[0])


@attrs.frozen
class Unpacked(Through):
    """The array is the words of a `Quantised`, whose scales and zeros are `Coarse` values.

    `ldmatrix` hands each lane a word with just the codes that it must give the tensor cores. They become floats in
    pairs, with no conversion.
    """

    depth: Any
    bits: int

    @property
    def run(self) -> int:
        return 32 // self.bits

    def plane(self, tile: Tile, work: Work, k: Value, coarse: list[Value]) -> Tile:
        dtype, count = coarse[0].dtype, 4 * self.run  # codes in a row of one `ldmatrix`
        scales, zeros = (x.reshape(-1, 1, 2, x.shape[-1]) for x in coarse)  # by strip, half of K, row and group
        scales, zeros = scales.view(u16).astype(u32) * 0x10001, self._offsets(zeros, dtype)
        group, loaded = self.layout.shape[1] * self.run // scales.shape[-1], list[Value]()

        def fragments(rows: Value, first: int, strips: slice) -> Value:
            if first == 0:
                chunks = arange(0, self.layout.shape[1], 4)[:, None]
                loaded[:] = load_matrices(2, False)(tile.at(rows + lane_index() % 16, chunks))
            shifts = ((first % count // 8 + half) * self.bits for half in (0, 1))
            codes = stack([loaded[first // count] >> shift for shift in shifts]).transpose(1, 0, 2)
            scale, zero = (x[strips, ..., first // group] for x in (scales, zeros))
            pairs = fma_pairs(dtype)(self._differences(codes, zero, dtype), scale, _pair(-0.0, dtype))
            if self.depth is not None:
                left = self.depth - (k + first + lane_index() % 4 * 2 + arange(0, 16, 8)[:, None])
                pairs = np.where(left > 1, pairs, np.where(left > 0, pairs & 0xFFFF, 0))
            return pairs.reshape(-1, 4)  # type: ignore[no-any-return]

        return attrs.evolve(tile, fragments=fragments, made=dtype)

    def _offsets(self, zeros: Value, dtype: DType) -> Value:
        """What turns codes among the bits of the base into their differences from these zeros."""
        zeros = (zeros & 2**self.bits - 1).astype(u32)
        if 2**self.bits > BASES[dtype]:
            return (-zeros.astype(f32)).astype(dtype).view(u16).astype(u32) * 0x10001  # type: ignore[no-any-return]
        return zeros * 0x10001 + _pair(-BASES[dtype], dtype)  # type: ignore[no-any-return]

    def _differences(self, codes: Value, offsets: Value, dtype: DType) -> Any:
        """`code - zero`, exactly. A bfloat16 has room for only half of an 8-bit code at a time."""
        fma, base, one = fma_pairs(dtype), BASES[dtype], _pair(1, dtype)
        if 2**self.bits <= base:
            return fma(and_or(codes, (2**self.bits - 1) * 0x10001, _pair(base, dtype)), one, offsets)
        low, high = (and_or(x, 0xF000F, _pair(base, dtype)) for x in (codes, codes >> 4))
        return fma(fma(high, _pair(16, dtype), _pair(-17 * base, dtype)), one, fma(low, one, offsets))


def _pair(value: float, dtype: DType) -> Any:
    return np.full(2, value, dtype).view(u32)[0]
