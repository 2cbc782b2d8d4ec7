"""Which of a contraction's labels make up the batch, M, N and K, and in what order."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from ..lang import digits
from .subscripts import Labels, Subscripts

Strides = dict[str, int]  # of an array's labels, but for those of size 1

LONG_RUN, WHOLE_TILE = 256, 64  # modes that lie together fill their tiles if they are this long, or a multiple of this
LONG_K = 1024  # from which a tile's start and end cost little, so that one tile is long enough
COMPUTE_BOUND = 2048  # uses of each of an operand's elements, from which packing it costs little
NEGLIGIBLE = 16  # so it does if the other arrays are this many times its size
STAGED_FROM = 2**16  # elements of a result, under which scattered stores cost less than a launch


def _in_memory_order(labels: Labels, strides: Strides) -> Labels:
    return "".join(sorted(labels, key=lambda x: -abs(strides.get(x, math.inf))))


def _innermost(strides: Strides) -> Labels:
    return _in_memory_order("".join(strides), strides)[-1:]


@attrs.frozen
class Modes:
    """The labels that make up each axis of the matrices, outermost first. Those of size 1 are in none."""

    terms: Sequence[Labels]  # of a, b and the result
    sizes: dict[str, int]
    kept: Labels  # the result's
    m: Labels
    n: Labels
    k: Labels

    @classmethod
    def of(cls, subscripts: Subscripts, a: Sequence[int], b: Sequence[int]) -> "Modes":
        """With every label that one operand alone gives the result in M or N, in the subscripts' order."""
        (*terms, result), sizes = subscripts.resolved([a, b])
        left, right = (
            [x for x, n in zip(term, shape, strict=True) if n != 1] for term, shape in zip(terms, (a, b), strict=True)
        )
        kept = "".join(x for x in result if sizes[x] != 1)
        m, n = ("".join(x for x in kept if x not in other) for other in (right, left))
        k = "".join(dict.fromkeys(x for x in "".join(terms) if x not in result and sizes[x] != 1))
        return cls((*terms, result), sizes, kept, m, n, k)

    @property
    def batch(self) -> list[Labels]:
        return [x for x in self.kept if x not in self.m + self.n]

    @property
    def single(self) -> "Modes":
        """With one label each in M and N, which an epilogue can reduce or combine along."""
        return attrs.evolve(self, m=self.m[-1:], n=self.n[-1:])

    def size(self, labels: Any) -> int:
        return math.prod(self.sizes[x] for x in labels)

    def staging(self, strides: Sequence[Strides]) -> Labels:
        """An order of labels to store the result in first, if it runs along a label that tiles could not. Or none."""
        last = _innermost(strides[2])
        if self.size(self.kept) < STAGED_FROM or not self.m + self.n:
            return ""
        for free, other, own in ((self.m, self.n, strides[0]), (self.n, self.m, strides[1])):
            if last in free and _innermost(own) in set(free) - {last} and self.size(own) > self.size(self.kept):
                return "".join(self.batch) + other + _in_memory_order(free, own)
        return "".join(self.batch) + self.m + self.n if last in self.batch else ""

    def fitted(self, strides: Sequence[Strides], ordered_k: bool) -> "Modes":
        """In the orders that suit these strides of a, b and the result. A side that is cheap to pack gives way."""
        sizes, result = [self.size(x) for x in strides], strides[2]
        cheap = [
            self.size(other) >= COMPUTE_BOUND or NEGLIGIBLE * size < sum(sizes)
            for size, other in zip(sizes, (self.n, self.m), strict=False)
        ]

        def axis(free: Labels, own: Strides, is_cheap: bool) -> Labels:
            labels = _in_memory_order(free, result if is_cheap or _innermost(result) in free else own)
            run = min(self._run(labels, result), labels if is_cheap else self._run(labels, own), key=len)
            least = WHOLE_TILE if self.size(self.k) >= LONG_K and not is_cheap else LONG_RUN
            return run if self.size(run) >= least or self.size(run) % WHOLE_TILE == 0 else labels

        def claim(at: int) -> tuple[Any, ...]:
            """To have K in its own order."""
            own = _in_memory_order("".join(x for x in self.k if x in strides[at]), strides[at])
            return (
                not cheap[at],
                len(self._run(own, strides[at])) == len(self.k),
                _innermost(strides[at]) in self.k,
                sizes[at],
            )

        m, n = map(axis, (self.m, self.n), strides, cheap)
        leader = max((0, 1), key=claim)
        return attrs.evolve(self, m=m, n=n, k=self.k if ordered_k else _in_memory_order(self.k, strides[leader]))

    def _run(self, labels: Labels, strides: Strides) -> Labels:
        """The last few of them, which lie as one."""
        apart = (strides[x] != strides[y] * self.sizes[y] for x, y in itertools.pairwise(labels))
        return labels[max((at for at, gap in enumerate(apart, 1) if gap), default=0) :]

    def axes(self, term: int) -> list[Labels]:
        return [*self.batch, *[(self.m, self.k), (self.k, self.n), (self.m, self.n)][term]]

    def index(self, term: int, shape: Sequence[int], indices: Callable[..., Any]) -> tuple[list[Any], list[int]]:
        """Where a matrices' element lies in an array of a term's labels; and their shape. Batches broadcast."""
        own = {x: n for x, n in zip(self.terms[term], shape, strict=True) if n != 1}
        sizes = own if term == 2 else self.sizes | dict.fromkeys(set(self.batch) - own.keys(), 1)
        extents = [[sizes.get(x, 1) for x in axis] for axis in self.axes(term)]
        whole = [math.prod(each) for each in extents]
        found = dict(zip("".join(self.axes(term)), itertools.chain(*map(digits, indices(whole), extents)), strict=True))
        return [found[x] if n != 1 else 0 for x, n in zip(self.terms[term], shape, strict=True)], whole
