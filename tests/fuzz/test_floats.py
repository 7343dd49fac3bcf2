"""A quick slice of the programs over Python floats. `make fuzz-floats` runs them at length."""

import pytest

from tests.fuzz import floats


@pytest.mark.parametrize("start", range(0, 60, 20))
def test_programs_agree_with_eager(start):
    compared = sum(floats.check(seed) for seed in range(start, start + 20))
    assert compared > 40  # most of the 80 calls raise no error in eager
