"""`fg.grouped_matmul`, against a product for each pair."""

import numpy as np
import pytest

import flexgemm as fg
from flexgemm.calling.groups import kinds
from flexgemm.layouts import Dual, Im2col, Scaled, Triangular
from flexgemm.planning import precision
from flexgemm.planning.grouping import engines, tables

from .support import Placed, assert_same, bf16, e4m3, exact, small

SIZES = [(40, 72, 24), (1, 1, 1), (0, 5, 3), (70, 9, 130), (5, 0, 3), (33, 130, 0), (7, 3, 67)]  # M, N, K
ALIGNED = [(16, 64, 32), (136, 200, 72), (8, 8, 8), (64, 24, 264)]


def pairs(rng, sizes, dtype="f2", orders="CC"):
    lefts = [small(rng, (m, k), dtype, orders[0]) for m, _, k in sizes]
    return lefts, [small(rng, (k, n), dtype, orders[1]) for _, n, k in sizes]


def assert_all_same(results, expected):
    assert type(results) is list
    for result, wanted in zip(results, expected, strict=True):
        for x, y in zip(*(z if type(z) is tuple else [z] for z in (result, wanted)), strict=True):
            assert_same(x, y)


def checked(lefts, rights, *operands, **fields):
    spec = fg.Gemm(**fields)
    assert_all_same(fg.grouped_matmul(lefts, rights, *operands, **fields), spec.reference(lefts, rights, *operands))
    return spec.plan(lefts, rights, *operands)


def placed(arrays):
    return [Placed(x).array for x in arrays]


@pytest.mark.parametrize("dtype", ["f2", bf16, e4m3, "f4", "f8", "i1", "i4", "c8", "c16", "?"], ids=str)
def test_any_sizes_and_types_take_one_launch(dtype, rng):
    plan = checked(*pairs(rng, SIZES, dtype))
    assert len(plan.kernels) == 1 and not plan.alone
    assert [x is None for x in plan.schedules] == [0 in size[:2] for size in SIZES]


@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
@pytest.mark.parametrize("sizes", [SIZES, ALIGNED], ids=["odd", "aligned"])
def test_results_stay_inside_their_arrays(orders, sizes, rng):
    lefts, rights = pairs(rng, sizes, "f2", orders)
    outs = [Placed(np.full((m, n), 77, "f2", orders[1])) for m, n, _ in sizes]
    returned = fg.grouped_matmul(placed(lefts), placed(rights), out=[x.array for x in outs])
    assert all(x is y.array for x, y in zip(returned, outs, strict=True))
    assert_all_same([x.values() for x in outs], map(exact, lefts, rights))


def test_products_of_different_types_and_strides(rng):
    lefts, rights = pairs(rng, [(9, 20, 33)] * 5, "f4")
    lefts[1], rights[1] = lefts[1].astype("f2"), rights[1].astype("f2")
    lefts[2], rights[3], lefts[4] = lefts[2][::-1, ::-1], np.broadcast_to(rights[3][:1], (33, 20)), lefts[4][0]
    assert len(checked(lefts, rights).kernels) == 1


def test_one_launch_has_several_shapes_of_tile(rng):
    sizes = [(512, 512, 64)] * 40 + [(16, 16, 1024), (512, 64, 64)]
    lefts, rights = (
        [np.empty(shape, bf16) for shape in shapes]
        for shapes in zip(*(((m, k), (k, n)) for m, n, k in sizes), strict=True)
    )
    plan = fg.Gemm().plan(lefts, rights, arch="H100")
    assert len(plan.kernels) == 1 and plan.kernels[0].resources.spilled_bytes == 0
    assert plan.schedules[-2].tile[:2] == (32, 32) and plan.schedules[0].tile[0] >= 64
    assert "(32, 32" in plan.explain() and "batching" in plan.explain()
    few = fg.Gemm().plan(lefts[:1], rights[:1], arch="H100")  # alone, it needs small tiles to fill the GPU
    assert few.schedules[0].tile[:2] < plan.schedules[0].tile[:2]


