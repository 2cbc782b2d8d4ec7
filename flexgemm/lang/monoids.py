"""Reductions, as states that fold in any grouping: within a thread, across lanes, and across partial results."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from .dtypes import FLOATS, DType, boolean, f32, i32
from .isa.approximate import negligible_exponential
from .isa.threads import lane_index, shuffle
from .value import Value, stack

State = Sequence[Any]
Reduce = Callable[[np.ufunc, Any], Value]  # combines some of a value's elements, and keeps their axes


def _extreme(ufunc: np.ufunc, dtype: DType) -> Any:
    """What loses to everything else under `np.maximum` or `np.minimum`."""
    low, high = (-np.inf, np.inf) if dtype in FLOATS else (0, 1) if dtype == boolean else _limits(dtype)
    return low if ufunc is np.maximum else high


def _limits(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


@attrs.frozen
class Monoid:
    """A plain reduction by one ufunc, such as `np.add` or `np.maximum`."""

    ufunc: np.ufunc

    def lift(self, x: Any, position: Any) -> State:
        """The state of one element, given its position among those that are reduced with it."""
        return (x,)

    def identity(self, dtypes: Sequence[DType]) -> State:
        return (_extreme(self.ufunc, dtypes[0]) if self.ufunc.identity is None else self.ufunc.identity,)

    def fold(self, state: State, reduce: Reduce) -> State:
        return (reduce(self.ufunc, state[0]),)

    def finish(self, state: State) -> Any:
        return state[0]

    def neutral(self, dtype: DType) -> np.ndarray:
        """The element that changes no result, whatever its position."""
        return np.asarray(self.identity([dtype, i32])[0], dtype)

    def merge(self, first: State, second: State) -> State:
        return [x[0] for x in self.fold([stack(pair) for pair in zip(first, second, strict=True)], along(0))]


@attrs.frozen
class ArgExtreme(Monoid):
    """The first position of the largest or the smallest element. As in NumPy, a NaN beats both."""

    def lift(self, x: Any, position: Any) -> State:
        return x, position

    def identity(self, dtypes: Sequence[DType]) -> State:
        return _extreme(self.ufunc, dtypes[0]), _limits(dtypes[1])[1]

    def fold(self, state: State, reduce: Reduce) -> State:
        x, position = state
        best = reduce(self.ufunc, x)
        wins = (x == best) | (x != x) if x.dtype in FLOATS else x == best
        return best, reduce(np.minimum, position.apply("where", wins, position, _limits(position.dtype)[1]))

    def finish(self, state: State) -> Any:
        return state[1]


@attrs.frozen
class LogSumExp(Monoid):
    """The largest element, and the sum of the exponentials relative to it."""

    ufunc: np.ufunc = np.maximum

    def lift(self, x: Any, position: Any) -> State:
        return x, np.ones_like(x)

    def identity(self, dtypes: Sequence[DType]) -> State:
        return -np.inf, 0

    def fold(self, state: State, reduce: Reduce) -> State:
        x, weight = state
        largest = reduce(np.maximum, x)
        x = x - np.where(np.isfinite(largest), largest, 0)
        return largest, reduce(np.add, weight * (negligible_exponential("exp", x) if x.dtype == f32 else np.exp(x)))

    def finish(self, state: State) -> Any:
        return state[0] + np.log(state[1])


@attrs.frozen
class Norm(Monoid):
    """The largest magnitude, and the sum of the squares relative to it, which neither overflows nor underflows."""

    ufunc: np.ufunc = np.hypot

    def lift(self, x: Any, position: Any) -> State:
        return abs(x), np.ones_like(x)

    def identity(self, dtypes: Sequence[DType]) -> State:
        return 0, 0

    def fold(self, state: State, reduce: Reduce) -> State:
        x, weight = state
        largest = np.fmax(reduce(np.fmax, x), np.finfo(x.dtype).tiny)
        return largest, reduce(np.add, weight * np.square(x * (1 / largest)))

    def finish(self, state: State) -> Any:
        return np.where(np.isinf(state[0]), state[0], state[0] * np.sqrt(state[1]))


@attrs.frozen
class ExtremeTangent(Monoid):
    """For dual numbers: the extreme value, the sum of the tangents of those that have it, and how many do."""

    def lift(self, x: Any, position: Any) -> State:
        return *x.parts, np.ones_like(x.value)

    def identity(self, dtypes: Sequence[DType]) -> State:
        return _extreme(self.ufunc, dtypes[0]), 0, 0

    def weights(self, x: Any, best: Any) -> Any:
        return (x == best).astype(x.dtype)

    def fold(self, state: State, reduce: Reduce) -> State:
        x, *sums = state
        weights = self.weights(x, best := reduce(self.ufunc, x))
        return best, *(reduce(np.add, x.apply("where", weights == 0, 0, weights * total)) for total in sums)

    def finish(self, state: State) -> Any:
        return state[1] / state[2]


@attrs.frozen
class LogSumExpTangent(ExtremeTangent):
    """The same, but every element counts, by its exponential."""

    def weights(self, x: Any, best: Any) -> Any:
        return np.exp(x - np.where(np.isfinite(best), best, 0))


def along(*axes: int) -> Reduce:
    """Over these axes of each thread's own elements, as a tree."""

    def reduce(ufunc: np.ufunc, x: Value) -> Value:
        for axis in axes:
            before = (slice(None),) * axis
            left_over = []
            while (count := x.shape[axis]) > 1:
                left_over += [x[(*before, slice(-1, None))]] * (count % 2)
                x = ufunc(x[(*before, slice(0, count - 1, 2))], x[(*before, slice(1, count, 2))])
            for rest in left_over:
                x = ufunc(x, rest)
        return x

    return reduce


def across(bits: int) -> Reduce:
    """Over the lanes of a warp whose indices differ only in these bits. Each gets the result."""

    def reduce(ufunc: np.ufunc, x: Value) -> Value:
        for bit in (1, 2, 4, 8, 16):
            x = ufunc(x, shuffle(x, lane_index() ^ bit)) if bits & bit else x
        return x

    return reduce


def chained(*steps: Reduce) -> Reduce:
    def reduce(ufunc: np.ufunc, x: Value) -> Value:
        for step in steps:
            x = step(ufunc, x)
        return x

    return reduce
