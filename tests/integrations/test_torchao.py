"""The drop-in path and the tensor conversions, against torchao itself."""

import copy
import dataclasses

import pytest
import torch
import torchao.float8 as theirs
from torch import nn
from torchao.float8.float8_scaling_utils import hp_tensor_to_float8_dynamic
from torchao.quantization import Float8Tensor as InferenceTensor
from torchao.quantization import PerRow, PerTensor
from torchao.quantization.granularity import PerBlock

import float8_scalar as f8
from float8_scalar.integrations import torchao as ours
from float8_scalar.integrations.distributed.weight import MasterWeight
from tests.support import E4M3, E5M2, assert_close, assert_same, relative_error, varied

RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp"]


def mlp():
    return nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 16, bias=False))


def assert_same_bytes(first, second):
    assert first.dtype == second.dtype
    assert torch.equal(first.view(torch.uint8), second.view(torch.uint8))


def results(model, x, grad):
    output = model(x)
    return [output, *torch.autograd.grad(output, (x, *model.parameters()), grad)]


def named(name):
    return lambda api: api.Float8LinearConfig.from_recipe_name(name)


CONFIGS = {name: named(name) for name in RECIPES} | {
    "pow2": lambda api: api.Float8LinearConfig(round_scales_to_power_of_2=True),
    "e4m3 gradients": lambda api: api.Float8LinearConfig(
        cast_config_grad_output=api.CastConfig(target_dtype=E4M3)
    ),
    "axiswise input": lambda api: api.Float8LinearConfig(
        cast_config_input=api.CastConfig(scaling_granularity=api.ScalingGranularity.AXISWISE)
    ),
}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("owner", [ours, theirs], ids=["our config", "their config"])
def test_outputs_and_gradients_agree_with_torchao(config, owner):
    model = mlp()
    plain, reference = copy.deepcopy(model), copy.deepcopy(model)
    emulated = dataclasses.replace(CONFIGS[config](theirs), emulate=True)
    theirs.convert_to_float8_training(reference, config=emulated)
    ours.convert_to_float8_training(model, config=CONFIGS[config](owner))
    args = varied(4, 8, 32).requires_grad_(), varied(4, 8, 16, seed=1)
    found = [results(m, *args) for m in (model, reference, plain)]
    for actual, expected, unrounded in zip(*found, strict=True):
        assert relative_error(actual, expected) < 1e-5
        assert relative_error(unrounded, expected) > 1e-2


@pytest.mark.parametrize("name", RECIPES)
def test_named_recipes_are_ours_of_the_same_name(name):
    for given in (name, ours.Float8LinearRecipeName(name), theirs.Float8LinearRecipeName(name)):
        config = ours.Float8LinearConfig.from_recipe_name(given)
        layer = ours.convert_to_float8_training(nn.Linear(4, 4), config=config)
        assert layer.recipe == f8.Recipe.named(name)


def test_the_names_and_settings_of_torchao_are_offered():
    assert set(theirs.__all__) - set(ours.__all__) == {"FP8Granularity"}  # for inference only
    for name in ("Float8LinearConfig", "CastConfig", "Float8GemmConfig"):
        settings = [dataclasses.fields(getattr(api, name)) for api in (ours, theirs)]
        assert [field.name for field in settings[0]] == [field.name for field in settings[1]]


def test_the_filter_sees_what_torchao_shows_it():
    def calls(api):
        seen = []
        model = api.convert_to_float8_training(
            nn.Sequential(mlp(), nn.Linear(16, 16)),
            module_filter_fn=lambda layer, name: seen.append(name) or layer.out_features == 16,
        )
        return seen, [type(m) is nn.Linear for m in model.modules()], list(model.state_dict())

    assert calls(ours) == calls(theirs)


def test_the_automatic_filter_leaves_small_and_named_layers():
    accept = ours._auto_filter_for_recipe("rowwise", filter_fqns=["head"])
    large = nn.Linear(8192, 8192, device="meta")
    assert accept(large, "layers.0.up")
    assert not accept(large, "lm_head")
    assert not accept(nn.Linear(16, 16), "layers.0.up")


