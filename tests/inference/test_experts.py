"""Rounding stacked experts, and their products."""

import pytest
import torch

import float8_scalar as f8
from float8_scalar.nn.stacks import stacked_experts
from tests.huggingface.families import FAMILIES, output, qwen3_moe
from tests.inference.models import decoded, float8_names
from tests.support import assert_close, assert_same, relative_error


@pytest.mark.parametrize("scale", ["amax", "mse"])
@pytest.mark.parametrize("block", [None, (1, None), (8, 24)])
@pytest.mark.parametrize(("family", "transposed"), [("qwen3_moe", False), ("gpt_oss", True)])
def test_an_expert_is_rounded_as_a_linear_layer_is(family, transposed, block, scale):
    experts = FAMILIES[family]().model.layers[0].mlp.experts
    layer = torch.nn.Linear(1, 1)
    layer.weight.data = (experts.gate_up_proj.mT if transposed else experts.gate_up_proj)[2].clone()
    f8.quantize_(torch.nn.Sequential(experts, layer), block, scale=scale)
    assert_same(experts.gate_up_proj[2], layer.weight.t() if transposed else layer.weight)
    assert float8_names(experts) == {"gate_up_proj", "down_proj"}


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_each_of_transformers_implementations(family, implementation):
    model = f8.quantize_(FAMILIES[family]())
    model.set_experts_implementation(implementation)
    assert_close(output(model), output(decoded(FAMILIES[family](), model)))


def test_experts_that_a_filter_misses_are_named_with_the_share_reached():
    with pytest.warns(UserWarning, match=r"reached 18% .*layers\.\*\.mlp\.experts\.gate_up_proj"):
        f8.quantize_(qwen3_moe(), filter=lambda module, _: module.weight.shape[0] % 16 == 0)


@pytest.mark.parametrize("block", [(1, None), (16, 16)])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm", "compiled"])
def test_inputs_are_rounded_per_token(implementation, block):
    model = f8.quantize_(qwen3_moe(), block, activations=True)
    model.set_experts_implementation(implementation.replace("compiled", "grouped_mm"))
    experts, x = model.model.layers[0].mlp.experts, torch.randn(5, 32)
    chosen = torch.tensor([[3], [0], [3], [7], [11]])

    def product(x, stack):
        rounded = f8.quantize(x, block=(1, block[1])).dequantize()
        return torch.einsum("ti,toi->to", rounded, stack.dequantize()[chosen[:, 0]])

    gate, up = product(x, experts.gate_up_proj).chunk(2, -1)
    expected = product(torch.nn.functional.silu(gate) * up, experts.down_proj)
    if implementation == "compiled":
        experts = torch.compile(experts, backend="aot_eager", fullgraph=True)
    assert relative_error(experts(x, chosen, torch.ones(5, 1)), expected) < 1e-5


@pytest.mark.parametrize("family", ["gpt_oss", "llama4", "jetmoe", "dbrx"])
def test_every_kind_of_stack_rounds_its_inputs(family):
    model = f8.quantize_(FAMILIES[family]())
    before, stacks = output(model), {module for _, module, _ in stacked_experts(model)}
    f8.quantize_(model, activations=True, filter=lambda module, _: module in stacks)
    assert 1e-5 < relative_error(output(model), before) < 0.05
