"""Hypothesis strategies for whole calls. A `Recipe` decides the kernels, and a `Filling` the sizes and the data.

Both are plain data, so the pair that a failure prints can be pasted into a test. Combinations that the docs rule out
are not drawn.
"""

from collections.abc import Sequence
from typing import Any

import attrs
from hypothesis import strategies as st

from flexgemm import Schedule
from flexgemm.layouts import Padded, Swizzled

from .drawn_parts import BLOCKS, EPILOGUES, OPERATORS, PRODUCTS, QUANTISED, SCALED, SPARSE, SQUARE, WITH_ABSENT
from .guards import Storage

HALVES, FP8 = ("float16", "bfloat16"), ("float8_e4m3fn", "float8_e5m2")
FLOATS, COMPLEX = (*HALVES, "float32", "float64"), ("complex64", "complex128", "complex32", "bcomplex32")
SIGNED, UNSIGNED = ("int8", "int16", "int32", "int64"), ("uint8", "uint16", "uint32", "uint64")
TYPES = (*HALVES * 4, *FLOATS, *FLOATS[2:] * 3, *FP8, *COMPLEX, "int8", *SIGNED, *UNSIGNED, "bool")

PLAIN = "mk,kn->mn"
BATCHES = "gmk,gkn->gmn", "gmk,kn->gmn", "mk,gkn->gmn", "g1mk,hkn->ghmn"  # the axis "1" has one element
VECTORS = "k,kn->n", "mk,k->m", "k,k->", "k,gkn->gn"
CONTRACTIONS = (
    *("km,nk->nm", "gmk,kn->ngm", "mgk,kgn->gmn", "mhk,knh->mn", "gkm,hnk->mhgn", "m,n->mn", "mn,mn->mn"),
    *("mkh,kn->mn", "ggk,kn->gn", "mk,mk->m", "mk->km", "mgk->g", "mk,kh,hn->mn"),
)
SUBSCRIPTS = {
    "matmul": (*[PLAIN] * 10, *BATCHES, *VECTORS),
    "plan": (PLAIN, PLAIN, BATCHES[0]),
    "gemm": (*[PLAIN] * 6, *BATCHES[:2], VECTORS[1]),
    "einsum": CONTRACTIONS,
    "grouped": (PLAIN,),
    "ragged rows": ("mk,gkn->mn",),
    "ragged depth": ("mk,kn->gmn",),
}
ELEMENTWISE = "scale", "bias", "affine", "residual", "stock", "causal"

PRIMES = 2, 3, 5, 7, 13, 17, 31, 37, 61, 67, 127, 131, 257
SIZES = (*PRIMES[4:], *PRIMES, 8, 16, 24, 32, 48, 64, 72, 96, 128, 136, 192, 256, 264, 0, 1, 1)


@attrs.frozen
class Operand:
    dtype: str
    layout: str = "plain"
    transform: str = "none"
    storage: Storage = attrs.Factory(Storage)


@attrs.frozen
class Recipe:
    entry: str
    subscripts: str
    a: Operand
    b: Operand
    operator: str = "default"
    epilogue: str = "none"
    precision: str = "highest"
    schedule: Schedule = attrs.Factory(Schedule)
    workspace: int | None = None
    batching: str | None = None
    result: str = "float32"  # the type of floats in `out`
    out: str = "new"  # or "typed", by `out_dtype`; "given"; or a layout: "transposed", "scatter" or "scatter-add"
    out_storage: Storage = attrs.Factory(Storage)
    other_storage: Storage = attrs.Factory(Storage)
    home: str = "device"  # or "host"; or "in place", where the emulator uses host arrays as they are

    @property
    def terms(self) -> list[str]:
        return self.subscripts.partition("->")[0].split(",")

    @property
    def labels(self) -> str:
        """The result's."""
        return self.subscripts.partition("->")[2]

    @property
    def is_dual(self) -> bool:
        return "dual" in (self.a.layout, self.b.layout)

    @property
    def is_bare(self) -> bool:
        """Whether the result is just the product of two arrays, in their own type."""
        plain = all(x == Operand(self.a.dtype, storage=x.storage) for x in (self.a, self.b))
        return plain and len(self.terms) == 2 and (self.epilogue, self.out) == ("none", "new") and self.entry != "gemm"


@attrs.frozen
class Filling:
    sizes: tuple[int, int, int, int, int]  # of the axes m, n, k, g and h
    seed: int = 0
    values: str = "small"  # or "special", with Inf and NaN; or "wide", with many bits, where sums then stay exact
    read_only: bool = False
    overlap: tuple[int, int] | None = None  # `out` starts at this input, counted from the last, and so many bytes on


def one_of(*options: Any) -> st.SearchStrategy[Any]:
    return st.sampled_from(options)


