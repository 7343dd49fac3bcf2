"""Files laid out as ComfyUI's `ops.py` and `convert_old_quants` read them."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import float8_scalar as f8
from tests.support import E4M3, E5M2, assert_same, varied

BYTES, SCALE = varied(6, 8).to(E4M3), torch.tensor(0.25)


def settings(format="float8_e4m3fn", **more):
    return torch.tensor(list(json.dumps({"format": format, **more}).encode()), dtype=torch.uint8)


def old(marker=0, scale_input=0.5):
    scales = {"a.scale_weight": SCALE, "a.scale_input": torch.tensor([scale_input])}
    return {"scaled_fp8": torch.zeros(marker, dtype=E4M3), "a.weight": BYTES, **scales}


def new(**layer):
    scales = {"a.weight_scale": SCALE, "a.input_scale": torch.tensor(0.5)}
    return {"a.comfy_quant": settings(**layer), "a.weight": BYTES, **scales}


@pytest.fixture
def load(tmp_path):
    def load(tensors, layers=None, **options):
        header = layers and {"_quantization_metadata": json.dumps({"layers": layers})}
        save_file({k: t.clone() for k, t in tensors.items()}, tmp_path / "a.safetensors", header)
        return f8.load(tmp_path / "a.safetensors", **options)

    return load


@pytest.mark.parametrize(
    ("tensors", "layers", "input_scale"),
    [
        (old(), None, 0.5),
        (old(marker=2), None, None),
        (old(scale_input=1.0), None, None),
        (new(), None, 0.5),
        (new(full_precision_matrix_mult=True), None, None),
        (new(full_precision_matrix_mult=True), {"a": {"format": "float8_e4m3fn"}}, 0.5),
    ],
    ids=["old", "old, full", "placeholder", "new", "new, full", "the header wins"],
)
def test_which_layers_quantise_their_input(load, tensors, layers, input_scale):
    model = nn.ModuleDict({"a": nn.Linear(8, 6, bias=False)})
    load(tensors, layers, into=model)
    assert_same(model.a.weight, tensors["a.weight"].float() * SCALE)
    assert (model.a.activations, model.a.input_scale) == (bool(input_scale), input_scale)


def test_e5m2_inputs_are_refused_or_left_unrounded_on_request(load):
    model = nn.ModuleDict({"a": nn.Linear(8, 6, bias=False)})
    tensors = new(format="float8_e5m2") | {"a.weight": BYTES.to(E5M2)}
    with pytest.raises(ValueError, match=r"e5m2 inputs.*activations=False"):
        load(tensors, into=model)
    load(tensors, into=model, activations=False)
    assert_same(model.a.weight, BYTES.to(E5M2).float() * SCALE)


@pytest.mark.parametrize("scaled", [old(), new()], ids=["old", "new"])
def test_tensors_that_were_merely_cast_lie_beside_scaled_ones(load, scaled):
    state = load(scaled | {"a.bias": BYTES[0, :6], "b.weight": BYTES})
    assert state.keys() == {"a.weight", "a.bias", "b.weight"}
    assert_same(state["a.bias"], BYTES[0, :6].float())
    assert_same(state["b.weight"], BYTES.float())
    assert isinstance(state["b.weight"], f8.Float8Tensor)


@pytest.mark.parametrize("experts", [3, 6, 8])
def test_a_bank_of_experts_has_a_scale_for_each(load, experts):
    bank, scales = varied(experts, 6, 8).to(E4M3), varied(experts).abs()
    tensors = {"a.weight": bank, "a.weight_scale": scales, "a.comfy_quant": settings()}
    assert_same(load(tensors)["a.weight"], bank.float() * scales[:, None, None])


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        (new(format=name), name)
        for name in ("nvfp4", "mxfp8", "int8_tensorwise", "convrot_w4a4", "awq_w4a16")
    ]
    + [
        (new() | {"a.pre_quant_scale": torch.ones(8)}, "rescales a layer's input"),
        (new() | {"b.weight": BYTES, "b.comfy_quant": settings()}, "'b.weight_scale' is missing"),
        ({"a.weight": BYTES, "a.weight_scale": SCALE, "b.weight": BYTES}, "is missing"),
        ({"a.weight": BYTES.view(torch.int8), "a.weight_scale": SCALE}, "integer and 4-bit"),
    ],
)
def test_what_would_decode_wrongly_is_refused(load, tensors, cause):
    with pytest.raises(ValueError, match=cause):
        load(tensors)
