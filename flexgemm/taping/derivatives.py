"""Reverse-mode differentiation of what a recorder holds. The derivative's steps are added to the same recorder.

A step's gradient is kept as a sum of products: of a carrier, which comes from the results' gradients, and a slope,
which does not. So a chain of elementwise functions leaves one slope, and the forward pass can store just that.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..lang.dtypes import FLOATS, HALVES, NARROW_FLOATS, PARTS, f32, f64
from ..lang.pairs.dual import SLOPES
from ..lang.traced import call
from .recorder import Recorded, Recorder
from .tape import WHOLE, Key, Part, Step, downstream, upstream

Terms = dict[int, Any]  # for each carrier, its slope: an int or a recorded value

_SLOPES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    **SLOPES,
    **dict.fromkeys(("astype", "converted", "conjugate", "stretched"), SLOPES["positive"]),
    "times": SLOPES["multiply"],
    "like": (None, lambda like, x, y: 1),
    "where": (None, lambda c, x, y, z: c.converted(z.dtype), lambda c, x, y, z: 1 - c.converted(z.dtype)),
    "scalb": (lambda x, power, y: call("scalb", np.ones_like(x), power), None),
}


class NoGradient(ValueError):
    pass


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype in FLOATS or dtype in PARTS


def active(recorder: Recorder, sources: Iterable[int]) -> set[int]:
    """The steps that vary smoothly with `sources`."""
    found = set(sources)
    for number, step in enumerate(recorder.steps):
        if is_inexact(recorder.symbols[number].dtype) and not found.isdisjoint(step.values):
            found.add(number)
    return found


def gradients(recorder: Recorder, seeds: Sequence[tuple[int, Recorded]], sources: Sequence[int]) -> dict[int, Recorded]:
    """For each of `sources` that they depend on, its gradient. `seeds` has results, and their gradients."""
    varying, found = active(recorder, sources), collections.defaultdict[int, Terms](dict)
    for number, seed in seeds:
        _add(found[number], {_wide(seed).number: 1})
    for number in reversed(upstream(recorder.steps, [number for number, _ in seeds], sources)):
        if number in varying and number not in sources and found[number]:
            for arg, terms in _passed_back(recorder[number], found[number], varying):
                _add(found[arg], terms)
    return {number: _whole(recorder, found[number]) for number in sources if found[number]}


def _add(total: Terms, terms: Terms) -> None:
    for carrier, slope in terms.items():
        total[carrier] = total[carrier] + slope if carrier in total else slope


def _times(slope: Any, other: Any) -> Any:
    """A slope of zero ends even an infinite one: `np.where(x > 0, np.log(x), 0)` has no NaN in its gradient."""
    if isinstance(slope, int) or isinstance(other, int):
        whole, rest = (slope, other) if isinstance(slope, int) else (other, slope)
        return rest if whole == 1 else whole * rest
    is_constant = other.graph.steps[other.number].op == "constant"
    return slope * other if is_constant else slope.graph.add(Step("times", (), (False,)), [slope, other])


def _whole(recorder: Recorder, terms: Terms) -> Recorded:
    return functools.reduce(operator.add, (_carried(recorder[at], slope) for at, slope in terms.items()))


def _carried(carrier: Recorded, slope: Any) -> Recorded:
    """Here too a zero ends anything: a result that is not used has a gradient of zero, whatever its slope."""
    if isinstance(slope, int):
        return carrier if slope == 1 else carrier.apply("multiply", carrier, slope)
    return carrier.graph.add(Step("times", (), (True,)), [carrier, slope])


def _wide(x: Recorded) -> Recorded:
    return x.converted(f32) if x.dtype in NARROW_FLOATS else x


def _passed_back(result: Recorded, terms: Terms, varying: set[int]) -> Iterator[tuple[int, Terms]]:
    recorder = result.graph
    step = recorder.steps[result.number]
    args = [recorder[at] for at in step.args]
    if any(x.dtype in PARTS for x in (result, *args)):
        raise NoGradient("a function of complex or dual numbers has no gradient")
    if step.op in _LINEAR:
        yield step.args[0], {_LINEAR[step.op](_whole(recorder, terms), result, args[0], *step.static).number: 1}
    for arg, rule in zip(args, _SLOPES.get(step.op, ()), strict=False):  # what has none is a step function
        if rule and arg.number in varying:
            wide = [args[0] != 0 if step.op == "where" else _wide(args[0]), *map(_wide, (*args[1:], result))]
            passed = {carrier: _times(slope, rule(*wide)) for carrier, slope in terms.items()}
            if arg.symbol.extents != result.symbol.extents:
                passed = {_total(_whole(recorder, passed), arg).number: 1}
            yield arg.number, passed


def _total(x: Recorded, like: Recorded) -> Recorded:
    """The sum along the axes that `like` was stretched along."""
    shape = like.symbol.extents
    axes = tuple(at for at in range(-x.ndim, 0) if shape[at] != x.symbol.extents[at])
    return x.graph.given(Step("total", (x.number,), (axes,)), x.dtype, shape)


def _reduced(g: Any, y: Recorded, x: Recorded, name: str, axes: tuple[int, ...], kept: bool, dtype: Any) -> Any:
    if not kept:
        g, y = (z.then("picked", tuple(None if at in axes else WHOLE for at in range(-x.ndim, 0))) for z in (g, y))
    if name in ("sum", "mean"):
        return x.filled(functools.reduce(operator.truediv, [x.then("extent", at) for at in axes if name == "mean"], g))
    if name in ("max", "min"):  # by position, since a product that is computed again may differ in its last bits
        rest, index = x, x.indices()
        for axis in axes:
            g = np.where(index[axis] == getattr(rest, f"arg{name}")(axis, keepdims=True), g, 0)
            rest = getattr(rest, name)(axis, keepdims=True)
        return x.filled(g)
    if name == "prod":
        raise NoGradient("prod has no gradient; sum the logarithms")
    x, y = _wide(x), _wide(y)
    return _carried(g, np.exp(x - y) if name == "logaddexp.reduce" else np.where(y == 0, 0, x / y))


def _picked(g: Recorded, y: Recorded, x: Recorded, key: Key) -> Recorded:
    if any(isinstance(item, Part) for item in key):
        return g.then("placed", key)
    return g.then("picked", tuple(item or Part(0, 1) for item in key))


def _gathered(*args: Any) -> Any:
    raise NoGradient("an array that is indexed by traced integers has no gradient; index it before the call")


def _part(g: Recorded, y: Recorded, x: Recorded, name: str) -> Any:
    return g if name == "real" else np.zeros_like(g)


# Each gives the gradient of a step's first argument, from that of its result, the result, and that argument.
_LINEAR: dict[str, Callable[..., Recorded]] = {
    "reduced": _reduced,
    "picked": _picked,
    "placed": lambda g, y, x, key: g.then("picked", key),
    "transposed": lambda g, y, x, order: g.then("transposed", tuple((np.argsort(order) - len(order)).tolist())),
    "per_group": lambda g, y, x: g.graph.given(Step("group_totals", (g.number,), (x.ndim,)), g.dtype, x.symbol.extents),
    "gathered": _gathered,
    "part": _part,
}


def is_linear(recorder: Recorder, results: Sequence[int]) -> bool:
    """Whether the results for a sum of first inputs are the sums of those for each."""
    steps, linear = recorder.steps, {0}
    for number in sorted((varying := downstream(steps, [0])) - linear):
        (op, args, static), dtype = steps[number], recorder.symbols[number].dtype
        moved = [at for at in args if at in varying]
        fits = {
            **dict.fromkeys(("negative", "positive", "picked", "transposed", "stretched"), True),
            **dict.fromkeys(("astype", "converted"), dtype in (f32, f64) or (dtype in HALVES and number in results)),
            **dict.fromkeys(("add", "subtract"), len(moved) == 2),
            "multiply": len(moved) == 1,
            "divide": args[-1] not in varying,
            "reduced": static[:1] in (("sum",), ("mean",)) and dtype in FLOATS,
        }
        if fits.get(op) and linear.issuperset(moved):
            linear.add(number)
    return linear.issuperset(results)
