"""What vLLM and transformers' float8 modules need of an export."""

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
from tests.huggingface.families import FAMILIES, from_pretrained, llama, output, qwen3_moe, text
from tests.inference.models import float8_names, projections
from tests.support import assert_close, relative_error

WIDE = {"hidden_size": 128, "intermediate_size": 128}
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
    model = qwen3_moe(**WIDE, moe_intermediate_size=128, head_dim=64, num_experts=3)
    options = {"block": block, "activations": True, "filter": no_tables}
    tensors, config, told = exported(model, tmp_path, layout, **options)
    scale = "weight_scale_inv" if layout == "fp8" else "weight_scale"
    assert f"model.layers.0.mlp.experts.2.up_proj.{scale}" in tensors and not told
    assert "model.layers.0.mlp.gate" in config.get("ignore", config.get("ignored_layers"))


def test_mixtral_keeps_the_names_of_its_files(tmp_path):
    tensors, _, _ = exported(FAMILIES["mixtral"](), tmp_path, CT, filter=no_tables)
    assert "model.layers.0.block_sparse_moe.experts.0.w3.weight_scale" in tensors


def test_high_precision_experts_are_listed(tmp_path):
    tensors, config, _ = exported(qwen3_moe(), tmp_path, "fp8", block=(16, 16))
    assert with_fp8_modules(qwen3_moe(), config).state_dict().keys() == tensors.keys()
    patterns = [
        each[3:] for each in exported(qwen3_moe(), tmp_path, CT)[1]["ignore"] if ":" in each
    ]
    assert any(re.match(each, "model.layers.0.mlp.experts.0.gate_proj") for each in patterns)


@pytest.mark.parametrize("block", [None, (32, 32)])
def test_experts_whose_halves_share_a_block(tmp_path, block):
    model = qwen3_moe(moe_intermediate_size=48)
    exported(model, tmp_path, "fp8", block=block, filter=no_tables)
    assert_close(output(from_pretrained(model, tmp_path)), output(model))


@pytest.mark.parametrize("layout", ["fp8", CT])
@pytest.mark.parametrize(
    ("filter", "plain"), [(None, "lm_head"), (lambda _, name: "v_proj" not in name, "q_proj")]
)
def test_what_vllm_would_not_scale_is_decoded(tmp_path, layout, filter, plain):
    tensors, _, told = exported(model := llama(), tmp_path, layout, block=(16, 16), filter=filter)
    assert [t.dtype for name, t in tensors.items() if plain in name] == [torch.float32]
    assert re.search(rf"{plain}[^(]*\(vLLM", told)
    assert_close(output(from_pretrained(model, tmp_path)), output(model))


@pytest.mark.parametrize("layout", ["fp8", CT])
def test_an_output_layer_that_the_files_name_otherwise_is_decoded(tmp_path, layout):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    heads = {"head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16}
    (model := text("DeepseekV4", **experts | heads)).save_pretrained(tmp_path / "in")
    assert main(["quantize", str(tmp_path / "in"), str(tmp_path / "cli"), "--format", layout]) == 0
    assert_close(from_pretrained(model, tmp_path / "cli").lm_head.weight, model.lm_head.weight)
    block = (16, 16) if layout == "fp8" else (1, None)
    tensors, _, _ = exported(model, tmp_path / "out", layout, block=block, filter=None)
    assert tensors["head.weight"].dtype == torch.float32
    assert_close(output(from_pretrained(model, tmp_path / "out")), output(model))


def test_a_scale_per_tensor_becomes_the_blocks_that_both_readers_know(tmp_path):
    tensors, config, _ = exported(model := llama(**WIDE), tmp_path, "fp8", block=None)
    built = with_fp8_modules(llama(**WIDE), config).state_dict()
    assert config["weight_block_size"] == [128, 128]
    assert {n: t.shape for n, t in built.items()} == {n: t.shape for n, t in tensors.items()}
    assert_close(output(from_pretrained(model, tmp_path)), output(model))


STATIC = {"activations": "static", "calibrate": output}


@pytest.mark.parametrize(
    ("make", "layout", "options", "caution"),
    [
        (llama, "fp8", {"block": None, **STATIC}, "name a scale per tensor differently"),
        (llama, "fp8", {"block": (128, 128)}, "quantise the inputs of every fp8 layer"),
        (llama, "fp8", {"block": (128, 128)}, "cannot fuse layers that end inside a block"),
        (llama, "fp8", {"block": (16, 16), **STATIC}, "refuses static input scales"),
        (llama, CT, {"block": None}, "rounds fused layers again"),
        (llama, CT, {"block": (16, 32)}, "take blocks of (128, 128)"),
        (qwen3_moe, CT, {"filter": no_tables}, "refuses float8 experts"),
        (qwen3_moe, CT, {"filter": no_tables, "block": (16, 16)}, "cannot read experts"),
        (FAMILIES["gpt_oss"], CT, {"filter": no_tables}, "its files hold stacked"),
    ],
)
def test_what_no_form_can_mend_is_told(tmp_path, make, layout, options, caution):
    assert caution in exported(make(), tmp_path, layout, **options)[2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_mx_is_exported_as_it_runs(tmp_path, dtype):
    model, options = llama().to(dtype), {"block": (1, 32), "scale": "mx", "activations": True}
    tensors, _, told = exported(model, tmp_path, CT, **options)
    scale = tensors["model.layers.0.mlp.up_proj.weight_scale"]
    assert (scale.dtype == torch.uint8) == (dtype == torch.bfloat16) == ("vLLM" not in told)
    f8.load(tmp_path, into=(ours := llama().to(dtype)))
    assert torch.equal(output(ours), output(model))
    limit = 1e-3 if dtype == torch.float32 else 0.03
    assert relative_error(output(from_pretrained(model, tmp_path)), output(model)) < limit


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
