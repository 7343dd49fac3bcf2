import copy
import pickle
from functools import partial

import pytest
import torch
import transformers
from torch import nn

import float8_scalar as f8
from float8_scalar.recipe import NAMED
from tests.support import assert_same, relative_error, varied


class Tagged(nn.Linear):
    tag = "kept"


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def converted(model):
    return [name for name, module in model.named_modules() if hasattr(module, "recipe")]


def test_parameters_ties_hooks_and_the_state_dict_are_unchanged():
    model = nn.Sequential(nn.Embedding(9, 16), Tagged(16, 16), nn.Linear(16, 9))
    model[2].weight = model[0].weight
    params, state, calls = list(model.parameters()), copy.deepcopy(model.state_dict()), []
    model[1].register_forward_hook(lambda *_: calls.append("forward"))
    model[1].weight.register_hook(lambda _: calls.append("backward"))
    assert f8.convert(model, "rowwise") is model and converted(model) == ["1", "2"]
    assert isinstance(model[1], Tagged) and type(model[2]) is f8.nn.Linear
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model(torch.arange(9)).sum().backward()
    assert calls == ["forward", "backward"]


def test_recipes_by_layer_converting_twice_and_undoing():
    model, x = nn.Sequential(nn.Linear(16, 16), Tagged(16, 16)), varied(5, 16)
    plain = copy.deepcopy(model)
    f8.convert(f8.convert(model, "delayed"), "mxfp8", lambda module, name: name == "0")
    assert [layer.recipe for layer in model] == [f8.Recipe.named("mxfp8"), f8.Recipe.delayed()]
    assert 0 < relative_error(model(x), plain(x)) < 0.15
    assert_same(pickle.loads(pickle.dumps(model))(x), model(x))
    f8.revert(model)
    assert [type(layer) for layer in model] == [nn.Linear, Tagged]
    assert vars(model[1]).keys() == vars(plain[1]).keys() and not list(model.buffers())
    assert_same(model(x), plain(x))


def test_layers_that_cannot_be_converted_are_reported():
    model = nn.ModuleDict({"own": Doubling(8, 8), "block": nn.TransformerEncoderLayer(8, 2, 16)})
    with pytest.warns(
        UserWarning, match="own, block.self_attn, block.self_attn.out_proj .*history"
    ):
        f8.convert(model, "delayed", filter=lambda module, name: module.in_features > 0)
    assert converted(model) == ["block.linear1", "block.linear2"]
    text = f8.describe(model, capability=(9, 0), dtype=torch.bfloat16)
    assert "2 of 5 layers" in text and "scaled_mm" in text
    assert "5 of 5 layers" in f8.describe(f8.convert(model), capability=(9, 0))


def test_a_failing_filter_or_recipe_changes_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(ZeroDivisionError):
        f8.convert(model, filter=lambda module, name: 1 / (1 - int(name)))
    with pytest.raises(ValueError, match="'fp8'; accepted"):
        f8.convert(model, "fp8")
    assert not converted(model)


def test_the_size_filter():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 14336), nn.Linear(4096, 64), nn.Linear(512, 512))
    assert converted(f8.convert(model, filter=f8.large_enough)) == ["0"]


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_grad_scaler_and_clipping(recipe):
    layer = f8.convert(nn.Linear(16, 16), recipe)
    optimizer, scaler = (
        f8.optim.AdamW(layer.parameters(), lr=0.02),
        torch.GradScaler("cpu", 2.0**24),
    )
    x, losses = torch.randn(32, 16), []
    for _ in range(60):
        with torch.autocast("cpu", torch.float16):
            loss = (layer(x).float() - x).square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert 2**10 < scaler.get_scale() < 2**24 and losses[-1] < 0.1 * losses[0]


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50), 5),
        (
            transformers.LlamaConfig(
                num_hidden_layers=1,
                hidden_size=32,
                intermediate_size=48,
                num_attention_heads=2,
                vocab_size=50,
            ),
            8,
        ),
    ],
)
def test_hugging_face_models(config, layers, tmp_path):
    plain, tokens = (
        transformers.AutoModelForCausalLM.from_config(config).eval(),
        torch.arange(20)[None],
    )
    model = f8.convert(copy.deepcopy(plain), "rowwise")
    assert len(converted(model)) == layers and "rowwise" in repr(model)
    for m in (plain, model):
        m(tokens, labels=tokens).loss.backward()
    grads = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, plain))
    assert 0 < relative_error(*grads) < 0.15
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(loaded(tokens).logits, plain(tokens).logits)


def test_a_quantized_layer_is_reported_as_such():
    with pytest.warns(UserWarning, match="float8 already"):
        f8.convert(f8.quantize_(nn.Linear(4, 4)))


def test_a_new_recipe_is_one_entry_in_the_table(monkeypatch):
    strip = f8.Cast(block=(1, 8))
    recipe = f8.Recipe((strip, strip), (strip, strip), (strip, strip))
    monkeypatch.setitem(NAMED, "strips", recipe)
    layer, x = f8.convert(nn.Linear(16, 4, bias=False), "strips"), torch.randn(3, 16)
    rounded = (f8.quantize(t, block=(1, 8)).dequantize() for t in (x, layer.weight))
    torch.testing.assert_close(layer(x), nn.functional.linear(*rounded))
    assert "recipe=strips" in repr(layer) and "strips" in f8.describe(layer)


def test_converting_nothing_warns():
    with pytest.warns(UserWarning, match="the filter chose none"):
        f8.convert(nn.Linear(8, 8), filter=f8.large_enough)
    with pytest.warns(UserWarning, match="the model has none"):
        f8.convert(nn.Conv1d(8, 8, 1))


@pytest.mark.parametrize(
    ("name", "bad"),
    [("capability", "9.0"), ("capability", (9,)), ("tokens", -1)],
)
def test_describe_names_a_bad_argument(name, bad):
    with pytest.raises(ValueError, match=f"{name} is .*accepted"):
        f8.describe(f8.nn.Linear(16, 16), **{name: bad})


@pytest.mark.parametrize("change", [f8.convert, partial(f8.quantize_, activations=True)])
def test_torchs_encoder_evaluates_as_it_trains(change):
    """Its fast path would read the weights, and call no layer."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), varied(2, 5, 16)
    padding = torch.arange(5) > torch.tensor([[4], [2]])
    plain = model(x, src_key_padding_mask=padding)
    expected = change(model)(x, src_key_padding_mask=padding)
    with torch.no_grad():
        actual = model.eval()(x, src_key_padding_mask=padding)
    assert relative_error(actual, expected) < 1e-4 < 1e-3 < relative_error(actual, plain)
    assert f8.revert(model).use_nested_tensor and model.layers[0].activation_relu_or_gelu
