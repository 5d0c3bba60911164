"""The examples run, and so does every Python block of the README and the manual."""

import re
import runpy
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

import twophase as tp

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = sorted((ROOT / "docs" / "examples").rglob("[a-z]*.py"))


def name(path):
    return str(path.relative_to(ROOT))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    yield
    pyplot.close("all")


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name)
def test_page(page):
    scope = {"__name__": "__main__"}
    for block in BLOCK.findall(page.read_text("utf-8")):
        exec(compile(block, name(page), "exec"), scope)
    assert "tp" in scope


@pytest.mark.parametrize("script", EXAMPLES, ids=name)
def test_example(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(script)])
    monkeypatch.syspath_prepend(script.parent)
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(r"\d\.\d\d", capsys.readouterr().out)


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "reference").iterdir())
    documented = set(re.findall(r"^::: twophase\.(\w+)", pages, re.MULTILINE))
    assert set(tp.__all__) <= documented
