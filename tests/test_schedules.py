"""Both main loops, every route and every kind of schedule, on shapes with ragged edges."""

import itertools

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm.layouts import Padded, Swizzled, Triangular
from flexgemm.planning.scheduling.space import blockings

from .support import Placed, assert_same, bf16, checked_product, exact, small
from .test_compile import assert_clean

ORDERS = ["".join(pair) for pair in itertools.product("CF", repeat=2)]


def operands(rng, m, n, k, dtype="f2", orders="CC"):
    return small(rng, (m, k), dtype, orders[0]), small(rng, (k, n), dtype, orders[1])


def hopper_if(core, *values):
    return pytest.param(core, *values, marks=[pytest.mark.hopper] * (core == "wgmma"))


CORES = [hopper_if(core) for core in ("wgmma", "mma", "scalar")]


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("orders", ORDERS)
@pytest.mark.parametrize("dtype", ["f2", bf16], ids=str)
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.sampled
def test_every_transpose_is_loaded_directly(core, orders, dtype, swap, rng):
    plan = checked_product(*operands(rng, 136, 200, 152, dtype, orders), schedule=fg.Schedule(core=core, swap=swap))
    assert len(plan.kernels) == 1
    assert ("wgmma.mma_async" in plan.source) == (core == "wgmma")
    assert ("cp.async.bulk.tensor" if plan.schedule.loop == "specialised" else "cp.async.cg") in plan.source


STOCK = [(core, blocking) for core in ("wgmma", "mma", "dmma", "scalar") for blocking in blockings(core)]


@pytest.mark.parametrize(
    ("core", "blocking", "orders"), [hopper_if(*x, ORDERS[at % 4]) for at, x in enumerate(STOCK)], ids=str
)
def test_every_stock_tile(core, blocking, orders, rng):
    (m, n), warps, pingpong = blocking
    tile, dtype = (m, n, 64 if core == "wgmma" else 32), "f8" if core == "dmma" else "f2"
    schedule = fg.Schedule(core=core, tile=tile, warps=warps, pingpong=pingpong, swap=False)
    checked_product(*operands(rng, m + 8, 2 * n - 8, 136, dtype, orders), schedule=schedule)


@pytest.mark.hopper
@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (2, 4)], ids=str)
@pytest.mark.parametrize("pingpong", [False, True])
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_persistent_blocks_take_many_tiles(cluster, pingpong, orders, rng):
    many = 1 if fg.Gemm().plan(*operands(rng, 8, 8, 8)).target.sms < 10 else 6
    schedule = fg.Schedule(
        tile=(64, 32, 64), warps=(4, 1), cluster=cluster, pingpong=pingpong, stages=3, band=2, core="wgmma"
    )
    plan = checked_product(*operands(rng, 264 * many, 136 * many, 264, "f2", orders), schedule=schedule)
    assert ("multicast" in plan.source) == (cluster != (1, 1))


@pytest.mark.hopper
@pytest.mark.parametrize(
    "schedule",
    [
        fg.Schedule(core="wgmma", tile=(128, 128, 128), warps=(4, 2)),
        fg.Schedule(core="wgmma", tile=(192, 48, 32), warps=(12, 1), cluster=(1, 2)),
        fg.Schedule(core="wgmma", tile=(64, 208, 16), warps=(4, 1), stages=5),
        fg.Schedule(core="mma", loop="specialised", tile=(64, 64, 64), warps=(2, 2), cluster=(2, 1)),
        fg.Schedule(core="scalar", loop="specialised", tile=(64, 64, 32), warps=(2, 2), pingpong=True),
        fg.Schedule(core="mma", tile=(48, 80, 48), warps=(3, 1), stages=2),
        fg.Schedule(core="scalar", tile=(16, 48, 16), warps=(1, 1), stages=5),
    ],
    ids=lambda schedule: f"{schedule.core}{schedule.tile}",
)
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_unusual_schedules(schedule, orders, rng):
    checked_product(*operands(rng, 200, 216, 168, "f2", orders), schedule=schedule)


