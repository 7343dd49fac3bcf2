"""State dicts of transformers' own float8 modules, which otherwise run only on a GPU."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.integrations import fbgemm_fp8, finegrained_fp8

import float8_scalar as f8
from tests.support import E4M3, assert_close, assert_same, relative_error, varied

FBGEMM = transformers.FbgemmFp8Config()


def save(folder, state, config):
    tensors = {key: t.detach().contiguous() for key, t in state.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config.to_dict()}))


def per_row(x, num_tokens=None, scale_ub=None):
    """Stands in for FBGEMM's CUDA kernel."""
    scale = x.abs().amax(1) / 448
    return (x / scale[:, None]).to(E4M3), scale


def quantized_by_transformers(monkeypatch, module, values):
    monkeypatch.setattr(fbgemm_fp8, "quantize_fp8_per_row", per_row, raising=False)
    model, quantize = nn.ModuleDict({"a": module}), fbgemm_fp8.FbgemmFp8Quantize(None)
    for name, value in values.items():
        model.load_state_dict(quantize.convert({f"a.{name}": [value]}, model), strict=False)
    return model


def experts_config(hidden, intermediate):
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_local_experts": 3}
    return transformers.Llama4TextConfig(**sizes)


@pytest.mark.parametrize("bound", [{}, {"a.input_scale_ub": torch.tensor([1200.0])}], ids=len)
def test_an_fbgemm_linear_layer(tmp_path, monkeypatch, bound):
    weight, x = varied(16, 16), varied(5, 16, seed=1)
    layer = fbgemm_fp8.FbgemmFp8Linear(16, 16, bias=True)
    theirs = quantized_by_transformers(monkeypatch, layer, {"weight": weight})
    save(tmp_path, theirs.state_dict() | bound, FBGEMM)
    f8.load(tmp_path, into=(ours := nn.ModuleDict({"a": nn.Linear(16, 16)})))
    decoded, (rows, scales) = layer.weight.float() * layer.weight_scale, per_row(x)
    assert_same(ours.a.weight, decoded)
    assert_close(ours.a(x), (rows.float() * scales[:, None]) @ decoded.t())


@pytest.mark.parametrize("intermediate", [16, 24], ids=["square", "oblong"])
def test_fbgemm_experts_have_a_scale_per_output(tmp_path, monkeypatch, intermediate):
    experts = fbgemm_fp8.FbgemmFp8Llama4TextExperts(experts_config(16, intermediate))
    values = {name: varied(*getattr(experts, name).shape) for name in ("gate_up_proj", "down_proj")}
    save(tmp_path, quantized_by_transformers(monkeypatch, experts, values).state_dict(), FBGEMM)
    state = f8.load(tmp_path)
    assert state.keys() == {"a.gate_up_proj", "a.down_proj"}
    for name, value in values.items():
        assert relative_error(state[f"a.{name}"], value) < 0.04


def fp8_experts(**options):
    experts = finegrained_fp8.FP8Experts(experts_config(32, 64), **options)
    for p in experts.parameters():
        p.data = varied(*p.shape).abs().add(0.1).clamp(max=100).to(p.dtype)
    return experts


@pytest.mark.parametrize("scheme", ["dynamic", "static"])
@pytest.mark.parametrize(("block", "scale_fmt"), [(None, "float"), ((16, 8), "ue8m0")], ids=str)
def test_stacked_fp8_experts(tmp_path, block, scale_fmt, scheme):
    options = {"activation_scheme": scheme, "scale_fmt": scale_fmt}
    theirs = fp8_experts(block_size=block, **options).state_dict()
    save(tmp_path, theirs, transformers.FineGrainedFP8Config(weight_block_size=block, **options))
    state, decode = f8.load(tmp_path), finegrained_fp8.Fp8Dequantize(None)._dequantize_one
    assert state.keys() == {"gate_up_proj", "down_proj"}
    for name, t in state.items():
        assert_same(t, decode(theirs[name], theirs[name + "_scale_inv"], torch.float32))


def test_4_bit_experts_are_refused(tmp_path):
    options = {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}
    config = transformers.FineGrainedFP8Config(**options)
    save(tmp_path, fp8_experts(**options).state_dict(), config)
    with pytest.raises(ValueError, match="integer and 4-bit weights"):
        f8.load(tmp_path)
