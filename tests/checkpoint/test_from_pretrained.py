"""`integrations.transformers.from_pretrained`, and Hugging Face's own methods on float8."""

import json
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

import float8_scalar as f8
from float8_scalar.integrations import diffusers
from float8_scalar.integrations.transformers import Float8Config, from_pretrained
from tests.checkpoint.published import (
    FP8,
    ROW,
    ROWS,
    TILE,
    WHOLE,
    Q,
    loaded,
    pairs,
    published,
    with_files,
    write,
)
from tests.checkpoint.wide_families import wide
from tests.integrations.huggingface.families import FAMILIES, IDS, flux, llama, output, text
from tests.integrations.huggingface.test_offloading import SPLIT
from tests.models import float8_names, projections
from tests.support import assert_close, assert_same, relative_error

MODELOPT = {"quant_method": "modelopt", "quant_algo": "FP8"}


@pytest.fixture
def rows(tmp_path):
    """A public folder, and the model that it stands for."""
    plain = llama()
    return published(tmp_path / "rows", plain, pairs(plain.state_dict(), ROW), ROWS), plain


@pytest.mark.parametrize(
    ("config", "block", "end"),
    [
        (FP8, TILE, "_scale_inv"),
        (ROWS, ROW, "_scale"),
        (MODELOPT, WHOLE, "_scale"),
        ({"quant_method": "fbgemm_fp8"}, ROW, "_scale"),
    ],
    ids=["fp8", "compressed-tensors", "modelopt", "fbgemm"],
)
def test_one_call_keeps_the_bytes_and_scales(tmp_path, config, block, end):
    tensors = pairs((plain := wide()).state_dict(), block, end)
    model = from_pretrained(published(tmp_path / "in", plain, tensors, config))
    model.save_pretrained(tmp_path / "out")
    for each in (model, type(plain).from_pretrained(tmp_path / "out")):
        weight = each.get_submodule(Q).weight
        assert_same(weight.qdata.float(), tensors[Q + ".weight"].float())
        assert_same(weight.scale.flatten(), tensors[Q + ".weight" + end].flatten())
        assert_same(output(each), output(loaded(tmp_path / "in")))
        assert not each.training and not weight.requires_grad
    assert_close(output(from_pretrained(tmp_path / "in", activations=False)), output(plain))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "flux"])
def test_every_family(tmp_path, family):
    f8.save(
        model := f8.quantize_(FAMILIES[family](), activations=True, filter=lambda *_: True),
        tmp_path,
    )
    got, found = from_pretrained(tmp_path, output_loading_info=True)
    assert type(got) is type(model) and not any(found.values())
    assert float8_names(got) == float8_names(model)
    assert len(list(got.parameters())) == len(list(model.parameters()))  # ties are kept
    assert_same(output(got), output(model))


def test_transformers_arguments_hold(rows, tmp_path):
    folder, plain = rows
    with_files(folder, {"generation_config.json": {"max_new_tokens": 3, "min_new_tokens": 3}})
    options = {"attn_implementation": "eager", "use_cache": False, "device_map": "auto"}
    model = from_pretrained(tmp_path, subfolder="rows", dtype="bfloat16", **options)
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    assert model.config._attn_implementation == "eager" and not model.config.use_cache
    assert model.generate(IDS).shape == (1, 19) and model.name_or_path == str(tmp_path)
    assert relative_error(output(model), output(plain)) < 0.02
    on_disk = from_pretrained(folder, device_map=SPLIT, offload_folder=tmp_path / "offload")
    assert_close(output(on_disk), output(plain))


def test_a_name_is_downloaded(rows, monkeypatch):
    def download(name, ignore_patterns, revision):
        assert (name, revision) == ("owner/tiny", "v2")
        return rows[0]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_close(output(from_pretrained("owner/tiny", revision="v2")), output(rows[1]))


def test_an_adapter_in_the_folder_is_applied(rows):
    import peft

    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    (expected := peft.get_peft_model(rows[1], lora)).save_pretrained(rows[0])
    with torch.no_grad():
        assert_close(output(from_pretrained(rows[0])), expected(IDS).logits)


def test_what_it_cannot_load_is_refused(rows, tmp_path):
    llama().save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match=r"no float8 weight.*Float8Config"):
        from_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match="drop quantization_config"):
        from_pretrained(rows[0], quantization_config=Float8Config())
    with pytest.raises(ValueError, match=r"the checkpoint lacks.*layers\.1"):
        from_pretrained(rows[0], num_hidden_layers=2)
    (rows[0] / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"no config\.json.*f8\.load"):
        from_pretrained(rows[0])


@pytest.mark.parametrize("config", [MODELOPT, None])
def test_float8config_refuses_scaled_weights(tmp_path, config):
    published(tmp_path, plain := llama(), pairs(plain.state_dict(), WHOLE), config)
    with pytest.raises(ValueError, match=r"float8 already.*from_pretrained"):
        type(plain).from_pretrained(tmp_path, quantization_config=Float8Config())