def mostly(usual: Any, others: Sequence[Any], odds: float = 2) -> st.SearchStrategy[Any]:
    """`usual`, `odds` times as often as all the others together."""
    return st.sampled_from([usual] * max(1, round(odds * len(others))) + list(others))


def storages(*, written: bool = False) -> st.SearchStrategy[Storage]:
    tidy = st.builds(Storage, order=one_of("C", "F", "T"), pitch=one_of(16, 16, 1))
    awkward = st.builds(
        Storage,
        order=one_of("C", "F", "T"),
        step=mostly(1, (-1, 2, 3, -3), 1),
        pitch=one_of(16, 1, -1, 8),
        flipped=mostly(False, [True]),
        repeated=st.none() if written else mostly(None, (0, 1, 2)),
        offset=mostly(0, (1, 2, 3, 4), 1),
        swapped=mostly(False, [True], 3),
        askew=mostly(False, [True], 5),
    )
    return st.one_of(tidy, awkward)


@st.composite
def schedules(draw: st.DrawFn, may_share_k: bool) -> Schedule:
    def sometimes(**options: Sequence[Any]) -> dict[str, Any]:
        return {name: draw(mostly(None, values)) for name, values in options.items()}

    loop = draw(one_of("planner's", "planner's", None, "multistage", "multistage", "specialised", "specialised"))
    if loop == "planner's":
        return Schedule()
    fields = sometimes(swap=[True, False], inline=[True], band=[1, 2, 3], zorder=[True], stages=[2, 3])
    if may_share_k:
        fields |= draw(mostly({}, [{"split": 2}, {"split": 3}, {"split": 7}, {"stream": 1}, {"stream": 2}], 1.5))
    if loop == "multistage":
        tiles = (16, 16, 32), (32, 32, 32), (64, 32, 64), (32, 96, 32), (48, 16, 32), (64, 64, 32)
        fields |= sometimes(tile=tiles, core=["scalar"], pack=[False, False, True], stages=[1, 2, 4])
        fields |= sometimes(vector=[4, 8, 1], shared=[Padded(16), Swizzled(64), Swizzled(32)])
    if loop == "specialised":
        fields |= sometimes(tile=[(64, 32, 32), (64, 64, 64), (128, 48, 32), (64, 16, 128)], pingpong=[True])
        fields |= sometimes(cluster=[(2, 1), (1, 2), (2, 2)])
        fields["core"] = draw(mostly(None, ["scalar"], 7))
    return Schedule(loop=loop, **fields)


def _layouts(entry: str, term: str, side: int, dtype: str, operator: str) -> list[str]:
    """Those that can stand for this operand, each as many times as it should be likely."""
    names = ["planar", "interleaved", "dual"] * (dtype in FLOATS and operator in PRODUCTS and operator != "ozaki")
    if len(term) < 2:
        return names
    names += ["transposed", "lower", "upper"] + ["toeplitz", "gather", "zero"] * (len(term) == 2)
    if entry in ("matmul", "plan", "gemm", "grouped"):
        names += ["symmetric", "diagonal"] + ["banded"] * (len(term) == 2) + ["im2col"] * side
    if entry in ("matmul", "gemm") and len(term) == 2 and "witness" not in operator:
        names += [SPARSE[side]] * 2
    if operator == "default":
        names += [*SCALED] * (dtype in (*FP8, "int8")) * 3 + [*SCALED][:3] * (dtype in HALVES)
        names += [*QUANTISED] * (dtype in HALVES)
    return names


def _is_pair(x: Operand) -> bool:
    return x.dtype in COMPLEX or x.layout in ("planar", "interleaved", "dual")


def _transforms(x: Operand, entry: str, dual: bool) -> list[str]:
    if x.dtype == "bool":
        return []
    names = ["double"] if dual else ["double", "shift", "stripes", "conj" if _is_pair(x) else "abs"]
    if entry != "grouped":  # its transforms serve products of all sizes
        names += ["weights"] + [*BLOCKS] * (x.dtype in FLOATS and x.layout not in (*WITH_ABSENT, *SQUARE, "im2col"))
    return names


def _epilogues(recipe: Recipe) -> list[str]:
    a, b, operator = recipe.a, recipe.b, OPERATORS[recipe.operator]
    has_floats = any(x.dtype in (*FLOATS, *FP8) for x in (a, b))
    if recipe.operator == "or-and" or a.dtype == b.dtype == "bool" or (operator.zero and not has_floats):
        return []  # its sums are booleans, or have an infinity that arithmetic would wrap
    if recipe.is_dual or not recipe.labels:
        return ["scale"]
    names = [*EPILOGUES][1:]
    if _is_pair(a) or _is_pair(b):
        names = ["scale", "bias", "affine", "residual", "causal", "row sums", "column sums"]
    if recipe.entry == "ragged rows":
        names = [x for x in names if x not in ("column sums", "argmax", "largest")]
    if recipe.entry == "einsum" or recipe.labels[-1] != "n" or "witness" in recipe.operator:
        names = [x for x in names if "gated" not in x]
    return names


