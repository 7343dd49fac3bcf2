"""What vLLM and transformers need of an export. `make test-readers` asks vLLM itself."""

import json
import re
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import float8_scalar as f8
from float8_scalar.cli import main
from tests.checkpoint.published import TILE, stored
from tests.checkpoint.wide_families import WIDE_FAMILIES, wide, wide_deepseek, wide_moe
from tests.integrations.huggingface.families import (
    FAMILIES,
    from_pretrained,
    llama,
    output,
    qwen3_moe,
    text,
)
from tests.models import float8_names, projections
from tests.support import assert_close, relative_error

CT = "compressed-tensors"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def exported(model, folder, layout, **options):
    """The tensors, the config and the warnings."""
    f8.quantize_(model, **{"filter": projections} | options)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        f8.save(model, folder, layout)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return load_file(folder / "model.safetensors"), config, "".join(str(w.message) for w in seen)


def no_tables(module, name):
    return projections(module, name) or name.endswith("experts")


def with_fp8_modules(model, config):
    options = FineGrainedFP8Config.from_dict(config)
    return replace_with_fp8_linear(model, config["modules_to_not_convert"], options, True)


@pytest.mark.parametrize(("layout", "block"), [("fp8", (128, 128)), (CT, (1, None))])
def test_the_usual_exports_of_a_mixture_need_no_warning(tmp_path, layout, block):
    model = wide_moe()
    options = {"block": block, "activations": True, "filter": no_tables}
    tensors, config, told = exported(model, tmp_path, layout, **options)
    scale = "weight_scale_inv" if layout == "fp8" else "weight_scale"
    assert f"model.layers.0.mlp.experts.2.up_proj.{scale}" in tensors and not told
    assert "model.layers.0.mlp.gate" in config.get("ignore", config.get("ignored_layers"))


def test_mixtral_keeps_the_names_of_its_files(tmp_path):
    tensors, _, _ = exported(
        FAMILIES["mixtral"](), tmp_path, CT, activations=True, filter=no_tables
    )
    assert "model.layers.0.block_sparse_moe.experts.0.w3.weight_scale" in tensors


def test_high_precision_experts_are_listed_for_transformers(tmp_path):
    tensors, config, _ = exported(wide_moe(), tmp_path, "fp8", block=TILE, activations=True)
    built = with_fp8_modules(wide_moe(), config).state_dict()
    assert {name for name in built if "scale" in name} == {n for n in tensors if "scale" in n}
    assert (
        "model.layers.0.mlp.experts.3.up_proj.weight" in tensors
    )  # vLLM's DeepSeek needs them apart


@pytest.mark.parametrize(
    ("family", "in_vllm"),
    [
        ("qwen3_moe", "mlp.experts.0.gate_proj"),
        ("mixtral", "block_sparse_moe.experts.0.w1"),
        ("granite_moe", "block_sparse_moe.experts.0.w1"),
        ("dbrx", "ffn.experts.0.gate_proj"),
    ],
)
def test_high_precision_experts_are_listed_by_vllms_names(tmp_path, family, in_vllm):
    _, config, _ = exported(FAMILIES[family](), tmp_path, CT, activations=True)
    patterns = [each[3:] for each in config["ignore"] if each.startswith("re:")]
    assert any(re.match(each, f"model.layers.0.{in_vllm}") for each in patterns)
    assert not any(re.match(each, "model.layers.0.mlp.shared_experts.up_proj") for each in patterns)


LEFT_OUT = [
    (lambda *_: True, "lm_head"),
    (lambda m, n: projections(m, n) and "v_proj" not in n, "q_proj"),
]


@pytest.mark.parametrize(("filter", "plain"), LEFT_OUT)
def test_what_vllm_would_not_scale_is_decoded(tmp_path, filter, plain):
    tensors, _, told = exported(model := llama(), tmp_path, CT, filter=filter)
    assert [t.dtype for name, t in tensors.items() if plain in name] == [torch.float32]
    assert re.search(rf"{plain}[^(]*\(vLLM", told)
    assert_close(output(from_pretrained(model, tmp_path)), output(model))


@pytest.mark.parametrize("layout", ["fp8", CT])
@pytest.mark.parametrize(("filter", "plain"), LEFT_OUT)
def test_a_layer_that_rounds_its_inputs_is_never_decoded(tmp_path, layout, filter, plain):
    with pytest.raises(ValueError, match=rf"{plain}.*inputs are quantized here.*filter"):
        exported(wide(), tmp_path, layout, block=TILE, activations=True, filter=filter)
    assert not any(tmp_path.iterdir())


