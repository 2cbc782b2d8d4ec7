"""Rewrite rules: every step of a derivation, and every legal sequence of rules, is a kernel that is right."""

import random

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm import rules
from flexgemm.backends import TARGETS, device_for_host_arrays
from flexgemm.layouts import Scaled, Triangular
from flexgemm.rules import NAIVE

from .support import Placed, assert_same, bf16, checked_product, e4m3, exact, small
from .test_compile import assert_clean
from .test_schedules import ORDERS, operands


def test_the_naive_product_uses_no_stage(rng):
    plan = checked_product(*operands(rng, 37, 21, 50), schedule=NAIVE)
    assert plan.resources.threads == 32 and plan.resources.blocks == 3 * 2
    assert plan.resources.shared_bytes <= 1024 and "cp.async" not in plan.source
    assert checked_product(*operands(rng, 9, 9, 9), schedule=fg.Schedule(stages=0)).schedule.core == "scalar"


def test_every_step_to_the_fastest_kernel_is_right(rng):
    large = np.zeros((4096, 4096), bf16)
    steps = rules.derivation(last := fg.Gemm().plan(large, large).schedule)
    assert len(steps) >= 7 and steps[-1][1] == last == rules.derive(*(rule for rule, _ in steps))
    for _, schedule in steps:
        checked_product(*operands(rng, 136, 72, 88, bf16), schedule=schedule)


def zeros(dtype, m=4096):
    return np.zeros((m, 4096), dtype)


WEIGHTS = fg.quantise(np.zeros((4096, 128), "f2"))
SPECS = {
    **{
        dtype: lambda dtype=dtype: ({}, zeros(dtype), zeros(dtype))
        for dtype in ("f2", "f4", "f8", "c8", "c16", "i1", "i8")
    },
    "ozaki": lambda: ({"precision": "high"}, zeros("f8"), zeros("f8")),
    "long": lambda: ({}, zeros("f2", 64), zeros("f2", 64).T),
    "scaled": lambda: ({}, Scaled(zeros(e4m3), np.zeros((4096, 32), "f4"), (1, 128)), zeros(e4m3).T),
    "int4": lambda: ({}, zeros("f2", 16), WEIGHTS),
    "min-plus": lambda: ({"operator": fg.operators.MinPlus(witness=True)}, zeros("f4"), zeros("f4")),
    "triangular": lambda: ({"epilogue": lambda acc: acc.max(1)}, Triangular(zeros("f2")), zeros("f2")),
}


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("arch", ["sm_89", "sm_90a"])
def test_every_step_of_any_derivation_is_legal(name, arch):
    fields, a, b = SPECS[name]()
    last = fg.Gemm(**fields).plan(a, b, arch=arch).schedule
    steps = [rule for rule, _ in rules.derivation(last)]
    assert fg.Gemm(schedule=NAIVE, **fields).plan(a, b, arch=arch, rules=steps).schedule == last


def random_rule(draw):
    size = lambda *factors: 16 * draw.choice(factors)  # noqa: E731
    return draw.choice(
        [
            rules.Tile(size(1, 2, 4, 4, 8), size(1, 2, 3, 4), size(1, 2, 4)),
            rules.Block(size(1, 2), size(1, 2, 3, 4)),
            rules.Stage(),
            rules.Vectorise(draw.choice([4, 8, 16, 16, 16])),
            rules.Swizzle(draw.choice([32, 64, 128])),
            rules.Pad(16 * draw.randrange(3)),
            rules.Pipeline(draw.randrange(2, 6)),
            rules.Pack(),
            rules.Specialise(),
            rules.TensorCores(draw.choice(["wgmma", "wgmma", "mma", "dmma"])),
            rules.Swap(),
            rules.Inline(),
            rules.PingPong(),
            rules.Cluster(*draw.choice([(2, 1), (1, 2), (1, 1), (2, 2)])),
            rules.Reorder(draw.randrange(1, 6), draw.random() < 0.5),
            rules.SplitK(draw.randrange(1, 5)),
            rules.StreamK(draw.randrange(1, 3)),
        ]
    )


