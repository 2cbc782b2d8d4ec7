"""A drawn call: its arrays are made and guarded, it is run, and its results are held against NumPy's."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import ml_dtypes  # noqa: F401, for the names of its types
import numpy as np
import pytest

import flexgemm as fg
from flexgemm import layouts
from flexgemm.backends import device_for_host_arrays
from flexgemm.interop.mirror import Mirror

from .drawn_parts import BLOCKS, EPILOGUES, LAYOUTS, OPERATORS, SQUARE, TRANSFORMS, Operator, Pair, Shape, as_complex
from .guards import Arena, Held, Storage, guarded
from .strategies import COMPLEX, ELEMENTWISE, FLOATS, FP8, SIGNED, Filling, Recipe

MAX_TERMS, MAX_LONE = 2**21, 2**12  # a lone operand's elements each take a row of a tile
# A call may be refused for these, as docs/schedules.md and docs/precision.md say. It must then work without them.
REFUSAL = re.compile(r"schedule cannot be used: |workspace is [\d,]+ bytes, which is too few")
RESULT_TYPES = {"int8": "int32", "uint8": "int32", "complex32": "complex64", "bcomplex32": "complex64"}
RESULT_TYPES |= dict.fromkeys(FP8, "float32")


def widened(x: np.ndarray) -> np.ndarray:
    name = x.dtype.name
    return x.astype(complex if name in COMPLEX else float if name in (*FLOATS, *FP8) else np.int64)


def contracted(subscripts: str, arrays: Sequence[Pair], operator: Operator) -> list[np.ndarray]:
    """The operator's sums over the terms whose elements are present, and its witnesses if it has any."""
    if operator.multiply is np.multiply and all(x.present is True for x in arrays):
        return [np.einsum(subscripts, *(x.meant for x in arrays))]
    given, kept = subscripts.split("->")
    labels = "".join(dict.fromkeys(kept + given.replace(",", "")))

    def spread(term: str, x: np.ndarray) -> np.ndarray:
        x = np.einsum(f"{term}->{''.join(label for label in labels if label in term)}", x)
        return np.expand_dims(x, [at for at, label in enumerate(labels) if label not in term])

    (a, in_a), (b, in_b) = (
        (spread(term, x.meant), spread(term, np.broadcast_to(x.present, x.meant.shape)))
        for term, x in zip(given.split(","), arrays, strict=True)
    )
    terms = np.where(in_a & in_b, operator.multiply(a, b), operator.zero)
    terms = terms.reshape(*terms.shape[: len(kept)], math.prod(terms.shape[len(kept) :]))
    terms = np.insert(terms, 0, operator.zero, axis=-1)
    sums = [operator.add.reduce(terms, axis=-1)]
    if getattr(operator.given, "witness", False):
        sums.append((np.argmin if operator.add is np.minimum else np.argmax)(terms, axis=-1) - 1)
    return sums


def _fitted(recipe: Recipe, sizes: Sequence[int]) -> dict[str, int]:
    """The size of each axis, changed as little as the components and the time allow."""
    found, multiples = dict(zip("mnkgh", sizes, strict=True)) | {"1": 1}, dict.fromkeys("mnkgh1", 1)
    multiples["n"] += "gated" in recipe.epilogue
    found["g"] = max(found["g"], recipe.entry == "ragged rows")
    for label in {*recipe.terms[0]} & {*recipe.terms[-1]} & {*recipe.labels}:  # a batch takes a tile for each product
        found[label] = min(found[label], 13 if len(recipe.terms) == 2 else found[label])
    tied = {"k"}
    for x, term in zip((recipe.a, recipe.b), recipe.terms, strict=False):
        multiples[term[-1]] = math.lcm(multiples[term[-1]], BLOCKS.get(x.transform, 1))
        tied |= {*term[-2:]} if x.layout in SQUARE else set()
        if x.layout == "im2col":
            multiples["k"], found["n"] = math.lcm(multiples["k"], 6), max(found["n"], 1)
    while True:
        found |= dict.fromkeys(tied, found["k"])
        used = [label for label in found if label in recipe.subscripts]
        if math.prod(max(found[label], 1) for label in used) <= (MAX_TERMS if recipe.terms[1:] else MAX_LONE):
            break
        longest = max(used, key=lambda label: found[label] / (8 if label == "k" else 1))
        found["k" if longest in tied else longest] = found[longest] // 2 | 1
    multiples |= dict.fromkeys(tied, math.lcm(*(multiples[label] for label in tied)))
    return {label: n + -n % multiples[label] for label, n in found.items()}


