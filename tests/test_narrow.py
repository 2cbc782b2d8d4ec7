"""8-bit integers and fp8 on the tensor cores, with scales, and quantised weights."""

import itertools

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm.layouts import Quantised, Scaled, Transposed
from flexgemm.operators import Product, Promoted
from flexgemm.testing import check

from .support import Placed, assert_same, bf16, checked_product, e4m3, e5m2, exact, small
from .test_compile import ARCHES, assert_clean
from .test_schedules import ORDERS, hopper_if

CORES = [hopper_if("wgmma"), "mma"]


def full_range(rng, shape, dtype, order="C"):
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True), order=order)


def powers(rng, shape, order="C"):
    return np.asarray(2.0 ** rng.integers(-2, 3, shape), "f4", order)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize(("orders", "types"), list(zip(ORDERS, itertools.product(("i1", "u1"), repeat=2), strict=True)))
@pytest.mark.parametrize("inline", [False, True])
def test_bytes_are_exact_in_any_order(core, orders, types, inline, rng):
    a, b = full_range(rng, (80, 304), types[0], orders[0]), full_range(rng, (304, 48), types[1], orders[1])
    schedule = fg.Schedule(core=core, inline=inline, pack=True, swap=orders == "CC")
    plan = checked_product(a, b, dtype="i4", schedule=schedule)
    assert (len(plan.kernels) == 1) == (orders == "CF" or (inline and orders != "FC"))


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "u8"])
def test_wider_integers_wrap_as_in_numpy(dtype, rng):
    a, b = full_range(rng, (33, 70), dtype), full_range(rng, (70, 21), dtype, "F")
    np.testing.assert_array_equal(fg.matmul(a, b), a @ b, strict=True)


def test_a_sum_of_bytes_wraps_in_int32():
    a = np.full((1, 40_000), 255, "u1")
    assert fg.matmul(a, a.T).item() == 255**2 * 40_000 - 2**32


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize(
    ("orders", "types"), list(zip(ORDERS, itertools.product((e4m3, e5m2), repeat=2), strict=True)), ids=str
)
@pytest.mark.parametrize("precision", ["highest", "native"])
def test_fp8_in_any_order(core, orders, types, precision, rng):
    a, b = small(rng, (70, 300), types[0], orders[0]), small(rng, (300, 50), types[1], orders[1])
    plan = checked_product(a, b, dtype="f4", precision=precision, schedule=fg.Schedule(core=core, swap=False))
    assert plan.operator == (Product() if precision == "native" else Promoted())
    assert ("e4m3" if types[0] == e4m3 else "e5m2") + ".e" in plan.source


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("i1", "f2", "f2"),
        (bf16, "u1", bf16),
        (e4m3, bf16, bf16),
        ("f2", e5m2, "f4"),
        ("i1", "f4", "f4"),
        ("f4", "f8", "f8"),
        ("?", "i1", "i4"),
        ("i2", "u1", "i2"),
        ("f2", bf16, "f4"),
    ],
    ids=str,
)
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_mixed_types_promote(left, right, result, orders, rng):
    a, b = small(rng, (64, 48), left, orders[0]), small(rng, (48, 32), right, orders[1])
    product = fg.matmul(a, b)
    assert product.dtype == result
    assert_same(product, exact(a, b))


# Scales

BLOCKS = [((1, 128), (128, 128)), ((128, 128), (128, 1)), ((1, 32), None), ((48, 384), (96, 8))]


