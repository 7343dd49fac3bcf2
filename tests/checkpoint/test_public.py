"""Ordinary public checkpoints load whole, or are refused with the remedy."""

import copy
import pickle
import re

import pytest
import torch
import transformers
from torch import nn

import float8_scalar as f8
from float8_scalar.cli import main
from float8_scalar.integrations.transformers import from_pretrained
from tests.checkpoint.published import (
    FLOAT8,
    FP8,
    ROW,
    ROWS,
    TILE,
    WHOLE,
    Q,
    assert_same_weights,
    compressed,
    loaded,
    pairs,
    published,
    rounded,
    stored,
    with_files,
    write,
)
from tests.checkpoint.wide_families import wide, wide_moe
from tests.integrations.huggingface.families import (
    FAMILIES,
    MIXTURE,
    flux,
    llama,
    output,
    qwen3_moe,
    text,
)
from tests.models import float8_names
from tests.support import E4M3, E5M2, assert_close, assert_same, relative_error, varied

CT = "compressed-tensors"
PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "dynamic"}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))


def again(model, folder):
    """The model after each way of saving it that keeps float8."""
    f8.save(model, folder / "native")
    from_pretrained(folder / "native").save_pretrained(folder / "pretrained")
    reloaded = type(model).from_pretrained(folder / "pretrained")
    return [model, loaded(folder / "native"), reloaded, pickle.loads(pickle.dumps(model))]


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", "_orig_mod.", "module."])
def test_prefixed_keys(tmp_path, prefix):
    tensors = pairs((model := flux()).state_dict(), WHOLE, shape=torch.squeeze)
    file = write(tmp_path / "a.safetensors", {prefix + name: t for name, t in tensors.items()})
    assert_same_weights(loaded(file, flux()), model)


def test_a_prefix_among_others(tmp_path):
    def under(*prefixes):
        tensors = {each + name: t for each in prefixes for name, t in mlp().state_dict().items()}
        return write(tmp_path / "a.safetensors", tensors | {"vae.weight": torch.ones(2)})

    with pytest.raises(ValueError, match=r"the model lacks.*vae.*strict=False"):
        loaded(under("unet."), mlp())
    assert_same_weights(loaded(under("unet."), mlp(), strict=False), mlp())
    with pytest.raises(ValueError, match=r"prefixes '\w+\.' and '\w+\.'"):
        loaded(under("unet.", "ema."), mlp(), strict=False)


@pytest.mark.parametrize("layer", [1, 61])
def test_layers_for_multi_token_prediction_are_passed_over(tmp_path, layer):
    model = FAMILIES["deepseek_v3"]()
    model.config.num_nextn_predict_layers = 1
    extra = {f"model.layers.{layer}.eh_proj.weight": varied(32, 64)}
    published(tmp_path, model, pairs(model.state_dict() | extra, ROW), ROWS)
    assert_same_weights(loaded(tmp_path), model)
    published(tmp_path / "in", model, model.state_dict() | extra)
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    assert_same(*(each[min(extra)] for each in (stored(tmp_path / "out")[0], extra)))


def test_a_layer_too_many_is_still_refused(tmp_path):
    published(tmp_path, llama(), llama(num_hidden_layers=2).state_dict())
    with pytest.raises(ValueError, match=r"the model lacks.*layers\.1\."):
        loaded(tmp_path)


@pytest.mark.parametrize("beside", [None, FP8, ROWS], ids=["plain", "fp8", CT])
def test_mistrals_own_file(tmp_path, beside):
    params = {"dim": 32, "quantization": {"qformat_weight": "fp8_e4m3"}}
    with_files(tmp_path, {"params.json": params, "config.json": {"quantization_config": beside}})
    data, scale = rounded(value := varied(32, 32), WHOLE)
    ends = {"weight": data, "qscale_weight": scale.squeeze(), "qscale_act": torch.tensor(0.5)}
    file = write(tmp_path / "consolidated.safetensors", {f"wq.{e}": t for e, t in ends.items()})
    model = loaded(file, nn.ModuleDict({"wq": nn.Linear(32, 32, bias=False)}))
    assert_same(model.wq.weight, value)
    assert model.wq.activations and model.wq.input_scale == 0.5