@pytest.mark.parametrize(
    ("core", "pack"), [hopper_if("wgmma", True), *itertools.product(["mma", "scalar"], [True, False])]
)
@pytest.mark.parametrize("orders", ORDERS)
def test_odd_sizes(core, pack, orders, rng):
    plan = checked_product(*operands(rng, 131, 77, 93, "f2", orders), schedule=fg.Schedule(core=core, pack=pack))
    assert [kernel.name for kernel in plan.kernels][:-1] == ["pack"] * pack


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
@pytest.mark.parametrize("strides", [(96, 1), (1, 80), (83, 1), (1, 67), (-200, 2)], ids=str)
def test_routes_out(core, swap, dtype, strides, rng):
    a, b = operands(rng, 64, 80, 8)
    plan = checked_product(
        a, b, dtype=dtype, out_dtype=dtype, strides=strides, schedule=fg.Schedule(core=core, swap=swap)
    )
    assert ("tma_store" in plan.source) == (plan.schedule.loop == "specialised" and strides in [(96, 1), (1, 80)])


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize(
    ("strides", "offset"),
    [((48, 1), 1), ((48, 1), 2), ((50, 1), 0), ((48, 1), 0), ((-48, 1), 0), ((96, -2), 3), ((1, 40), 0)],
    ids=str,
)
def test_input_strides_and_alignments(core, strides, offset, rng):
    """The guards round these arrays are not zeros, so a load past a row's end would show."""
    a, b = operands(rng, 37, 37, 37)
    result = fg.matmul(
        Placed(a, strides, offset).array, Placed(b, strides, offset).array, schedule=fg.Schedule(core=core)
    )
    assert_same(result, exact(a, b))


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("k", [0, 24, 21])
def test_batches_broadcast(core, k, rng):
    a, b = small(rng, (2, 40, 1, 2, k)).transpose(0, 2, 3, 1, 4), small(rng, (3, 1, k, 24))
    checked_product(a, b, schedule=fg.Schedule(core=core))


@pytest.mark.parametrize(
    ("core", "shared"),
    [
        *(hopper_if("wgmma", Swizzled(width)) for width in (32, 64)),
        *itertools.product(["mma", "scalar"], [Swizzled(32), Padded(0), Padded(), Padded(48)]),
    ],
    ids=str,
)
@pytest.mark.parametrize("orders", ["CF", "FC"])
def test_layouts_of_shared_memory(core, shared, orders, rng):
    a, b = operands(rng, 72, 136, 88, "f2", orders)
    plan = checked_product(a, b, schedule=fg.Schedule(core=core, shared=shared, tile=(64, 64, 64)))
    default = fg.Gemm(schedule=attrs.evolve(plan.schedule, shared=Swizzled())).plan(a, b)
    assert (plan.source == default.source) == ((core, orders, shared) == ("scalar", "FC", Padded(0)))


@attrs.frozen
class Rescaled(fg.Transform):
    """It has a parameter, sees coordinates, and makes an infinity of padding."""

    scales: fg.Array

    def __call__(self, x):
        i, k = fg.indices(x)[-2:]
        return np.where(k < len(self.scales), x * self.scales + (i > k), np.inf).astype("f2")


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("dtype", ["f2", "i1", "f4"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("k", [80, 128])
def test_a_transform_in_registers(core, dtype, order, k, rng):
    x, b = small(rng, (144, k), dtype, order), small(rng, (2, k, 24))
    operator = fg.operators.Product() if dtype != "f4" else Halved()
    spec = fg.Gemm(transform_a=Rescaled(small(rng, k)), operator=operator, schedule=fg.Schedule(core=core, inline=True))
    assert_same(spec(x, b), spec.reference(x, b))
    assert len(spec.plan(x, b).kernels) == 1 and "in registers" in spec.plan(x, b).explain()


@attrs.frozen
class Halved(fg.operators.Product):
    def planes(self, x, types):
        return {"value": x.astype("f2")}


@pytest.mark.hopper
@pytest.mark.parametrize(("warps", "pingpong", "cluster"), [((8, 1), False, (1, 2)), ((4, 1), True, (2, 1))], ids=str)
def test_registers_serve_either_operand_and_any_tile(warps, pingpong, cluster, rng):
    a, b = small(rng, (2, 264, 264))
    schedule = fg.Schedule(inline=True, tile=(128, 64, 64), warps=warps, pingpong=pingpong, cluster=cluster)
    plan = checked_product(a, b, transform_b=np.abs, schedule=schedule)
    assert plan.schedule.swap and len(plan.kernels) == 1
    assert_same(fg.matmul(Triangular(a), b, schedule=schedule), exact(np.tril(a), b))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("k", [4096, 4000])
def test_the_register_route_does_not_spill(arch, k):
    a, c = np.zeros((4096, k), bf16), np.zeros((4096, 4096), bf16)
    spec = fg.Gemm(transform_a=lambda x: np.maximum(x, 0), epilogue=np.add, schedule=fg.Schedule(inline=True))
    assert_clean(spec.plan(a, a.T, c, arch=arch))
    assert_clean(fg.Gemm(schedule=spec.schedule).plan(Triangular(a), a.T, arch=arch))


def test_a_plan_runs_with_its_schedule_and_explains_itself(rng):
    a, b = operands(rng, 70, 50, 33)
    plan = fg.Gemm(schedule=fg.Schedule(pack=True, swap=True)).plan(a, b)
    assert None not in attrs.asdict(plan.schedule).values() and plan.schedule.swap
    assert_same(plan(a, b), exact(a, b))
    assert "packed" in plan.explain() and "M = 70, N = 50, K = 33" in plan.explain()
    assert ".entry flexgemm_" in plan.ptx and plan.resources.registers > 0


def test_new_sizes_compile_nothing(rng):
    spec = fg.Gemm(schedule=fg.Gemm().plan(*operands(rng, 256, 256, 256)).schedule)
    sizes = [(256, 256, 256), (1, 8, 8), (1000, 24, 4096), (77, 5000, 64)]
    assert len({spec.plan(*operands(rng, *size, orders="CF")).kernels[0].launch.kernel for size in sizes}) == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tile": (100, 64, 64)}, "multiples of 16"),
        ({"stages": 99}, "rule Pipeline, .* shared memory have room for"),
        ({"stages": 0, "vector": 8}, "rule Vectorise, .* at least 1 stage"),
        ({"core": "mma", "cluster": (2, 1)}, "need the specialised loop"),
        ({"core": "wgmma", "loop": "multistage"}, "needs the specialised loop"),
        ({"core": "mma", "tile": (256, 256, 32), "warps": (2, 2)}, "rule Block, .* need 512 registers"),
        ({"loop": "specialised", "shared": Padded()}, "cannot pad rows|needs sm_90a"),
        ({"tile": (64, 64)}, "3 positive ints"),
        ({"stream": 2**62}, "up to 1,048,576"),
        ({"core": "fast"}, "wgmma"),
    ],
)
def test_illegal_schedules_are_refused_with_the_rule(fields, message):
    a = np.ones((64, 64), "f2")
    with pytest.raises(ValueError, match=message):
        fg.matmul(a, a, schedule=fg.Schedule(**fields))


