"""`matmul` and `gemm`: NumPy's shapes and types, BLAS's rules, and overlap."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

import flexgemm as fg

from .support import Placed, assert_same, bf16, checked_product, e4m3, e5m2, exact, small
from .test_schedules import operands


@pytest.mark.parametrize("dtype", ["f2", "f4"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)), ((40,), (40, 24)), ((24, 40), (40,)), ((1, 1), (1, 1)), ((33, 1), (1, 17)),
        ((3, 7, 5), (5,)), ((5,), (2, 5, 3)), ((2, 1, 4, 5), (3, 5, 6)), ((1, 4, 5), (5, 6)),
        ((0, 4), (4, 3)), ((3, 4), (4, 0)), ((3, 0), (0, 4)), ((0,), (0,)), ((0, 3, 4), (4, 5)), ((2, 3, 0), (0, 5)),
    ],
    ids=str,
)  # fmt: skip
def test_shapes_are_numpys(left, right, dtype, rng):
    a, b = small(rng, left, dtype), small(rng, right, dtype)
    result = fg.matmul(a, b)
    assert type(result) is type(a @ b) and result.dtype == dtype
    assert_same(result, exact(a, b))
    assert_same(fg.Gemm().reference(a, b), exact(a, b))


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        *((dtype, dtype, dtype) for dtype in ("f2", bf16, "f4", "f8", "i2", "i4", "i8", "u2", "u4", "u8")),
        ("i1", "i1", "i4"), ("u1", "u1", "i4"), ("u1", "i1", "i4"), ("?", "i1", "i4"), ("i1", "i2", "i2"),
        (e4m3, e4m3, "f4"), (e5m2, e4m3, "f4"), (e4m3, bf16, bf16), ("i1", "f2", "f2"), ("f2", bf16, "f4"),
        ("f2", "f8", "f8"), ("i4", "f4", "f8"), ("?", "f4", "f4"), ("u4", "i4", "i8"),
    ],
    ids=str,
)  # fmt: skip
def test_types_promote(left, right, result, rng):
    a, b = small(rng, (35, 48), left), small(rng, (48, 21), right, "F")
    product = fg.matmul(a, b)
    assert product.dtype == result
    assert_same(product, exact(a, b))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i4", "u4", "i8", "u8"])
def test_integers_are_exact_and_wrap(dtype, rng):
    limits = np.iinfo(dtype)
    a, b = rng.integers(limits.min, limits.max, (2, 40, 40), dtype, endpoint=True)
    expected = a.astype("i4") @ b.astype("i4") if limits.bits == 8 else a @ b
    np.testing.assert_array_equal(fg.matmul(a, b), expected, strict=True)
    np.testing.assert_array_equal(fg.Gemm().reference(a, b), expected, strict=True)


def test_booleans_give_or_and_or_counts(rng):
    a, b = rng.random((2, 50, 50)) < 0.1
    np.testing.assert_array_equal(fg.matmul(a, b), a @ b, strict=True)
    np.testing.assert_array_equal(fg.matmul(a, b, out_dtype="i2"), a.astype("i2") @ b, strict=True)


@pytest.mark.parametrize(("dtype", "epsilon"), [("f2", 2**-11), (bf16, 2**-8), ("f4", 2**-24), ("f8", 2**-53)], ids=str)
def test_floats_accumulate_in_at_least_32_bits(dtype, epsilon, rng):
    a, b = rng.standard_normal((24, 2000)).astype(dtype), rng.standard_normal((2000, 40)).astype(dtype)
    wide = a.astype(np.longdouble if dtype == "f8" else "f8") @ b.astype("f8")
    bound = epsilon * np.abs(wide) + 8 * min(epsilon, 2**-24) * exact(np.abs(a), np.abs(b))
    result = fg.matmul(a, b)
    assert (np.abs(result.astype("f8") - wide) <= bound).all()
    assert result.tobytes() == fg.matmul(a, b).tobytes()


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_inf_and_nan_reach_only_their_own_rows(dtype, rng):
    a, b = small(rng, (20, 19), dtype), small(rng, (19, 24), dtype)
    a[3, 18], a[4, 0], b[18, 7] = np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        assert_same(fg.matmul(a, b), (a.astype("f8")[:, :, None] * b).sum(1))


def test_casts_to_fp8_saturate():
    result = fg.matmul(np.float16([[30], [-30], [1]]), np.float16([[30, 2]]), out_dtype=e4m3)
    assert result.astype("f4").tolist() == [[448, 60], [-448, -60], [30, 2]]


def test_the_gram_matrix_of_the_digits_is_exact():
    x = load_digits().data
    gram = fg.matmul(x.astype("f2"), x.astype("f2").T, out_dtype=np.float32)
    np.testing.assert_array_equal(gram, np.float32(x @ x.T), strict=True)


def test_host_arrays_of_any_kind(rng):
    a, b = small(rng, (9, 12), "f4"), small(rng, (12, 10), "f4")
    misaligned = np.zeros(a.nbytes + 1, "u1")[1:].view("f4").reshape(a.shape)
    misaligned[...] = a
    for left in (
        a.astype(">f4"),
        misaligned,
        np.broadcast_to(a[0], a.shape),
        a[::-1, ::-1],
        a.repeat(9, 1)[:, ::9],
        a.tolist(),
    ):
        assert_same(fg.matmul(left, b), exact(np.array(left), b))
    frame = np.full((11, 30), 7, ">f4")
    assert fg.matmul(a, b, out=frame[-2:0:-1, ::3]).base is frame
    assert_same(frame[-2:0:-1, ::3].astype("f4"), exact(a, b))
    assert (frame[:, 1::3] == 7).all() and (frame[[0, -1]] == 7).all()


@pytest.mark.parametrize("dtype", ["f2", "f8", "i4"])
def test_gemm_updates_c_in_place(dtype, rng):
    a, b, c = (small(rng, shape, dtype) for shape in ((70, 24), (24, 40), (70, 40)))
    for alpha, beta in [(2, -3), (np.int64(-1), 1), (1, 0), (0, 2), (0, 0)]:
        updated = c.copy()
        assert fg.gemm(a, b, updated, alpha=alpha, beta=beta) is updated
        assert_same(updated, alpha * exact(a, b) + beta * c)


def test_gemm_takes_an_epilogue_and_another_out(rng):
    a, b, c, bias = (small(rng, shape) for shape in ((30, 24), (24, 40), (30, 40), (40,)))
    before, out = c.copy(), np.zeros((30, 40), "f4")
    fg.gemm(a, b, c, bias, alpha=np.float64(0.5), beta=0.25, out=out, epilogue=lambda x, bias: np.maximum(x + bias, 0))
    assert_same(out, np.maximum(0.5 * exact(a, b) + 0.25 * c + bias, 0))
    assert_same(c, before)


SMALL_TILES = fg.Schedule(core="scalar", tile=(16, 16, 16), warps=(1, 1))


def test_out_may_overlap_an_epilogue_operand_in_any_way(rng):
    a, b, c = small(rng, (3, 80, 80), "f4")
    for strides, offset, seen in [((80, 1), 0, c), ((1, 80), 0, c.T), ((0, 1), 80, c[1])]:
        out, left, right = Placed(c), Placed(a).array, Placed(b).array
        fg.matmul(
            left, right, out.view((80, 80), strides, offset), epilogue=np.add, out=out.array, schedule=SMALL_TILES
        )
        assert_same(out.values(), exact(a, b) + seen)


def test_blocks_of_one_matrix_update_each_other(rng):
    x = small(rng, (64, 64), "f4")
    whole = Placed(x)
    blocks = [
        whole.view(shape, (64, 1), 64 * i + j)
        for shape, i, j in [((48, 16), 16, 0), ((16, 48), 0, 16), ((48, 48), 16, 16)]
    ]
    fg.gemm(*blocks, alpha=-1, beta=1)
    x[16:, 16:] -= x[16:, :16] @ x[:16, 16:]
    assert_same(whole.values(), x)


@pytest.mark.parametrize(
    ("dtype", "sizes", "tile"),
    [
        ("f2", (8, 8, 8), (16, 16, 16)),
        ("f2", (41, 7, 33), (48, 16, 48)),
        ("f4", (7, 20, 3), (16, 32, 16)),
        ("i1", (24, 9, 30), (32, 16, 32)),
    ],
)
def test_a_batch_of_small_matrices_has_tiles_of_their_size(dtype, sizes, tile, rng):
    m, n, k = sizes
    a, b = small(rng, (2, 9, m, k), dtype), small(rng, (9, k, n), dtype)
    plan = fg.Gemm().plan(np.broadcast_to(a, (99, *a.shape)), b, arch="A100")
    assert plan.schedule.tile == tile and plan.workspace_bytes == 0
    checked_product(a, b, dtype="i4" if dtype == "i1" else dtype, schedule=plan.schedule)


@pytest.mark.parametrize(
    ("dtype", "sizes", "orders", "core", "tile", "resident"),
    [
        ("f2", (101, 101, 101), "CC", "mma", (112, 112, 112), 2),
        ("f2", (75, 97, 117), "FC", "mma", (80, 112, 128), 3),
        ("f2", (101, 38, 75), "CF", "mma", (112, 48, 80), 2),
        ("f4", (72, 72, 72), "CC", "scalar", (80, 80, 16), 3),
        ("f4", (221, 46, 150), "CF", "scalar", (80, 48, 16), 3),
        ("f4", (101, 101, 101), "CC", "mma", (64, 112, 16), 3),
        ("f4", (123, 123, 123), "CC", "mma", (64, 128, 16), 2),
        ("f4", (140, 134, 65), "FC", "mma", (80, 144, 16), 2),
        ("f8", (93, 149, 67), "CC", "dmma", (48, 80, 16), 4),
    ],
    ids=str,
)
def test_a_batch_of_middling_matrices_has_fitted_tiles(dtype, sizes, orders, core, tile, resident, rng):
    a, b = (np.broadcast_to(x, (500, *x.shape)) for x in operands(rng, *sizes, dtype, orders))
    plan = fg.Gemm().plan(a, b, arch="H100")
    assert (plan.schedule.core, plan.schedule.tile, plan.schedule.pack) == (core, tile, False)
    assert f"__launch_bounds__({2 * tile[0]}, {resident})" in plan.source
    checked_product(np.stack([a[0], -a[0]]), b[:2], dtype=dtype, schedule=plan.schedule)


@pytest.mark.parametrize(("dtype", "side"), [("f2", 112), ("f4", 128), ("f4", 280), ("f8", 80)])
def test_aligned_and_larger_matrices_are_left_to_the_model(dtype, side):
    x = np.empty((500, side, side), dtype)
    assert fg.Gemm().plan(x, x, arch="H100").schedule.loop == "specialised"


def test_a_gated_batch_is_split_as_it_is_gathered(rng):
    def gated(acc):
        return acc[..., ::2] * acc[..., 1::2]

    x = np.empty((500, 100, 100), "f4")
    plan = fg.Gemm(epilogue=gated).plan(x, x, arch="H100")
    assert plan.schedule.tile == (64, 64, 16) and plan.workspace_bytes < 1024
    checked_product(*small(rng, (2, 2, 70, 70), "f4"), dtype="f4", epilogue=gated, schedule=plan.schedule)


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize(("dtype", "shape"), [("f4", (500, 100, 100)), ("c8", (256, 256)), ("c8", (400, 400))], ids=str)
def test_a_plans_own_schedule_gives_the_same_method(dtype, shape, precision):
    x = np.empty(shape, dtype)
    plan = fg.Gemm(precision=precision).plan(x, x, arch="H100")
    assert fg.Gemm(precision=precision, schedule=plan.schedule).plan(x, x, arch="H100").operator == plan.operator


def test_a_given_tile_may_be_too_large_for_interleaved_sums():
    x = np.empty((256, 256), "c8")
    assert fg.Gemm(schedule=fg.Schedule(tile=(128, 128, 16))).plan(x, x, arch="H100").schedule.core == "wgmma"


def test_a_batch_of_outer_products_is_not_split():
    assert (
        fg.Gemm().plan(np.empty((500, 100, 1), "f4"), np.empty((500, 1, 100), "f4"), arch="H100").workspace_bytes == 0
    )


def test_a_heavy_epilogue_keeps_its_registers_in_a_batch():
    x = np.empty((500, 101, 101), "f2")
    plan = fg.Gemm(epilogue=lambda acc: np.tanh(acc) * np.exp(acc)).plan(x, x, arch="H100")
    assert "__launch_bounds__(224, 1)" in plan.source and plan.resources.spilled_bytes == 0


def test_a_deep_product_has_columns_in_steps_of_16(rng):
    def planned(k):
        return fg.Gemm().plan(np.empty((10440, k), "f2"), np.empty((592, k), "f2").T, arch="H100").schedule

    assert not planned(1936).swap and planned(1936).tile[1] == 208 and planned(968).tile[1] % 32 == 0
    checked_product(small(rng, (200, 72), "f2"), small(rng, (216, 72), "f2").T, dtype="f2", schedule=planned(1936))


def test_a_long_thin_product_is_not_left_to_four_warps():
    schedule = fg.Gemm().plan(np.empty((44, 4789), "f4"), np.empty((4789, 2408), "f4"), arch="H100").schedule
    assert schedule.team_warps == 8


@pytest.mark.parametrize("dtype", ["f2", "f8", "i1", "c8", "?"])
def test_a_batch_of_tiny_matrices_takes_a_thread_for_each_element(dtype, rng):
    a, b, bias = small(rng, (150, 2, 3, 5), dtype), small(rng, (2, 5, 4), dtype), small(rng, 4, "f4")
    for spec, rest in ((fg.Gemm(), ()), (fg.Gemm(epilogue=lambda acc, x: (acc + x).sum(-1)), (bias,))):
        assert_same(spec(a, b, *rest), spec.reference(a, b, *rest))
        assert {kernel.name for kernel in spec.plan(a, b, *rest).kernels} == {"fold"}


def test_out_may_be_the_memory_of_a_read_only_input():
    out = np.ones((4, 4), np.float32)
    a = out.view()
    a.flags.writeable = False
    assert (fg.matmul(a, a, out=out) == 4).all()
    assert (fg.grouped_matmul([a], [a], out=[out])[0] == 64).all()
