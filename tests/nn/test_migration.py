"""Whole models that an earlier release pickled, and their state dicts."""

import pickle
from pathlib import Path

import pytest
import torch

import float8_scalar as f8
from float8_scalar.nn import classes
from tests.models import everything
from tests.support import assert_close, assert_same

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def saved():
    return torch.load(FIXTURES / "models_v1.pt", weights_only=False)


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
    twin = f8.quantize_(
        fresh(), (1, None), "static", everything, calibrate=lambda m: m(saved["ids"])
    )
    twin.load_state_dict(state)
    for each in (model, twin):
        assert all(isinstance(layer.weight, f8.Float8Tensor) for layer in each)
        assert_close(each(saved["ids"]), expected)


@pytest.mark.parametrize("name", ["trained", "served", "experts"])
def test_a_fused_model_or_a_mixture_of_version_1_opens_and_saves_again(name):
    saved = torch.load(FIXTURES / "fused_models_v1.pt", weights_only=False)
    model, expected = saved["models"][name]
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_close(each(saved["ids"]).logits, expected)
        block, table = each.model.layers[0], f8.describe(each).partition("\n\n")[2]
        if name == "experts":
            assert block.mlp.experts.recipe == f8.Recipe.named("rowwise")
        else:
            assert table.count(" yes") == 5 and " no " not in table
            assert block.mlp.up_proj._fusion.compact == (name == "trained")
    plain = type(model)(model.config)
    assert list(map(type, f8.revert(model).modules())) == list(map(type, plain.modules()))


def test_a_gated_mlp_of_version_1_opens():
    saved = torch.load(FIXTURES / "fused_models_v1.pt", weights_only=False)
    mlp, expected = saved["mlp"]
    assert type(mlp) is f8.nn.GatedMLP and mlp.compact and mlp.activation == "gelu"
    assert_close(mlp(saved["x"]), expected)


@pytest.mark.parametrize("change", [f8.convert, f8.quantize_])
def test_a_newer_version_is_refused(change, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(classes, "LAYER_VERSION", 3)
        data = pickle.dumps(change(fresh()))
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        pickle.loads(data)
