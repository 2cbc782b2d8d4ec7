"""Freezing a call: tracing it once, with no arrays, for its tapes, its results' types and shapes, and its gradient."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from ..backends.emulator import EMULATOR
from ..calling.arguments import Arguments
from ..calling.fingerprint import Volatile, fingerprint
from ..calling.keys import scalar_type
from ..interop import ArrayInfo
from ..interop.mirror import Mirror
from ..lang.dtypes import DType
from ..lang.tensor import row_major
from ..memo import Bounded
from ..planning.spec import Spec
from .calls import Call
from .recording import Recording

FUNCTIONS = ("transform_a", "transform_b", "epilogue")


class Outline(NamedTuple):
    """All that freezing needs of an array. A scalar has no shape."""

    dtype: DType
    shape: tuple[int, ...] | None
    is_transposed: bool = False  # its gradient is best made so too

    @classmethod
    def of_scalar(cls, x: Any) -> "Outline | None":
        dtype = scalar_type(x[()] if isinstance(x, np.ndarray) else x)
        return None if dtype is None else cls(dtype, None)

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())

    def stand_in(self) -> Any:
        if self.shape is None:
            return self.dtype.type(1)
        return Mirror.at(0, ArrayInfo(self.dtype, self.shape, row_major(self.shape)), EMULATOR)


@attrs.frozen(eq=False)
class Frozen:
    call: Call  # with holes, and with tapes for its functions
    outlines: tuple[Outline, ...]  # by hole
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # of a and b
    spec: Spec
    recordings: dict[str, Recording]
    results: tuple[Outline, ...]  # the arrays that it returns
    assembled: Callable[[Sequence[Any]], Any]

    @property
    def identity(self) -> object:
        """Equal for calls that do the same."""
        try:
            return _key(self.call), self.outlines
        except Volatile:
            return self

    @property
    def terms(self) -> list[str]:
        """As einsum's subscripts: those of a, b and acc."""
        return self.spec.form.terms(*self.shapes)

    @classmethod
    def of(
        cls, call: Call, outlines: Sequence[Outline], then: Callable[[str, Recording], None] = lambda name, x: None
    ) -> "Frozen":
        """`then` gets each recording, by its field's name, while the product is still being traced."""
        leaves = [x.stand_in() for x in outlines]
        Arguments.of(*call.filled(leaves), None).checked()
        spec, recordings, spied = Spec(**call.fields), {}, call
        for name in (name for name in FUNCTIONS if getattr(spec, name) is not None):
            operands, done = call.operands if name == "epilogue" else (), functools.partial(then, name)
            recordings[name] = recording = Recording.of(getattr(spec, name), operands, done)
            if name == "epilogue":
                spied = spied._replace(operands=tuple(recording.items)).having(epilogue=recording.record)
            else:
                spied = spied.having(**{name: recording.as_transform(recording.record)})
        arguments = Arguments.of(*spied.filled(leaves), None)
        posed, _ = arguments.posed(EMULATOR.target)
        tapes = {name: x.tape if name == "epilogue" else x.as_transform(x.tape) for name, x in recordings.items()}
        a, b = (tuple(map(int, np.shape(arguments.values[name]))) for name in "ab")
        results = tuple(Outline(x.dtype, tuple(map(int, x.shape))) for x in posed.written)
        return cls(spied.having(**tapes), tuple(outlines), (a, b), spec, recordings, results, posed.assembled)


_kept = Bounded[Any](1024)


def _key(call: Call) -> object:
    return fingerprint((*call[:3], *itertools.chain(*call.fields.items())))


def remembered(make: Callable[..., Any], call: Call, *others: Any) -> Any:
    """`make(call, *others)`, for as long as the user's functions stay as they are."""
    try:
        key = make, _key(call), others
    except Volatile:
        return make(call, *others)
    if (found := _kept.get(key)) is None:
        found = _kept[key] = make(call, *others)
    return found
