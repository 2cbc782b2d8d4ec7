"""`fg.einsum` against NumPy's, on data whose sums are exact."""

import random

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.layouts import Diagonal, Dual, Triangular
from flexgemm.planning import modes
from flexgemm.planning.contraction import Contraction
from flexgemm.planning.subscripts import parsed

from .support import Placed, assert_same, precise, small

SIZES = dict(zip("abcdeijkABC", (5, 8, 3, 6, 2, 7, 16, 9, 4, 72, 24), strict=True))


def operands(rng, subscripts, dtype="f2"):
    terms = subscripts.partition("->")[0].replace("...", "e").split(",")
    return [small(rng, [SIZES[x] for x in term.strip()], dtype) for term in terms]


def spec_for(subscripts, **fields):
    return fg.Gemm(form=Contraction(parsed(subscripts)), **fields)


@pytest.mark.parametrize(
    "subscripts",
    [
        *("ij,jk->ik", "ij, jk", "jk,ij", "Aj,ja", "abk,kc->cab", "aij,ajk->kai", "...ij,...jk", "i...j,jk->k...i"),
        *(
            "abcd,dbi->cia",
            "Bab,bj->jaB",
            "aBb,cb->aBc",
            "iij,jk->ik",
            "ii,ij->j",
            "ija,jkb->ik",
            "i,i",
            "i,j",
            "ij,ij->ij",
        ),
        *(",ij->ji", "ij", "ji", "ii", "ii->i", "abc->ca", "ij->"),
        *("ij,jk,ka->ia", "ab,bc,cd,da", "i,j,a->aji", "...i,ij,j->..."),
    ],
)
def test_as_numpy(subscripts, rng):
    arrays = operands(rng, subscripts, "f4")
    result = fg.einsum(subscripts, *arrays)
    assert_same(result, np.einsum(subscripts, *arrays))
    assert result.dtype == "f4" and result.flags.c_contiguous


@pytest.mark.parametrize("seed", range(12))
def test_drawn_contractions(seed, rng):
    """With repeated, summed-out, broadcast and empty axes, in any memory order."""
    draw = random.Random(seed)
    sizes = {x: draw.choice([1, 2, 3, 4, 5, 8] + [0] * (seed == 0)) for x in "abcde"}
    terms = ["".join(draw.choices("abcde", k=draw.randint(1, 4))) for _ in "ab"]
    used = sorted(set("".join(terms)))
    subscripts = f"{','.join(terms)}->{''.join(draw.sample(used, draw.randint(0, len(used))))}"
    dtype, thin = draw.choice(["f2", "f8", "i1", "c8"]), draw.choice(used)
    a = small(rng, [sizes[x] for x in terms[0]], dtype, draw.choice("CF"))
    b = small(rng, [1 if x == thin else sizes[x] for x in terms[1]], dtype, draw.choice("CF"))
    expected = np.einsum(subscripts, precise(a), precise(b))
    assert_same(fg.einsum(subscripts, a, b), expected)
    assert_same(spec_for(subscripts).reference(a, b), expected)


@pytest.mark.parametrize("shapes", [((0, 3, 4), (3, 4, 5)), ((2, 0, 4), (0, 4, 5)), ((2, 3, 4), (3, 4, 0))])
def test_empty_axes(shapes):
    a, b = (np.ones(shape, "f2") for shape in shapes)
    assert_same(fg.einsum("ijk,kjb->bi", a, b.swapaxes(0, 1)), np.einsum("ijk,jkb->bi", a, b))


@pytest.mark.parametrize("subscripts", ["abj,jcC->abcC", "jbC,jB->bCB", "Bbj,bjC->CB", "aBj,jC->aCB"])
def test_modes_that_lie_together_are_loaded_directly(subscripts, rng):
    a, b = operands(rng, subscripts)
    plan = spec_for(subscripts).plan(a, b, arch="H100")
    assert len(plan.kernels) == 1 and plan.workspace_bytes == 0
    assert all(x.is_copyable for x in (plan.problem.a, plan.problem.b, *plan.problem.results))
    assert_same(fg.einsum(subscripts, a, b), np.einsum(subscripts, precise(a), b))


