"""The tuner, its store and calibration. On the emulator, the times are those of emulating."""

import concurrent.futures
import json
import multiprocessing
import shutil

import attrs
import numpy as np
import pytest

import flexgemm as fg
from flexgemm.backends import TARGETS, Target, device_for_host_arrays
from flexgemm.backends.cuda import compiler
from flexgemm.calling.dispatch import forget_calls
from flexgemm.planning.scheduling import store
from flexgemm.tuning import calibration, search

from .support import assert_same
from .test_cli import flexgemm
from .test_rules import Deepen
from .test_schedules import operands

SLOW = fg.rules.derive(fg.rules.Stage())
EMULATED = device_for_host_arrays().in_host_memory


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    """A store of its own, and short searches."""
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", str(tmp_path / "cache"))
    for name, value in {"PROPOSED": 2, "CLIMBS": 0, "MAX_CALLS": 1, "HEAT": 1, "FINAL": 1}.items():
        monkeypatch.setattr(search, name, value)
    yield store.path_for(target())
    forget_calls()


def target():
    return device_for_host_arrays().target


def remember(a, b, schedule=SLOW):
    key = store.description(fg.Gemm().plan(a, b).problem, fg.Schedule())
    store.add(target(), store.Findings(winners={key: schedule}))


def planned(a, b):
    return fg.Gemm().plan(a, b).schedule


def favour(monkeypatch, wanted):
    monkeypatch.setattr(search.Search, "_times", lambda self, xs, rounds: {x: 2.0 - wanted(x.schedule) for x in xs})


def test_nothing_is_stored_unless_asked(path, rng):
    fg.matmul(*operands(rng, 24, 24, 24))
    assert not path.parent.exists()


