"""ModelOpt and Quark, in files written here as vLLM's loaders for them expect."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import float8_scalar as f8
from float8_scalar.cli import main
from tests.support import E4M3, assert_same, varied


def published(folder, block, stored_as, config=None, side=None, calibrated=False):
    """Gives the weight's value."""
    rows, columns = (b or n for b, n in zip(block, (256, 128), strict=True))
    scale = 2.0 ** -(torch.arange(256 // rows * (128 // columns)) % 5 + 3).view(256 // rows, -1)
    qdata = varied(256, 128).clamp(-400, 400).to(E4M3)
    tensors = {"a.weight": qdata, "a.weight_scale": stored_as(scale)}
    tensors |= {"a.input_scale": torch.tensor(0.02)} if calibrated else {}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    if side:
        text = json.dumps({"producer": {"name": "modelopt"}, "quantization": side})
        (folder / "hf_quant_config.json").write_text(text)
    return qdata.float() * scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def check(folder, value, inputs):
    f8.load(folder, into=(model := nn.ModuleDict({"a": nn.Linear(128, 256, bias=False)})))
    assert_same(model.a.weight, value)
    assert f"activations={inputs}" in repr(model)


@pytest.mark.parametrize("where", ["config", "side", "mixed"])
@pytest.mark.parametrize(
    ("algorithm", "block", "stored_as", "inputs"),
    [
        ("FP8", (None, None), torch.squeeze, "static"),
        ("FP8_PER_CHANNEL_PER_TOKEN", (1, None), torch.flatten, "dynamic"),
        ("fp8_pb_wo", (128, 128), lambda s: s[:, None, :, None], "dynamic"),
        ("W8A16_FP8", (None, None), torch.squeeze, False),
        ("MXFP8", (1, 32), lambda s: (s.log2() + 127).byte(), "dynamic"),
    ],
)
def test_modelopt(tmp_path, where, algorithm, block, stored_as, inputs):
    settings = {"quant_algo": algorithm}
    described = {
        "config": {"config": settings | {"quant_method": "modelopt"}},
        "side": {"side": settings},
        "mixed": {"side": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": settings}}},
    }[where]
    value = published(tmp_path, block, stored_as, calibrated=inputs == "static", **described)
    check(tmp_path, value, inputs)


def test_a_conversion_leaves_modelopts_side_file_behind(tmp_path):
    (source := tmp_path / "in").mkdir()
    value = published(source, (None, None), torch.squeeze, None, {"quant_algo": "FP8"}, True)
    assert main(["quantize", str(source), str(tmp_path / "out")]) == 0
    assert not (tmp_path / "out/hf_quant_config.json").exists()
    check(tmp_path / "out", value, "static")


@pytest.mark.parametrize(
    ("weight", "block", "stored_as", "inputs"),
    [
        ({"qscheme": "per_tensor"}, (None, None), torch.squeeze, "static"),
        ({"qscheme": "per_channel", "ch_axis": 0}, (1, None), torch.flatten, "dynamic"),
        ({"qscheme": "per_block", "block_size": [128, 128]}, (128, 128), torch.clone, False),
        ({"qscheme": "per_group", "group_size": 32, "ch_axis": -1}, (1, 32), torch.clone, False),
    ],
)
@pytest.mark.parametrize("per_layer", [False, True])
def test_quark(tmp_path, per_layer, weight, block, stored_as, inputs):
    spec = {"dtype": "fp8_e4m3"}
    settings = {"weight": spec | weight, "input_tensors": spec if inputs else None}
    config = (
        {"layer_quant_config": {"*a": settings}} if per_layer else {"global_quant_config": settings}
    )
    config["quant_method"] = "quark"
    check(tmp_path, published(tmp_path, block, stored_as, config, None, inputs == "static"), inputs)


@pytest.mark.parametrize(
    ("described", "name"),
    [
        ({"side": {"quant_algo": "NVFP4"}}, "NVFP4"),
        (
            {
                "config": {
                    "quant_method": "quark",
                    "global_quant_config": {"weight": {"dtype": "fp4"}},
                }
            },
            "fp4",
        ),
        ({"config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_an_unknown_layout_is_named(tmp_path, described, name):
    published(tmp_path, (None, None), torch.squeeze, **described)
    with pytest.raises(ValueError, match=f"unknown layout.*{name}"):
        f8.load(tmp_path)