@pytest.mark.parametrize(
    "config", [PER_TENSOR, compressed({"strategy": "tensor"})], ids=["fp8", CT]
)
@pytest.mark.parametrize("shared", [1, 2])
def test_a_fused_weight_with_a_scale_per_part(tmp_path, shared, config):
    model = text("Phi3", num_key_value_heads=shared)
    heights = {"qkv_proj": [32, 16 * shared, 16 * shared], "gate_up_proj": [64, 64]}
    tensors = pairs(state := model.state_dict(), WHOLE, shape=torch.squeeze)
    for name in (name for name in state if name.split(".")[-2] in heights):
        parts = enumerate(state[name].split(heights[name.split(".")[-2]]))
        data, scales = zip(*(rounded(part.mul_(i + 1), WHOLE) for i, part in parts), strict=True)
        tensors |= {name: torch.cat(data), name + "_scale": torch.cat(scales).flatten()}
    assert_same_weights(loaded(published(tmp_path, model, tensors, config)), model)


@pytest.mark.parametrize("format", [E4M3, E5M2])
def test_a_file_that_was_merely_cast(tmp_path, format):
    model = flux().to(format)
    got = loaded(write(tmp_path / "a.safetensors", model.state_dict()), flux())
    assert_same_weights(got, model.float())
    assert got.proj_out.weight.qdata.dtype == format and output(got).isfinite().all()


def test_bytes_that_have_lost_their_scales_are_not_taken_for_values(tmp_path):
    tensors = {n: t for n, t in pairs(llama().state_dict(), ROW).items() if "scale" not in n}
    with pytest.raises(ValueError, match="its scale is missing"):
        f8.load(write(tmp_path / "a.safetensors", tensors))


@pytest.mark.parametrize("name", ["scale_weight", "weight_scale"])
def test_a_scale_for_each_run_of_a_row(tmp_path, name):
    tensors = dict((model := mlp()).state_dict())
    for i in (0, 2):
        data, scale = rounded(tensors[f"{i}.weight"], (1, 16))
        tensors |= {f"{i}.weight": data, f"{i}.{name}": scale[..., None]}
    assert_same_weights(loaded(write(tmp_path / "a.safetensors", tensors), mlp()), model)


@pytest.mark.parametrize("overlay", ["a-overlay.safetensors", "z-overlay.safetensors"])
@pytest.mark.parametrize("is_float8", [True, False])
def test_the_index_decides_between_a_shard_and_its_overlay(tmp_path, overlay, is_float8):
    old = pairs((model := llama()).state_dict(), ROW)
    new = {Q + ".weight": model.get_submodule(Q).weight.detach().mul_(-3)}
    new = pairs(new, ROW) if is_float8 else new
    (published(tmp_path, model, old, ROWS) / "model.safetensors").rename(tmp_path / "m.safetensors")
    write(tmp_path / overlay, new)
    index = {name: "m.safetensors" for name in old if Q not in name} | dict.fromkeys(new, overlay)
    with_files(tmp_path, {"model.safetensors.index.json": {"weight_map": index}})
    assert_same_weights(loaded(tmp_path), model)
    assert_same_weights(from_pretrained(tmp_path), model)


def quanto(folder, model, format=E4M3, output_scale=1.0):
    """As optimum-quanto 0.2 writes it."""
    tensors = dict(model.state_dict())
    layers = [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]
    for name in layers:
        data, scale = rounded(tensors.pop(f"{name}.weight"), ROW, dtype=format)
        ends = {"weight._data": data, "weight._scale": scale, "input_scale": torch.ones(())}
        ends["output_scale"] = torch.tensor(output_scale)
        tensors |= {f"{name}.{end}": t for end, t in ends.items()}
    described = {name: {"weights": "qfloat8", "activations": "none"} for name in layers}
    return with_files(published(folder, model, tensors), {"quantization_map.json": described})


