"""Training the stacked experts of transformers' families."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import float8_scalar as f8
from float8_scalar.nn.walk.stacks import routers, stacked_experts
from tests.support import assert_same, relative_error, varied

pytestmark = pytest.mark.usefixtures("on_each_path")

IDS = torch.arange(3, 19)[None]
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0}
DBRX = {"d_model": 64, "n_heads": 2, "n_layers": 1, "vocab_size": 64}
DBRX |= {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}}
FAMILIES = {
    "Qwen3Moe": SIZES | {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
    "Mixtral": SIZES | {"num_local_experts": 4},
    "GptOss": SIZES | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "Llama4Text": SIZES | {"num_local_experts": 4, "intermediate_size_mlp": 96},
    "JetMoe": SIZES | {"num_local_experts": 4, "num_attention_heads": 4, "kv_channels": 32},
    "Dbrx": DBRX | {"ffn_config": {"ffn_hidden_size": 96, "moe_num_experts": 4, "moe_top_k": 2}},
}


def mixture(family="Qwen3Moe"):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, param in model.named_parameters():
        if name.endswith("proj_bias"):
            nn.init.normal_(param, std=0.02)
    return model


def is_experts(module, name):
    return not isinstance(module, nn.Linear)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("family", FAMILIES)
def test_experts_train_in_float8(family, recipe):
    exact, model = mixture(family), f8.convert(mixture(family), recipe, is_experts)
    for each in (exact, model):
        each(IDS, labels=IDS).loss.backward()
    pairs = list(zip(stacked_experts(model), stacked_experts(exact), strict=True))
    assert pairs
    for (name, ours, stacks), (_, theirs, _) in pairs:
        assert f"{name} {recipe} all per_group" in " ".join(f8.describe(model).split())
        for key in filter(None, (key for stack in stacks for key in stack[:2])):
            error = relative_error(getattr(ours, key).grad, getattr(theirs, key).grad)
            assert (0 if "bias" in key else 0.005) < error < 0.15, (name, key)
    assert_same(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)
    assert_same(f8.revert(model)(IDS).logits, exact(IDS).logits)
    assert list(map(type, model.modules())) == list(map(type, exact.modules()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", FAMILIES)
def test_all_but_the_routers_are_reached(family):
    model = f8.convert(mixture(family))
    assert routers(model) and not any(hasattr(each, "recipe") for each in routers(model))
    assert all(each.recipe == f8.Recipe() for _, each, _ in stacked_experts(model))


def test_experts_that_are_left_out_are_named_with_the_share():
    with pytest.warns(UserWarning, match=r"reached \d+% .*experts.gate_up_proj"):
        f8.convert(mixture(), filter=lambda module, _: module.in_features > 0)


def test_experts_of_an_unknown_kind_keep_their_forward():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(varied(4, 8, 8))

        def forward(self, x):
            return x @ self.weight

    experts, x = f8.convert(Experts(), "rowwise"), varied(4, 5, 8, seed=1)
    each = [f8.linear(a, b.t(), recipe="rowwise") for a, b in zip(x, experts.weight, strict=True)]
    torch.testing.assert_close(experts(x), torch.stack(each))


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_one_graph_serves_any_routing(recipe):
    experts = f8.convert(mixture("GptOss"), recipe).model.layers[0].mlp.experts
    twin, counter = copy.deepcopy(experts), CompileCounterWithBackend("aot_eager")
    compiled = f8.compile(experts, backend=counter, fullgraph=True)
    for highest in (1, 8, 9):  # 8 is past the last expert, as under expert parallelism
        inputs = varied(20, 64), torch.randint(highest, (20, 2)), torch.rand(20, 2)
        for module, call in ((experts, compiled), (twin, twin)):
            module.zero_grad()
            call(*inputs).square().sum().backward()
        assert relative_error(experts.down_proj.grad, twin.down_proj.grad) < 1e-5
    assert counter.frame_count == 1
    assert not twin(inputs[0], torch.full((20, 2), 8), inputs[2]).any()


@pytest.mark.parametrize("block", [None, (1, None)])
def test_experts_round_only_what_their_recipe_says(block):
    experts = mixture().model.layers[0].mlp.experts
    inputs, plain = (
        (varied(16, 64), torch.randint(32, (16, 2)), torch.rand(16, 2)),
        copy.deepcopy(experts),
    )
    for weight in plain.parameters() if block else ():
        weight.data = f8.quantize(weight.data, block=block).dequantize()
    f8.convert(experts, f8.Recipe((None, block and f8.Cast(block=block)), None, None))
    assert relative_error(experts(*inputs), plain(*inputs)) < 1e-5


def test_a_refused_recipe_changes_no_layer():
    with pytest.raises(ValueError, match="experts cannot follow"):
        f8.convert(model := mixture(), "delayed")
    assert list(map(type, model.modules())) == list(map(type, mixture().modules()))
    f8.convert(f8.convert(model, "rowwise", is_experts), "delayed", lambda *a: not is_experts(*a))
    assert model(IDS, labels=IDS).loss.isfinite()


def test_watch_sees_the_experts():
    model = mixture()
    with f8.watch(model, "rowwise") as report:
        model(IDS, labels=IDS).loss.backward()
    rows = [row for row in report.rows() if row["layer"].endswith("mlp.experts")]
    assert {row["tensor"] for row in rows} == {"input", "weight", "gradient"}
    assert all(25 < row["snr_db"] < 40 for row in rows)


def test_quantising_takes_converted_experts():
    quantised = f8.quantize_(f8.convert(mixture()))
    assert_same(quantised(IDS).logits, f8.quantize_(mixture())(IDS).logits)