@pytest.mark.hopper
@pytest.mark.parametrize(("dtype", "order"), [("f2", "C"), ("f2", "F"), ("f4", "C"), ("i1", "F")])
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("heavy", [False, True])
def test_a_full_operand_comes_through_the_ring(dtype, order, swap, heavy, rng):
    a, b, c = *operands(rng, 528, 464, 72), small(rng, (2, 528, 464), dtype)
    c = c if order == "C" else c.mT.copy().mT
    schedule = fg.Schedule(core="wgmma", tile=(128, 160, 64), warps=(8, 1), cluster=(2, 1), pingpong=False, swap=swap)
    epilogue = (lambda acc, c: acc + c + np.tanh(acc * 0) + np.log1p(acc * 0)) if heavy else np.add
    plan = checked_product(np.stack([a, -a]), b, c, epilogue=epilogue, schedule=schedule)
    assert "load_global" not in plan.source


@pytest.mark.hopper
@pytest.mark.parametrize("orders", ["CF", "FC"])
@pytest.mark.parametrize("size", [8, 72, 168, 184])
def test_boxes_are_cut_to_the_last_rows(orders, size, rng):
    """The last tile ends in each of its panels and slices, and some blocks of a cluster have no rows at all."""
    schedule = fg.Schedule(core="wgmma", tile=(128, 160, 64), cluster=(2, 2), swap=False, split=1)
    assert len(checked_product(*operands(rng, size, size, 72, orders=orders), schedule=schedule).kernels) == 1


@pytest.mark.hopper
def test_what_lies_past_the_last_row_starts_no_retry(rng):
    """A retry would round differently."""
    a, b = rng.standard_normal((2, 64, 64), "f4")
    spec = fg.Gemm(precision="high", schedule=fg.Schedule(core="wgmma", tile=(64, 64, 64), split=1))
    np.testing.assert_array_equal(spec(a[:40], b[:, :24]), spec(a, b)[:40, :24])


@pytest.mark.hopper
@pytest.mark.parametrize(("tile", "swap"), [((128, 256, 64), False), ((256, 160, 64), True), ((128, 208, 64), False)])
@pytest.mark.parametrize("dtype", ["i1", "f4", "f8"])
def test_rows_of_operands_are_dealt_to_the_lanes_if_registers_are_short(tile, swap, dtype, rng):
    lines = small(rng, (264, 1), dtype), small(rng, (296,), dtype), small(rng, (264, 1), "f4"), small(rng, (296,), "f4")
    schedule = fg.Schedule(core="wgmma", tile=tile, warps=(8, 1), swap=swap, split=1)
    a, b = operands(rng, 264, 296, 64)
    plan = checked_product(a, b, *lines, epilogue=lambda acc, p, q, r, s: acc * q + p + r * s, schedule=schedule)
    assert plan.source.count("shuffle_word_ptx(") > 3


def test_a_layer_takes_few_kernels_as_its_rows_change():
    weights = np.empty((4096, 4096), "f2").T
    plans = [fg.Gemm().plan(np.empty((m, 4096), "f2"), weights, arch="H100") for m in range(1, 4097, 13)]
    assert 6 <= len({plan.kernels[0].launch.kernel for plan in plans}) <= 12
