"""Each public name can be used from `help()`: its arguments are listed, and its example runs."""

import doctest
import enum
import importlib
import inspect
import re

import pytest
import torch

import float8_scalar as f8
from float8_scalar.passes.report import Explanation
from tests.test_architecture import PUBLIC

MODULES = {"nn", "optim", "passes"}
NAMES = [(m, name) for m, names in PUBLIC.items() for name in names.split() if name not in MODULES]


def run_examples(documented):
    """The number of examples in the object's own docstring. Its members' are run too."""
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    given = {"torch": torch, "nn": torch.nn, "f8": f8}
    tests = finder.find(documented, "public", module=False, globs=given)
    assert not sum(runner.run(test).failed for test in tests if test.docstring and is_ours(test))
    return sum(len(test.examples) for test in tests if test.name == "public")


def is_ours(test):
    return not test.name.rpartition(".")[2].startswith("_")


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_the_example_runs(module, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples(getattr(importlib.import_module(module), name))


def test_the_example_of_an_explanation_runs():
    assert run_examples(Explanation)


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_each_argument_is_described(module, name):
    public = getattr(importlib.import_module(module), name)
    takes_none = isinstance(public, enum.EnumType) or name == "Float8Linear"  # only a base class
    arguments = [] if takes_none else list(inspect.signature(public).parameters)
    section = re.search(r"^Args:\n(.*?)(\n\n|\Z)", inspect.cleandoc(public.__doc__), re.M | re.S)
    described = re.findall(r"^    \**(\w+):", section[1], re.M) if section else []
    assert described == arguments
