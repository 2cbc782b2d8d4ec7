"""An operator as sparse products need it: a term at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from ..lang import Value, as_value, fma, pairs
from ..lang.dtypes import FLOATS, DType, boolean, part
from .base import Operator, Types
from .semiring import OrAnd, Semiring

Parts = Sequence[Value]  # one for a real number, and two for a complex or dual one


def _check(termwise: Any, field: Any, operator: Operator) -> None:
    if not (operator.is_product or isinstance(operator, Semiring | OrAnd)) or operator.extras:
        kind = "a witness" if getattr(operator, "witness", False) else type(operator).__name__
        raise TypeError(f"a sparse product takes the ordinary product or a semiring, but not {kind}")


@attrs.frozen(cache_hash=True)
class Termwise:
    operator: Operator = attrs.field(validator=_check, eq=type)  # `identity` stands for the rest of it
    identity: object  # see `Recipe`
    types: Types
    dtype: DType  # of a sum, with all its parts
    is_transposed: bool = False  # the kernel's left factor is the operator's right one

    @property
    def is_sum(self) -> bool:
        """Whether its terms are simply added."""
        return not isinstance(self.operator, Semiring)

    @property
    def zero(self) -> list[Value]:
        value = self.operator.identity(self.dtype) if isinstance(self.operator, Semiring) else 0
        return [as_value(value, part(self.dtype)) for _ in pairs.products(self.dtype)]

    def widened(self, x: Parts) -> list[Value]:
        dtype = part(self.dtype)
        if isinstance(self.operator, OrAnd):
            return [functools.reduce(np.logical_or, (y != 0 for y in x)).astype(dtype)]
        return [(y if self.is_sum else self.operator.widened(y, dtype)).astype(dtype) for y in x]

    def added(self, total: Parts, x: Parts, y: Parts) -> list[Value]:
        """With the term of these widened elements. If `x` has no parts, that is just `y`."""
        if not (self.is_sum and x):
            return self.merged(total, self.term(x, y))
        totals = list(total)
        for at, terms in enumerate(pairs.products(self.dtype)):
            for left, right, sign in terms:
                if left < len(x) and right < len(y):
                    totals[at] = fma(x[left] if sign > 0 else -x[left], y[right], totals[at])
        return totals

    def term(self, x: Parts, y: Parts) -> list[Value]:
        if isinstance(self.operator, Semiring):
            left, right = (y, x) if self.is_transposed else (x, y)
            return [as_value(self.operator.term(left[0], right[0]), self.dtype)]
        return self.added(self.zero, x, y) if x else list(y)

    def merged(self, first: Parts, second: Parts) -> list[Value]:
        wrapping = np.add if part(self.dtype) in FLOATS else functools.partial(fma, 1)
        add = self.operator.add if isinstance(self.operator, Semiring) else wrapping
        return [as_value(add(x, y), x.dtype) for x, y in zip(first, second, strict=True)]

    def finished(self, total: Value) -> Value:
        """A part, as it is stored."""
        result: Value = self.operator.result(total, self.types)
        return (result != 0) if self.types.result == boolean else result.astype(self.types.result)
