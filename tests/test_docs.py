"""The manual's code runs, its links lead somewhere, and its lists match the source."""

import ast
import importlib
import inspect
import pkgutil
import re
import runpy
import tomllib
import warnings
from itertools import pairwise
from pathlib import Path

import pytest

import float8_scalar as f8
from docs import ops_table
from float8_scalar import integrations
from float8_scalar.kernels.table import KERNELS

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = [README, *sorted((ROOT / "docs").glob("*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
FENCE = re.compile(r"^```(\S*)\n(.*?)^```", re.M | re.S)


def code_of(page, language="python"):
    """A `python` block runs after the page's earlier ones. A `py` block is a fragment."""
    return "\n".join(code for name, code in FENCE.findall(page.read_text()) if name == language)


def prose_of(page):
    return FENCE.sub("", page.read_text())


def each_page(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


@each_page(filter(code_of, MANUAL))
def test_the_code_runs(page, tmp_path, monkeypatch):
    """It fails by an error, by an `assert` of the page's, or by a warning of this library's."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text(code_of(page))
    with warnings.catch_warnings(record=True, action="always") as seen:
        runpy.run_path(str(tmp_path / "page.py"))
    assert not [str(each.message) for each in seen if each.filename.endswith("page.py")]


@each_page(page for page in MANUAL if re.search(r"f8\.|float8_scalar", code_of(page, "py")))
def test_fragments_use_real_names_and_arguments(page):
    known, calls = {"f8": f8}, 0
    for node in ast.walk(ast.parse(code_of(page, "py"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(f8.__name__):
            exec(ast.unparse(node), known)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[0] in known:
            function = eval(ast.unparse(node.func), known)
            inspect.signature(function).bind(*node.args, **{k.arg: k for k in node.keywords})
            calls += 1
    assert calls


def slug(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def anchors_of(page):
    return set(map(slug, re.findall(r"^#+ (.*)", prose_of(page), re.M)))


@each_page(PAGES)
def test_links_and_anchors_resolve(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@each_page(PAGES[1:])
def test_the_readme_lists_the_page(page):
    assert f"({page.relative_to(ROOT).as_posix()})" in README.read_text().split("## Manual")[1]


def test_pages_that_the_code_names_exist():
    folders = ["float8_scalar", "ops", "passes", "integrations", "benchmarks", "examples", "tests"]
    for path in [ROOT / "Makefile", *(p for name in folders for p in (ROOT / name).rglob("*.py"))]:
        for name in re.findall(r"\bdocs/[\w-]+\.md", path.read_text()):
            assert (ROOT / name).exists(), f"{path} names {name}"


def section_of(page, anchor):
    """The text under a heading, with the bars of the charts that it shows."""
    parts = re.split(r"^(#+ .*)", prose_of(page), flags=re.M)
    (text,) = (text for title, text in pairwise(parts) if slug(title) == f"-{anchor}")
    charts = tomllib.loads((ROOT / "docs/figures.toml").read_text())
    panels = (panel for name in re.findall(r"images/(\w+)", text) for panel in charts.get(name, ()))
    return text + "".join(f" {value:.2f}x" for panel in panels for _, value in panel["bars"])


def test_each_figure_of_the_readme_stands_in_the_section_that_it_links_to():
    def figures(text):
        return set(re.findall(r"[-+]?\d[\d.,]*(?:x|%| s\b| MB)", text))

    table = README.read_text().split("## Figures")[1].split("\n## ")[0].partition("| ---")[2]
    rows = re.findall(r"^\| (\S.*)", table, re.M)
    assert rows
    for row in rows:
        (anchor,) = re.findall(r"docs/figures\.md#([\w-]+)", row)
        assert set() < figures(row) <= figures(section_of(ROOT / "docs/figures.md", anchor)), row


def test_the_table_of_ops_is_current():
    assert (ROOT / "docs/ops.md").read_text() == ops_table.page()


def test_every_kernel_is_listed_in_its_order():
    table = (ROOT / "docs/kernels.md").read_text().split("| Work | Kernels |")[1].split("\n\n")[0]
    rows = re.findall(r"^\| (\w[\w ]*?)(?: \(.*?\))? \| (.*) \|$", table, re.M)
    listed = {work: [*re.findall(r"`(\w+)`", names), "reference"] for work, names in rows}
    assert listed.keys() == {kernel.work for kernel in KERNELS}
    for work, names in listed.items():
        assert names == [k.name for k in KERNELS if k.work == work]


def test_the_api_reference_has_each_public_name_once():
    modules = [f8, f8.nn, f8.optim, f8.passes]
    for found in pkgutil.iter_modules(integrations.__path__, f"{integrations.__name__}."):
        if found.ispkg and not found.name.endswith("torchtitan"):  # a job's file names that one
            modules.append(importlib.import_module(found.name))
    public = [
        f"{module.__name__}.{name}"
        for module in modules
        for name in module.__all__
        if not inspect.ismodule(getattr(module, name))
    ]

    documented, module = [], None
    directives = code_of(ROOT / "docs/api.md", "{eval-rst}")
    for directive, name in re.findall(r"^\.\. (\w+):: (\S+)$", directives, re.M):
        if directive == "currentmodule":
            module = name
        else:
            documented.append(f"{module}.{name}")
    assert sorted(documented) == sorted(public)
