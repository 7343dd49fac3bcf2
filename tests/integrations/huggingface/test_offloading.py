"""accelerate's and diffusers' hooks, and moving a model."""

import copy

import accelerate
import pytest
import torch

import float8_scalar as f8
from tests.integrations.huggingface.families import IDS, flux, llama, output, qwen3_moe
from tests.models import float8_names
from tests.support import assert_close, assert_same, relative_error

CPU = torch.device("cpu")
SPLIT = {"model.layers": "disk", "lm_head": "cpu"}
SPLIT |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb")}
OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, CPU),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "dispatch": lambda model, folder: accelerate.dispatch_model(model, SPLIT, offload_dir=folder),
}
CHANGES = {
    "weights": f8.quantize_,
    "static": lambda model: f8.quantize_(model, activations="static", calibrate=output),
    "inputs": lambda model: f8.quantize_(model, activations=True),
    "convert": f8.convert,
}
pytestmark = pytest.mark.filterwarnings("ignore:.*experts have no static scales")


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("offload", OFFLOADS)
def test_accelerate(offload, change, tmp_path):
    model = CHANGES[change](qwen3_moe(tie_word_embeddings=True))
    expected = output(model)
    OFFLOADS[offload](model, tmp_path)
    assert model.model.layers[0].mlp.experts.down_proj.is_meta
    for _ in range(2):
        assert_close(output(model), expected)


def test_bfloat16_goes_to_disk(tmp_path):
    model = f8.quantize_(llama().bfloat16())
    expected = output(model)
    assert relative_error(output(accelerate.disk_offload(model, tmp_path, CPU)), expected) < 0.02


def test_an_offloaded_model_stays_float8_and_is_saved(tmp_path):
    model = f8.quantize_(llama(), activations=True)
    expected, names = output(model), float8_names(model)
    f8.save(accelerate.cpu_offload(model, CPU), tmp_path)
    f8.load(tmp_path, into=(other := llama()))
    assert_same(output(other), expected)
    with pytest.raises(TypeError, match="remove_hook_from_submodules"):
        f8.revert(model)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert float8_names(model) == names and not float8_names(f8.revert(model))
    assert_close(output(model), output(f8.revert(other)))


def test_a_dispatched_model_is_quantised_and_an_offloaded_one_is_named():
    model = llama()
    accelerate.hooks.attach_align_device_hook(model, execution_device=CPU)
    f8.quantize_(model, activations=True)
    assert_same(output(model), output(f8.quantize_(llama(), activations=True)))
    assert_close(output(f8.revert(model)), output(f8.quantize_(llama())))
    with pytest.warns(UserWarning, match="quantise before offloading"):
        f8.quantize_(accelerate.cpu_offload(llama(), CPU))


@pytest.mark.parametrize("change", [f8.quantize_, f8.convert])
def test_a_model_moves_while_its_output_is_alive(change):
    model = change(qwen3_moe(tie_word_embeddings=True))
    other, names = copy.deepcopy(model).bfloat16(), float8_names(model)
    loss = model(IDS, labels=IDS).loss
    assert {p.dtype for p in model.bfloat16().parameters()} == {torch.bfloat16} and loss.isfinite()
    assert model.lm_head.weight is model.model.embed_tokens.weight and float8_names(model) == names
    assert_same(output(model), output(other))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
def test_diffusers_groups(level, dtype):
    model = f8.quantize_(flux().to(dtype), activations=True, scale="mse")
    expected, names = output(model), float8_names(model)
    model.enable_group_offload(CPU, CPU, level, 1)
    for _ in range(2):
        assert_same(output(model), expected)
    assert float8_names(model) == names


def test_diffusers_refuses_to_put_groups_on_disk(tmp_path):
    model = f8.quantize_(flux())
    with pytest.raises(ValueError, match="subclass"):
        model.enable_group_offload(CPU, CPU, "leaf_level", offload_to_disk_path=str(tmp_path))
        output(model)
