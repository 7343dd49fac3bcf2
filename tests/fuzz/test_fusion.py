"""A quick slice of the generated modules. `make fuzz-fusion` runs them at length."""

import pytest

from tests.fuzz.fusion import check


@pytest.mark.parametrize(("backend", "seeds"), [("none", range(150)), ("aot_eager", range(6))])
def test_programs_agree(backend, seeds):
    outcomes = [check(seed, backend) for seed in seeds]
    assert outcomes.count("agree") >= 0.8 * len(seeds)