def test_so_does_that_of_diffusers(tmp_path):
    (plain := flux()).save_pretrained(tmp_path)
    write(tmp_path / "diffusion_pytorch_model.safetensors", pairs(plain.state_dict(), WHOLE))
    with pytest.raises(ValueError, match=r"float8 already.*f8\.load"):
        type(plain).from_pretrained(tmp_path, quantization_config=diffusers.Float8Config())


def test_a_float16_t5_keeps_wo_in_float32(tmp_path):
    sizes = {"vocab_size": 64, "d_model": 32, "d_ff": 64, "d_kv": 16, "num_heads": 2}
    plain, name = text("T5", "EncoderModel", sizes=sizes, num_layers=1), "DenseReluDense.wo.weight"
    name = f"encoder.block.0.layer.1.{name}"
    plain.get_parameter(name).detach().mul_(2e5)  # its outputs pass 65504, as real ones do
    plain.save_pretrained(tmp_path / "plain")
    kind, half = type(plain), {"dtype": torch.float16}
    model = kind.from_pretrained(tmp_path / "plain", quantization_config=Float8Config(), **half)
    model.save_pretrained(tmp_path)
    for each in (
        kind.from_pretrained(tmp_path, **half),
        from_pretrained(tmp_path, **half),
        loaded(tmp_path, plain, **half),
    ):
        assert each.get_parameter(name).dtype == torch.float32
        assert torch.equal(each(IDS)[0], model(IDS)[0])


def test_the_memory_footprint_is_that_of_float8(rows, tmp_path):
    folder, plain = rows
    full = plain.get_memory_footprint()
    weights = [m.weight for name, m in plain.named_modules() if projections(m, name)]
    expected = full - sum(3 * w.numel() - 4 * len(w) for w in weights)
    plain.save_pretrained(tmp_path / "plain")
    config = Float8Config(filter=projections)
    model = type(plain).from_pretrained(tmp_path / "plain", quantization_config=config)
    assert model.get_memory_footprint() == expected
    assert from_pretrained(folder).get_memory_footprint() == expected
    assert f8.quantize_(plain, filter=projections).get_memory_footprint() == expected
    assert f8.revert(plain).get_memory_footprint() == full


@pytest.mark.filterwarnings("ignore:save_pretrained writes")
@pytest.mark.parametrize("load", [from_pretrained, loaded])
@pytest.mark.parametrize("by_name", [True, False])
def test_save_pretrained_writes_the_state_dict_that_it_is_given(rows, tmp_path, load, by_name):
    model, out = load(rows[0]), tmp_path / "out"
    changed = {"model.norm.weight": torch.full((32,), 3.0), Q + ".weight": torch.eye(32)}
    state = model.state_dict() | changed
    model.save_pretrained(out, state_dict=state) if by_name else model.save_pretrained(
        out, True, state
    )
    torch.testing.assert_close(type(model).from_pretrained(out).state_dict(), state, rtol=0, atol=0)


def test_save_pretrained_does_not_drop_quantized_inputs(tmp_path):
    model = f8.quantize_(llama(), activations=True, filter=projections)
    with pytest.raises(ValueError, match=r"inputs are quantized.*f8\.save"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_float8config_gives_the_model_that_quantize_gives(tmp_path):
    """Jamba asks its config whether it is quantized, and would take another path."""
    plain = text(
        "Jamba", num_hidden_layers=2, num_experts=1, attn_layer_offset=1, use_mamba_kernels=False
    )
    plain.save_pretrained(tmp_path)
    options = {"activations": True, "filter": projections}
    model = type(plain).from_pretrained(tmp_path, quantization_config=Float8Config(**options))
    assert_same(output(model), output(f8.quantize_(plain, **options)))


def test_a_folder_of_version_1_opens():
    """Release 0.1.0 wrote it, and the logits, with static input scales and a tied float8 table."""
    folder = Path(__file__).with_name("pretrained_v1")
    expected = torch.tensor(json.loads((folder / "logits.json").read_text()))
    for load in (transformers.AutoModelForCausalLM.from_pretrained, from_pretrained, loaded):
        model = load(folder)
        assert len(float8_names(model)) == 9 and model.get_submodule(Q).input_scale is not None
        assert_close(model(torch.arange(8)[None]).logits[0, -1], expected)


def test_tensors_that_are_never_saved_and_tensors_that_are_left_over(tmp_path):
    sizes = {"vocab_size": 16, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 1, f"{part}_ffn_dim": 16}
    transformers.MarianMTModel(transformers.MarianConfig(**sizes)).save_pretrained(tmp_path / "a")
    model = transformers.MarianMTModel.from_pretrained(
        tmp_path / "a", quantization_config=Float8Config()
    )
    model.save_pretrained(tmp_path / "b")
    ids = torch.tensor([[3, 4, 5]])
    expected = model(ids, labels=ids).logits
    assert torch.equal(from_pretrained(tmp_path / "b")(ids, labels=ids).logits, expected)
    f8.save(f8.load(tmp_path / "b") | {"pooler.bias": torch.ones(2)}, tmp_path / "b")
    with pytest.raises(ValueError, match="strict=False"):
        from_pretrained(tmp_path / "b")
    found = from_pretrained(tmp_path / "b", strict=False)(ids, labels=ids).logits
    assert torch.equal(found, expected)
