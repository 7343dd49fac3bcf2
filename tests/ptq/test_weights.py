import copy

import pytest
import torch
from torch import nn

import float8_scalar as f8
from float8_scalar.ptq import weights
from tests.support import E4M3, assert_same, relative_error, varied

BLOCKS = [None, (1, None), (None, 1), (1, 32), (12, 20)]


@pytest.mark.parametrize("block", BLOCKS)
def test_least_error_scales_beat_amax_however_the_search_is_chunked(block, monkeypatch):
    weight = varied(50, 40)
    found, usual = (weights.quantize_weight(weight, block, E4M3, s) for s in ("mse", "amax"))
    assert relative_error(found, weight) < relative_error(usual, weight)
    monkeypatch.setattr(weights, "_CPU_CHUNK", 300)
    assert_same(weights.quantize_weight(weight, block, E4M3, "mse"), found)
    assert_same(weights.quantize_weight(weight.t(), block, E4M3, "mse", True).t(), found)


def test_the_search_keeps_zeros_and_non_finite_values():
    weight = varied(4, 16)
    weight[0], weight[1, 0] = 0, torch.inf
    found = weights.quantize_weight(weight, (1, None), E4M3, "mse").dequantize()
    assert not found[0].any() and torch.equal(found.isfinite(), weight.isfinite())
    assert relative_error(found[1, 1:], weight[1, 1:]) < 0.04


def test_calibration_lowers_the_error_of_the_output():
    plain, x = nn.Linear(64, 64, bias=False), torch.randn(200, 64)
    x[:, :2] *= 30
    blind = f8.quantize_(copy.deepcopy(plain), scale="mse")
    informed = f8.quantize_(copy.deepcopy(plain), scale="mse", calibrate=lambda m: m(x))
    assert relative_error(informed(x), plain(x)) < 0.6 * relative_error(blind(x), plain(x))
