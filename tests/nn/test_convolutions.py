"""Convolutions with float8 weights. The oracle is the plain layer on the dequantized weight."""

import copy

import pytest
import torch
from torch import nn

import float8_scalar as f8
from tests.support import relative_error

LAYERS = {
    "1d": lambda: nn.Conv1d(4, 6, 3, padding=1, padding_mode="reflect"),
    "grouped": lambda: nn.Conv2d(4, 6, 3, groups=2).to(memory_format=torch.channels_last),
    "3d": lambda: nn.Conv3d(4, 6, 2),
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, stride=2),
}


@pytest.mark.parametrize("scale", ["amax", "mse"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_filter_takes_them_in_and_they_save_and_load(kind, scale, tmp_path):
    original = nn.Sequential(LAYERS[kind]())
    model = f8.quantize_(copy.deepcopy(original), (128, 128), True, lambda *_: True, scale=scale)
    weight, x = model[0].weight, torch.randn(2, 4, *[5] * (original[0].weight.ndim - 2))
    assert weight.scale.numel() == weight.scale.shape[kind == "transposed"] == 6
    assert 0.005 < relative_error(weight, original[0].weight) < 0.04
    plain = f8.revert(copy.deepcopy(model))
    assert type(plain[0]) is type(original[0]) and torch.equal(model(x), plain(x))
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), plain(x))
    f8.save(model, tmp_path), f8.load(tmp_path, into=(other := nn.Sequential(LAYERS[kind]())))
    assert type(other[0]) is type(model[0]) and torch.equal(other[0].weight, weight)
    model.load_state_dict({name: -t for name, t in original.state_dict().items()})
    assert torch.equal(model[0].weight, -other[0].weight)


def test_nothing_else_does():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Linear(8, 8))
    for options in ({}, {"filter": lambda module, _: module.in_features > 0}):
        with pytest.warns(UserWarning, match=r"high precision: 0\.weight"):
            assert type(f8.quantize_(copy.deepcopy(model), **options)[0]) is nn.Conv2d
    with pytest.warns(UserWarning, match=r"high precision: 0\.weight"):
        assert type(f8.convert(model, filter=lambda *_: True)[0]) is nn.Conv2d
