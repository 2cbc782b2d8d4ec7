"""Each example runs as a script, at its small size. It raises if its result is not the usual library's."""

import pathlib
import re
import runpy
import sys

import pytest
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

EXAMPLES = pathlib.Path(__file__).parents[1] / "docs/examples"


@pytest.fixture
def run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, peer):
        monkeypatch.setattr(sys, "argv", [name, "--no-full"])
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        output = capsys.readouterr().out
        for contender in ("flexgemm", peer):
            assert re.search(rf"^  {contender}.* [\d.]+ ms$", output, re.MULTILINE)
        return output

    return run


def test_kmeans(run):
    assert "match scikit-learn's" in run("kmeans", "scikit-learn")


def test_shortest_paths(run):
    assert re.search(r"match SciPy's exactly; [1-9]\d* pairs have no path", run("shortest_paths", "SciPy"))


def test_multigrid(run):
    if torch.cuda.is_available():
        pytest.importorskip("cupy")
    assert "match SciPy's, with 343 entries" in run("multigrid", "SciPy")


def test_jacobian(run):
    assert "match PyTorch's" in run("jacobian", "torch.func.jvp")


def test_gpt2_mlp(run):
    try:
        hf_hub_download("openai-community/gpt2", "model.safetensors")
    except LocalEntryNotFoundError:
        pytest.skip("GPT-2 is not cached, and the Hugging Face hub cannot be reached")
    output = run("gpt2_mlp", "PyTorch")
    assert "Both match PyTorch" in output and "by 13% on average" in output
