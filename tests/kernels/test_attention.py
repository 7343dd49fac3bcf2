"""Attention on float8 keys and values. The oracle is float64."""

import math

import pytest
import torch

import float8_scalar as f8
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.works.attention import GRID, attend
from tests.kernels.contract import E4M3, assert_attention, random_attention


@pytest.mark.parametrize(("kernel", "roundings"), [("cpu_attention", 1), ("reference", 32)])
def test_any_sizes_masks_and_caps(kernel, roundings):
    """The reference rounds each key to the query's dtype, which moves a score."""
    with f8.use_kernels(kernel) as ran:
        for seed in range(150):
            arguments = random_attention(seed)
            assert_attention(attend(*arguments), *arguments, roundings=roundings)
    assert ran["attention"] == {kernel}


def rows(tokens, seed=0, width=16):
    return probes.quantized((1, 1, tokens, width), E4M3, GRID, seed)


def test_a_long_context_adds_no_error():
    """Equal terms all round the same way, which is the worst case for one running sum."""
    tokens = 2**18
    values = Scaled(torch.ones(1, 1, tokens, 16).to(E4M3), torch.full((1, 1, tokens, 1), 0.1), GRID)
    actual = attend(torch.zeros(1, 1, 1, 16), rows(tokens), values, None, 1.0, 0.0)
    assert (actual / 0.1 - 1).abs().max() < 1e-5


def test_a_nan_spoils_only_the_queries_that_see_it():
    keys, mask = rows(100), torch.ones(1, 1, 2, 100, dtype=torch.bool)
    keys.qdata[0, 0, 40, 3], mask[0, 0, 1, 40] = math.nan, False
    actual = attend(probes.normal((1, 1, 2, 16)), keys, rows(100, 1), mask, 0.1, 0.0)
    assert actual[0, 0].isnan().all() and actual[0, 1].isfinite().all()


def test_a_mask_of_the_lowest_number_acts_as_in_torch():
    query, keys, values = probes.normal((1, 1, 2, 16)), rows(70), rows(70, 1)
    mask = torch.full((1, 1, 2, 70), torch.finfo(torch.float32).min)
    mask[0, 0, 0, 50:] = 0
    with f8.use_kernels("reference"):
        expected = attend(query, keys, values, mask, 0.1, 0.0)
    torch.testing.assert_close(attend(query, keys, values, mask, 0.1, 0.0), expected)


def test_sizes_that_do_not_fit_get_torchs_error():
    with pytest.raises(RuntimeError):
        attend(torch.ones(1, 1, 1, 32), rows(5), rows(5), None, 1.0, 0.0)
    with pytest.raises(RuntimeError, match="size"):
        attend(torch.ones(1, 1, 1, 16), rows(5), rows(5), torch.ones(1, 1, 1, 4), 1.0, 0.0)
