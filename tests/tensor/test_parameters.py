"""Updates of a float8 parameter are refused, however they are written."""

import pickle

import pytest
import torch
from torch import nn

import float8_scalar as f8
from tests.support import assert_same, relative_error

ROWS = torch.arange(64)
UPDATES = {
    "add": lambda w, d: w.add_(d),
    "a clone": lambda w, d: w.clone().add_(d),
    "copy": lambda w, d: w.copy_(w + d),
    "data": lambda w, d: setattr(w, "data", w + d),
    "a row": lambda w, d: w.__setitem__(3, w[3] + d[3]),
    "a half": lambda w, d: w.data[:32].copy_(w[:32] + d[:32]),
    "indices": lambda w, d: w.index_put_((torch.arange(64),), w + d),
    "a mask": lambda w, d: w.__setitem__(d > 0, (w + d)[d > 0]),
    "picked rows": lambda w, d: w.__setitem__(ROWS, w[ROWS].add_(d)),
    "joined rows": lambda w, d: torch.cat([w[:9], w[9:]]).add_(d),
    "a pickle": lambda w, d: pickle.loads(pickle.dumps(w.detach())).add_(d),
    "factors": lambda w, d: w.mul_(1 + 10 * d[0]),
    "out": lambda w, d: torch.add(w.dequantize(), d, out=w),
}
OTHERS = {
    "prune": lambda w: w.mul_(torch.arange(64) % 2),
    "zero a row": lambda w: w[3].zero_(),
    "halve": lambda w: w.mul_(0.5),
    "clamp": lambda w: w.clamp_(-0.05, 0.05),
    "initialize": lambda w: w.normal_(generator=torch.Generator().manual_seed(1)),
}


@pytest.mark.parametrize("name", UPDATES)
@torch.no_grad()
def test_an_update_is_refused_and_changes_nothing(name):
    weight = f8.quantize_(nn.Linear(64, 64)).weight
    before = weight.dequantize()
    with pytest.raises(RuntimeError, match="lose most of the change"):
        UPDATES[name](weight, 3e-4 * torch.randn(64, 64))
    assert_same(weight, before)


@pytest.mark.parametrize("name", OTHERS)
@torch.no_grad()
def test_other_writes_land(name):
    weight = f8.quantize_(nn.Linear(64, 64)).weight
    expected = weight.dequantize()
    OTHERS[name](weight), OTHERS[name](expected)
    assert relative_error(weight.dequantize(), expected) < 0.04


def test_an_update_of_a_loaded_checkpoint_is_refused(tmp_path):
    f8.save(f8.quantize_(nn.Sequential(nn.Linear(64, 64))), tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="lose most of the change"):
        f8.load(tmp_path / "model.safetensors")["0.weight"] += 3e-4 * torch.randn(64, 64)


@torch.no_grad()
def test_picked_rows_take_a_sum_that_rounding_keeps():
    weight, positions = f8.quantize_(nn.Linear(64, 64)).weight, torch.randn(64, 64)
    assert relative_error(weight[ROWS].add_(positions), weight + positions) < 0.04
