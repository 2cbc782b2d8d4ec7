"""The gradient of a call. Its backward pass is further calls, so it runs on any device, and has a gradient itself."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ..layouts import Compressed, Layout
from .backward import Backward, Wanted
from .calls import Call, Hole
from .derivatives import NoGradient, is_inexact
from .factor import Factor
from .frozen import FUNCTIONS, Frozen, Outline
from .program import Library, Program
from .recording import Recording


@attrs.frozen(eq=False)
class Gradient:
    frozen: Frozen
    wanted: frozenset[int]  # holes
    forward: Callable[[Sequence[Any]], Call]  # of the leaves. It returns the results, and then what is saved
    saved_count: int
    backward: Program  # its inputs are the leaves, what was saved, and the results' gradients
    found: list[int | None]  # for each leaf, the value that is its gradient
    kept: list[int]  # the leaves that must be kept for it

    @classmethod
    def of(
        cls, call: Call, outlines: Sequence[Outline], wanted: frozenset[int], library: Library, saves: bool
    ) -> "Gradient":
        """Unless it `saves`, nothing is stored, and all that the backward pass uses has a gradient in its turn."""
        frozen, backwards = Frozen.of(call, outlines), {}
        fields = {key: x for key, x in frozen.call.fields.items() if key not in ("epilogue", "out_dtype", "schedule")}
        dtype = Frozen.of(product := Call(call.a, call.b, (), fields), outlines).results[0].dtype
        wanted = wanted if any(is_inexact(x.dtype) for x in frozen.results) else frozenset()
        sides = [side for side in (0, 1) if wanted & _holes_of(product, side)]
        _check(call, frozen, wanted, sides)
        firsts = {"epilogue": dtype} if sides else {}
        for name, x in zip(FUNCTIONS, call.factors, strict=False):
            firsts |= {name: outlines[x.number].dtype} if type(x) is Hole and x.number in wanted else {}

        def derive(name: str, recording: Recording) -> None:
            own = Wanted(wanted, firsts.get(name), dtype, saves)
            backwards[name] = Backward.of(frozen, recording, own, is_epilogue=name == "epilogue")

        Frozen.of(frozen.call.having(epilogue=frozen.call.fields.get("epilogue") or _same), outlines, derive)
        saved, leaves = backwards["epilogue"].saved, range(len(outlines))
        stored = (*(x.dtype for x in frozen.results), *saved.values())
        forward = frozen.call.having(epilogue=backwards["epilogue"].saving, out_dtype=stored) if saved else frozen.call
        program = Program(library, len(leaves) + len(stored))
        found = _backward(program, product, backwards, [Factor.of(frozen, side, dtype) for side in sides], len(leaves))
        kept = [at for at in leaves if saved or at in program.reads]  # `unsaved` may need any
        numbers = [found[at].number if at in found else None for at in leaves]
        return cls(frozen, wanted, forward.filler(), len(saved), program, numbers, kept)

    @functools.cached_property
    def unsaved(self) -> "Gradient":
        """It takes the same `kept` leaves, and nothing else."""
        if not self.saved_count:
            return self
        other = Gradient.of(self.frozen.call, self.frozen.outlines, self.wanted, self.backward.library, saves=False)
        return attrs.evolve(other, kept=self.kept)


def _backward(
    program: Program, product: Call, backwards: dict[str, Backward], factors: Sequence[Factor], leaves: int
) -> dict[int, Hole]:
    """Through the epilogue, the product, and the transforms. It gives the holes' gradients."""
    epilogue, given = backwards["epilogue"], list(map(Hole, range(leaves, program.count)))
    saved, seeds = dict(zip(epilogue.saved, given, strict=False)), given[len(epilogue.saved) :]
    of_acc, found = epilogue.add_to(program, saved, seeds, product)
    for factor in factors if of_acc else ():
        x, name = product.factors[factor.side], FUNCTIONS[factor.side]
        gradient = factor.add_to(program, product, of_acc[0])
        if (transform := product.fields.get(name)) is not None:
            axis = transform.axis % len(factor.key) if transform.block else 0
            parts, of_parts = (_blocks(program, y, transform.block, axis) for y in (x, gradient))
            firsts, holes = backwards[name].add_to(program, dict(enumerate(parts)), of_parts, product)
            found |= holes
            if not firsts:
                continue
            each = [firsts.get(at) or program.step(program.library.zeros_like, y) for at, y in enumerate(parts)]
            gradient = program.step(program.library.interleaved, *each, static=(axis,)) if transform.block else each[0]
        found[x.number] = gradient
    return found


def _same(acc: Any) -> Any:
    return acc


def _holes_of(product: Call, side: int) -> set[int]:
    return {*Call(product.factors[side], None, (), {"transform": product.fields.get(FUNCTIONS[side])}).holes}


def _check(call: Call, frozen: Frozen, wanted: frozenset[int], sides: Sequence[int]) -> None:
    items = [*call.factors, *(x for recording in frozen.recordings.values() for x in recording.items)]
    operator = frozen.spec.operator
    if within := wanted - {x.number for x in items if type(x) is Hole}:
        raise NoGradient(f"{call.holes[min(within)]} is inside a layout, where it has no gradient")
    if sides and not operator.is_product:
        raise NoGradient(f"{type(operator).__name__} has no gradient")
    if sides and any(isinstance(x, Compressed) for x in call.factors):
        raise NoGradient("a product with a sparse matrix has no gradient")
    for side in (side for side in sides if hasattr(call.factors[side], "stored")):
        raise NoGradient(f"the transform of a {type(call.factors[side]).__name__}'s elements has no gradient")
    if wanted and operator.extras:
        raise NoGradient(f"{type(operator).__name__} returns more than its sums, and so has no gradient")


def _blocks(program: Program, x: Any, block: int | None, axis: int) -> list[Any]:
    """An array for each place in a transform's block."""
    if block is None:
        return [x]
    if isinstance(x, Layout):
        raise NoGradient("a transform of a layout's blocks has no gradient")
    return [program.picked(x, *[slice(None)] * axis, slice(at, None, block)) for at in range(block)]