@pytest.mark.parametrize("seed", range(1, 25))
@pytest.mark.sampled
def test_random_sequences_of_rules(seed):
    """A rule is either refused, by name, or keeps the meaning. Longer sequences reach the later rules."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    m, n, k = (draw.randrange(3, 14) * 8 + (draw.random() < 0.2) for _ in range(3))
    a, b = operands(rng, m, n, k, draw.choice(["f2", bf16, "f2", "f4", "f8", "i1", "c8"]), draw.choice(ORDERS))
    a = np.stack([a, a]) if draw.random() < 0.2 else a
    extras = [{}, {"transform_a": np.conj}, {"epilogue": lambda acc: acc.sum(-1)}, {"epilogue": lambda acc: acc + 1}]
    fields, schedule = draw.choice(extras), NAIVE
    for _ in range(2):
        for rule in (random_rule(draw) for _ in range(seed * 4)):
            try:
                schedule = fg.Gemm(schedule=schedule, **fields).plan(a, b, rules=[rule]).schedule
            except ValueError as error:
                assert "by the rule" in str(error)
        spec = fg.Gemm(schedule=schedule, **fields)
        assert_same(spec(a, b), spec.reference(a, b))


@pytest.mark.parametrize("stages", [0, 1])
def test_scales_absent_elements_and_semirings_with_no_pipeline(stages, rng):
    schedule, (a, b) = attrs.evolve(NAIVE, stages=stages), operands(rng, 40, 24, 96)
    scaled = Scaled(a.astype(e4m3), small(rng, (40, 3), "f4"), (1, 32))
    for fields, left in [({}, scaled), ({}, Triangular(a)), ({"operator": fg.operators.MinPlus()}, a)]:
        spec = fg.Gemm(schedule=schedule, **fields)
        assert_same(spec(left, b), spec.reference(left, b))


@pytest.mark.parametrize("band", [1, 2, 4, 6, 40])
def test_z_order_reaches_every_tile(band, rng):
    schedule = rules.derive(rules.Stage(), rules.TensorCores("mma"), rules.Reorder(band, zorder=True))
    checked_product(*operands(rng, 16 * 9 + 3, 16 * 10, 8), schedule=schedule)


@attrs.frozen
class Deepen(rules.Rule):
    def apply(self, schedule):
        return attrs.evolve(schedule, tile=(*schedule.tile[:2], 2 * schedule.tile[2]))

    def objections(self, schedule, problem, target):
        if schedule.tile[2] > problem.k:
            yield f"a stage of {schedule.tile[2]} is deeper than K"


def test_a_users_rule_is_applied_and_may_object(rng):
    (a, b), spec = operands(rng, 24, 24, 40), fg.Gemm(schedule=NAIVE)
    plan = spec.plan(a, b, rules=[rules.Stage(), Deepen()])
    assert plan.schedule.tile == (16, 16, 32)
    assert_same(plan(a, b), a @ b)
    with pytest.raises(ValueError, match="by the rule Deepen, a stage of 64 is deeper than K"):
        spec.plan(a, b, rules=[Deepen(), Deepen()])
    with pytest.raises(TypeError, match=r"instances of fg\.rules\.Rule"):
        spec.plan(a, b, rules=[Deepen])
    forgetful = type("Forgetful", (rules.Rule,), {"apply": lambda self, schedule: None})
    with pytest.raises(TypeError, match=r"what Forgetful\.apply returns must be an fg\.Schedule"):
        spec.plan(a, b, rules=[forgetful()])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([rules.Tile(256, 256, 16)], "Tile, a block has at most 16 warps that multiply, not 256"),
        ([rules.Block(128, 128)], "Block, the accumulators need 512 registers a thread, and there is room for 223"),
        ([rules.Pipeline(300)], "Pipeline, 166,912 bytes of shared memory have room for"),
        ([rules.TensorCores("mma")], "TensorCores, the mma core reads shared memory"),
        ([rules.Stage(), rules.TensorCores("dmma")], "TensorCores, the dmma core needs .* float64"),
        ([rules.Specialise()], "Specialise, the specialised loop needs sm_90a, not sm_80"),
        ([rules.SplitK(129)], "SplitK, K is cut into at most 128 parts"),
    ],
)
def test_a_refusal_names_the_rule_and_the_limit(steps, message):
    a = np.zeros((64, 64), "f2")
    with pytest.raises(ValueError, match=message):
        fg.Gemm(schedule=NAIVE).plan(a, a, arch="A100", rules=steps)


@pytest.mark.parametrize("dtype", [bf16, "f4", "f8", "i1"], ids=str)
@pytest.mark.parametrize(("m", "k"), [(264, 136), (40, 2001)])
def test_the_very_kernels_for_an_a100_run_here(dtype, m, k, rng):
    a, b = operands(rng, m, 136, k, dtype)
    device, arrays = device_for_host_arrays(), [Placed(x) for x in (a, b, np.zeros((m, 136), "f4"))]
    plan = fg.Gemm(out_dtype="f4").plan(arrays[0].array, arrays[1].array, out=arrays[2].array, arch="A100")
    workspace = device.allocate(plan.workspace_bytes, 0)
    device.load([kernel.launch for kernel in plan.kernels])([*(x.array.pointer for x in arrays), workspace.pointer], 0)
    assert_same(arrays[2].values(), exact(a, b))


@pytest.mark.parametrize("gpu", [name for name in TARGETS if not name.startswith("sm_")])
def test_one_spec_plans_and_compiles_for_every_gpu(gpu):
    a = np.zeros((3000, 2048), bf16)
    plan = fg.Gemm(epilogue=lambda acc, bias: np.maximum(acc + bias, 0)).plan(a, a.T, a[:, 0].copy(), arch=gpu)
    assert_clean(plan)
    text = plan.explain()
    assert gpu in text and "-> TensorCores(" in text and "route of A" in text and "registers" in text
    assert 30 < int(text.partition("% of the roofline")[0].split()[-1]) <= 100
