"""The README, the manual and the examples run as printed."""

import re
import runpy
from pathlib import Path

import pytest

import hbcore

ROOT = Path(__file__).parent.parent
PACKAGE = Path(hbcore.__file__).parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXCERPT = re.compile(r"^```(?:py|cython)\n# (\S+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if b"```python" in page.read_bytes()]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    text = page.read_text("utf-8")
    namespace = {"__name__": "__main__"}
    assert len(BLOCK.findall(text)) == text.count("```python"), "a block is indented or left open, so it would not run"
    for block in BLOCK.finditer(text):
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback points into the page
        exec(compile(lines_above + block[1], page, "exec"), namespace)


def source_path(name):
    return ROOT / name if name.startswith("tests/") else PACKAGE / name


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`([\w/]+(?:/|\.p[xy][dix]?))`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert len(names) > 50
    if not any(PACKAGE.rglob("*.pyx")):  # a wheel has none
        names = [name for name in names if not name.endswith(".pyx")]
    assert [name for name in names if not source_path(name).exists()] == ["hbcore/", "setup.py"]  # above the package


def test_the_architecture_quotes_code_as_it_is():
    excerpts = EXCERPT.findall((ROOT / "docs/architecture.md").read_text("utf-8"))
    assert len(excerpts) >= 4
    for name, excerpt in excerpts:
        remaining = iter(source_path(name).read_text("utf-8").splitlines())
        for line in excerpt.splitlines():
            quoted = line.removesuffix("...").rstrip()
            assert not quoted or quoted in remaining, f"{name} has no such line, or not in this order: {quoted}"


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out, "an example should print its result"
