"""The benchmarks' own logic. Their timings need a GPU, and are not tests."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import pytest

from asv_bench.benchmarks import cases, measure, suite

FOLDER = pathlib.Path(cases.__file__).parents[1]


def test_asv_has_every_case_once():
    names = [case.name for case in cases.cases()]
    tracked = [case.name for family in suite._Family.__subclasses__() for case in family.cases.values()]
    assert sorted(tracked) == sorted(set(names)) == sorted(names)


@pytest.mark.parametrize("family", cases.FAMILIES)
def test_a_seed_draws_fresh_shapes_and_repeats_them(family):
    standard, first, again, second = ([case.name for case in cases.cases([family], seed)] for seed in (None, 1, 1, 2))
    assert first == again and standard != first != second


def test_a_race_is_not_fooled_by_a_jump_in_the_clock():
    clock = iter([1.0] * 11 + [2.0] * 11)
    times = measure.race({"ours": lambda: 3 * next(clock), "theirs": lambda: 6 * next(clock)}, rounds=11)
    assert times["theirs"] / times["ours"] == pytest.approx(2)


def test_asv_runs(tmp_path):
    pytest.importorskip("asv")
    shutil.copytree(FOLDER / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "asv.conf.json").write_text(
        json.dumps(json.loads((FOLDER / "asv.conf.json").read_text()) | {"repo": ".", "dvcs": "none"})
    )
    environment = os.environ | {
        "HOME": str(tmp_path),
        "ASV_PYTHONPATH": os.pathsep.join([str(FOLDER.parent), *sys.path]),
    }
    for command in (["machine", "--yes"], ["run", "--python=same", "--launch-method=forkserver", "--bench", "Host"]):
        output = subprocess.check_output(
            [sys.executable, "-m", "asv", *command], cwd=tmp_path, env=environment, text=True
        )
    assert "one launch" in output and "failed" not in output
    assert ("n/a" in output) != measure.has_gpu()


@pytest.mark.gpu
def test_a_wrong_result_is_never_timed(monkeypatch):
    import flexgemm as fg

    case = cases.product("test", "", 256, 256, 256, "bf16", "NT")
    assert set(measure.measure(case)) == {"flexgemm", "cuBLAS"}
    monkeypatch.setattr(fg, "matmul", lambda a, b: a[:, 1:] @ b[1:])
    with pytest.raises(AssertionError, match="flexgemm's result is wrong"):
        measure.measure(case)