@pytest.mark.parametrize("subscripts", ["ik,kj->ji", "ik,kab->iab", "ik,akb->aib", "ik->k"])
def test_a_diagonal_operand(subscripts, rng):
    diagonal, others = small(rng, 9, "f4"), operands(rng, subscripts, "f4")[1:]
    assert_same(fg.einsum(subscripts, Diagonal(diagonal), *others), np.einsum(subscripts, np.diag(diagonal), *others))


def test_a_lone_dual_operand(rng):
    x, dx = small(rng, (2, 5, 3), "f4")
    assert_same(fg.einsum("ij->j", Dual(x, dx)).tangent, dx.sum(0))


@pytest.mark.parametrize("n", [2, 40])
@pytest.mark.parametrize(
    ("first", "last", "options"),
    [("?", "f4", {}), ("i2", "f4", {}), ("f2", "f4", {}), ("i2", "c8", {}), ("?", "?", {"out_dtype": "i4"})],
)
def test_the_order_of_the_steps_does_not_change_the_type_of_a_sum(n, first, last, options):
    a, c = np.full((4, 4), 200).astype(first), np.ones((4, n), last)
    assert_same(
        fg.einsum("ij,jk,kl->il", a, a, Triangular(c) if n > 2 else c, **options),
        precise(a) @ a @ (np.tril(c) if n > 2 else c),
    )


@pytest.mark.parametrize("n", [1, 4])
def test_a_witness_counts_through_the_first_operands_axes(n):
    a = np.float32(np.arange(6) != 3).reshape(1, 2, 3)
    _, found = fg.einsum("ikl,lkj->ij", a, np.zeros((3, 2, n), "f4"), operator=fg.operators.MinPlus(witness=True))
    assert (found == 3).all()


def test_new_sizes_compile_nothing():
    spec = spec_for(
        "abcd,dbi->cia", schedule=fg.Schedule(core="mma", tile=(64, 64, 32), stages=2, swap=False, pack=False)
    )
    shapes = [((3, 5, 7, 9), (9, 5, 11)), ((5, 5, 3, 3), (3, 5, 5))]
    first, second = (spec.plan(*(np.empty(x, "f2") for x in pair)).source for pair in shapes)
    assert first == second


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc, x: np.maximum(acc + x, 0),
        lambda acc, x: acc * (fg.indices(acc)[1] > fg.indices(acc)[0]) + x,
        lambda acc, x: (acc + x).sum(1),
        lambda acc, x: (acc - acc.max((0, 2), keepdims=True), (acc * x).argmax(2)),
        lambda acc, x: acc[..., 0::2] * acc[..., 1::2],
    ],
    ids=["bias", "mask", "sum", "two-passes", "gated"],
)
def test_the_epilogue_sees_the_results_axes(epilogue, rng):
    (a, b), x = operands(rng, "akc,kb", "f4"), small(rng, (5, 1), "f4")
    results, expected = (
        fg.einsum("akc,kb->cab", a, b, x, epilogue=epilogue),
        epilogue(np.einsum("akc,kb->cab", a, b), x),
    )
    for result, wanted in zip(*(y if type(y) is tuple else [y] for y in (results, expected)), strict=True):
        assert_same(result, wanted)


def test_alpha_and_beta_accumulate_into_a_strided_out(rng):
    (a, b), c = operands(rng, "akc,kb"), small(rng, (3, 8, 5), "f2")
    out, product = Placed(c, strides=(1, 17, 3)), np.einsum("akc,kb->cba", a, b)
    fg.einsum("akc,kb->cba", Placed(a).array, Placed(b).array, alpha=2.0, beta=-1.0, out=out.array)
    assert_same(out.values(), 2 * product - c)
    assert_same(fg.einsum("akc,kb->cba", a, b, alpha=0.5), product / 2)