@pytest.mark.parametrize("batching", engines.BATCHINGS)
def test_every_batching_computes_each_tile_once(batching, rng):
    sizes = [(70, 100, 16), (33, 33, 300), (100, 130, 8), (32, 32, 40)]
    (lefts, rights), outs = pairs(rng, sizes), [np.ones((m, n), "f2") for m, n, _ in sizes]
    spec = fg.Gemm(epilogue=np.add, schedule=fg.Schedule(tile=(32, 32, 32)))
    plan = spec.plan(lefts, rights, outs, out=outs, batching=batching)
    assert_all_same(plan(), (exact(*pair) + 1 for pair in zip(lefts, rights, strict=True)))
    assert plan.batchings == (batching,)
    assert plan.kernels[0].launch.blocks == {"none": 37, "binary": 4 + 17}.get(batching, plan.kernels[0].launch.blocks)


def test_epilogues_take_lists_and_shared_operands(rng):
    lefts, rights = pairs(rng, SIZES)
    biases, rows = [small(rng, n, "f2") for _, n, _ in SIZES], [small(rng, (m, 1), "f4") for m, _, _ in SIZES]

    def epilogue(acc, bias, row, gain, shifts, flag):
        return np.maximum(acc * gain + bias, row) + shifts * flag, acc > 0

    plan = checked(lefts, rights, biases, rows, 2.0, list(range(-3, 4)), True, epilogue=epilogue, transform_a=abs)
    assert len(plan.kernels) == 1 and not plan.alone


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda acc: acc + acc.shape[1],
        lambda acc: acc + len(acc),
        lambda acc: acc * 2 if np.shape(acc)[0] > 20 else acc,
        lambda acc: acc + acc.size,
        lambda acc: acc[:, ::-1],
        lambda acc: acc[:, 0::2] * acc[:, 1::2],
    ],
    ids=["shape", "len", "branch", "size", "reversed", "gated"],
)
def test_a_function_that_uses_the_sizes_sees_each_products_own(epilogue, rng):
    assert not checked(*pairs(rng, [(8, 16, 8), (24, 8, 16)], "f4"), epilogue=epilogue).alone


def test_new_sizes_are_neither_traced_nor_compiled(rng, monkeypatch):
    spec, posed = fg.Gemm(epilogue=lambda acc: np.where(acc > fg.indices(acc)[1], acc, np.zeros_like(acc))), []
    first = spec.plan(*pairs(rng, [(9, 17, 33), (30, 5, 61)]))
    monkeypatch.setattr(kinds.Arguments, "posed", lambda *arguments: posed.append(arguments))
    second = spec.plan(*pairs(rng, [(11, 3, 35), (5, 21, 47), (3, 3, 3)]))
    assert second.kernels[0].source == first.kernels[0].source and not posed


def test_other_components(rng):
    lefts, rights = pairs(rng, [(20, 12, 20), (33, 40, 33)], "f4")
    for fields in ({"operator": fg.operators.MinPlus()}, {"operator": fg.operators.MinPlus(witness=True)}):
        assert not checked(lefts, rights, **fields).alone
    rights[0][0, 0] = np.inf  # only some of the triangle's rows meet it
    with np.errstate(invalid="ignore"):
        assert not checked([Triangular(x, lower=False) for x in lefts], rights).alone
    scaled = [Scaled(x.astype(e4m3), small(rng, (len(x), 1), "f4")) for x in lefts]
    assert not checked(scaled, [np.ones(x.shape, e4m3) for x in rights]).alone
    (result,) = fg.grouped_matmul([Dual(lefts[1], 2 * lefts[1])], rights[1:])
    assert_same(result.tangent, 2 * exact(lefts[1], rights[1]))


