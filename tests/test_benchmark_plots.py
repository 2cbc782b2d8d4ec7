"""Saving and drawing the benchmarks' times. All the times here are made up."""

import sys
from xml.etree import ElementTree

import pytest

from asv_bench import __main__ as command
from asv_bench import record


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "has_gpu", lambda: True)
    monkeypatch.setattr(command, "gpu_name", lambda: "Imaginary")
    monkeypatch.setattr(command, "measure", lambda case: {"flexgemm": 2e-6, "slow": 9e-6, "quick": 3e-6})

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["asv_bench", *arguments.split()])
        command.main()

    return run


def test_saved_times_give_the_same_plots_with_no_gpu(bench, tmp_path, monkeypatch):
    bench("thin --save times.csv --plots measured")
    bench("mixed --seed 7 --save times.csv --plots measured")
    bench("thin --save times.csv")
    saved = record.read(tmp_path / "times.csv")
    assert {family: len(rows) for family, rows in saved.items()} == {"thin": 10, "mixed, seed 7": 100}
    assert saved["thin"][0][2:] == ("Imaginary", 2, "quick", 3)

    monkeypatch.setattr(command, "has_gpu", lambda: False)
    bench("--load times.csv --plots loaded")
    for name, label in (("thin.svg", saved["thin"][0].group), ("mixed-seed-7.svg", "from the slowest")):
        svg = (tmp_path / "loaded" / name).read_text()
        text = "".join(ElementTree.fromstring(svg).itertext())
        assert svg == (tmp_path / "measured" / name).read_text() and "mean 1.50" in text and label in text


HEADER = ",".join(record.COLUMNS) + "\n"


@pytest.mark.parametrize("text", ["my notes\n", HEADER + "thin,a,b\n", HEADER + "thin,a,b,gpu,0,peer,1\n"])
@pytest.mark.parametrize("arguments", ["thin --save other.csv", "--load other.csv --plots plots"])
def test_another_file_is_refused_before_any_work(bench, tmp_path, capsys, text, arguments):
    (tmp_path / "other.csv").write_text(text)
    with pytest.raises(SystemExit):
        bench(arguments)
    printed = capsys.readouterr()
    assert "other.csv is not a file of saved times: line" in printed.err and not printed.out
    assert (tmp_path / "other.csv").read_text() == text