def test_transforms_layouts_and_operators(rng):
    a, b = operands(rng, "aij,jk", "f4")
    scaled = fg.einsum("aij,jk->kia", a, b, transform_a=lambda x: x * fg.indices(x)[0], transform_b=abs)
    assert_same(scaled, np.einsum("aij,jk,a->kia", a, abs(b), np.arange(5)))
    shortest = fg.einsum("aij,jk->ka", a, b, operator=fg.operators.MinPlus())
    assert_same(shortest, (a[..., None] + b).min((1, 2)).T)
    square, infinite = small(rng, (16, 16), "f4"), np.where(np.arange(16)[:, None] == 0, np.inf, b).astype("f4")
    result = fg.einsum("jb,jk->kb", Triangular(square), infinite)
    assert_same(result[:, 1:], (np.tril(square).T @ b).T[:, 1:])
    assert not np.isfinite(result[:, 0]).any()


@pytest.mark.parametrize(
    ("subscripts", "shapes", "options", "message"),
    [
        ("i1,jk", [(2, 2), (2, 2)], {}, "'i1'; a term is letters"),
        ("i..,jk", [(2, 2), (2, 2)], {}, "at most one '...'"),
        ("ij,jk->i->k", [(2, 2), (2, 2)], {}, "'i->k'"),
        ("ij,jk->ii", [(2, 2), (2, 2)], {}, "'i' more than once"),
        ("ij,jk->iz", [(2, 2), (2, 2)], {}, "'z', which no operand has"),
        ("ij,jk", [(2, 2)], {}, "name 2 operands, but 1"),
        ("ij,jk", [(2, 2), (2, 2, 2)], {}, r"operand 1 has shape \(2, 2, 2\), but its subscripts are 'jk'"),
        ("ij,jk", [(2, 3), (4, 2)], {}, "'j' has size 4 in operand 1, but 3"),
        ("ij,jk,ka", [(2, 3), (3, 2), (5, 1)], {}, "'k' has size 5 in operand 2, but 2"),
        ("ii,i", [(1, 3), (3,)], {}, "repeats the subscript 'i' with the sizes 1 and 3"),
        ("...i,...i->i", [(2, 3), (3,)], {}, "must have '...' too"),
        ("...i,...i", [(2, 3), (4, 3)], {}, "an axis of '...' has size 4"),
        ("ij,jk", [(2, 2), (2, 2)], {"beta": 1}, "needs an out"),
        ("i,i,i", [(2,)] * 3, {"transform_a": abs}, "one of two operands"),
        ("i", [(2,)], {"operator": fg.operators.MinPlus()}, "MinPlus takes two operands"),
    ],
)
def test_bad_calls(subscripts, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        fg.einsum(subscripts, *(np.ones(shape, "f2") for shape in shapes), **options)


WIDE = {"a": 24, "b": 16, "c": 8, "d": 40, "e": 3, "f": 8}


@pytest.mark.parametrize(
    ("subscripts", "fields", "routes"),
    [
        ("dcaf,fb->cbda", {"loop": "multistage"}, ("cp.async", "predicated")),
        ("cfda,bf->dbca", {"loop": "multistage", "pack": False}, ("cp.async", "predicated")),
        ("acf,bdf->dcba", {"pack": True}, ("", "predicated")),
        ("cad,dcb->ba", {"pack": True}, ("", "")),
        ("dac,bcd->ab", {"pack": True}, ("packed", "")),
        ("afed,bf->dbea", {"pack": True}, ("packed", "")),
    ],
)
@pytest.mark.parametrize("dtype", ["f2", "f8", "i1"])
def test_permuted_modes_move_as_vectors(subscripts, fields, routes, dtype, rng):
    a, b = (small(rng, [WIDE[x] for x in term], dtype) for term in subscripts.partition("->")[0].split(","))
    spec, expected = spec_for(subscripts, schedule=fg.Schedule(**fields)), np.einsum(subscripts, precise(a), b)
    out = Placed(np.full(expected.shape, 77, "i4" if dtype == "i1" else dtype))
    spec(Placed(a).array, Placed(b).array, out=out.array)
    assert_same(out.values(), expected)
    plan = spec.plan(a, b, arch="H100")
    assert dtype != "f2" or (all(x in plan.explain() for x in routes) and plan.problem.results[0].is_copyable)


@pytest.mark.parametrize("subscripts", ["adb,cd->cba", "abd,adc->cba"])
def test_a_result_that_runs_against_its_operand_is_stored_and_then_transposed(subscripts, rng, monkeypatch):
    monkeypatch.setattr(modes, "STAGED_FROM", 0)
    a, b = (small(rng, [WIDE[x] for x in term], "f2") for term in subscripts.partition("->")[0].split(","))
    out, spec = np.ones((8, 16, 24), "f2"), spec_for(subscripts, epilogue=np.add)
    assert spec.plan(a, b, out, out=out).kernels[-1].name == "pack"
    assert_same(spec(a, b, out, out=out), np.einsum(subscripts, precise(a), b) + 1)
    assert spec_for(subscripts, workspace=0).plan(a, b).workspace_bytes == 0


def test_scalars_among_the_operands_can_be_used_again():
    v = np.arange(3, dtype="f4")
    for scale in (2.0, 3.0):
        assert_same(fg.einsum("i,i,j->j", v, v, v), 5 * v)
        assert_same(fg.einsum("i,->i", v, scale), scale * v)


def test_a_witness_counts_through_an_axis_that_one_operand_broadcasts():
    a, b = np.zeros((1, 1, 3), "f4"), np.ones((3, 2, 1), "f4")
    b[1, 0] = 0
    assert fg.einsum("ijk,kjl->il", a, b, operator=fg.operators.MinPlus(witness=True))[1] == 1


def test_errors_count_the_operands_as_the_caller_does():
    a = np.ones((2, 2), "f4")
    with pytest.raises(ValueError, match="name 1 operands, but 2 were given"):
        fg.einsum("ij", a, a)
    with pytest.raises(ValueError, match=r"operands\[0\] has \(3,\)"):
        fg.einsum("ij,jk", a, a, np.ones(3), epilogue=np.add, alpha=2)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,ij->ij", [(5, 7)] * 2),
        ("ij,jk->kij", [(5, 7), (7, 3)]),
        ("iij,xj->ji", [(4, 4, 3), (1, 3)]),
        (",", [()] * 2),
    ],
)
def test_with_nothing_to_sum_there_is_no_main_loop(rng, subscripts, shapes, monkeypatch):
    monkeypatch.setattr("flexgemm.planning.passes.sweep", None)
    a, b = (np.asarray(rng.integers(-9, 9, shape), np.float16) for shape in shapes)
    found, total = fg.einsum(subscripts, a, b, epilogue=lambda acc: (acc - acc.max(), acc.sum()))
    expected = np.einsum(subscripts, a, b)
    assert found.dtype == np.float16 and np.array_equal(found, expected - expected.max())
    assert total == expected.sum(dtype=np.float32)


@pytest.mark.parametrize("sublists", [([0, 1], [1, 2], [2, 0]), ([30, 1], (1, 2)), ([..., 51], np.array([51, 0]))])
def test_sublists(rng, sublists):
    a, b = small(rng, (3, 4), "f4"), small(rng, (4, 5), "f4")
    given = a, sublists[0], b, *sublists[1:]
    assert_same(fg.einsum(*given, alpha=2, optimize="greedy"), 2 * np.einsum(*given))


@pytest.mark.parametrize(
    ("rest", "error"),
    [((), TypeError), (("ij",), TypeError), ((np.eye(2),), TypeError), (([0, 52],), ValueError), (([0],), ValueError)],
)
def test_bad_sublists(rest, error):
    with pytest.raises(error, match="subscripts"):
        fg.einsum(np.eye(2), *rest)
