"""Both directions, against the real transformers, compressed-tensors and torchao."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import float8_scalar as f8
from float8_scalar.checkpoint import shards
from tests.models import decoded, float8_names, gpt2, llama, logits, projections
from tests.support import E5M2, assert_close, assert_same, relative_error, varied


def wide(tied=True):
    return llama(tied, hidden=128, intermediate=256)


def from_pretrained(folder):
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("block", [None, (1, None), (16, None), (128, 128), (256, 128)])
def test_transformers_reads_what_save_writes(tmp_path, monkeypatch, block, tied):
    monkeypatch.setattr(shards, "SHARD_BYTES", 40_000 if tied else 10**9)
    model, other = f8.quantize_(wide(tied), block, filter=projections), wide(tied)
    f8.save(model, tmp_path, "compressed-tensors")
    assert_close(logits(from_pretrained(tmp_path)), logits(model))
    f8.load(tmp_path, into=other)
    assert_close(logits(other), logits(model))
    assert float8_names(other) == float8_names(model)
    other = wide(tied)
    other.load_state_dict(f8.load(tmp_path), assign=True)
    assert_close(logits(other), logits(model))
    assert float8_names(other) == float8_names(model)


@pytest.mark.parametrize(
    ("block", "activations"), [((1, None), True), ((1, None), "static"), ((128, 128), True)]
)
def test_compressed_tensors_quantises_inputs_as_we_do(tmp_path, block, activations):
    calibrate = logits if activations == "static" else None
    plain, other = wide(), wide()
    model = f8.quantize_(copy.deepcopy(plain), block, activations, projections, calibrate=calibrate)
    f8.save(model, tmp_path, "compressed-tensors")
    assert_close(logits(from_pretrained(tmp_path)), logits(model))
    f8.load(tmp_path, into=other)
    assert_same(logits(other), logits(model))
    f8.load(tmp_path, into=other, activations=False)
    assert_close(logits(other), logits(decoded(plain, model)))
    assert relative_error(logits(other), logits(model)) > 1e-3


def test_transformers_reads_fp8_and_skips_the_rounding_of_inputs(tmp_path):
    plain, other = wide(), wide()
    model = f8.quantize_(copy.deepcopy(plain), (128, 128), True, projections)
    f8.save(model, tmp_path, "fp8")
    assert_close(logits(from_pretrained(tmp_path)), logits(decoded(plain, model)))
    f8.load(tmp_path, into=other)
    assert_same(logits(other), logits(model))


def test_mixed_granularities_and_decoded_embeddings(tmp_path):
    model = f8.quantize_(wide(), (128, 128), filter=lambda _, name: "mlp" in name)
    f8.quantize_(model, filter=lambda _, name: "mlp" not in name)
    with pytest.warns(UserWarning, match="at full size: model.embed_tokens"):
        f8.save(model, tmp_path, "compressed-tensors")
    assert_close(logits(from_pretrained(tmp_path)), logits(model))
    f8.load(tmp_path, into=(other := wide()))
    assert_close(logits(other), logits(model))


def test_a_state_dict_updates_the_config_that_is_there(tmp_path):
    model = llama()
    model.config.save_pretrained(tmp_path)
    f8.save(f8.quantize_(model, filter=projections).state_dict(), tmp_path, "compressed-tensors")
    assert_close(logits(from_pretrained(tmp_path)), logits(model))
    f8.save(model, tmp_path)
    with pytest.raises(OSError, match=r"model\.safetensors"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8"])
def test_load_reads_what_compressed_tensors_writes(tmp_path, scheme):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = llama(hidden=128, intermediate=192)
    config = QuantizationConfig(config_groups={scheme: ["re:.*proj$"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, p in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            p.data = torch.rand(p.shape) / 100 + 0.002 if "scale" in name else torch.zeros_like(p)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path, max_shard_size="60KB")
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    state, expected = f8.load(tmp_path), model.state_dict()
    assert sum(isinstance(t, f8.Float8Tensor) for t in state.values()) == 7
    assert state.keys() == llama().state_dict().keys()
    for name, t in state.items():
        assert_same(t, expected[name].float())  # it dequantizes MXFP8 to bfloat16, which is exact


def test_load_reads_what_transformers_quantises(tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config, weight = FineGrainedFP8Config(weight_block_size=(16, 8)), varied(32, 24)
    quantizer = FineGrainedFP8HfQuantizer(config)
    tensors = Fp8Quantize(quantizer).convert({"a.weight": [weight]})
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config.to_dict()}))
    parts = {key.removeprefix("a."): t for key, t in tensors.items()}
    assert_same(f8.load(tmp_path)["a.weight"], Fp8Dequantize(quantizer).convert(parts)["weight"])
    assert relative_error(f8.load(tmp_path)["a.weight"], weight) < 0.04


@pytest.mark.parametrize("granularity", ["PerRow", "PerTensor"])
def test_load_reads_what_torchao_writes(tmp_path, granularity):
    from torchao import quantization
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    model = llama(tied=False)
    config = quantization.Float8WeightOnlyConfig(granularity=getattr(quantization, granularity)())
    quantization.quantize_(model, config)
    tensors, metadata = flatten_tensor_state_dict(model.state_dict())
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    f8.load(tmp_path, into=(other := llama(tied=False)))
    assert len(float8_names(other)) == 8
    assert_same(other.lm_head.weight, model.lm_head.weight.dequantize())
    assert_close(logits(other), logits(model))


def test_torchaos_bound_on_inputs_holds(tmp_path):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Float8Tensor, PerRow
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    inputs, x = QuantizeTensorToFloat8Kwargs(granularity=PerRow(), hp_value_ub=1.0), varied(4, 8)
    weight = Float8Tensor.from_hp(varied(6, 8, seed=1), act_quant_kwargs=inputs)
    tensors, metadata = flatten_tensor_state_dict({"0.weight": weight})
    save_file(tensors, tmp_path / "model.safetensors", metadata)
    f8.load(tmp_path, into=(model := torch.nn.Sequential(torch.nn.Linear(8, 6, bias=False))))
    rounded = Float8Tensor.from_hp(x, hp_value_ub=1.0).dequantize()
    assert_close(model(x), rounded @ weight.dequantize().T)


def test_torchao_shards_that_each_list_their_own_tensors(tmp_path):
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Float8Tensor

    state, files = {f"{i}.weight": Float8Tensor.from_hp(varied(4, 8, seed=i)) for i in (0, 1)}, {}
    for name, t in state.items():
        tensors, metadata = flatten_tensor_state_dict({name: t})
        save_file(tensors, tmp_path / f"{name}.safetensors", metadata)
        files |= dict.fromkeys(tensors, f"{name}.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    loaded = f8.load(tmp_path)
    for name, t in state.items():
        assert_same(loaded[name], t.dequantize())


def test_a_plain_folder_saved_without_the_body_prefix(tmp_path):
    model, other = gpt2(), gpt2()
    model.transformer.save_pretrained(tmp_path)
    f8.load(tmp_path, into=other)
    assert_same(logits(other), logits(model))


@pytest.mark.parametrize(
    ("make", "options", "layout", "cause"),
    [
        (llama, {"block": (1, None)}, "fp8", "take no block"),
        (llama, {"block": (None, 1)}, "compressed-tensors", "take no block"),
        (llama, {"dtype": E5M2}, "compressed-tensors", "needs e4m3fn"),
        (gpt2, {}, "fp8", "native"),
        (llama, {}, "gguf", "format is 'gguf'"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*written dequantized")
def test_what_a_layout_cannot_hold_is_refused(tmp_path, make, options, layout, cause):
    with pytest.raises(ValueError, match=cause):
        f8.save(f8.quantize_(make(), **options), tmp_path, layout)
    assert not any(tmp_path.iterdir())
