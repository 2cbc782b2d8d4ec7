"""The Python in the README and the docs runs, a page at a time. Its own assertions are the checks."""

import pathlib
import re
import runpy
import sys
import types

import pytest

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


def test_the_inception_module_matches_pytorch(capsys):
    pytest.importorskip("torch")
    runpy.run_path(str(ROOT / "docs/examples/inception.py"), run_name="__main__")
    assert "as in PyTorch" in capsys.readouterr().out
