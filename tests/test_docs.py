"""The code in the README and the docs runs, and their links lead somewhere."""

import inspect
import operator
import re
import runpy
from pathlib import Path

import pytest
import torch

import float8_scalar as f8
from docs import ops_table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_of(page))
    assert runpy.run_path(str(tmp_path / "page.py"))


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
    for page in PAGES[1:]:
        assert f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_table_of_ops_is_current():
    assert (ROOT / "docs/ops.md").read_text() == ops_table.page()


def documented_calls():
    """Each `f8.name(parameters)` in the API reference."""
    return re.findall(r"`f8\.([\w.]+)\(([^`]*)\)`", (ROOT / "docs/api.md").read_text())


@pytest.mark.parametrize(("name", "text"), documented_calls(), ids=lambda x: x.partition(",")[0])
def test_a_documented_signature_is_the_real_one(name, text):
    function = operator.attrgetter(name)(f8)
    real = inspect.signature(function.__new__ if function is f8.Float8Tensor else function)
    shown = inspect.signature(eval(f"lambda {text}: None", {"torch": torch}))
    parameters = [p for p in real.parameters.values() if p.name != "cls"]
    assert list(shown.parameters) == [p.name for p in parameters]
    for ours, theirs in zip(parameters, shown.parameters.values(), strict=True):
        elided = theirs.default is ... and ours.default is not ours.empty
        assert elided or theirs.default == ours.default, ours.name