class Product:
    """One product's arguments, in an arena, and the results that NumPy has for them."""

    def __init__(self, recipe: Recipe, filling: Filling, arena: Arena) -> None:
        self.recipe, self.filling, self.arena = recipe, filling, arena
        self.rng, self.sizes = np.random.default_rng(filling.seed), _fitted(recipe, filling.sizes)
        self.inputs: list[Held] = []
        self.written: list[Held] = []
        self.fields: dict[str, Any] = {}
        self.arguments: list[Any] = []
        self.out: Any = None
        self.expected: list[np.ndarray] | None = None  # None if NumPy refuses
        acc, *witness = self._sums()
        self.storage = recipe.other_storage
        acc = self._linear(acc) if recipe.entry == "gemm" else acc
        function, letters = EPILOGUES[recipe.epilogue]
        operands = [self._operand(letter, acc.shape) for letter in letters]
        self.arguments += [x.given for x in operands]
        self.fields["epilogue"] = function
        try:
            values = acc if function is None else function(acc, *(x.meant for x in operands))
        except ValueError:  # the largest of nothing, say
            return
        self.expected = [*map(np.asarray, values if isinstance(values, tuple) else [values]), *witness]
        if recipe.entry == "ragged rows":
            for x in self.expected:
                x[self.grouped_rows :] = 0
        self._choose_out()

    def _held(self, values: np.ndarray, storage: Storage, writable: bool = False) -> Pair:
        held = self.arena.place(values.shape, values.dtype, storage, writable or not self.filling.read_only)
        held.view[...] = values
        self.inputs.append(held)
        return Pair(held.array, widened(held.view))

    def holding(self, values: np.ndarray) -> Any:
        return self._held(values, attrs.evolve(self.storage, repeated=None)).given

    def among(self, values: Any, shape: Shape, dtype: Any) -> Pair:
        return self._held(self.rng.choice(values, shape).astype(dtype), self.storage)

    def data(self, shape: Shape, dtype: Any) -> Pair:
        return self._held(self._values(shape, np.dtype(dtype)), self.storage)

    def _values(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        recipe, rng, kind = self.recipe, self.rng, self.filling.values
        if dtype.kind == "b":
            return rng.random(shape) < 0.15
        wide, bound = kind == "wide" and recipe.is_bare and dtype.name not in FP8, 3
        if wide and dtype.kind in "iu" and recipe.operator == "default":  # sums wrap
            return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        if wide and dtype.kind not in "iu" and recipe.precision != "tf32" and len(self.inputs) == self.filling.seed % 2:
            depth = math.prod(self.sizes[label] for label in {*"".join(recipe.terms)} - {*recipe.labels})
            bound = 2**21 // max(depth, 16)  # one operand has as many bits as keep float32 sums exact
            bound = min(bound, 2**15) if dtype.name in ("float16", "complex32") else bound
        real, imag = rng.integers(0 if dtype.kind == "u" else -bound, bound + 1, (2, *shape))
        values = np.array(real + 1j * imag if dtype.name in COMPLEX else real).astype(dtype)
        specials: list[Any] = []
        if dtype.kind not in "iu":
            specials = [np.nan] if dtype.name == FP8[0] else [np.inf, -np.inf, np.nan]
        elif recipe.is_bare and recipe.operator.startswith("min-plus"):
            specials = [np.iinfo(dtype).max]
        if kind == "special" and specials and values.size and not recipe.is_dual and len(recipe.terms) < 3:
            for _ in range(rng.integers(4)):  # as often at an edge as not
                values[tuple(rng.choice([0, n - 1, *rng.integers(n, size=2)]) for n in shape)] = rng.choice(specials)
        return values

    def _sums(self) -> list[np.ndarray]:
        recipe, operator, factors = self.recipe, OPERATORS[self.recipe.operator], []
        for x, side, term in zip((recipe.a, recipe.b, recipe.b), "abb", recipe.terms, strict=False):
            self.storage, shape = x.storage, tuple(self.sizes[label] for label in term)
            given, meant, present = LAYOUTS[x.layout](self, shape, x.dtype)
            if self.filling.values == "special" and recipe.is_bare and operator.zero > 0 and "int" in x.dtype:
                meant = np.where(meant == np.iinfo(x.dtype).max, np.inf, meant)
            self.fields[f"transform_{side}"], transform, _ = TRANSFORMS[x.transform](self, shape, x.dtype)
            self.arguments.append(given)
            factors.append(Pair(given, transform(meant), present))
        subscripts = recipe.subscripts.replace("1", "h")
        if "ragged" in recipe.entry:
            subscripts, factors = self._in_groups(*factors)
        if recipe.is_dual:
            (a, b), sums = factors, []
            for left, right in ((np.real, np.real), (np.real, np.imag), (np.imag, np.real)):
                parts = a._replace(meant=left(a.meant)), b._replace(meant=right(b.meant))
                sums += contracted(subscripts, parts, operator)
            return [as_complex(sums[0], sums[1] + sums[2])]
        acc, *witness = map(np.asarray, contracted(subscripts, factors, operator))
        types = {recipe.a.dtype, recipe.b.dtype}
        if types == {"bool"} and acc.dtype.kind == "i":
            return [acc != 0]
        if "uint64" in types and types & {*SIGNED} and acc.dtype.kind == "i":  # no integer holds both
            return [acc.astype(float)]
        return [acc, *witness]

    def _in_groups(self, a: Pair, b: Pair) -> tuple[str, list[Pair]]:
        """A ragged product as a plain contraction."""
        by_rows, count = self.recipe.entry == "ragged rows", self.sizes["g"]
        total = self.sizes["m" if by_rows else "k"]
        ends = np.minimum(np.sort(self.rng.integers(0, total + total // 4 + 1, count)), total)
        self.storage = self.recipe.other_storage
        self.arguments.append(self.holding(np.diff(ends, prepend=0).astype(np.int32)))
        groups, self.grouped_rows = np.searchsorted(ends, np.arange(total), side="right"), ends.max(initial=0)
        if by_rows:
            w, present = (np.pad(np.broadcast_to(x, b.meant.shape), [(0, 1), (0, 0), (0, 0)])[groups] for x in b[1:])
            return "mk,mkn->mn", [a, Pair(None, w, b.present is True or present)]
        inside = a.present & (groups == np.arange(count)[:, None, None])
        return "gmk,kn->gmn", [Pair(None, np.broadcast_to(a.meant, (count, *a.meant.shape)), inside), b]

    def _linear(self, acc: np.ndarray) -> np.ndarray:
        """`gemm`'s sum. With no other `out`, and an epilogue that keeps its shape, `c` is written."""
        alpha, beta = self.rng.choice([[2, 1], [1, 3], [2, 0], [0, 2]], p=[0.4, 0.4, 0.1, 0.1]).tolist()
        self.fields |= {"alpha": alpha, "beta": beta}
        in_place = self.recipe.out == "new" and self.recipe.epilogue in ("none", *ELEMENTWISE)
        in_place = in_place and not self.recipe.is_dual
        dtype = self._type_for(acc) if in_place else np.dtype(self.recipe.a.dtype)
        c = self._held(self._values(acc.shape, dtype), self.recipe.out_storage if in_place else self.storage, in_place)
        self.written += self.inputs[-1:] * in_place
        self.arguments.append(c.given)
        return (alpha * acc if alpha else np.zeros_like(acc)) + (beta * c.meant if beta else 0)

    def _operand(self, letter: str, shape: Shape) -> Pair:
        if letter == "s":
            return Pair(factor := int(self.rng.integers(1, 4)), factor)
        shape = {"r": shape[-1:], "c": (*shape[:-1], 1), "w": shape}[letter]
        return self.data(shape, self.recipe.a.dtype)

    def _type_for(self, x: np.ndarray) -> np.dtype:
        wide = self.recipe.result == "float64"
        if x.dtype.kind == "f" or (x.dtype.kind == "c" and self.recipe.is_dual):
            return np.dtype(self.recipe.result)
        integer = "uint64" if self.recipe.a.dtype == self.recipe.b.dtype == "uint64" else "int64" if wide else "int32"
        return np.dtype({"b": "bool", "i": integer, "c": COMPLEX[wide]}[x.dtype.kind])

    def _place(self, shape: Shape, dtype: np.dtype, may_overlap: bool) -> Any:
        start = None
        if may_overlap and self.filling.overlap and not self.written:
            which, shift = self.filling.overlap
            start = self.inputs[-1 - which % len(self.inputs)].start + shift
        self.written.append(self.arena.place(shape, dtype, self.recipe.out_storage, True, start))
        return self.written[-1].array

    def _choose_out(self) -> None:
        recipe, expected = self.recipe, self.expected
        assert expected is not None
        types = [self._type_for(x) for x in expected]
        if self.written or (recipe.out in ("new", "typed") and recipe.entry != "gemm"):
            if recipe.out == "typed":
                self.fields["out_dtype"] = tuple(types) if len(types) > 1 else types[0]
        elif recipe.is_dual:
            self.out = layouts.Dual(*(self._place(expected[0].shape, types[0], True) for _ in range(2)))
        elif recipe.out == "transposed":
            self.out = layouts.Transposed(self._place(expected[0].mT.shape, types[0], True))
            expected[0] = expected[0].mT
        elif "scatter" in recipe.out:
            self._scatter(expected, types[0], np.add if recipe.out == "scatter-add" else None)
        else:
            outs = tuple(self._place(x.shape, dtype, True) for x, dtype in zip(expected, types, strict=True))
            self.out = outs if len(outs) > 1 else outs[0]

    def _scatter(self, expected: list[np.ndarray], dtype: np.dtype, combine: np.ufunc | None) -> None:
        values, count = expected[0], len(expected[0]) // 2 + 1
        rows = self.among(range(-1, count + 1), (len(values),), "int64")
        self.out = layouts.Scatter(self._place((count, *values.shape[1:]), dtype, False), rows.given, combine)
        self.written[0].view[...] = 1
        expected[0] = np.ones(self.written[0].view.shape, values.dtype)
        for row, value in zip(rows.meant, values, strict=True):
            if 0 <= row < count:
                expected[0][row] = value if combine is None else expected[0][row] + value

    def compare(self, returned: Any) -> None:
        """Every element must be NumPy's, rounded once to the result's type."""
        recipe, expected = self.recipe, self.expected
        assert expected is not None
        results = [x.view for x in self.written] or _arrays(returned)
        if recipe.is_dual:
            expected = [expected[0].real, expected[0].imag]
        if recipe.is_bare and recipe.operator != "or-and":
            assert results[0].dtype == RESULT_TYPES.get(recipe.a.dtype, recipe.a.dtype)
        for result, wanted in zip(results, expected, strict=True):
            if result.dtype.kind in "iu" and wanted.dtype.kind == "f":  # an integer infinity is the type's limit
                limits, finite = np.iinfo(result.dtype), np.where(np.isinf(wanted), 0, wanted).astype(result.dtype)
                wanted = np.where(wanted == np.inf, limits.max, np.where(wanted == -np.inf, limits.min, finite))
            else:
                assert (result.dtype.kind in "iub") == (wanted.dtype.kind in "iub"), f"the result is {result.dtype}"
                assert (result.dtype.kind == "c") == (wanted.dtype.kind == "c"), f"the result is {result.dtype}"
            result, wanted = widened(result), widened(wanted.astype(result.dtype))
            if result.dtype.kind == "c":  # which part is not finite is not promised
                result, wanted = (np.where(np.isfinite(x), x, np.nan) for x in (result, wanted))
            np.testing.assert_array_equal(result, wanted, strict=True)


def _arrays(result: Any) -> list[np.ndarray]:
    if isinstance(result, tuple | layouts.Dual):
        return [
            y for x in (result if isinstance(result, tuple) else (result.value, result.tangent)) for y in _arrays(x)
        ]
    return [result.to_numpy() if isinstance(result, Mirror) else np.asarray(result)]


def _call(recipe: Recipe, products: Sequence[Product]) -> list[Any]:
    """What the entry point returns for each product."""
    first, operator = products[0], OPERATORS[recipe.operator].given
    fields = first.fields | {"operator": operator, "precision": recipe.precision}
    fields |= {"schedule": recipe.schedule, "workspace": recipe.workspace}
    if recipe.entry == "grouped":
        lists = map(list, zip(*(x.arguments for x in products), strict=True))
        outs = None if any(x.out is None for x in products) else [x.out for x in products]
        return fg.grouped_matmul(*lists, out=outs, batching=recipe.batching, **fields)
    if recipe.entry == "plan":
        return [fg.Gemm(**fields).plan(*first.arguments, out=first.out)(*first.arguments, out=first.out)]
    if recipe.entry == "einsum":
        return [fg.einsum(recipe.subscripts, *first.arguments, out=first.out, **fields)]
    entries: dict[str, Callable[..., Any]] = {"matmul": fg.matmul, "gemm": fg.gemm}
    return [entries.get(recipe.entry, fg.ragged_matmul)(*first.arguments, out=first.out, **fields)]


def check(recipe: Recipe, filling: Filling) -> bool:
    """Make the call, and check its results and its guards. True if its schedule or workspace had to be dropped."""
    device = device_for_host_arrays()
    arena, (m, n, k, g, h) = Arena(device if recipe.home == "device" else None), filling.sizes
    sizes = [(m, n, k), (n, k % 100, m), (h, m, n), (k % 70, 16 * g, 8 * h)][
        : 1 + g if recipe.entry == "grouped" else 1
    ]
    with np.errstate(all="ignore"):
        products = [
            Product(recipe, attrs.evolve(filling, sizes=(*x, g, h), seed=filling.seed + at), arena)
            for at, x in enumerate(sizes)
        ]
    refused = False
    # The emulator itself holds each access to the bytes of an array, if they are not copied to a larger buffer.
    with contextlib.nullcontext() if recipe.home == "in place" and device.in_host_memory else guarded(device):
        if any(x.expected is None for x in products):
            with arena.watched([]), pytest.raises(ValueError, match=r"empty|zero-size|no elements"):
                _call(attrs.evolve(recipe, schedule=fg.Schedule(), workspace=None), products)
            return False
        with arena.watched([held for x in products for held in x.written]):
            try:
                returned = _call(recipe, products)
            except ValueError as error:
                if not (refused := bool(REFUSAL.search(str(error)))):
                    raise
                returned = _call(attrs.evolve(recipe, schedule=fg.Schedule(), workspace=None), products)
        with np.errstate(all="ignore"):
            for product, result in zip(products, returned, strict=True):
                product.compare(result)
    return refused
