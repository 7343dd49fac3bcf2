import doctest

import pytest
import torch

import float8_scalar as f8
from float8_scalar.passes.report import Explanation


@pytest.mark.parametrize(
    "name", [f8.compile, f8.passes.tensorify_python_scalars, f8.passes.explain, Explanation]
)
def test_the_example_runs(name):
    example = doctest.DocTestFinder().find(name, globs={"torch": torch, "f8": f8})[0]
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
