"""The gradient of one factor of a product, from that of the product: a product with the other factor."""

import functools
from typing import Any

import attrs
import numpy as np

from ..calling.fingerprint import Immutable
from ..lang import dtypes
from ..lang.dtypes import FLOATS, DType
from ..layouts import Layout, Transposed
from ..planning.contraction import Contraction
from ..planning.ragged import RaggedDepth, RaggedRows
from ..planning.subscripts import Subscripts
from ..transforms.base import transformed_type
from .calls import Call, Hole
from .derivatives import NoGradient
from .frozen import FUNCTIONS, Frozen
from .program import Program
from .tape import Tape

_CARRIED = ("operator", "precision", "workspace")  # the fields that backward products keep


@attrs.frozen(eq=False)
class Factor:
    """`a` or `b` as it is multiplied, after any transform."""

    frozen: Frozen
    side: int
    product_type: DType
    dtype: DType  # of its gradient
    is_transposed: bool  # and so is its gradient's memory
    made: str  # its labels that the backward product has
    key: tuple[slice | None, ...]  # which gives that product the others
    is_spread: bool  # some label is repeated or was summed alone, so that the gradient must be spread along it

    @classmethod
    def of(cls, frozen: Frozen, side: int, product_type: DType) -> "Factor":
        (*terms, result), shapes, outline = frozen.terms, frozen.shapes, _own_outline(frozen, side)
        term, (own, other) = terms[side], (dict(zip(terms[at], shapes[at], strict=True)) for at in (side, 1 - side))
        made = "".join(x for x, n in own.items() if other.get(x) == n or (x in result and other.get(x, 1) == 1))
        key = tuple(slice(None) if x in made and x not in term[:at] else None for at, x in enumerate(term))
        is_spread = any(item is None and n != 1 for item, n in zip(key, shapes[side], strict=True))
        is_final = FUNCTIONS[side] not in frozen.recordings
        dtype, is_transposed = (outline.dtype, outline.is_transposed) if is_final else (product_type, False)
        return cls(frozen, side, product_type, dtype, is_transposed, made, key, is_spread)

    def add_to(self, program: Program, product: Call, of_acc: Hole) -> Hole:
        side, form, name, library = self.side, self.frozen.spec.form, FUNCTIONS[1 - self.side], program.library
        fields = {key: product.fields[key] for key in _CARRIED if key in product.fields} | {"out_dtype": self.dtype}
        other, transform = product.factors[1 - side], product.fields.get(name)
        if dtypes.is_complex(self.product_type):
            of_acc = program.step(library.conjugate, of_acc) if library.conjugates else of_acc
            fields["epilogue"] = np.real if self.dtype in FLOATS else np.conjugate if library.conjugates else None
        if isinstance(form, RaggedRows | RaggedDepth):
            other = other if transform is None else program.call(self._other_transformed(product))
            return self._ragged(program, product.fields["form"], other, of_acc, fields)
        are_matrices = len(self.frozen.shapes[0]) == len(self.frozen.shapes[1]) == 2 and not isinstance(other, Layout)
        if are_matrices and type(form) is not Contraction and transform is None:  # it can be one of a group
            return self._product(program, other, of_acc, fields)
        found = self._contraction(program, other, of_acc, fields | {name: transform})
        spread = Call.without_product(_Spread(self.frozen.terms[side]), (found, product.factors[side]), self.dtype)
        return program.call(spread) if self.is_spread else found

    def _product(self, program: Program, other: Any, of_acc: Hole, fields: dict[str, Any]) -> Hole:
        """`other.T @ of_acc` for b, and `of_acc @ other.T` for a."""
        pair = (_flipped(program, of_acc), other) if self.is_transposed else (_flipped(program, other), of_acc)
        left, right = pair if self.side else pair[::-1]
        found = program.call(Call(left, right, (), fields))
        return program.step(program.library.flipped, found) if self.is_transposed else found

    def _contraction(self, program: Program, other: Any, of_acc: Hole, fields: dict[str, Any]) -> Hole:
        terms, made, flips = self.frozen.terms, self.made, self.is_transposed and len(self.made) > 1
        (left, first), (right, second) = [(of_acc, terms[2]), (other, terms[1 - self.side])][:: -1 if self.side else 1]
        form = Contraction(Subscripts((first, second), made[:-2] + made[:-3:-1] if flips else made))
        found = program.call(Call(left, right, (), fields | {"form": form}))
        found = _flipped(program, found) if flips else found
        return program.picked(found, *self.key) if None in self.key else found

    def _ragged(self, program: Program, form: Any, other: Any, of_acc: Hole, fields: dict[str, Any]) -> Hole:
        by_rows, by_depth = (fields | {"form": kind(form.sizes)} for kind in (RaggedRows, RaggedDepth))
        if isinstance(form, RaggedRows) and self.side:
            return self._product(program, other, of_acc, by_depth)
        if isinstance(form, RaggedRows):
            return program.call(Call(of_acc, _flipped(program, other), (), by_rows))
        if self.side:
            return program.call(Call(_flipped(program, other), of_acc, (), by_rows))
        return program.step(program.library.flipped, program.call(Call(other, _flipped(program, of_acc), (), by_rows)))

    def _other_transformed(self, product: Call) -> Call:
        """A ragged product cannot take a transform through a transpose, so it is written out."""
        side = 1 - self.side
        recording, transform = self.frozen.recordings[FUNCTIONS[side]], product.fields[FUNCTIONS[side]]
        if recording.block:
            raise NoGradient("in ragged_matmul, a transform of blocks leaves the other operand with no gradient")
        dtype = transformed_type(_own_outline(self.frozen, side).dtype, recording.recorder[recording.results[0]].dtype)
        function = _Applied(transform.tape, recording.recorder[0].dtype)
        call = Call.without_product(function, (product.factors[side], *transform.arrays), dtype)
        return product.with_epilogue_of(call) if any(x.op == "per_group" for x in transform.tape.steps) else call


def _own_outline(frozen: Frozen, side: int) -> Any:
    """A layout is taken to have the first result's type."""
    x = frozen.call.factors[side]
    return frozen.outlines[x.number] if type(x) is Hole else frozen.results[0]


def _flipped(program: Program, x: Any) -> Any:
    return Transposed(x) if isinstance(x, Layout) else program.step(program.library.flipped, x)


@attrs.frozen
class _Applied(Immutable):
    """A transform, as an epilogue."""

    tape: Tape
    wide: DType

    def __call__(self, acc: Any, x: Any, *arrays: Any) -> Any:
        return x.filled(self.tape(x.converted(self.wide), *arrays))


@attrs.frozen
class _Spread(Immutable):
    """Stretches a gradient to its operand's shape. Only the diagonal of a repeated label was used."""

    term: str

    def __call__(self, acc: Any, gradient: Any, like: Any) -> Any:
        index = like.indices()
        on = (index[at] == index[self.term.index(label)] for at, label in enumerate(self.term))
        return np.where(functools.reduce(np.logical_and, on), gradient, 0)