@pytest.mark.parametrize("format", [E4M3, E5M2])
def test_quanto(tmp_path, format):
    got = loaded(quanto(tmp_path, model := llama(), format))
    assert_close(output(got), output(model))
    assert len(float8_names(got)) == 7
    f8.save(got, tmp_path)
    assert not (tmp_path / "quantization_map.json").exists()


def experts_apart(folder, model, config=ROWS, input_scale=None):
    """As llm-compressor writes any family's experts."""
    state = {}
    for name, t in model.state_dict().items():
        if "Qwen" not in type(model).__name__:
            name = name.replace(".mlp.", ".block_sparse_moe.")
        stack, _, last = name.rpartition(".")
        parts = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.get(last, ())
        for i, expert in enumerate(t if parts else ()):
            chunks = zip(parts, expert.chunk(len(parts)), strict=True)
            state |= {f"{stack}.{i}.{part}_proj.weight": w for part, w in chunks}
        state |= {} if parts else {name: t}
    tensors = pairs(state, ROW)
    for name in [name for name in tensors if name.endswith("_scale") and input_scale]:
        tensors[name.replace("weight_scale", "input_scale")] = torch.tensor([input_scale])
    return published(folder, model, tensors, config)


@pytest.mark.parametrize("kind", ["Mixtral", "Phimoe", "GraniteMoe"])
def test_llm_compressors_experts(tmp_path, kind):
    got = loaded(
        experts_apart(tmp_path, model := text(kind, **MIXTURE | {"num_local_experts": 11}))
    )
    assert_same_weights(got, model)
    assert len(float8_names(got)) == 6


@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize("inner", [16, 32, 48])
def test_modelopts_stacked_experts(tmp_path, inner, transposed):
    model = qwen3_moe(moe_intermediate_size=inner)
    if transposed:
        model = text("Llama4", config="TextConfig", intermediate_size=inner, **MIXTURE)
    tensors = pairs(state := model.state_dict(), ROW, shape=torch.flatten)
    for name in (name for name in state if re.search(r"experts\.(gate_up|down)_proj$", name)):
        each = (rounded(expert, ROW[::-1] if transposed else ROW) for expert in state[name])
        data, scales = map(torch.stack, zip(*each, strict=True))
        tensors |= {name: data, name + "_weight_scale": scales.flatten(1)}
    config = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    got = loaded(published(tmp_path, model, tensors, config))
    assert_same_weights(got, model)
    assert all(m.activations for name, m in got.named_modules() if name.endswith(".experts"))


@pytest.mark.parametrize("location", ["weight_input", "input", "k_cache"])
def test_only_folded_rotations_load(tmp_path, location):
    steps = [{"targets": ["Linear"], "location": each} for each in ("weight_output", location)]
    config = ROWS | {"transform_config": {"config_groups": {"R": {"apply": steps}}}}
    published(tmp_path, model := llama(), pairs(model.state_dict(), ROW), config)
    if location == "weight_input":
        assert_close(output(loaded(tmp_path)), output(model))
    else:
        with pytest.raises(ValueError, match="rotated as the model runs"):
            loaded(tmp_path)


def test_ue8m0_holds_for_inputs_and_outlasts_every_save(tmp_path):
    tensors = pairs((plain := wide()).state_dict(), TILE, "_scale_inv", pow2=True)
    model = loaded(published(tmp_path / "in", plain, tensors, FP8 | {"scale_fmt": "ue8m0"}))
    f8.save(model, tmp_path / "fp8", "fp8")
    assert stored(tmp_path / "fp8")[1]["scale_fmt"] == "ue8m0"
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "cli"), "--format", "fp8"]) == 0
    x = varied(4, 256)
    rounded(expected := x.clone(), (1, 128), pow2=True)
    for each in (*again(model, tmp_path), loaded(tmp_path / "fp8"), loaded(tmp_path / "cli")):
        assert_close(each.get_submodule(Q)(x), plain.get_submodule(Q)(expected))
    with pytest.raises(ValueError, match=r'ue8m0.*"fp8"'):
        f8.save(model, tmp_path / "out", CT)