def test_the_all_gather_setting_marks_the_chosen_weights():
    config = ours.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    model = ours.convert_to_float8_training(
        mlp(), module_filter_fn=lambda _, name: name == "0", config=config
    )
    assert [isinstance(layer.weight, MasterWeight) for layer in model[::2]] == [True, False]
    x = varied(4, 32)
    before = model(x)
    ours.precompute_float8_dynamic_scale_for_fsdp(model)
    assert_same(model(x), before)


@dataclasses.dataclass(frozen=True)
class NewerConfig(theirs.Float8LinearConfig):
    stochastic: bool = False


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (NewerConfig(stochastic=True), "config.stochastic"),
        (
            theirs.Float8LinearConfig(gemm_config_grad_input=theirs.Float8GemmConfig(True)),
            "gemm_config_grad_input.use_fast_accum",
        ),
        (ours.Float8LinearConfig(ours.CastConfig("static")), "cast_config_input.scaling_type"),
        (
            ours.Float8LinearConfig(ours.CastConfig(target_dtype=torch.float8_e8m0fnu)),
            "cast_config_input.target_dtype",
        ),
        ("rowwise", "accepted is a Float8LinearConfig"),
    ],
)
def test_a_setting_without_a_counterpart_is_refused_by_name(config, name):
    model = mlp()
    with pytest.raises((ValueError, TypeError), match=name):
        ours.convert_to_float8_training(model, config=config)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("shape", [(8, 8), (2, 4, 8)])
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_training_tensors(axis, shape, dtype):
    granularity = theirs.ScalingGranularity("tensorwise" if axis is None else "axiswise")
    source = hp_tensor_to_float8_dynamic(
        varied(*shape), dtype, None, scaling_granularity=granularity, axiswise_dim=axis
    )
    t = ours.from_torchao(source)
    assert_same_bytes(t.qdata, source._data)
    assert_close(t, source.to_original_precision(), rtol=3e-7, atol=0)
    back = ours.to_torchao(t, "training")
    assert_same_bytes(back._data, source._data)
    assert_close(back._scale, source._scale, rtol=3e-7, atol=0)
    assert back._axiswise_dim == axis


@pytest.mark.parametrize("granularity", [PerTensor(), PerRow(), PerBlock([4, 8]), PerBlock([1, 8])])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inference_tensors(granularity, dtype):
    source = InferenceTensor.from_hp(varied(16, 16, dtype=dtype), granularity=granularity)
    t = ours.from_torchao(source)
    assert_same_bytes(t.qdata, source.qdata)
    assert_same(t, source.dequantize())
    assert_same(ours.from_torchao(source.t()), t.t())
    back = ours.to_torchao(t)
    assert_same_bytes(back.qdata, source.qdata)
    assert_same(back.scale, source.scale)
    assert (back.block_size, back.dtype) == (source.block_size, dtype)
    x = varied(4, 16, dtype=dtype)
    assert_same(nn.functional.linear(x, back), nn.functional.linear(x, source))


def test_a_write_does_not_reach_the_other_tensor():
    t = f8.quantize(varied(4, 8))
    exported = ours.to_torchao(t)
    before = exported.dequantize()
    t.add_(100)
    ours.from_torchao(exported).add_(100)
    assert_same(exported.dequantize(), before)


@pytest.mark.parametrize(
    ("t", "kind"),
    [
        (f8.quantize(varied(8, 8), block=(1, 5)), "inference"),  # torchao would read 4 and 4
        (f8.quantize(varied(8, 12), block=(1, 4))[:, 2:10], "inference"),
        (f8.quantize(varied(8, 8), block=(4, 4)), "training"),
        (f8.quantize(varied(8, 8).double()), "inference"),
    ],
    ids=["ragged", "offset", "blocks", "float64"],
)
def test_what_torchao_cannot_represent_is_refused(t, kind):
    with pytest.raises(ValueError, match="cannot represent"):
        ours.to_torchao(t, kind)


def test_other_tensors_are_refused():
    with pytest.raises(TypeError, match="Float8TrainingTensor"):
        ours.from_torchao(f8.quantize(varied(4)))
    with pytest.raises(TypeError, match=r"float8_scalar\.Float8Tensor"):
        ours.to_torchao(varied(4))
