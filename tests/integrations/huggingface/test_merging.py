"""Merging adapters into float8 weights. The oracle is PEFT's merge in high precision."""

import copy

import peft
import pytest
import torch

import float8_scalar as f8
from float8_scalar.integrations.peft import merge
from tests.nn.test_trained_weights import llama

EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapted(kind="Llama", block=(1, None), **options):
    model = f8.quantize_(llama(kind), block, activations=True)
    options = {"target_modules": "all-linear", "fan_in_fan_out": kind == "GPT2"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for name, param in model.named_parameters():
        if "lora_B" in name or "magnitude" in name:
            param.data += 1e-3 * torch.randn_like(param)
    return model


@pytest.mark.parametrize(
    ("kind", "block", "options"),
    [
        ("Llama", (1, None), {}),
        ("Llama", (128, 128), {"use_dora": True}),
        ("GPT2", None, {}),
        ("Mixtral", (1, None), EXPERTS),
    ],
)
def test_a_change_far_below_a_codes_gap_is_kept_on_average(kind, block, options):
    model = adapted(kind, block, **options)
    before = copy.deepcopy(model).unload().state_dict()
    exact = f8.revert(copy.deepcopy(model)).merge_and_unload().state_dict()
    merged = merge(model)
    assert merged.state_dict().keys() == exact.keys() and not isinstance(merged, peft.PeftModel)
    stored = {n: p for n, p in merged.named_parameters() if isinstance(p, f8.Float8Tensor)}
    got, wanted = (
        torch.cat([(each[name] - before[name]).flatten() for name in stored])
        for each in (stored, exact)
    )
    assert ((got @ wanted) / (wanted @ wanted)).item() == pytest.approx(1, abs=0.1)
    assert 0 < (got != 0).float().mean() < 0.4
    assert len(stored) >= 4 and "activations=dynamic" in repr(merged)


def test_the_seed_decides_and_an_untrained_adapter_changes_nothing():
    first, again, other = (
        merge(adapted(), seed).model.layers[0].mlp.up_proj.weight for seed in (0, 0, 1)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    fresh = peft.get_peft_model(f8.quantize_(llama()), peft.LoraConfig(target_modules="all-linear"))
    for p, q in zip(merge(fresh).parameters(), f8.quantize_(llama()).parameters(), strict=True):
        assert torch.equal(p, q)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_trained_head_is_kept():
    model = adapted(modules_to_save=["lm_head"])
    model.lm_head.modules_to_save["default"].weight.data.fill_(0.5)
    assert (merge(model).lm_head.weight == 0.5).all()


def test_refusals():
    with pytest.raises(RuntimeError, match=r"integrations\.peft\.merge"):
        adapted().merge_and_unload()
    with pytest.raises(TypeError, match="PeftModel"):
        merge(llama())
    with pytest.raises(ValueError, match="LoRA and DoRA"):
        merge(peft.get_peft_model(f8.quantize_(llama()), peft.IA3Config()))
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="tied"):
        merge(adapted("GPT2", target_modules=["lm_head"]))