def test_the_winner_serves_later_calls_and_other_processes(rng, monkeypatch):
    a, b = operands(rng, 40, 24, 300)
    before, loaded, load = planned(a, b), [], device_for_host_arrays().load
    fg.matmul(a, b)
    favour(monkeypatch, lambda schedule: schedule.tile[2] == 2 * before.tile[2] and schedule.stages == 2)
    shallow = attrs.make_class(
        "Shallow", {}, (Deepen,), class_body={"apply": lambda _, x: attrs.evolve(Deepen().apply(x), stages=2)}
    )
    tuned = fg.Gemm().tune(a, b, rules=[shallow()])
    assert tuned.trials[0][0].schedule == before and tuned.plan.schedule.tile[2] == 2 * before.tile[2]
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(planned, a, b).result() == tuned.plan.schedule
    assert planned(a[1:], b).stages > 2 and fg.Gemm(schedule=fg.Schedule(stages=3)).plan(a, b).schedule.stages == 3
    monkeypatch.setattr(device_for_host_arrays(), "load", lambda launches: loaded.extend(launches) or load(launches))
    assert_same(fg.matmul(a, b), a @ b)
    assert loaded[-1].kernel is tuned.plan.kernels[-1].launch.kernel


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "case",
    [
        lambda x: ({"epilogue": lambda acc: (acc.argmax(1), np.exp(acc - acc.max()))}, x, x, None),
        lambda x: ({"operator": fg.operators.MinPlus(witness=True)}, x.astype("i4"), x.astype("i4"), None),
        lambda x: ({"transform_a": np.conj}, x.astype("c8"), x.T, None),
        lambda x: ({}, fg.layouts.Dual(x, x.T), fg.layouts.Triangular(x), None),
        lambda x: ({}, fg.layouts.Gather(x, np.arange(24)[::-1]), x, fg.layouts.Scatter(x, np.arange(24) // 2, np.add)),
        lambda x: ({"schedule": fg.Schedule(core="mma", swap=True)}, x, fg.quantise(x, group=8), None),
    ],
)
def test_any_spec_can_be_tuned(case, rng):
    fields, a, b, out = case(rng.standard_normal((24, 24)).astype("f2"))
    tuned = (spec := fg.Gemm(**fields)).tune(a, b, out=out)
    assert tuned.plan.schedule in [trial.schedule for trial in tuned.trials[0]] and tuned.plan.schedule.has(
        spec.schedule
    )
    assert store.stored(target()).winners


@attrs.frozen
class Faulty(fg.operators.Product):
    """It leaves out a stage, if stages have this depth."""

    depth: int

    def step(self, state, stage):
        with fg.lang.when(stage.a["value"].layout.shape[1] != self.depth or stage.start > 0):
            super().step(state, stage)


@pytest.mark.parametrize("large", [False, True])
def test_a_wrong_candidate_never_wins(large, rng, monkeypatch):
    monkeypatch.setattr("flexgemm.tuning.scratch.REFERENCE_BYTES", 0 if large else 2**26)
    favour(monkeypatch, lambda schedule: schedule.tile[2] == 64)
    a, b = np.zeros((2, 200, 200), "f2")  # with the caller's own data, it would be right
    with pytest.warns(RuntimeWarning, match="disagrees with the reference"):
        tuned = fg.Gemm(operator=Faulty(64), schedule=fg.Schedule(core="mma")).tune(a[:16], b[:, :16], rules=[Deepen()])
    assert tuned.plan.schedule.tile[2] == 32


def test_nothing_is_stored_if_the_untuned_result_is_wrong(path, rng):
    with pytest.raises(RuntimeError, match="even the untuned one disagrees"):
        fg.Gemm(operator=Faulty(32), schedule=fg.Schedule(core="mma")).tune(*operands(rng, 16, 16, 200))
    assert not path.exists()


def test_an_interrupted_search_keeps_what_it_found(rng, monkeypatch):
    (a, b), race = operands(rng, 24, 24, 300), search.Search.race
    before = planned(a, b)
    favour(monkeypatch, lambda schedule: schedule != before)

    def interrupted(self, schedules, pool):
        if self.best.schedule != before:
            raise KeyboardInterrupt
        race(self, schedules, pool)

    monkeypatch.setattr(search.Search, "race", interrupted)
    monkeypatch.setattr(search, "CLIMBS", 1)
    with pytest.raises(KeyboardInterrupt):
        fg.Gemm().tune(a, b, budget=1000)
    assert planned(a, b) != before


def test_a_bounded_search_leaves_unbounded_calls_alone(rng, monkeypatch):
    a, b = operands(rng, 8, 8, 16384)
    before = planned(a, b)
    favour(monkeypatch, lambda schedule: schedule.split == 2)
    tuned = fg.Gemm(workspace=0).tune(a, b, rules=[fg.rules.SplitK(2)])
    assert before.shares_k and planned(a, b) == before and not any(x.schedule.shares_k for x in tuned.trials[0])


def test_the_drawn_sums_do_not_overflow_an_exponential(rng):
    a = rng.random((16, 512), "f4") / 16
    assert fg.Gemm(epilogue=lambda acc: np.log1p(np.exp(acc))).tune(a, a.T, budget=1e-9).trials[0]


def test_a_spent_budget_ends_the_search_and_bad_input_is_refused(rng):
    a, b = operands(rng, 24, 24, 24)
    assert len(fg.Gemm().tune(a, b, budget=1e-9).trials[0]) == 1
    with pytest.raises(ValueError, match="budget must be a positive"):
        fg.Gemm().tune(a, b, budget=np.nan)
    with pytest.raises(ValueError, match="nothing to tune"):
        fg.Gemm().tune(a[:0], b)


FORMAT_1 = """{"format": 1, "device": DEVICE,
"rates": {"wgmma": 900, "mma": 600.5, "dmma": 60, "single": 60, "double": 30, "memory": 3, "cache": 5},
"winners": {"24 x 32 x 40; A float16 along K, aligned 16; B float16 along N, aligned 16; \
D float16 along N, aligned 16; Product with 1 x float32":
{"loop": "multistage", "core": "scalar", "tile": [16, 16, 16], "warps": [1, 1], "stages": 1, "cluster": [1, 1],
"pingpong": false, "band": 1, "zorder": false, "split": 1, "stream": 0, "swap": false, "pack": false,
"inline": false, "vector": 1, "shared": {"padding": 0}}}}"""


def stored_as(path, change=str, encoding="utf-8"):
    device = json.dumps({"name": target().name, "arch": target().arch, "sms": target().sms})
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(change(FORMAT_1.replace("DEVICE", device)), encoding)
    return path.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_store_of_format_1_opens_whole(encoding, path, rng):
    stored_as(path, lambda text: text.replace("\n", "\r\n"), encoding)
    plan = fg.Gemm().plan(*operands(rng, 24, 32, 40))
    assert plan.schedule == SLOW and plan.target.rates.mma == 600.5


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"format": 1', '"format": 2'),
        ('"sms": ', '"sms": 1'),
        ("}}}}", ""),
        ("600.5", "-1"),
        ('"band": 1,', ""),
        ("[1, 1]", "7"),
    ],
)
def test_a_damaged_or_foreign_store_is_ignored_and_kept(old, new, path, rng):
    text, (a, b) = stored_as(path, lambda text: text.replace(old, new)), operands(rng, 24, 32, 40)
    with pytest.warns(RuntimeWarning, match="is not a tuning store for this GPU: .* ignored"):
        assert planned(a, b) != SLOW
    (backup := path.with_name("backup")).write_text("kept")
    assert flexgemm("tuned", "--export", backup).exit_code == 1 and backup.read_text() == "kept"
    with pytest.warns(RuntimeWarning, match="moved to"):
        remember(a, b)
    assert planned(a, b) == SLOW and [x.read_bytes() for x in path.parent.glob("unread-*/*")] == [text]


