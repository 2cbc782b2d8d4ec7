"""Sorting a group's products into kinds. Posing one takes milliseconds, so plain matrices share a template."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from ...backends import Target
from ...backends.emulator import EMULATOR
from ...interop import ArrayInfo, framework_of
from ...interop.mirror import Mirror
from ...lang import Slot, dtypes
from ...lang.dtypes import DType, f32, u8
from ...memo import memoised
from ...planning.aliasing import check_out
from ...planning.forms import MAX_EXTENT, Member
from ...planning.grouping.bodies import Bodies, bodies_of
from ...planning.posing import Posed
from ..arguments import Arguments

LARGE = 2**31  # terms, from which a product is faster by itself
MARKER = 2**20  # the markers for M, N and the strides lie just past its multiples


class Arrays(NamedTuple):
    """One argument of several products. Shapes and strides have a row for each."""

    slot: int  # among a product's own words
    dtype: DType
    shapes: Any
    strides: Any
    residues: Any = 0

    def some(self, which: Any) -> "Arrays":
        return Arrays(self.slot, self.dtype, self.shapes[which], self.strides[which], self.residues[which])

    @property
    def inner(self) -> Any:
        """The last axis whose stride is 1, or -1."""
        return np.where(self.strides == 1, np.arange(self.strides.shape[1]), -1).max(1, initial=-1)

    @property
    def is_aligned(self) -> Any:
        spans = np.where(self.strides == 1, self.shapes, self.strides) * self.dtype.itemsize
        return (np.bitwise_or.reduce(spans, 1) | self.residues) % 16 == 0


@attrs.frozen(eq=False)
class Sorted:
    """Products that were posed as one."""

    members: Any
    posed: Posed
    bodies: Bodies | None  # None if each needs a call of its own
    arrays: Sequence[Arrays]
    numbers: dict[int, Any]  # see `Kind`
    result_shapes: Sequence[Sequence[Sequence[int]]]  # for each array that is written, and each member


def large(dtype: DType) -> int:
    """By itself, float32 is split once, and not for each tile."""
    return LARGE // 4 if dtypes.part(dtype) == f32 else LARGE


def posed_singly(arguments: Arguments, members: Any, target: Target, form: Member) -> Sorted:
    """For products whose arguments differ only in their words."""
    posed, wanted = Arguments(arguments.values | {"form": form}).posed(target)
    out = arguments.values["out"]
    bodies = bodies_of(posed.job, target, wanted, None) if out is None or framework_of(type(out)) else None
    if bodies and math.prod(bodies.problem.shape) * bodies.problem.k >= large(bodies.problem.types.factor):
        bodies = None
    if bodies is None:  # so that what is wrong with it is found before any product runs
        arguments.planned(target)
    check_out(posed.written if out is not None else ())
    tensors = (found.tensor(slot) for slot, found in arguments.arrays().items())
    arrays = [
        Arrays(x.pointer.index, x.dtype, *(np.tile(np.array(y, int), (len(members), 1)) for y in (x.shape, x.strides)))
        for x in tensors
    ]
    return Sorted(
        members, posed, bodies, arrays, {}, [[tuple(map(int, x.shape))] * len(members) for x in posed.written]
    )


def _without_arrays(arguments: Arguments) -> Arguments:
    """So that they can be kept."""
    return arguments.map_arrays(lambda found: _stand_in(ArrayInfo(u8, (), ()), 0))


@attrs.frozen
class Templates:
    """For products of plain arrays that have the same types, of which `example` is one."""

    example: Arguments = attrs.field(eq=False, converter=_without_arrays)
    key: object
    target: Target
    form: Member

    @property
    def has_out(self) -> bool:
        return self.example.values["out"] is not None

    def sorted(self, members: Any, arrays: Sequence[Arrays]) -> Iterator[Sorted]:
        """Those that are left out must be posed singly: they are large, or wrong, or their functions use the sizes."""
        a, b, *others = arrays
        regular, result = _are_regular(arrays, self.has_out)
        patterns = [x.inner for x in arrays] + [
            ones for x in others for ones in _broadcasts(x, self.has_out and x is arrays[-1]).T
        ]
        aligned, terms = a.is_aligned & b.is_aligned, result.prod(1) * a.shapes[:, 1] * regular
        patterns.append(aligned & (2 * terms[aligned].sum() > terms.sum()))  # or else they are not worth their own
        codes = (
            np.unique(np.array(patterns), return_inverse=True, axis=1)[1].ravel()
            if np.ptp(patterns, 1).any()
            else 0 * members
        )
        for code in np.unique(codes[regular]):
            which = regular & (codes == code)
            if found := self._kind(members[which], [x.some(which) for x in arrays]):
                yield found

    def _kind(self, members: Any, arrays: Sequence[Arrays]) -> Sorted | None:
        numbers: dict[int, Any] = {}

        def marked(values: Any, near: int = 0) -> int:
            """A multiple of just those powers of two, up to 16, that all of the values are."""
            factor = math.gcd(int(np.bitwise_or.reduce(values)), 16)
            numbers[marker := near - factor if near else MARKER * (len(numbers) + 1) + factor] = values
            return marker

        a, b, *others = arrays
        m, n = marked(a.shapes[:, 0]), marked(b.shapes[:, 1])
        k = marked(a.shapes[:, 1], max(64, 1 << int(a.shapes[:, 1].max() - 1).bit_length()))  # the method depends on it
        ones = (_broadcasts(x, self.has_out and x is arrays[-1])[0] for x in others)
        shapes = [(m, k), (k, n), *(tuple(np.where(x, 1, (m, n)[2 - len(x) :]).tolist()) for x in ones)]
        outlines = []
        for x, shape in zip(arrays, shapes, strict=True):
            axes = enumerate(zip(shape, x.strides.T, strict=True))
            strides = tuple(1 if at == x.inner[0] else 0 if extent == 1 else marked(y) for at, (extent, y) in axes)
            outlines.append(
                (ArrayInfo(x.dtype, shape, strides), math.gcd(int(np.bitwise_or.reduce(x.residues)), 16) % 16)
            )
        if (
            k >= MARKER
            or (template := _template(self, tuple(outlines), int(a.shapes[:, 1].max() - 1).bit_length())) is None
        ):
            return None
        posed, bodies = template
        return Sorted(
            members,
            posed,
            bodies,
            arrays,
            numbers,
            [np.column_stack([numbers[m], numbers[n]]).tolist()] * len(posed.written),
        )


def _stand_in(info: ArrayInfo, residue: int) -> Mirror:
    return Mirror.at(residue, info, EMULATOR)


def _broadcasts(x: Arrays, is_out: bool) -> Any:
    return (x.shapes == 1) & (not is_out)


def _are_regular(arrays: Sequence[Arrays], has_out: bool) -> tuple[Any, Any]:
    """Whether each product is sound and small, with numbers that fit 32 bits; and its result's shape."""
    a, b, *others = arrays
    result = np.column_stack([a.shapes[:, 0], b.shapes[:, 1]])
    regular = (a.shapes[:, 1] == b.shapes[:, 0]) & (
        result.prod(1, float) * np.maximum(a.shapes[:, 1], 1) < large(a.dtype)
    )
    regular &= np.abs(np.hstack([y for x in arrays for y in (x.shapes, x.strides)])).max(1) < MAX_EXTENT
    for x in others:
        fits = x.shapes == result[:, 2 - x.shapes.shape[1] :]
        regular &= (fits | _broadcasts(x, has_out and x is arrays[-1])).all(1)
    if has_out:  # one axis must step over all of the other
        spans = np.abs(arrays[-1].strides) * result
        regular &= (np.abs(arrays[-1].strides[:, ::-1]) >= spans).any(1) & (arrays[-1].strides != 0).all(1)
    return regular, result


@memoised
def _template(
    templates: Templates, outlines: tuple[tuple[ArrayInfo, int], ...], depth: int
) -> tuple[Posed, Bodies] | None:
    """None if what was posed holds only for these numbers. A call that fails is posed again, with its real ones."""
    stand_ins = itertools.starmap(_stand_in, outlines)
    arguments = Arguments(templates.example.map_arrays(lambda found: next(stand_ins)).values | {"form": templates.form})
    try:
        posed, wanted = arguments.posed(templates.target)
    except Exception:  # the user's functions may raise anything, at sizes that are not real
        return None
    if posed.uses_sizes or (bodies := bodies_of(posed.job, templates.target, wanted, 1 << depth)) is None:
        return None
    known = {x for info, _ in outlines for x in (*info.shape, *info.strides)} | {0, 1}
    leaves = itertools.chain.from_iterable(bodies.form(at)[1].values() for at in range(len(bodies.schedules)))
    plain = all(x.shape == bodies.problem.shape for x in posed.written)
    return (posed, bodies) if plain and all(isinstance(x, Slot) or x in known for x in leaves) else None