def test_ue8m0_holds_for_experts(tmp_path):
    f8.save(
        f8.quantize_(wide_moe(), TILE, True, lambda _, n: "experts" in n, scale="pow2"),
        tmp_path,
        "fp8",
    )
    usual = loaded(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.quantization_config["scale_fmt"] = "ue8m0"
    config.save_pretrained(tmp_path)
    model = loaded(tmp_path)
    assert relative_error(output(model), output(usual)) > 1e-3
    f8.save(model, tmp_path / "out", "fp8")
    assert_same(output(loaded(tmp_path / "out")), output(model))


def test_activation_scale_ub_clips_inputs_and_outlasts_a_save(tmp_path):
    config = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 2.0}
    plain = llama()
    model = loaded(published(tmp_path / "in", plain, pairs(plain.state_dict(), ROW), config))
    x = varied(5, 32) * torch.tensor([[0.01], [1], [1], [3], [100]])
    scale = x.abs().amax(1, keepdim=True).clamp(max=2) / 448  # as vLLM and FBGEMM find it
    expected = plain.get_submodule(Q)((x / scale).clamp(-448, 448).to(E4M3).float() * scale)
    for each in again(model, tmp_path):
        assert_close(each.get_submodule(Q)(x), expected)
    assert_close(output(f8.fuse(copy.deepcopy(model))), output(model))
    with pytest.raises(ValueError, match=r"activation_scale_ub.*activations=False"):
        f8.save(model, tmp_path / "out", CT)
    for each in (
        f8.revert(copy.deepcopy(model)),
        loaded(tmp_path / "in", model, activations=False),
    ):
        assert_close(each.get_submodule(Q)(x), plain.get_submodule(Q)(x))


@pytest.mark.parametrize(
    ("inputs", "block"),
    [({"strategy": "token"}, ROW), ({"strategy": "group", "group_size": 16}, (1, 16))],
)
def test_inputs_are_cut_as_the_config_says(tmp_path, inputs, block):
    config = compressed({"strategy": "tensor"}, inputs | {"dynamic": True})
    tensors = pairs((plain := llama()).state_dict(), WHOLE, shape=torch.flatten)
    layer, x = loaded(published(tmp_path, plain, tensors, config)).get_submodule(Q), varied(4, 32)
    rounded(expected := x.clone(), block)
    assert_close(layer(x), plain.get_submodule(Q)(expected))


def calibrated_experts(folder, model):
    config = compressed({"strategy": "channel"}, {"strategy": "tensor"})
    return experts_apart(folder, model, config, input_scale=0.01)


def int8_inputs(folder, model):
    config = compressed({"strategy": "channel"}, {"strategy": "token", "type": "int"})
    return published(folder, model, pairs(model.state_dict(), ROW), config)


def quantized_outputs(folder, model):
    config = compressed({"strategy": "channel"})
    config["config_groups"]["group_0"]["output_activations"] = FLOAT8 | {"dynamic": True}
    return published(folder, model, pairs(model.state_dict(), ROW), config)


@pytest.mark.parametrize(
    ("publish", "cause"),
    [
        (calibrated_experts, "calibrated input scale"),
        (int8_inputs, "int8 inputs"),
        (quantized_outputs, "quantized outputs"),
        (lambda folder, model: quanto(folder, model, output_scale=0.1), "quantized outputs"),
    ],
)
def test_inputs_that_no_layer_here_treats_so_are_refused(tmp_path, publish, cause):
    source = publish(tmp_path / "in", plain := qwen3_moe())
    for load in (loaded, from_pretrained):
        with pytest.raises(ValueError, match=f"{cause}.*activations=False"):
            load(source)
        assert_close(output(load(source, activations=False)), output(plain))
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 1


