"""The gradient of a call. Its backward pass is further calls, so it runs on any device, and has a gradient itself."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import attrs

from ..layouts import Compressed, Layout
from .backward import Backward, Wanted
from .calls import Call, Calling, Hole, holes_in
from .derivatives import NoGradient, is_inexact
from .factor import Factor
from .frozen import FUNCTIONS, Frozen, Outline
from .pullback import Library
from .recording import Recording


@attrs.frozen(eq=False)
class Gradient:
    frozen: Frozen
    wanted: frozenset[int]  # holes
    product: Call  # the call, with no epilogue
    backwards: dict[str, Backward]  # of each function
    factors: list[Factor]  # those whose gradients are needed
    kept: list[int]  # the holes that the backward pass reads

    @classmethod
    def of(cls, call: Call, outlines: Sequence[Outline], wanted: frozenset[int], saves: bool) -> "Gradient":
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
        factors = [Factor.of(frozen, side, dtype) for side in sides]
        kept = frozen.call.holes if backwards["epilogue"].saved else _read(product, backwards, factors)  # see `unsaved`
        return cls(frozen, wanted, product, backwards, factors, sorted(kept))

    @property
    def saved_count(self) -> int:
        return len(self.backwards["epilogue"].saved)

    @functools.cached_property
    def forward(self) -> Call:
        """It returns the results, and then what is saved."""
        epilogue = self.backwards["epilogue"]
        stored = (*(x.dtype for x in self.frozen.results), *epilogue.saved.values())
        return (
            self.frozen.call.having(epilogue=epilogue.saving, out_dtype=stored) if epilogue.saved else self.frozen.call
        )

    @functools.cached_property
    def unsaved(self) -> "Gradient":
        """It takes the same `kept` leaves, and nothing else."""
        if not self.saved_count:
            return self
        return attrs.evolve(Gradient.of(self.frozen.call, self.frozen.outlines, self.wanted, False), kept=self.kept)

    def backward(self, kept: Sequence[Any], saved: Sequence[Any], seeds: Sequence[Any], library: Library) -> Calling:
        """The gradients, by hole, from the `kept` leaves, what `forward` saved, and the results' gradients."""
        leaves = collections.defaultdict(lambda: None, zip(self.kept, kept, strict=True))
        product, epilogue = self.product.filled(leaves), self.backwards["epilogue"]
        values = dict(zip(epilogue.saved, saved, strict=True))
        of_acc, found = yield from epilogue.run(values, seeds, product, leaves, library)
        for factor in self.factors if of_acc else ():
            gradient, name = (yield from factor.gradient(product, of_acc[0], library)), FUNCTIONS[factor.side]
            if (transform := product.fields.get(name)) is not None:
                parts, of_parts = (_blocks(x, transform) for x in (product.factors[factor.side], gradient))
                run = self.backwards[name].run(dict(enumerate(parts)), of_parts, product, leaves, library)
                firsts, holes = yield from run
                gradient, found = _unblocked(firsts, parts, transform, library) if firsts else None, found | holes
            if gradient is not None:
                found[self.product.factors[factor.side].number] = gradient
        return found


def _same(acc: Any) -> Any:
    return acc


def _holes_of(product: Call, side: int) -> set[int]:
    return holes_in(product.factors[side], product.fields.get(FUNCTIONS[side]))


def _check(call: Call, frozen: Frozen, wanted: frozenset[int], sides: Sequence[int]) -> None:
    items = [*call.factors, *(x for recording in frozen.recordings.values() for x in recording.items)]
    operator = frozen.spec.operator
    if within := wanted - {x.number for x in items if type(x) is Hole}:
        raise NoGradient(f"{call.holes[min(within)]} is inside a layout, where it has no gradient")
    if sides and not operator.is_product:
        raise NoGradient(f"{type(operator).__name__} has no gradient")
    if sides and any(isinstance(x, Compressed) for x in call.factors):
        raise NoGradient("a product with a sparse matrix has no gradient")
    if wanted and operator.extras:
        raise NoGradient(f"{type(operator).__name__} returns more than its sums, and so has no gradient")


def _read(product: Call, backwards: dict[str, Backward], factors: Sequence[Factor]) -> set[int]:
    read = holes_in(product.fields.get("form"), *(x for each in backwards.values() for x in each.items.values()))
    if any(backward.pullback.uses_product for backward in backwards.values()):
        read |= product.holes.keys()
    for factor in factors:
        read |= _holes_of(product, 1 - factor.side)
        read |= _holes_of(product, factor.side) if FUNCTIONS[factor.side] in backwards or factor.is_spread else set()
    return read


def _blocks(x: Any, transform: Any) -> list[Any]:
    """An array for each place in a transform's block."""
    if transform.block is None:
        return [x]
    if isinstance(x, Layout):
        raise NoGradient("a transform of a layout's blocks has no gradient")
    before = [slice(None)] * (transform.axis % x.ndim)
    return [x[*before, at :: transform.block] for at in range(transform.block)]


def _unblocked(found: dict[int, Any], parts: Sequence[Any], transform: Any, library: Library) -> Any:
    if transform.block is None:
        return found[0]
    axis, shape = transform.axis % parts[0].ndim, [*parts[0].shape]
    shape[axis] *= transform.block
    each = [found[at] if at in found else library.zeros_like(part) for at, part in enumerate(parts)]
    return library.stack(each, axis + 1).reshape(shape)
