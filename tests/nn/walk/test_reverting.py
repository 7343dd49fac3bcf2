"""Leaving float8, and changing weights that are float8."""

import copy
import pickle

import pytest
import torch
from torch import nn

import float8_scalar as f8
from tests.models import decoded, everything, float8_names, gpt2, llama, logits, projections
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
    model = f8.revert(f8.quantize_(llama(), activations="dynamic", filter=everything), projections)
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


def merge_a_copy(weight, delta):
    merged = weight.data.clone().to(delta.dtype)
    merged += delta
    weight.data = merged


def step(weight, delta, **options):
    weight.requires_grad_().grad = -delta
    torch.optim.SGD([weight], lr=1, **options).step()


ROWS = torch.arange(16)
UPDATES = {
    "+=": merge,
    "+= on a copy": merge_a_copy,
    "a view": lambda w, d: w[:].add_(d),
    "detached": lambda w, d: w.detach().sub_(-d),
    "out=": lambda w, d: torch.add(w, d, out=w),
    "addmm_": lambda w, d: w.addmm_(d, torch.eye(16)),
    "index_add_": lambda w, d: w.index_add_(0, ROWS, d),
    "index_put_": lambda w, d: w.index_put_((ROWS,), d, accumulate=True),
    "assigned": lambda w, d: setattr(w, "data", w + d),
    "copied": lambda w, d: w.copy_(w + d),
    "compiled": lambda w, d: torch.compile(lambda w: w.add_(d), backend="aot_eager")(w),
    "SGD": lambda w, d: step(w, d, foreach=False),
    "foreach": lambda w, d: step(w, d, foreach=True),
    "fused": lambda w, d: step(w, d, fused=True),
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("pickled", [False, True])
def test_an_update_of_a_float8_weight_is_refused_and_lands_after_revert(name, pickled):
    layer, delta = f8.quantize_(nn.Linear(16, 16)), varied(16, 16) * 1e-4
    layer = pickle.loads(pickle.dumps(layer)) if pickled else layer
    before = layer.weight.dequantize()
    with pytest.raises(RuntimeError, match=r"lose most of the change.*f8\.revert"):
        UPDATES[name](layer.weight, delta)
    UPDATES[name](f8.revert(layer).weight, delta)
    assert_same(layer.weight.detach(), before + delta)
    assert_same(f8.quantize(before).add_(before), f8.quantize(before) * 2)  # it is no weight


def test_a_float8_weight_takes_new_values():
    layer, values = f8.quantize_(nn.Linear(16, 16)), varied(16, 16)
    rounded = f8.quantize(values, block=(1, None))
    assert_same(layer.weight.copy_(values), rounded)
    assert_same(layer.weight.copy_(rounded.dequantize() / 2), rounded / 2)
    assert_same(torch.add(values, 0, out=layer.weight), rounded)
    layer.load_state_dict({"weight": values * 1.001}, strict=False)
    assert_same(layer.weight, f8.quantize(values * 1.001, block=(1, None)))


@pytest.mark.parametrize("scale", ["amax", "pow2", "mx", "mse"])
def test_load_state_dict_rounds_as_quantize_does(scale):
    source, layer = nn.Linear(64, 16), f8.quantize_(nn.Linear(64, 16), (1, 32), scale=scale)
    layer.load_state_dict(source.state_dict())
    assert_same(layer.weight, f8.quantize_(source, (1, 32), scale=scale).weight)
    layer.load_state_dict({"weight": layer.weight.dequantize()}, strict=False)
    assert torch.equal(layer.weight.scale, source.weight.scale)
