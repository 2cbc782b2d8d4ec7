"""The Python in the README and the docs runs, a page at a time. Its own assertions are the checks."""

import pathlib
import re
import runpy
import shlex
import sys
import types

import numpy as np
import pytest

import flexgemm as fg

from .test_cli import flexgemm

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {
    path.name: blocks
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", path.read_text(), re.DOTALL | re.MULTILINE))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, monkeypatch):
    monkeypatch.setitem(sys.modules, "example", module := types.ModuleType("example"))
    assert "assert" in "".join(PAGES[page])
    exec(compile("\n".join(PAGES[page]), page, "exec"), vars(module))


def test_the_command_lines_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLEXGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "layer.py").write_text("\n".join(PAGES["cli.md"]))
    for name in "ab":
        np.save(name, np.eye(8, dtype="f2"))
    commands = re.findall(r"^flexgemm (.*)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)
    results = {command: flexgemm(*shlex.split(command, comments=True)) for command in commands}
    assert results and not {command: x.output for command, x in results.items() if x.exit_code}


def test_the_api_reference_has_every_public_name():
    listed = re.findall(r"^::: flexgemm\.(\w+)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(fg.__all__)


def test_the_inception_module_matches_pytorch(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "docs/examples/inception.py"), run_name="__main__")
    assert "as in PyTorch" in capsys.readouterr().out