@st.composite
def recipes(draw: st.DrawFn) -> Recipe:
    entry = draw(one_of(*["matmul"] * 5, "gemm", "einsum", "grouped", *SUBSCRIPTS))
    subscripts = draw(one_of(*SUBSCRIPTS[entry]))
    terms = subscripts.partition("->")[0].split(",")
    paired = len(terms) == 2
    left = draw(one_of(*TYPES if len(terms) < 3 else ("float32", "float64", "int32", "int64", "complex64")))
    right = draw(mostly(left, TYPES * paired, 4))

    types, names = {left, right}, []
    if paired and not types & {*COMPLEX}:
        names += ["or-and"] * (entry != "gemm") + ["distance"] * ("bool" not in types)
        if types <= {*FLOATS, *FP8} or (types <= {*SIGNED, *UNSIGNED[:2]} and entry != "gemm"):
            names += ["min-plus", "max-plus", "max-min"]
            names += ["min-plus witness", "max-min witness"] * (entry in ("matmul", "plan", "einsum", "grouped"))
    if types <= {*FLOATS, *COMPLEX[:2]}:
        names += ["promoted", "promoted in runs", "compensated"]
    if types <= {"float32", "complex64"}:
        names += ["split"] * 4 + ["scaled split"] * 3 * (entry != "ragged depth")
    if types == {"float64"} and entry != "ragged depth":
        names += ["ozaki"] * 3
    operator = draw(mostly("default", names, 1.5))

    operands: list[Operand] = []
    for side, dtype in enumerate((left, right)):
        names = _layouts(entry, terms[side], side, dtype, operator) if paired else []
        if len(terms[0]) > 2 or len(terms[-1]) > 2 or (side and operands[0].layout in SPARSE):
            names = [x for x in names if x not in SPARSE]
        other = operands[0] if side else Operand(right)
        if _is_pair(other):  # complex and dual numbers do not mix
            names = [x for x in names if x not in (("planar", "interleaved") if other.layout == "dual" else ["dual"])]
        operands.append(Operand(dtype, draw(mostly("plain", names, 1.5)), storage=draw(storages())))
    dual = any(x.layout == "dual" for x in operands)
    a, b = (attrs.evolve(x, transform=draw(mostly("none", _transforms(x, entry, dual) * paired, 3))) for x in operands)

    recipe = Recipe(entry, subscripts, a, b, operator)
    epilogue = draw(mostly("none", _epilogues(recipe), 0.7))
    outs = ["new", "new", "typed", "given", "given"]
    if epilogue in ("none", *ELEMENTWISE) and len(recipe.labels) > 1 and "witness" not in operator and not dual:
        outs += ["transposed", "scatter"] + ["scatter-add"] * (operator in PRODUCTS and types != {"bool"})
    if entry == "gemm" and (types == {"bool"} or types > {"uint64"}):  # adding c would change their kind
        entry = "matmul"
    return attrs.evolve(
        recipe,
        entry=entry,
        epilogue=epilogue,
        precision=draw(mostly("highest", ["high", "tf32", "native"], 1)),
        schedule=draw(schedules(operator in PRODUCTS and operator != "ozaki" and "ragged" not in entry)),
        workspace=draw(mostly(None, [0, 2**14, 2**16], 8)),
        batching=draw(one_of(None, "none", "threshold", "binary", "persistent")) if entry == "grouped" else None,
        result=draw(one_of(*FLOATS)),
        out=draw(one_of(*outs)),
        out_storage=draw(storages(written=True)),
        other_storage=draw(storages()),
        home=draw(one_of("device", "device", "host", "in place")),
    )


def size_choices() -> st.SearchStrategy[list[tuple[int, ...]]]:
    """A few sets of sizes for one recipe. They are few because each may call for other kernels."""
    long, short = st.sampled_from(SIZES), one_of(2, 3, 3, 5, 7, 2, 3, 5, 1, 1, 0)
    sizes = st.tuples(long, long, one_of(*SIZES, 512, 521, 1031), short, short)
    return st.lists(sizes, min_size=4, max_size=4)


def fillings(sizes: Sequence[tuple[int, ...]]) -> st.SearchStrategy[Filling]:
    return st.builds(
        Filling,
        sizes=st.sampled_from(sizes),
        seed=st.integers(0, 2**16),
        values=one_of("small", "special", "special", "wide"),
        read_only=st.booleans(),
        overlap=st.none() | st.tuples(st.integers(0, 3), one_of(0, 0, 16, -16, 4, 200)),
    )
