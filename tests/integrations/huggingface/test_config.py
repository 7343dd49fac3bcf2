"""`Float8Config` in `from_pretrained`."""

import copy
import json
import pickle
import weakref

import pytest
import torch
import transformers
from transformers.quantizers import auto

import float8_scalar as f8
from float8_scalar.integrations import diffusers, pretrained
from float8_scalar.integrations.transformers import Float8Config
from tests.integrations.huggingface.families import (
    IDS,
    flux,
    from_pretrained,
    llama,
    output,
    qwen3_moe,
)
from tests.integrations.huggingface.test_offloading import SPLIT
from tests.models import float8_names
from tests.support import E5M2, assert_close, assert_same


def every_layer(module, name):
    return True


def loaded(plain, folder, config, **options):
    plain.save_pretrained(folder / "plain")
    return from_pretrained(plain, folder / "plain", quantization_config=config, **options)


@pytest.mark.parametrize(("make", "kind"), [(llama, Float8Config), (flux, diffusers.Float8Config)])
@pytest.mark.parametrize(
    "options",
    [
        {"block": (16, 16), "scale": "mse", "dtype": E5M2},
        {"block": None, "filter": lambda _, name: "att" in name},
        {"activations": "static", "calibrate": output},
    ],
)
def test_options_hold_and_outlast_a_save(make, kind, options, tmp_path):
    model, expected = loaded(make(), tmp_path, kind(**options)), make()
    if "calibrate" in options:  # it sees the rounded weights
        f8.quantize_(expected)
    f8.quantize_(expected, **options)
    model.save_pretrained(tmp_path / "float8")
    again = from_pretrained(expected, tmp_path / "float8")
    pickle.loads(pickle.dumps(copy.deepcopy(again))).save_pretrained(tmp_path / "twice")
    for each in (model, again, from_pretrained(expected, tmp_path / "twice")):
        assert_close(output(each), output(expected))
        assert not any(each.get_parameter(name).requires_grad for name in float8_names(expected))
    assert not float8_names(again.dequantize() or again) and not again.is_quantized


def test_skipped_modules_and_their_ties(tmp_path):
    config = Float8Config(filter=every_layer, modules_to_not_convert=["lm_head", "layers.*.mlp"])
    with pytest.warns(UserWarning, match="embed_tokens.*tied to lm_head"):
        model = loaded(llama(tie_word_embeddings=True), tmp_path, config)
    assert {name.split(".")[3] for name in float8_names(model)} == {"self_attn"}
    with pytest.raises(ValueError, match="'mpl', which names no part"):
        loaded(llama(), tmp_path, Float8Config(modules_to_not_convert="mpl"))


def test_one_high_precision_weight_is_alive_at_a_time(tmp_path, monkeypatch):
    seen, alive, stock = [], [], pretrained.quantize_for

    def watched(layer, weight, *args):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(weight))
        return stock(layer, weight, *args)

    monkeypatch.setattr(pretrained, "quantize_for", watched)
    model = loaded(qwen3_moe(), tmp_path, Float8Config(), dtype=torch.bfloat16)
    assert alive == [0] * len(float8_names(model))


def test_a_new_head_stays_trainable(tmp_path):
    loaded(llama(), tmp_path, Float8Config(filter=every_layer)).save_pretrained(tmp_path / "float8")
    kind = transformers.LlamaForSequenceClassification
    fresh = kind.from_pretrained(
        tmp_path / "plain", quantization_config=Float8Config(filter=every_layer)
    )
    for model in (fresh, kind.from_pretrained(tmp_path / "float8")):
        assert type(model.score.weight) is torch.nn.Parameter and model.score.weight.requires_grad
        assert len(float8_names(model)) == 8
    body = transformers.LlamaModel.from_pretrained(tmp_path / "float8")
    assert_same(output(body), output(fresh.model))


def test_device_maps_and_generation(tmp_path):
    model = loaded(llama(), tmp_path, Float8Config(activations=True), device_map="auto")
    expected = f8.quantize_(llama(), activations=True)
    assert torch.equal(*(each.generate(IDS, max_new_tokens=3) for each in (model, expected)))
    model.save_pretrained(tmp_path / "float8")
    on_disk = {"device_map": SPLIT, "offload_folder": tmp_path / "offload"}
    assert_close(output(from_pretrained(model, tmp_path / "float8", **on_disk)), output(expected))
    with pytest.warns(UserWarning, match="it is offloaded"):
        model = loaded(llama(), tmp_path, Float8Config(filter=every_layer), **on_disk)
    expected = f8.quantize_(llama(), filter=lambda _, name: "layers" not in name)
    assert_close(output(model), output(expected))


def test_a_loader_without_the_quantizer_stops(tmp_path, monkeypatch):
    loaded(llama(), tmp_path, Float8Config()).save_pretrained(tmp_path / "float8")
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "float8_scalar")
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path / "float8")


def test_bad_options():
    with pytest.raises(ValueError, match="block is 128"):
        Float8Config(block=128)
    with pytest.raises(ValueError, match=r"then call f8\.quantize_"):
        Float8Config(scale="mse", calibrate=output)
    with pytest.raises(ValueError, match="upgrade"):
        Float8Config.from_dict(json.loads(Float8Config().to_json_string()) | {"version": 2})


def test_save_keeps_a_diffusers_config(tmp_path):
    f8.save(model := f8.quantize_(flux()), tmp_path)
    other = type(model).from_config(type(model).load_config(tmp_path))
    f8.load(tmp_path, into=other.eval())
    assert_same(output(other), output(model))
