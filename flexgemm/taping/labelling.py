"""The axes of a whole frozen call."""

from typing import Any

import attrs

from ..lang.dtypes import FP8
from ..planning.ragged import RaggedDepth, RaggedRows
from .axes import Axes, Label, Labels
from .calls import Hole
from .derivatives import is_inexact, is_linear
from .frozen import FUNCTIONS, Frozen


@attrs.frozen(eq=False)
class Labelling:
    axes: Axes
    holes: dict[int, Labels]  # of the arrays
    results: list[Labels]
    summed: set[Label]  # the results for parts of one of these axes add up to those for the whole

    @classmethod
    def of(cls, frozen: Frozen) -> "Labelling":
        axes, terms, spec, holes = Axes(), frozen.terms, frozen.spec, dict[int, Labels]()

        def labelled(x: Any, shape: tuple[int, ...], term: Any = None) -> Labels:
            labels = tuple(None if n == 1 else term[at] if term else object() for at, n in enumerate(shape))
            if type(x) is Hole:
                holes[x.number] = labels
            else:  # a layout
                axes.fix(labels)
            return labels

        firsts = list(map(labelled, frozen.call[:2], frozen.shapes, terms))
        contracted = {*firsts[0], *firsts[1]} - {None}
        firsts.append(tuple(x if x in contracted else None for x in terms[2]))
        if isinstance(spec.form, RaggedRows | RaggedDepth):
            groups = labelled(spec.form.sizes, frozen.outlines[spec.form.sizes.number].shape or (), "g")
            firsts[2] = (*groups, *firsts[2][1:]) if isinstance(spec.form, RaggedDepth) else firsts[2]
            axes.mix("gt")
        results = [firsts[2]]
        for first, name in zip(firsts, FUNCTIONS, strict=True):
            if (recording := frozen.recordings.get(name)) is None:
                continue
            recorder, count = recording.recorder, recording.firsts
            if recording.block:
                axis = frozen.call.fields[name].axis % len(first)
                axes.fix([first[axis]])
                first = (*first[:axis], *axes.new([recorder.symbols[0].extents[axis]]), *first[axis + 1 :])
            items = (labelled(x, y.extents) for x, y in zip(recording.items, recorder.symbols[count:], strict=False))
            labels = axes.follow(recorder, recording.count, [*[first] * count, *items], "t")
            results = [labels[at] for at in recording.results] if name == "epilogue" else results
            if name != "epilogue":
                axes.broadcast([first, *(labels[at] for at in recording.results)])
        results += [firsts[2]] * len(spec.operator.extras)
        if len(results) != len(frozen.results):  # a dual number is two arrays
            axes.fix(label for labels in holes.values() for label in labels)
            results = [axes.new(x.shape or ()) for x in frozen.results]
        for number, outline in enumerate(frozen.outlines):
            holes.setdefault(number, axes.new(outline.shape or ()))

        epilogue = frozen.recordings.get("epilogue")
        adds = spec.operator.is_product and all(is_inexact(x.dtype) and x.dtype not in FP8 for x in frozen.results)
        adds = adds and (epilogue is None or is_linear(epilogue.recorder, epilogue.results))
        summed = {axes[x] for x in contracted - {*terms[2]}} if adds else set()
        kept = {axes[x] for x in firsts[2]}
        return cls(axes, holes, results, summed - kept)

    def source(self, label: Label) -> tuple[int, int] | None:
        """A hole and an axis that have this label's size, unless the tapes hold for no other."""
        places = ((hole, at, x) for hole, labels in self.holes.items() for at, x in enumerate(labels))
        same = ((hole, at) for hole, at, x in places if self.axes[x] == self.axes[label])
        return None if self.axes.is_fixed(label) else next(same, None)

    def can_shard(self, label: Label) -> bool:
        """Whether a call on each part of this axis gives that part of each result, or else a term of its sum."""
        axes = self.axes
        if any([axes[x] for x in labels].count(label) > 1 for labels in (*self.holes.values(), *self.results)):
            return False
        is_kept = all(label in map(axes.__getitem__, labels) for labels in self.results)
        return axes.is_independent(label) and (is_kept or label in self.summed)