def test_a_stored_schedule_that_is_illegal_is_passed_over(rng):
    a, b = operands(rng, 24, 32, 40)
    remember(a, b, attrs.evolve(SLOW, stages=999))
    assert_same(fg.matmul(a, b), a @ b)


def remember_rows(m):
    remember(np.zeros((m, 8), "f2"), np.zeros((8, 8), "f2"))


def test_processes_add_to_one_store(path):
    with concurrent.futures.ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(remember_rows, range(2, 32)))
    assert len(store.stored(target()).winners) == 30 and compiler.cache_folder().stat().st_mode & 0o077 == 0


def test_the_command_line_tunes_exports_and_imports(path, tmp_path):
    result = flexgemm("tune", "24x32x40", "8x8x16", "--dtype", "float16", "--transposes", "NT")
    assert result.exit_code == 0 and result.output.count("the best of") == 2
    assert "24 x 32 x 40; A float16 along K, aligned 16; B float16 along K" in flexgemm("tuned").output
    exported = tmp_path / "mine.json"
    assert flexgemm("tuned", "--export", exported).exit_code == 0
    winners = store.stored(target()).winners
    shutil.rmtree(path.parent)
    assert "2 schedules" in flexgemm("tuned", "--import", exported).output and store.stored(target()).winners == winners
    exported.write_text("[]")
    for arguments, message in [
        (["tuned", "--import", exported], "is not a tuning store"),
        (["tuned", "--export", path], "is the store itself"),
        (["tune", "24x32"], "is not a shape"),
        (["tune", "8x8x8", "--dtype", "text"], "--dtype has type"),
    ]:
        result = flexgemm(*arguments)
        assert result.exit_code == 1 and message in result.output
    assert store.stored(target()).winners == winners


def test_rates_change_the_choice_and_the_prediction(rng):
    a = np.zeros((2048, 2048), "f8")
    assert type(fg.Gemm(precision="high").plan(a[:512], a[:, :512], arch="H100").operator) is not fg.operators.Ozaki
    store.add(TARGETS["H100"], store.Findings(attrs.evolve(TARGETS["H100"].rates, dmma=1.0)))
    assert type(fg.Gemm(precision="high").plan(a[:512], a[:, :512], arch="H100").operator) is fg.operators.Ozaki


def test_an_unknown_gpu_gets_the_rates_of_the_most_like():
    assert Target.queried("NVIDIA H200 NVL", "sm_90a", 132, 1, 1, 1).rates == TARGETS["H200"].rates
    assert Target.queried("RTX 4060", "sm_89", 29, 1, 1, 1).rates == TARGETS["L4"].rates.scaled(0.5)
    assert Target.queried("a later one", "sm_130", 170, 1, 1, 1).rates == TARGETS["RTX 5090"].rates


def test_calibrating(path, monkeypatch):
    result = flexgemm("calibrate")
    if EMULATED:
        assert result.exit_code == 1 and "needs an NVIDIA GPU" in result.output and not path.exists()
        monkeypatch.setattr(calibration, "REPEATS", 1)
        assert max(attrs.astuple(calibration.measure(device_for_host_arrays(), seconds=0))) < 0.1
    else:
        pairs = zip(*map(attrs.astuple, (store.stored(target()).rates, target().rates)), strict=True)
        assert "TFLOP/s" in result.output and all(0 < measured < 2 * assumed for measured, assumed in pairs)
