"""Whole models that an earlier release pickled, and their state dicts."""

import pickle
from pathlib import Path

import pytest
import torch

import float8_scalar as f8
from float8_scalar.nn import classes
from tests.support import assert_close, assert_same


@pytest.fixture
def saved():
    return torch.load(Path(__file__).parent / "fixtures/models_v1.pt", weights_only=False)


def fresh():
    nn = torch.nn
    return nn.Sequential(nn.Embedding(6, 8), nn.Linear(8, 4), nn.Linear(4, 2))


def test_a_converted_model_of_version_1_trains_on(saved):
    model, expected, state = saved["training"]
    assert [layer.recipe for layer in model[1:]] == [f8.Recipe.delayed(), f8.Recipe.fixed(0.05)]
    twin = f8.convert(fresh(), "delayed")
    twin[2].recipe = f8.Recipe.fixed(0.05)
    twin.load_state_dict(state)
    for each in (model, twin):
        output = each(saved["ids"])
        assert_close(output, expected)
        output.sum().backward()
        assert each[1].amax_history[0].count_nonzero() == 2
    assert_same(model[1].weight.grad, twin[1].weight.grad)


def test_a_quantised_model_of_version_1_serves(saved):
    model, expected, state = saved["serving"]
    twin = f8.quantize_(fresh(), activations="static", calibrate=lambda m: m(saved["ids"]))
    twin.load_state_dict(state)
    for each in (model, twin):
        assert all(isinstance(layer.weight, f8.Float8Tensor) for layer in each)
        assert_close(each(saved["ids"]), expected)


@pytest.mark.parametrize("change", [f8.convert, f8.quantize_])
def test_a_newer_version_is_refused(change, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(classes, "LAYER_VERSION", 3)
        data = pickle.dumps(change(fresh()))
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        pickle.loads(data)