@pytest.mark.parametrize("channels_last", [False, True])
def test_convolutions_of_different_windows_share_a_launch(channels_last, rng):
    images = small(rng, (6, 7, 8), "f2").transpose(2, 0, 1)
    rights = [Im2col(images, n, padding=n // 2, channels_last=channels_last) for n in (1, 3, 5)]
    plan = checked([small(rng, (12, x.shape[0]), "f2") for x in rights], rights)
    assert len(plan.kernels) == 1 and not plan.alone


def test_what_cannot_join_takes_a_call_of_its_own(rng, monkeypatch):
    lefts, rights = pairs(rng, [(9, 8, 16), (40, 40, 40), (5, 6, 7)], "f4")
    assert checked(lefts, rights, epilogue=lambda acc: acc.sum(1)).alone == (0, 1, 2)
    monkeypatch.setattr(kinds, "LARGE", 40**3)
    lefts[2] = small(rng, (2, 5, 7), "f4")
    assert checked(lefts, rights).alone == (1, 2)


def test_a_full_table_goes_on_in_another_launch(rng, monkeypatch):
    monkeypatch.setattr(tables, "CAPACITIES", (512,))
    assert len(checked(*pairs(rng, [(n, 3, 2) for n in range(1, 20)])).kernels) > 2


def test_float32_is_split_in_the_loop_and_a_tile_retries_by_itself(rng, monkeypatch):
    monkeypatch.setattr(precision, "GROUP_SPLIT_FROM", 0)
    sizes = [(70, 40, 104), (33, 65, 101)]
    lefts, rights = ([rng.standard_normal(x.shape, "f4") for x in side] for side in pairs(rng, sizes))
    lefts[0][3, 5], lefts[1][32, 80] = np.inf, 1e-38
    outs = [np.ones((m, n), "f4") for m, n, _ in sizes]
    plan = fg.Gemm(epilogue=np.add).plan(lefts, rights, outs, out=outs)
    assert {x.core for x in plan.schedules} == {"mma"} and len(plan.kernels) == 1
    for result, a, b in zip(plan(), lefts, rights, strict=True):
        np.testing.assert_allclose(result, exact(a, b) + 1, atol=3e-5)


def test_a_plan_runs_on_its_own_arrays_or_on_others(rng):
    (lefts, rights), others = pairs(rng, ALIGNED), pairs(rng, SIZES)
    a, outs = [Placed(x) for x in lefts], [Placed(np.ones((m, n), "f2")) for m, n, _ in ALIGNED]
    plan = fg.Gemm().plan([x.array for x in a], placed(rights), out=[x.array for x in outs])
    plan()
    assert_all_same([x.values() for x in outs], map(exact, lefts, rights))
    assert_all_same(plan(*others), map(exact, *others))
    assert_all_same(fg.Gemm()(*others), map(exact, *others))


def test_outs_may_be_columns_of_one_matrix_or_their_own_inputs(rng):
    a, rights = small(rng, (20, 16), "f4"), [small(rng, (16, n), "f4") for n in (8, 16)]
    whole = Placed(np.zeros((20, 24), "f4"))
    fg.grouped_matmul(
        placed([a]) * 2, placed(rights), out=[whole.view((20, 8), (24, 1)), whole.view((20, 16), (24, 1), 8)]
    )
    assert_same(whole.values(), a @ np.hstack(rights))
    lefts = [small(rng, (70, 70), "f4") for _ in "ab"]
    arrays = placed(lefts)
    assert_all_same(fg.grouped_matmul(arrays, arrays, out=arrays), (x @ x for x in lefts))


@pytest.mark.parametrize("mirrored", [False, True])
def test_an_out_may_not_overlap_another_product(mirrored, rng):
    x, y, z = (Placed(w).array if mirrored else w for w in small(rng, (3, 8, 8), "f4").copy())
    with pytest.raises(ValueError, match=r"out\[1\] shares its memory with an array of product 0"):
        fg.grouped_matmul([x, y], [x, y], out=[z, x])
    with pytest.raises(ValueError, match=r"out\[.\] shares its memory with an array of product"):
        fg.grouped_matmul([x, y], [x, y], out=[z, z])


ONES = np.ones((4, 4), "f2")


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (([ONES] * 3, [ONES] * 2), {}, ValueError, r"lefts has 3 items, but rights has 2: there is no rights\[2\]"),
        (
            ([ONES], [ONES], [ONES] * 2),
            {"epilogue": np.add},
            ValueError,
            r"operands\[0\] has 2: there is no lefts\[1\]",
        ),
        (([ONES] * 3, [ONES, ONES, ONES[:3]]), {}, ValueError, "product 2: .* inner sizes differ: 4 and 3"),
        (
            ([ONES] * 2, [ONES] * 2, [ONES, ONES[:3]]),
            {"epilogue": np.add},
            ValueError,
            "product 1: .* do not broadcast",
        ),
        (
            ([ONES] * 2, [ONES] * 2),
            {"out": [ONES.copy(), np.ones((4, 5), "f2")]},
            ValueError,
            "product 1: out has shape",
        ),
        (([ONES, "x"], [ONES] * 2), {}, TypeError, r"lefts\[1\] must be an array"),
        (([ONES, ONES], [ONES, None]), {}, TypeError, r"rights\[1\] must be an array or a layout"),
        ((ONES, [ONES]), {}, TypeError, "lefts must be a list"),
        (([ONES], [ONES]), {"out": [np.broadcast_to(ONES[0], (4, 4))]}, ValueError, "product 0: out has elements that"),
        (([ONES], [ONES]), {"batching": "fast"}, ValueError, "one of none, threshold"),
        (([ONES], [ONES]), {"tile": 3}, TypeError, "unknown keyword 'tile'"),
    ],
)
def test_bad_calls(arguments, options, error, message):
    with pytest.raises(error, match=message):
        fg.grouped_matmul(*arguments, **options)