def test_the_inputs_of_a_layer_with_its_own_forward_are_not_left_unrounded(tmp_path):
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def doubling():
        return nn.Sequential(Doubling(32, 32), nn.GELU(), nn.Linear(32, 32))

    x = torch.randn(4, 32)
    f8.save(model := f8.quantize_(mlp(), activations=True), tmp_path, CT)
    assert_close(loaded(tmp_path, doubling())[0](x), 2 * model[0](x))
    f8.save(f8.quantize_(mlp(), activations="static", calibrate=lambda m: m(x)), tmp_path, CT)
    with pytest.raises(ValueError, match=r"calibrated.*activations=False"):
        loaded(tmp_path, doubling())


@pytest.mark.parametrize("names", ["k_scale v_scale", "k_proj.k_scale v_proj.output_scale"])
def test_cache_scales_outlast_every_save(tmp_path, names):
    plain, attention = llama(), "model.layers.0.self_attn"
    scales = {f"{attention}.{n}": torch.tensor([i + 0.5]) for i, n in enumerate(names.split())}
    config = ROWS | {"kv_cache_scheme": FLOAT8 | {"strategy": "tensor"}}
    source = published(tmp_path / "in", plain, pairs(plain.state_dict(), ROW) | scales, config)
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 0
    found = [stored(tmp_path / "out")]
    for model in again(loaded(source), tmp_path):
        f8.save(model, tmp_path / "out", CT)
        found.append(stored(tmp_path / "out"))
    for tensors, written in found:
        assert [tensors[f"{attention}.{each}_scale"].item() for each in "kv"] == [0.5, 1.5]
        assert written["kv_cache_scheme"] == config["kv_cache_scheme"]


def test_a_cache_scale_that_no_export_holds_is_refused(tmp_path):
    scales = {"model.layers.0.self_attn.q_scale": torch.ones(1)}
    published(tmp_path, plain := llama(), pairs(plain.state_dict(), ROW) | scales, ROWS)
    with pytest.raises(ValueError, match=r"q_scale' would be lost.*native"):
        f8.save(loaded(tmp_path), tmp_path / "out", CT)


def test_a_models_own_tensor_may_be_named_as_a_cache_scale(tmp_path):
    (model := llama()).model.k_scale = nn.Parameter(torch.tensor(3.0))
    published(tmp_path, model, pairs(model.state_dict(), ROW), ROWS)
    assert loaded(tmp_path, copy.deepcopy(model)).model.k_scale == 3


@pytest.mark.filterwarnings("ignore:save_pretrained writes")
def test_the_sources_quantization_config_is_not_saved_again(tmp_path):
    published(tmp_path / "in", plain := llama(), pairs(plain.state_dict(), ROW), ROWS)
    model = loaded(tmp_path / "in")
    for name in ("float8", "reverted"):
        model.save_pretrained(tmp_path / name)
        assert_close(output(type(plain).from_pretrained(tmp_path / name)), output(plain))
        f8.revert(model)


def test_nor_is_that_of_a_part(tmp_path):
    model = FAMILIES["gemma3"]()
    model.config.text_config.quantization_config = FP8
    f8.save(f8.quantize_(model, filter=lambda _, name: name.endswith("_proj")), tmp_path, CT)
    assert (tmp_path / "config.json").read_text().count("quantization_config") == 1


@pytest.mark.parametrize(
    ("name", "protected"),
    [("a.safetensors", "a.safetensors"), ("m", "m"), ("m", "m/float8.safetensors")],
)
def test_save_spares_what_is_read_only(tmp_path, name, protected):
    f8.save(model := f8.quantize_(mlp()), tmp_path / name)
    (tmp_path / protected).chmod(0o555)
    with pytest.raises(PermissionError, match="read-only"):
        f8.save({"other": f8.quantize(torch.ones(2))}, tmp_path / name)
    assert_same_weights(loaded(tmp_path / name, mlp()), model)
    (tmp_path / protected).chmod(0o755)
