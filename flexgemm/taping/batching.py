"""`vmap`: a frozen call on a whole batch, as one contraction with one more axis."""

from collections.abc import Sequence
from typing import Any

from ..planning.contraction import Contraction
from ..planning.forms import Form
from ..planning.subscripts import Subscripts
from .calls import Call, Hole
from .frozen import Frozen
from .program import Library
from .recording import Recording
from .tape import downstream


def batched(frozen: Frozen, leaves: Sequence[Any], mapped: Sequence[bool], size: int, library: Library) -> Call | None:
    """The `mapped` leaves have the batch as a first axis. None for layouts and ragged groups, which cannot."""
    recordings, (a, b, _, fields) = frozen.recordings, frozen.call
    if type(frozen.spec.form) not in (Form, Contraction) or type(a) is not Hole or type(b) is not Hole:
        return None
    if not all(_takes_a_batch(x, is_transform=name != "epilogue") for name, x in recordings.items()):
        return None
    shapes = (outline.shape for outline in frozen.outlines)
    leaves = [x if moves or shape is None else x[None] for x, moves, shape in zip(leaves, mapped, shapes, strict=True)]
    of_b = Call(None, b, (), {"transform_b": fields.get("transform_b")}).holes
    moving = {hole for hole, moves in enumerate(mapped) if moves}
    for hole, is_whole in ((a, moving - of_b.keys()), (b, moving & of_b.keys())):  # so that acc has the batch
        if is_whole:
            leaves[hole.number] = library.broadcast(leaves[hole.number], (size, *leaves[hole.number].shape[1:]))
    label = chr(max(map(ord, "z" + "".join(frozen.terms))) + 1)
    left, right, result = (label + term for term in frozen.terms)
    return frozen.call.having(form=Contraction(Subscripts((left, right), result))).filled(leaves)


def _takes_a_batch(recording: Recording, *, is_transform: bool) -> bool:
    recorder = recording.recorder
    if recording.block or any(type(x) is not Hole for x in recording.items):
        return False
    if any(recorder.symbols[at].size > recorder.symbols[0].size for at in downstream(recorder.steps, [0])):
        return False
    if is_transform and recorder[recording.results[0]].ndim != recorder[0].ndim:
        return False
    return not any(op == "gathered" or (op == "reduced" and static[1] is None) for op, _, static in recorder.steps)
