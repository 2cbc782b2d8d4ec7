"""The backward pass of one of the user's functions: an epilogue or a transform."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from ..lang import dtypes
from ..lang.dtypes import FLOATS, DType, bf16, f64, i64
from ..planning.ragged import RaggedRows
from .calls import Call, Hole
from .derivatives import NoGradient, gradients, is_inexact
from .frozen import Frozen
from .program import Program
from .pullback import Pullback, narrowed, worth_saving
from .recorder import Recorded
from .recording import Recording
from .tape import Step, Tape, downstream

_GROUP_SIZES = Step("group_sizes")


class Wanted(NamedTuple):
    holes: frozenset[int]
    first: DType | None  # the type of the gradient of the function's first argument, if that is wanted
    product: DType
    saves: bool


@attrs.frozen(eq=False)
class Backward:
    pullback: Pullback
    items: dict[int, Any]  # by step: the function's holes and layouts
    holes: dict[int, int]  # by step: the holes whose gradients it gives
    seeds: dict[int, int]  # by step: the results whose gradients it takes
    saved: dict[int, DType]  # by step
    saving: Tape  # the function, returning those too

    @classmethod
    def of(cls, frozen: Frozen, recording: Recording, wanted: Wanted, *, is_epilogue: bool) -> "Backward":
        recorder, firsts = recording.recorder, range(recording.firsts)
        if wanted.holes and dtypes.is_dual(recorder[0].dtype):
            raise NoGradient("a function of complex or dual numbers has no gradient")
        items = dict(enumerate(recording.items, len(firsts)))
        holes = {step: x.number for step, x in items.items() if type(x) is Hole and x.number in wanted.holes}
        targets = {step: frozen.outlines[hole].dtype for step, hole in holes.items()}
        targets |= {} if wanted.first is None else dict.fromkeys(firsts, wanted.first)

        seeds, seeded = {}, []
        for at, result in enumerate(map(recorder.__getitem__, recording.results)):
            stored = frozen.results[at].dtype if is_epilogue else wanted.product
            if is_inexact(result.dtype) and is_inexact(stored):
                result = result if is_epilogue else recorder[0].filled(result)
                seed = recorder.given(Step("seed", (), (at,)), stored, result.symbol.extents)
                seeds[seed.number] = at
                is_masked = is_epilogue and _needs_mask(frozen, recording, result, holes)
                seeded.append((result.number, _masked(frozen, seed) if is_masked else seed))
        found = gradients(recorder, seeded, list(targets))
        results = {step: narrowed(x, targets[step]).number for step, x in found.items()}

        saved = worth_saving(recorder, [*results.values()], [*seeds]) if is_epilogue and wanted.saves else []
        items |= {at: frozen.call.fields["form"].sizes for at, x in enumerate(recorder.steps) if x == _GROUP_SIZES}
        given = [*items, *seeds, *saved, *(() if is_epilogue else firsts)]
        pullback = Pullback.of(recorder, results, given, 0 if is_epilogue and 0 not in saved else None)
        is_narrow = {wanted.product, *(x.dtype for x in frozen.results if x.dtype in FLOATS)} == {bf16}
        return cls(
            pullback,
            items,
            holes,
            seeds,
            {step: bf16 if is_narrow and _is_slope(recorder[step]) else recorder[step].dtype for step in saved},
            recorder.tape([*recording.results, *saved], {0: 0}),  # with an out_dtype, booleans would come as counts
        )

    def add_to(
        self, program: Program, values: dict[int, Any], seeds: Sequence[Hole], product: Call
    ) -> tuple[dict[int, Hole], dict[int, Hole]]:
        """The gradients of its first inputs and of its holes. `values` are those inputs, or what was saved."""
        values |= self.items | {step: seeds[at] for step, at in self.seeds.items()}
        found = self.pullback.add_to(program, values, product)
        holes = {hole: found.pop(step) for step, hole in self.holes.items() if step in found}
        return found, holes


def _is_slope(x: Recorded) -> bool:
    """These are stored as bfloat16 if the results are. float16 has too small a range for them."""
    return x.dtype in FLOATS and x.graph.steps[x.number].op != "reduced"


def _needs_mask(frozen: Frozen, recording: Recording, result: Recorded, holes: dict[int, int]) -> bool:
    """Rows past a ragged product's last group are zeros. The backward products skip them, but a plain sum would not."""
    recorder = recording.recorder
    plain = {x for step in recorder.steps if step.op != "per_group" for x in step.args} | {*recording.results}
    is_by_row = result.ndim > 1 or result.number in downstream(recorder.steps, [0])
    has_rows = is_by_row and result.symbol.extents[:1] == recorder.symbols[0].extents[:1]
    return isinstance(frozen.spec.form, RaggedRows) and has_rows and not plain.isdisjoint(holes)


def _masked(frozen: Frozen, seed: Recorded) -> Any:
    outline = frozen.outlines[frozen.call.fields["form"].sizes.number]
    sizes = seed.graph.given(_GROUP_SIZES, outline.dtype, outline.shape or ())
    return np.where(seed.indices()[0] < sizes.converted(f64).clip(0, 2**31).converted(i64).sum(), seed, 0)
