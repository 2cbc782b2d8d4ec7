"""`fg.ragged_matmul`, against a product for each group."""

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.layouts import Gather, Scaled, Scatter, Triangular

from .support import Placed, assert_same, bf16, e4m3, precise, small

SIZES = [3, 0, 141, 64, 1, 0]
ROWS = 230


def groups_of(sizes, rows):
    """Each row's group, or -1."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    return np.pad(groups, (0, rows - len(groups)), constant_values=-1)


def expected(x, w, sizes, epilogue=lambda acc, groups: acc):
    groups = groups_of(sizes, len(x))
    result = epilogue(np.einsum("tk,tkn->tn", precise(x), precise(w)[groups]), groups)
    return np.where((groups >= 0).reshape(-1, *[1] * (result.ndim - 1)), result, 0)


def layer(rng, dtype="f2", k=40, n=72):
    return small(rng, (ROWS, k), dtype), small(rng, (len(SIZES), k, n), dtype)


def hopper(**fields):
    return pytest.param({"core": "wgmma", **fields}, marks=pytest.mark.hopper)


SCHEDULES = [
    *({"core": "mma", "swap": swap} for swap in (False, True)),
    {"core": "scalar", "pack": False},
    hopper(tile=(64, 64, 64), cluster=(2, 1), swap=False),
    hopper(tile=(64, 32, 64), cluster=(2, 2), swap=True),
    hopper(tile=(128, 64, 16), warps=(8, 1), stages=2, cluster=(1, 2), pingpong=False, swap=False),
    hopper(tile=(64, 32, 64), pingpong=True, swap=False),
]


@pytest.mark.parametrize("fields", SCHEDULES, ids=str)
@pytest.mark.parametrize("order", "CF")
def test_groups_start_at_any_row(fields, order, rng):
    (x, w), bias, scales = layer(rng), small(rng, (len(SIZES), 72), "f2"), small(rng, (ROWS + 2, 1), "f4")[:ROWS]
    out = Placed(np.full((ROWS, 72), 77, "f2", order))
    arrays = [Placed(y).array for y in (np.asarray(x, order=order), w, np.int32(SIZES), bias, scales)]
    options = {"out": out.array, "schedule": fg.Schedule(**fields)}
    fg.ragged_matmul(*arrays, epilogue=lambda acc, bias, scales: acc * scales + fg.per_group(bias) + 1, **options)
    assert_same(out.values(), expected(x, w, SIZES, lambda acc, groups: acc * scales + bias[groups] + 1))


@pytest.mark.parametrize("dtype", [bf16, e4m3, "f4", "f8", "i1", "c8"], ids=str)
def test_types(dtype, rng):
    x, w = layer(rng, dtype, 33, 17)
    assert_same(fg.ragged_matmul(x, w, SIZES), expected(x, w, SIZES))


@pytest.mark.parametrize(("given", "clamped"), [([-5, 3, 2**40], [0, 3, 17]), ([15, 2**63 - 1, 4], [15, 5, 0])])
def test_sizes_on_the_device_are_clamped(given, clamped, rng):
    x, w, out = small(rng, (20, 16), "f2"), small(rng, (3, 16, 8), "f2"), Placed(np.ones((20, 8), "f2"))
    fg.ragged_matmul(*(Placed(y).array for y in (x, w, np.int64(given))), out=out.array)
    assert_same(out.values(), expected(x, w, clamped))


def test_a_top_two_layer(rng):
    tokens, (up, down) = small(rng, (50, 16), "f4"), (small(rng, (4, *shape), "f4") for shape in ((16, 48), (24, 16)))
    chosen, gates = np.argsort(rng.random((50, 4)))[:, :2].ravel(), small(rng, (100, 1), "f4")
    order, sizes, bias = np.argsort(chosen, kind="stable"), np.bincount(chosen, minlength=4), small(rng, (4, 48), "f4")

    def gated(acc, bias):
        return (acc + bias)[..., 0::2] * np.maximum((acc + bias)[..., 1::2], 0)

    hidden = fg.ragged_matmul(Gather(tokens, order // 2), up, sizes, fg.per_group(bias), epilogue=gated)
    result = np.zeros_like(tokens)
    fg.ragged_matmul(hidden, down, sizes, gates[order], epilogue=np.multiply, out=Scatter(result, order // 2, np.add))
    each = gated(np.einsum("tk,tkn->tn", tokens.repeat(2, 0), up[chosen]), bias[chosen])
    assert_same(result, (np.einsum("tk,tkn->tn", each, down[chosen]) * gates).reshape(50, 2, 16).sum(1))


@pytest.mark.parametrize("swap", [False, True])
def test_rows_can_be_reduced(swap, rng):
    (x, w), gains = layer(rng), small(rng, len(SIZES), "f4")
    top, centred = fg.ragged_matmul(
        x,
        w,
        SIZES,
        fg.per_group(gains),
        epilogue=lambda acc, gain: ((acc * gain + 1).max(1), acc - acc.min(1, keepdims=True)),
        schedule=fg.Schedule(swap=swap),
    )
    assert_same(top, expected(x, w, SIZES, lambda acc, groups: (acc * gains[groups, None] + 1).max(1)))
    assert_same(centred, expected(x, w, SIZES, lambda acc, _: acc - acc.min(1, keepdims=True)))


def test_a_result_that_is_not_by_row_is_left_whole():
    x, w = np.ones((8, 8), "f4"), np.ones((3, 8, 8), "f4")
    sums, doubled = fg.ragged_matmul(x, w, [3, 0, 4], x[0], epilogue=lambda acc, row: ((acc + 1).sum(1), row * 2))
    assert (sums.tolist(), doubled.tolist()) == ([72] * 7 + [0], [2] * 8)


def test_other_components(rng):
    x, w = layer(rng, "f4", 32, 32)
    groups = groups_of(SIZES, ROWS)
    shortest = fg.ragged_matmul(x, w, SIZES, operator=fg.operators.MinPlus())
    assert_same(shortest, np.where(groups[:, None] >= 0, (x[..., None] + w[groups]).min(1), 0))
    assert_same(fg.ragged_matmul(x, Triangular(w), SIZES, transform_a=abs), expected(abs(x), np.tril(w), SIZES))
    scales = small(rng, (ROWS, 1), "f4")
    scaled = fg.ragged_matmul(Scaled(x.astype(e4m3), scales), w.astype(e4m3), SIZES)
    assert_same(scaled, expected(x * scales, w, SIZES))


@pytest.mark.parametrize(("dtype", "fields"), [("f4", {}), ("f8", {"precision": "high"})])
def test_methods_that_pack_and_retry(dtype, fields, rng):
    x, w = layer(rng, dtype, 32, 16)
    for x[5, 0] in (1, np.inf):
        result = fg.ragged_matmul(x, w, SIZES, schedule=fg.Schedule(core="mma"), **fields)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(result, expected(x, w, SIZES), atol=1e-12)


@pytest.mark.parametrize(
    ("shapes", "sizes", "options", "error", "message"),
    [
        (((8, 4), (2, 4, 4)), [3, -1], {}, ValueError, r"group_sizes\[1\] is negative"),
        (((8, 4), (2, 4, 4)), [3, 6], {}, ValueError, "add up to 9, but x has 8 rows"),
        (((8, 4), (2, 4, 4)), [3.0, 1], {}, TypeError, "must be integers"),
        (((8, 4), (2, 4, 4)), [3], {}, ValueError, r"not \(8, 4\), \(2, 4, 4\), \(1,\)"),
        (((8, 4), (2, 5, 4)), [3, 1], {}, ValueError, "inner sizes differ"),
        (((8, 4), (2, 4, 4)), [3, 1], {"epilogue": lambda acc: acc.sum(0)}, ValueError, "not across rows"),
        (((8, 4), (2, 4, 4)), [3, 1], {"epilogue": lambda acc: acc.sum(1).sum()}, ValueError, "not across rows"),
        (((4, 8), (8, 4)), [3, 1], {"operator": fg.operators.MinPlus(witness=True)}, TypeError, "witness"),
        (((8, 4), (2, 4, 4)), [3, 1], {"epilogue": fg.per_group}, ValueError, "each of 2 groups"),
        (((8, 4), (2, 4, 4)), [3, 1], {"schedule": fg.Schedule(split=2)}, ValueError, "no groups"),
    ],
)
def test_bad_calls(shapes, sizes, options, error, message):
    with pytest.raises(error, match=message):
        fg.ragged_matmul(*(np.ones(shape, "f2") for shape in shapes), sizes, **options)


def test_per_group_needs_groups():
    with pytest.raises(TypeError, match="in a ragged_matmul"):
        fg.matmul(*np.ones((2, 4, 4)), fg.per_group(np.ones(4)), epilogue=np.add)


def by_group(x, w, sizes, product=np.matmul):
    cuts = np.cumsum(sizes)
    pairs = zip(np.split(precise(x), cuts, 1)[:-1], np.split(precise(w), cuts)[:-1], strict=True)
    return np.stack([product(*pair) for pair in pairs])


@pytest.mark.parametrize(("dtype", "fields"), [("f2", {}), ("f4", {"core": "mma"}), ("i1", {}), (e4m3, {}), ("f8", {})])
def test_groups_along_k(dtype, fields, rng):
    x, dy, bias = small(rng, (ROWS, 24), dtype).T, small(rng, (ROWS, 40), dtype), small(rng, (len(SIZES), 1, 40), dtype)
    result = fg.ragged_matmul(x, dy, SIZES, bias, epilogue=np.add, schedule=fg.Schedule(**fields))
    assert_same(result, by_group(x, dy, SIZES) + bias)


def test_groups_along_k_keep_apart(rng):
    """No group sees another's Inf, nor a transform the padding, nor a semiring any zero."""
    x, w, sizes = small(rng, (8, 20), "f4"), small(rng, (20, 8), "f4"), [7, 0, 9]
    shortest = fg.ragged_matmul(x + 9, w, sizes, operator=fg.operators.MinPlus())
    assert_same(shortest, by_group(x + 9, w, sizes, lambda a, b: (a[..., None] + b).min(1, initial=np.inf)))
    x[:, 6], w[17] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_same(fg.ragged_matmul(x, w, sizes, transform_b=lambda y: y + 1), by_group(x, w + 1, sizes))
    clamped = fg.ragged_matmul(*(Placed(y).array for y in (w[:16].T, w[:16], np.int8([-1, 9, 100, 3]))))
    assert_same(clamped, by_group(w[:16].T, w[:16], [0, 9, 7, 0]))


@pytest.mark.parametrize("key", [None, slice(3), slice(None, None, -1)])
def test_results_must_keep_the_rows_in_place(key):
    with pytest.raises(ValueError, match="rows as its first axis"):
        fg.ragged_matmul(np.ones((4, 2)), np.ones((1, 2, 3)), [2], epilogue=lambda x: (x + 1).sum(1)[key])


@pytest.mark.parametrize("operator", [fg.operators.ScaledSplit(), fg.operators.Ozaki()], ids=str)
def test_a_row_is_not_scaled_by_other_groups_along_k(operator):
    with pytest.raises(TypeError, match="scales whole rows"):
        fg.ragged_matmul(np.ones((2, 4), "f4"), np.ones((4, 2), "f4"), [3], operator=operator)


def test_sizes_past_any_integer_type_are_too_large():
    with pytest.raises(ValueError, match="add up to"):
        fg.ragged_matmul(np.ones((4, 2)), np.ones((2, 2, 3)), [2**70, 0])
