"""Rounding stacked experts, and their products."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import float8_scalar as f8
from float8_scalar.nn.walk.stacks import stacked_experts
from tests.integrations.huggingface.families import FAMILIES, output, qwen3_moe
from tests.models import decoded, float8_names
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


ENDS = torch.tensor([8, 16], dtype=torch.int32)
PRODUCTS = {
    "mm": lambda x, w: torch.mm(x, w[0].t()),
    "addmm": lambda x, w: torch.addmm(x.new_ones(32), x, w[0].t()),
    "baddbmm": lambda x, w: torch.baddbmm(x.new_ones(32), x.view(2, 8, 64), w.mT),
    "keywords": lambda x, w: torch.nn.functional.linear(weight=w[0], input=x),
    "einsum": lambda x, w: torch.einsum("ti,eoi->teo", x, w),
    "einsum of a list": lambda x, w: torch.einsum("oi,...it", [w[0], x.t()[None]]),
    "weight first": lambda x, w: w[0] @ x.t(),
    "vector": lambda x, w: w[0] @ x[0],
    "grouped_mm": lambda x, w: F.grouped_mm(x, w.mT, offs=ENDS),
}


class OwnExperts(torch.nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product, self.router = product, torch.nn.Parameter(torch.randn(2, 64))
        self.up_proj = torch.nn.Parameter(torch.randn(2, 32, 64))

    def forward(self, x):
        return self.product(x, self.up_proj), F.linear(x, self.router)


def run(model, x, how):
    if how == "exported":
        return torch.export.export(model, (x,)).module()(x)
    return (torch.compile(model, backend=how, fullgraph=True) if how != "plain" else model)(x)


@pytest.mark.parametrize("how", ["plain", "aot_eager", "exported"])
@pytest.mark.parametrize("name", PRODUCTS)
@torch.no_grad()
def test_only_what_a_stack_multiplies_is_rounded(name, how):
    """In bfloat16, the only dtype in which torch traces `grouped_mm`."""
    model = torch.nn.Sequential(OwnExperts(PRODUCTS[name])).bfloat16()
    x = torch.randn(16, 64).bfloat16()
    f8.quantize_(model, activations=True)
    out, scores = run(model, x, how)
    rounded = f8.quantize(x, block=(1, None)).dequantize()
    # bfloat16's rounding is 0.003, and float8's 0.03.
    assert relative_error(out, PRODUCTS[name](rounded, model[0].up_proj.dequantize())) < 0.006
    assert_same(scores, F.linear(x, model[0].router))


@torch.no_grad()
def test_our_own_grouped_mm_is_not_rounded_inside():
    model = torch.nn.Sequential(OwnExperts(lambda x, w: f8.nn.grouped_mm(x, w, ENDS)))
    x = torch.randn(16, 64)
    f8.quantize_(model, activations=True)
    assert_same(model(x)[0], f8.nn.grouped_mm(x, model[0].up_proj, ENDS))


@torch.no_grad()
def test_an_adapter_on_a_stack_is_not_rounded_but_the_input_is():
    import peft

    model = torch.nn.Sequential(OwnExperts(lambda x, w: F.linear(x, w[0])))
    stack = f8.quantize_(model, activations=True)[0].up_proj.dequantize()
    options = {"target_modules": [], "target_parameters": ["0.up_proj"], "init_lora_weights": False}
    peft.get_peft_model(model, peft.LoraConfig(lora_alpha=80, **options))
    x, weights = torch.randn(16, 64), stack + model[0].get_delta_weight("default")
    rounded = f8.quantize(x, block=(1, None)).dequantize()
    assert relative_error(model(x)[0], F.linear(rounded, weights[0])) < 1e-5


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_the_products_count_their_flops_and_pass_gradients(implementation, activations):
    model = f8.quantize_(qwen3_moe(), activations=activations)
    plain = decoded(qwen3_moe(), model)
    model.set_experts_implementation(implementation)
    x, chosen = torch.randn(5, 32, requires_grad=True), torch.tensor([[3], [0], [3], [7], [11]])
    with FlopCounterMode(display=False) as counter:
        y = model.model.layers[0].mlp.experts(x, chosen, torch.ones(5, 1))
    assert counter.get_total_flops() == 2 * 5 * 32 * (64 + 32)
    expected = plain.model.layers[0].mlp.experts(x, chosen, torch.ones(5, 1))
    grads = (torch.autograd.grad(each.sum(), x)[0] for each in (y, expected))
    assert relative_error(*grads) < (0.05 if activations else 1e-5)