def test_an_outs_indices_may_be_read_only(rng):
    (a,), (b,) = pairs(rng, [(3, 5, 4)])
    rows, out = np.array([2, 0, 1]), np.zeros((3, 5), "f2")
    rows.flags.writeable = False
    fg.grouped_matmul([a], [b], out=[fg.layouts.Scatter(out, rows)], epilogue=fg.epilogues.Scale(2.0))
    assert_same(out[rows], 2 * exact(a, b))
    out.flags.writeable = False
    with pytest.raises(ValueError, match=r"out\[0\].matrix is read-only"):
        fg.grouped_matmul([a], [b], out=[fg.layouts.Scatter(out, rows)])


def test_no_products():
    assert fg.grouped_matmul([], []) == []


@pytest.mark.gpu
@pytest.mark.parametrize("planned", [False, True])
def test_a_graph_captures_it(planned):
    torch = pytest.importorskip("torch")
    lefts, rights = (
        [torch.randn(shape, device="cuda") for shape in x] for x in ([(9, 33), (70, 8)], [(33, 5), (8, 64)])
    )
    run = fg.Gemm().plan(lefts, rights) if planned else lambda: fg.grouped_matmul(lefts, rights)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run()
    fg.grouped_matmul([torch.zeros_like(x) for x in lefts], rights)  # which rewrites the table
    lefts[1].mul_(2)
    graph.replay()
    torch.testing.assert_close(results, [a @ b for a, b in zip(lefts, rights, strict=True)])


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_bad_out_is_refused_before_any_product_runs(rng, batch):
    lefts, rights = ([Placed(small(rng, (*x, 3, 3))).array for x in ((), batch)] for _ in range(2))
    good, shared = Placed(np.zeros((3, 3), "f2")), Placed(np.zeros((*batch, 3, 3), "f2"))
    with pytest.raises(ValueError, match="product 1: out has elements that share their memory"):
        fg.grouped_matmul(lefts, rights, out=[good.array, shared.view((*batch, 3, 3), (0, 3, 1) if batch else (0, 1))])
    with pytest.raises(TypeError, match=r"out\[1\] is None"):
        fg.grouped_matmul(lefts, rights, out=[good.array, None])
    assert not good.values().any()


def test_what_a_function_raises_at_stand_in_sizes_does_not_escape(rng):
    a, b, scales = small(rng, (2, 3)), small(rng, (3, 4)), {4: 2}
    assert_same(fg.grouped_matmul([a], [b], epilogue=lambda x: x * scales[x.shape[1]])[0], 2 * (a @ b))