def scaled(rng, shape, dtype, block, order="C"):
    grid = (1, shape[1]) if block is None else tuple(-(-n // size) for n, size in zip(shape, block, strict=True))
    return Scaled(small(rng, shape, dtype, order), powers(rng, grid, order), block)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("dtype", [e4m3, "i1"], ids=str)
@pytest.mark.parametrize("blocks", BLOCKS, ids=str)
@pytest.mark.parametrize("swap", [False, True])
def test_block_scales_stay_on_the_narrow_cores(core, dtype, blocks, swap, rng):
    a, b = scaled(rng, (136, 400), dtype, blocks[0], "CF"[swap]), scaled(rng, (400, 264), dtype, blocks[1], "F")
    spec = fg.Gemm(schedule=fg.Schedule(core=core, swap=swap))
    assert_same(spec(a, b), spec.reference(a, b))
    assert "k32" in spec.plan(a, b).source


@pytest.mark.hopper
@pytest.mark.parametrize("tile", [(256, 128, 128), (128, 192, 64)], ids=str)
def test_block_scales_in_large_tiles(tile, rng):
    a, b = scaled(rng, (300, 256), e4m3, (1, 128), "F"), scaled(rng, (256, 400), e4m3, (128, 128), "F")
    spec = fg.Gemm(schedule=fg.Schedule(core="wgmma", tile=tile, warps=(8, 1), pingpong=False, swap=False))
    assert_same(spec(a, b), spec.reference(a, b))


@pytest.mark.parametrize(("left", "right"), [(e4m3, e5m2), ("i1", "i1"), (e4m3, bf16)], ids=str)
@pytest.mark.parametrize("shape", [None, (), (40, 1), (2, 40, 1), (1, 64)], ids=str)
def test_scales_that_broadcast(left, right, shape, rng):
    a, b = small(rng, (2, 40, 64), left), small(rng, (64, 24), right, "F")
    scales, columns = 0.5 if shape is None else powers(rng, shape), powers(rng, 24)
    result = fg.matmul(Scaled(a, scales), Scaled(b, columns))
    assert result.dtype == "f4"
    assert_same(result, exact(a.astype("f4") * scales, b) * columns)


def test_row_scales_cost_no_launch():
    x, s = np.zeros((4096, 4096), e4m3), np.zeros((4096, 1), "f4")
    assert len(fg.Gemm().plan(Scaled(x, s), Scaled(x.T, s.T), arch="sm_90a").kernels) == 1


@pytest.mark.parametrize(
    ("dtype", "value", "scales"),
    [("i1", 64, (1e35, 1e-35)), (e4m3, 448, (2e-19, 2e-19)), (bf16, 1e20, (1e-20, 1e-20))],
    ids=str,
)
def test_scales_far_from_one(dtype, value, scales):
    a, b = (Scaled(np.full((64, 64), value, dtype), scale) for scale in scales)
    np.testing.assert_allclose(fg.matmul(a, b), fg.Gemm().reference(a, b), rtol=1e-6)


def test_scaled_bytes_do_not_wrap():
    a = np.full((1, 40_000), 255, "u1")
    np.testing.assert_allclose(fg.matmul(Scaled(a, 0.5), a.T), 255**2 * 20_000, rtol=1e-5)


@pytest.mark.parametrize("epilogue", [lambda acc: acc[:, 0::2] - acc[:, 1::2], lambda acc: acc.max(0), np.abs])
def test_scales_go_with_any_epilogue_and_inside_other_layouts(epilogue, rng):
    a, b = scaled(rng, (40, 200), e4m3, (1, 64)), Transposed(scaled(rng, (48, 200), e4m3, (16, 64)))
    spec = fg.Gemm(epilogue=epilogue)
    assert_same(spec(a, b), spec.reference(a, b))
    assert spec.plan(a, b).schedule.core != "scalar"


@pytest.mark.parametrize("block", [(1, 32), (3, 5)], ids=str)
def test_scaled_on_awkward_shapes(block):
    def case(draw, m, n, k):
        return {"a": Scaled(draw(m, k), draw(-(-m // block[0]), -(-k // block[1])).astype("f4"), block)}

    check(case, e4m3)


def test_scales_of_the_wrong_shape_are_refused():
    x = np.zeros((256, 384), e4m3)
    with pytest.raises(ValueError, match=r"shape \(3,\).*accepts \(\).*\(256, 1\).*\(1, 384\).*block"):
        fg.matmul(Scaled(x, np.ones(3, "f4")), x.T)
    with pytest.raises(ValueError, match=r"shape \(256, 1\).*\(256, 3\) for block=\(1, 128\)"):
        fg.matmul(Scaled(x, np.ones((256, 1), "f4"), (1, 128)), x.T)
    with pytest.raises(ValueError, match="two positive ints"):
        Scaled(x, 1.0, 128)
    with pytest.raises(ValueError, match="must divide the 128 values"):
        fg.matmul(Scaled(x, np.ones((256, 3), "f4"), (1, 128)), x.T, schedule=fg.Schedule(tile=(64, 64, 256)))


# Quantised weights


def elements(layout):
    return fg.Gemm().reference(np.eye(layout.shape[-2], dtype=layout.scales.dtype), layout)


@pytest.mark.parametrize("dtype", ["f2", bf16], ids=str)
@pytest.mark.parametrize(("bits", "group", "axis"), [(4, 32, 0), (8, None, 0), (4, 50, 1), (8, 128, -1)])
def test_quantising_is_within_half_a_step(dtype, bits, group, axis, rng):
    w = (rng.standard_normal((150, 70)) * np.exp(rng.standard_normal(70)) + rng.standard_normal(70)).astype(dtype)
    w[:, 3], w[4] = 0, 0
    w, q = w.astype(float), fg.quantise(w, bits, group, axis)
    step = np.repeat(q.scales.astype(float), q.group, 0)[: q.length]
    step = step if axis == 0 else step.T
    assert (abs(elements(q) - w) <= step * 0.5 + (abs(w) + step) * 2**-8).all()
    assert (step * (2**bits - 1) <= 1.02 * (w.max() - w.min())).all() and not elements(q)[4].any()
    assert q.words.nbytes <= (w.size + 32 * 150) * bits / 8
    assert_same(elements(q.T), elements(q).T)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("dtype", ["f2", bf16], ids=str)
@pytest.mark.parametrize(
    ("bits", "group", "k"), [(4, 128, 512), (4, 48, 203), (8, 64, 320), (8, None, 77), (4, 512, 600)]
)
def test_weights_are_unpacked_in_the_loop(core, dtype, bits, group, k, rng):
    """A one in each row of x picks out single weights, which must have the reference's very bits."""
    q = fg.quantise(rng.standard_normal((k, 80)).astype(dtype), bits, group)
    x, spec = np.eye(k, dtype=dtype)[::-1], fg.Gemm(schedule=fg.Schedule(core=core, inline=True, swap=True))
    assert_same(spec(x, q), elements(q)[::-1])
    assert "unpacked in registers" in spec.plan(x, q).explain()


@pytest.mark.hopper
@pytest.mark.parametrize("tile", [(256, 32, 64), (128, 256, 64), (64, 16, 32)], ids=str)
def test_weights_on_the_left_in_batches(tile, rng):
    q = fg.quantise(small(rng, (2, 272, 160), bf16) * 5, 4, 32, axis=-1)
    x, bias = small(rng, (160, 24), bf16), small(rng, 24, bf16)
    spec = fg.Gemm(
        epilogue=np.add, out_dtype="f4", schedule=fg.Schedule(core="wgmma", tile=tile, inline=True, swap=False)
    )
    np.testing.assert_allclose(spec(q, x, bias), spec.reference(q, x, bias), atol=1e-3)


@pytest.mark.parametrize("side", ["k", "n"])
def test_quantised_on_awkward_shapes(side):
    check(lambda draw, m, n, k: {"b": fg.quantise(draw(k, n) * 5, 4, 16, -2 if side == "k" else -1)}, "f2")


@pytest.mark.parametrize("fields", [{"transform_b": np.abs}, {"epilogue": lambda acc: acc[:, ::2] - acc[:, 1::2]}, {}])
def test_weights_go_with_anything(fields, rng):
    q, x = fg.quantise(small(rng, (64, 32), "f2")), small(rng, (8, 64), "f2" if fields else "f4")
    spec = fg.Gemm(out_dtype="f4", schedule=fg.Schedule(inline=True), **fields)
    np.testing.assert_allclose(spec(x, q), spec.reference(x, q), atol=1e-3)


def test_the_padding_of_weights_adds_nothing():
    words, scales, zeros = np.full((16, 4), -1, "i4"), np.full((1, 16), 60000, "f2"), np.full((1, 16), 15, "u1")
    q = Quantised(*(Placed(x).array for x in (words, scales, zeros)), 32)
    spec = fg.Gemm(schedule=fg.Schedule(inline=True, swap=True))
    assert_same(spec(Placed(np.ones((8, 32), "f2")).array, q), np.zeros((8, 16)))


@pytest.mark.parametrize("bits", [4, np.int64(8)])
def test_the_largest_weights_stay_finite(bits):
    w = np.diag(np.float16([65504, -65504]))
    np.testing.assert_allclose(elements(fg.quantise(w, bits)), w, rtol=1 / (2**bits - 2))


def test_bad_weights_are_refused(rng):
    w = small(rng, (64, 32))
    with pytest.raises(ValueError, match=r"accepts matrices of shapes \[\(32, 8\), \(2, 32\), \(2, 32\)\]"):
        fg.matmul(w.T, attrs.evolve(fg.quantise(w), group=32))
    with pytest.raises(TypeError, match="zeros of uint8"):
        fg.matmul(w.T, attrs.evolve(fg.quantise(w), zeros=np.zeros((1, 32), "f2")))
    with pytest.raises(ValueError, match="bits must be 4 or 8"):
        fg.quantise(w, 3)
    with pytest.raises(TypeError, match="float16 or bfloat16, not float32"):
        fg.quantise(w.astype("f4"))
    with pytest.raises(ValueError, match="Inf or a NaN"):
        fg.quantise(w + np.inf)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_weights_stay_with_their_framework(device):
    torch = pytest.importorskip("torch")
    linear, x = torch.nn.Linear(256, 64, False, device, torch.bfloat16), torch.ones(3, 256, device=device).bfloat16()
    q = fg.quantise(linear.weight, 8, axis=-1).T
    assert q.words.device.type == device
    torch.testing.assert_close(fg.matmul(x, q), linear(x).detach(), atol=0.03, rtol=0)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("m", [1, 64, 4096])
@pytest.mark.sampled
def test_default_plans_do_not_spill(arch, m):
    n, zeros = 8192, np.zeros
    q = Quantised(zeros((n, n // 8), "i4"), zeros((64, n), bf16), zeros((64, n), "u1"), n)
    assert_clean(plan := fg.Gemm().plan(zeros((m, n), bf16), q, arch=arch))
    assert plan.schedule.inline or m == 4096
    a = Scaled(zeros((m, n), e4m3), zeros((m, 64), "f4"), (1, 128))
    b = Scaled(zeros((n, n), e4m3, "F"), zeros((64, 64), "f4"), (128, 128))
    assert_clean(fg.Gemm(out_dtype=bf16).plan(a, b, arch=arch))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 32), (2, 0, 32), (2, 3, 0)])
def test_empty_operands_have_empty_scales(m, n, k):
    a, b, expected = np.ones((m, k), "f2"), np.ones((k, n), "f2"), np.zeros((m, n))
    for scales, block in [((m, 1), None), ((1, k), None), ((m, k // 32), (1, 32))]:
        assert_same(fg.matmul(Scaled(a, np.ones(scales, "f4"), block), b), expected)
    assert_same(fg.matmul(a, fg.quantise(b)), expected)