def test_an_output_layer_that_the_files_name_otherwise_is_decoded(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    heads = {"head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16}
    (model := text("DeepseekV4", **experts | heads)).save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "cli")]) == 0
    assert_close(from_pretrained(model, tmp_path / "cli").lm_head.weight, model.lm_head.weight)
    tensors, _, _ = exported(model, tmp_path / "out", CT, filter=lambda _, n: "experts" not in n)
    assert tensors["head.weight"].dtype == torch.float32
    assert_close(output(from_pretrained(model, tmp_path / "out")), output(model))


def test_the_head_of_an_encoder_stays_in_high_precision(tmp_path):
    tensors, _, _ = exported(FAMILIES["bert"](), tmp_path, CT, filter=lambda *_: True)
    assert tensors["cls.predictions.transform.dense.weight"].dtype == torch.float32


@pytest.mark.parametrize(("block", "strategy"), [(None, "channel"), ((256, 256), "block")])
def test_scales_are_repeated_on_blocks_that_vllm_has(tmp_path, block, strategy):
    _, config, told = exported(model := wide(), tmp_path, CT, block=block)
    assert config["config_groups"]["group_0"]["weights"]["strategy"] == strategy and not told
    assert_close(output(from_pretrained(model, tmp_path)), output(model))


DYNAMIC, STATIC = {"activations": True}, {"activations": "static", "calibrate": output}
MX, EXPERTS = {"block": (1, 32), "scale": "mx"}, {"filter": no_tables}


@pytest.mark.parametrize(
    ("make", "layout", "options", "cause"),
    [
        (wide, "fp8", {"block": TILE}, "quantizes the inputs of every fp8 layer"),
        (wide, "fp8", {"block": None, **STATIC}, "take no block None"),
        (wide, "fp8", MX | DYNAMIC, "take no block (1, 32)"),
        (wide, "fp8", {"block": (256, 256), **DYNAMIC}, "every 128 inputs"),
        (wide, CT, {"block": TILE, **STATIC}, "every 128 inputs"),
        (wide, CT, {"block": (64, 64)}, "take no block (64, 64)"),
        (wide, CT, MX | DYNAMIC, "bfloat16"),
        (lambda: wide().bfloat16(), CT, MX, "activations=True"),
        (llama, CT, {"block": None, **DYNAMIC}, "per token, not per tensor"),
        (llama, CT, {"block": None, **STATIC}, "rounds fused layers again"),
        (lambda: wide(intermediate_size=192), "fp8", {"block": TILE, **DYNAMIC}, "inside a block"),
        (
            lambda: wide("Phi3", num_attention_heads=4, num_key_value_heads=1),
            "fp8",
            {"block": TILE, **DYNAMIC},
            "cannot fuse layers that end inside a block",
        ),
        (WIDE_FAMILIES["llama4"], CT, {"block": TILE, **DYNAMIC}, "Llama 4's heads"),
        (qwen3_moe, CT, EXPERTS, "inputs of experts on the fly"),
        (FAMILIES["gpt_oss"], CT, EXPERTS | DYNAMIC, "its files hold stacked"),
        (lambda: f8.convert(llama()), CT, {}, "lm_head: a training recipe"),
    ],
)
def test_what_vllm_would_compute_otherwise_is_refused(tmp_path, make, layout, options, cause):
    with pytest.raises(ValueError, match=re.escape(cause) + '.*"native"'):
        exported(make(), tmp_path, layout, **options)
    assert not any(tmp_path.iterdir())


def test_fused_layers_with_different_input_scales_are_refused(tmp_path):
    model = f8.quantize_(llama(), filter=projections, **STATIC)
    model.model.layers[0].self_attn.k_proj.input_scale *= 2
    with pytest.raises(ValueError, match="quantized otherwise"):
        f8.save(model, tmp_path, CT)


def test_a_state_dict_keeps_its_calibrated_scales(tmp_path):
    model = f8.quantize_(llama(), filter=projections, **STATIC)
    f8.save(model.state_dict(), tmp_path, CT)
    f8.load(tmp_path, into=(other := llama()))
    assert torch.equal(output(other), output(model))


