"""The backward pass of one function, cut into stages: calls, and the sums and views that a framework takes between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from ..lang.dtypes import DType
from ..planning.ragged import RaggedDepth
from .calls import Call, Hole
from .program import Program
from .recorder import Recorded, Recorder
from .tape import Part, Step, Tape, downstream, numpy_key, upstream

_SUMS = ("total", "group_totals")


class Kernels(NamedTuple):
    tape: Tape
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dtypes: tuple[DType, ...]
    in_product: bool  # it is an epilogue of the forward product


class Between(NamedTuple):
    step: Step
    output: int
    dtype: DType


@attrs.frozen(eq=False)
class Pullback:
    stages: tuple[Kernels | Between, ...]
    results: dict[int, int]  # for each input that has a gradient, the step that it is

    @classmethod
    def of(cls, recorder: Recorder, results: dict[int, int], given: Sequence[int], acc: int | None) -> "Pullback":
        """`given` are the steps whose values will be at hand. The product, `acc`, can be computed again."""
        steps, known, stages = recorder.steps, set(given), list[Kernels | Between]()
        late = downstream(steps, [at for at, step in enumerate(steps) if step.op == "seed"])
        stored = {steps[at].args[0]: at for at in results.values() if steps[at].op == "converted"}

        def operand(number: int) -> int:
            """A sum reads a gradient that is stored anyway, or whatever was only widened."""
            (arg,) = steps[number].args
            return stored.get(arg, steps[arg].args[0] if steps[arg].op == "converted" else arg)

        def is_barrier(number: int) -> bool:
            """Whether its argument must be in memory. The product's elements cannot move to other places."""
            op, args, _ = steps[number]
            moves = op in ("placed", "picked", "transposed") and number in late
            return op in _SUMS or (moves and acc in upstream(steps, args, known, by_value=True))

        def barriers(roots: Sequence[int]) -> list[int]:
            return [at for at in upstream(steps, roots, known) if at not in known and is_barrier(at)]

        def between(number: int) -> bool:
            """Take it outside any kernel, if it is a cast or a view of what is known."""
            if number not in known and _is_view(steps[number]) and between(steps[number].args[0]):
                stages.append(Between(steps[number], number, recorder.symbols[number].dtype))
                known.add(number)
            return number in known

        while missing := [at for at in results.values() if not between(at)]:
            waiting = {at: operand(at) if steps[at].op in _SUMS else steps[at].args[0] for at in barriers(missing)}
            ready = [
                at for at in dict.fromkeys([*missing, *waiting.values()]) if not between(at) and not barriers([at])
            ]
            passes: dict[bool, list[int]] = {}
            for number in ready:
                behind = set(upstream(steps, [number], known)) - known
                passes.setdefault(acc in behind or any(steps[at].op == "per_group" for at in behind), []).append(number)
            stages += [_kernels(recorder, outputs, known, acc, in_product) for in_product, outputs in passes.items()]
            known.update(ready)
            for number, arg in waiting.items():
                if steps[number].op in _SUMS and arg in known:
                    stages.append(Between(steps[number]._replace(args=(arg,)), number, recorder.symbols[number].dtype))
                    known.add(number)
        return cls(tuple(stages), results)

    def add_to(self, program: Program, values: dict[int, Any], product: Call) -> dict[int, Hole]:
        """Each input's gradient, from the `values` of the steps that were to be given."""
        for stage in self.stages:
            if isinstance(stage, Between):
                values[stage.output] = _between(program, stage, values[stage.step.args[0]], product)
                continue
            call = Call.without_product(stage.tape, [values[at] for at in stage.inputs], stage.dtypes)
            call = product.with_epilogue_of(call) if stage.in_product else call
            values.update(zip(stage.outputs, program.calls(call, len(stage.outputs)), strict=True))
        return {number: values[step] for number, step in self.results.items()}


def _is_view(step: Step) -> bool:
    if step.op != "picked":
        return step.op == "converted"
    return all(getattr(item.picked, "step", 1) > 0 for item in step.static[0] if isinstance(item, Part))


def _kernels(recorder: Recorder, outputs: list[int], known: set[int], acc: int | None, in_product: bool) -> Kernels:
    inputs = tuple(at for at in upstream(recorder.steps, outputs, known) if at in known)
    places = ({} if acc is None else {acc: 0}) | {number: at for at, number in enumerate(inputs, 1)}
    dtypes = tuple(recorder.symbols[at].dtype for at in outputs)
    return Kernels(recorder.tape(outputs, places), inputs, tuple(outputs), dtypes, in_product)


def _between(program: Program, stage: Between, x: Hole, product: Call) -> Hole:
    (op, _, (detail,)), library = stage.step, program.library
    if op == "group_totals":
        fields = {"form": RaggedDepth(product.fields["form"].sizes), "transform_a": np.ones_like}
        ones = program.step(library.flipped, program.picked(x, slice(None), slice(1)))
        totals = program.call(Call(ones, x, (), fields | {"out_dtype": stage.dtype}))
        return program.picked(totals, slice(None), *[0] * (3 - detail))
    if op == "total":
        return program.step(library.total, x, static=(detail, stage.dtype))
    if op == "converted":
        return program.step(library.converted, x, static=(stage.dtype,))
    return program.picked(x, *numpy_key(detail))


def narrowed(x: Recorded, dtype: DType) -> Recorded:
    """As `dtype`. If it was only widened from that, it is what it was."""
    op, args, _ = x.graph.steps[x.number]
    if op == "converted" and x.graph.symbols[args[0]].dtype == dtype:
        return x.graph[args[0]]
    return x if x.dtype == dtype else x.converted(dtype)


def worth_saving(recorder: Recorder, results: Sequence[int], seeds: Sequence[int]) -> list[int]:
    """The steps of an epilogue's backward pass that the forward pass should store.

    These are the slopes, if they take no more than twice the product's room. An epilogue that reduces the product is
    there to keep it out of memory, so of that only the reductions are stored, and the product is computed again.
    """
    steps, live = recorder.steps, upstream(recorder.steps, results, by_value=True)
    late = downstream(steps, seeds)
    early = downstream(steps, [0]) - late
    if reductions := [at for at in sorted(early) if steps[at].op == "reduced"]:
        return [at for at in upstream(steps, results, reductions, by_value=True) if at in reductions]
    slopes = sorted({arg for at in live if at in late for arg in steps[at].values} & early)
    return slopes if sum(recorder.symbols[at].size for at in slopes) <= 2 * recorder.symbols[0].size else []
