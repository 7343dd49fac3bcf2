"""Leaving float8, and changing weights that are float8."""

import copy
import pickle

import pytest
import torch
from torch import nn

import float8_scalar as f8
from tests.inference.models import decoded, float8_names, gpt2, llama, logits, projections
from tests.support import assert_same, varied


@pytest.mark.parametrize("make", [llama, gpt2])
def test_revert_gives_the_plain_model_with_the_rounded_weights(make):
    plain = make()
    model = f8.quantize_(copy.deepcopy(plain), activations="static", calibrate=logits)
    expected = decoded(plain, model)
    assert f8.revert(model) is model
    assert [type(m) for m in model.modules()] == [type(m) for m in plain.modules()]
    assert model.state_dict().keys() == plain.state_dict().keys() and not float8_names(model)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_same(logits(model), logits(expected))
    assert b"float8_scalar" not in pickle.dumps(model)


def test_reverting_one_of_two_tied_layers_reverts_both():
    model = f8.revert(f8.quantize_(llama()), lambda _, name: name == "lm_head")
    assert type(model.model.embed_tokens) is nn.Embedding
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_filter_reverts_some_layers():
    model = f8.revert(f8.quantize_(llama(), activations="dynamic"), projections)
    assert float8_names(model) == {"model.embed_tokens.weight", "lm_head.weight"}
    assert model.lm_head.activations is True


def test_a_parametrized_layer_is_refused_before_anything_changes():
    model = f8.quantize_(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    nn.utils.parametrize.register_parametrization(model[1], "weight", nn.Identity())
    with pytest.raises(TypeError, match="1 cannot be reverted"):
        f8.revert(model)
    assert isinstance(model[0].weight, f8.Float8Tensor)


def merge(weight, delta):
    weight.data += delta


def step(weight, delta, foreach):
    weight.requires_grad_().grad = -delta
    torch.optim.SGD([weight], lr=1, foreach=foreach).step()


@pytest.mark.parametrize(
    "update",
    [
        merge,
        lambda w, d: w[:].add_(d),
        lambda w, d: step(w, d, False),
        lambda w, d: step(w, d, True),
    ],
)
def test_a_small_update_warns_on_a_float8_weight_and_lands_after_revert(update, recwarn):
    layer, delta = f8.quantize_(nn.Linear(16, 16)), varied(16, 16) * 1e-4
    with pytest.warns(UserWarning, match=r"merged adapter.*f8\.revert"):
        update(layer.weight, delta)
    before = f8.revert(layer).weight.detach().clone()
    update(layer.weight, delta)
    assert_same(layer.weight.detach(), before + delta)
    f8.quantize(before).add_(delta)
    assert not recwarn.list