@pytest.mark.parametrize("how", ["wrapped", "injected", "state dict"])
def test_an_adapter_is_refused(tmp_path, how):
    import peft

    model, lora = (
        f8.quantize_(llama(), filter=projections),
        peft.LoraConfig(target_modules=["o_proj"]),
    )
    model = (
        model.add_adapter(lora) or model if how == "injected" else peft.get_peft_model(model, lora)
    )
    with pytest.raises(ValueError, match=r"PEFT adapter.*merge"):
        f8.save(model.state_dict() if how == "state dict" else model, tmp_path, CT)
    assert not any(tmp_path.iterdir())


def test_mx_is_exported_as_it_runs(tmp_path):
    tensors, _, told = exported(model := llama().bfloat16(), tmp_path, CT, **MX, **DYNAMIC)
    assert tensors["model.layers.0.mlp.up_proj.weight_scale"].dtype == torch.uint8 and not told
    f8.load(tmp_path, into=(ours := llama().bfloat16()))
    assert torch.equal(output(ours), output(model))
    assert relative_error(output(from_pretrained(model, tmp_path)), output(model)) < 0.03


def test_the_command_lines_export_of_experts_quantizes_inputs(tmp_path):
    qwen3_moe().save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out")]) == 0
    (group,) = stored(tmp_path / "out")[1]["config_groups"].values()
    assert group["input_activations"]["strategy"] == "token"


@pytest.mark.parametrize(("rope", "error"), [(32, "ragged blocks"), (64, "scale grid|conversion")])
def test_a_ragged_edge_keeps_blocks_of_128_and_stops_transformers(tmp_path, rope, error):
    """It would take 288 rows for three blocks of 96. It cannot divide 320 rows by three."""
    (plain := wide_deepseek(qk_rope_head_dim=rope)).save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--format", "fp8"]) == 0
    tensors, config = stored(tmp_path / "out")
    assert config["weight_block_size"] == [128, 128]
    assert tensors["model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"].shape == (3, 2)
    with pytest.raises((ValueError, RuntimeError), match=error):
        from_pretrained(plain, tmp_path / "out")
    f8.load(tmp_path / "out", into=(ours := wide_deepseek(qk_rope_head_dim=rope)))
    assert torch.equal(output(ours), output(f8.quantize_(plain, TILE, True, no_tables)))


@pytest.mark.parametrize("skip", ["vision_tower", "model.vision_tower"])
def test_a_skipped_vision_tower_is_known_by_either_name(tmp_path, skip):
    (plain := FAMILIES["gemma3"]()).save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "out"), "--skip", skip]) == 0
    theirs = from_pretrained(plain, tmp_path / "out")
    torch.testing.assert_close(
        *(m.model.vision_tower.state_dict() for m in (theirs, plain)), rtol=0, atol=0
    )
    f8.load(tmp_path / "out", into=plain)
    assert len(float8_names(plain)) == 7
    assert_close(output(theirs), output(plain))


def test_a_missing_expert_is_an_error(tmp_path):
    qwen3_moe().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    kept = {name: t.clone() for name, t in tensors.items() if "experts.3.up_proj" not in name}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"gate_up_proj.*incomplete"):
        f8.load(tmp_path, into=qwen3_moe())


def test_an_export_rounds_no_input_that_the_model_does_not(tmp_path):
    """Mamba never calls `dt_proj`."""
    model = text("Mamba", sizes={"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1})
    _, config, _ = exported(model, tmp_path, CT, activations=True)
    groups = config["config_groups"].values()
    (unrounded,) = (group["targets"] for group in groups if not group["input_activations"])
    assert unrounded == ["backbone.layers.0.mixer.dt_proj"]


def test_bloom_that_slices_its_weights_is_refused(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "n_layer": 1, "n_head": 2}
    model = text("Bloom", sizes=sizes, slow_but_exact=True, pretraining_tp=2)
    with pytest.raises(ValueError, match="slow_but_exact"):
        exported(model, tmp_path, CT, activations=True)


@pytest.mark.parametrize("layout", [CT, "native"])
def test_a_state_dict_keeps_the_rounding_of_inputs(tmp_path, layout):
    model = f8.quantize_(llama(), activations=True)
    f8.save(model.state_dict(), tmp_path, layout)
    f8.load(tmp_path, into=(other := llama()))
    torch.testing.assert_close(output(other), output(model), rtol=0, atol=0)
