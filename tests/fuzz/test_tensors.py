"""A quick slice of the generated tensor programs. `make fuzz-tensors` runs them at length."""

import pytest

from tests.fuzz.tensor_programs import generate
from tests.fuzz.tensors import check


@pytest.mark.parametrize(("backend", "seeds"), [("none", range(400)), ("aot_eager", range(30))])
def test_programs_agree(backend, seeds):
    outcomes = [check(generate(seed), backend) for seed in seeds]
    assert outcomes.count("agree") >= 0.9 * len(seeds)
