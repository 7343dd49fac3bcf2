"""Repeated calls of a quantized layer, and fusing a quantized model."""

import copy
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import float8_scalar as f8
from float8_scalar.kernels.works import product
from float8_scalar.tensor import scaled
from tests.kernels.contract import assert_product
from tests.models import TOKENS, llama, logits
from tests.support import assert_close, varied

pytestmark = pytest.mark.usefixtures("on_each_path")


def assert_linear(y, x, layer):
    assert y.shape == (*x.shape[:-1], 48)
    assert_product(
        y.view(-1, 48), x.reshape(-1, 128), scaled(layer.weight).t(), x.dtype, layer.bias
    )


@torch.no_grad()
@pytest.mark.parametrize("block", [None, (1, None), (16, 64)])
def test_each_call_sees_the_weight_and_the_input_as_they_are_now(block):
    layer, rng = f8.quantize_(nn.Linear(128, 48), block), random.Random(0)
    fresh = lambda: f8.quantize(varied(48, 128) * rng.random(), block=block)  # noqa: E731
    changes = [
        lambda: None,
        lambda: layer.weight.mul_(1.5),
        lambda: layer.weight.scale.mul_(0.5),
        lambda: layer.weight[3:5].fill_(2),
        lambda: setattr(layer.weight, "data", fresh()),
        lambda: setattr(layer.weight.qdata, "data", fresh().qdata),
        lambda: setattr(layer, "weight", nn.Parameter(fresh().t().contiguous().t(), False)),
        lambda: setattr(layer, "bias", rng.choice([None, nn.Parameter(torch.randn(96)[::2])])),
        lambda: layer.load_state_dict({"weight": fresh()}, strict=False),
        lambda: layer.share_memory(),
        lambda: layer.bfloat16().float(),
    ]
    for _ in range(150):
        rng.choice(changes)()
        x = torch.randn(*rng.choice([(), (1,), (1, 1), (2, 3), (40,), (0, 2)]), 256)
        x = rng.choice([x[..., ::2], x[..., :128], x[..., :128].contiguous()])
        for _ in range(2):
            assert_linear(layer(x), x, layer)
            with torch.inference_mode():
                assert_linear(F.linear(x, layer.weight, layer.bias), x, layer)


@torch.no_grad()
def test_a_repeated_call_selects_nothing_unless_it_is_watched(monkeypatch):
    layer, x, runs = f8.quantize_(nn.Linear(64, 8)), varied(1, 1, 64), []
    first, run = layer(x), product.run
    monkeypatch.setattr(product, "run", lambda *call: runs.append(call) or run(*call))
    assert torch.equal(layer(x), first) and not runs
    with f8.use_kernels("reference") as ran:
        layer(x), layer(x)
    assert ran["product"] == {"reference"} and len(runs) == 2


@torch.no_grad()
def test_a_moved_weight_frees_its_old_bytes_and_pickles_as_before():
    layer = f8.quantize_(nn.Linear(64, 8))
    size = len(pickle.dumps(layer))
    layer(varied(1, 64))
    assert abs(len(pickle.dumps(layer)) - size) < 16  # storages are named by their addresses
    old = weakref.ref(layer.weight.qdata)
    layer.half()
    assert old() is None


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("features", [39, 48])
def test_a_wrong_width_is_not_taken_for_padding(activations, features):
    layer = f8.quantize_(nn.Linear(40, 8), activations=activations)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        layer(torch.ones(2, features))


def quantised(activations, **options):
    calibrate = {"calibrate": lambda model: model(TOKENS)} if activations == "static" else {}
    return f8.quantize_(llama(), activations=activations, **calibrate, **options)


@pytest.mark.parametrize("block", [None, (1, None), (16, 16)])
@pytest.mark.parametrize("activations", [False, True, "static"])
def test_fusing_changes_no_result(activations, block):
    model = quantised(activations, block=block)
    fused = f8.fuse(copy.deepcopy(model))
    assert fused.state_dict().keys() == model.state_dict().keys()
    for _ in range(2):
        assert torch.equal(logits(fused), logits(model))
    with torch.autocast("cpu"):
        assert torch.equal(logits(fused), logits(model))
    x = varied(2, 5, 32).requires_grad_()
    # A fused norm adds up its own gradients before that of the residual stream.
    exact = f8.fuse(copy.deepcopy(model), lambda module, name: "norm" not in name)
    grads = [torch.autograd.grad(m(inputs_embeds=x).logits.sum(), x)[0] for m in (exact, model)]
    assert torch.equal(*grads)
    assert torch.equal(logits(pickle.loads(pickle.dumps(fused))), logits(model))


@pytest.mark.parametrize("activations", [False, True])
@torch.no_grad()
def test_compiled_gate_and_up_are_one_paired_product(activations):
    mlp, x = f8.fuse(quantised(activations)).model.layers[0].mlp, varied(2, 3, 32)
    mlp.gate_proj.bias, mlp.up_proj.bias = map(nn.Parameter, varied(2, len(mlp.up_proj.weight)))
    with f8.use_kernels() as ran:
        assert_close(torch.compile(mlp, backend="aot_eager", fullgraph=True)(x), mlp(x))
    assert "paired product" in ran


def test_a_fused_model_compiles_and_reverts():
    model = f8.fuse(quantised(True))
    assert "gated MLP     yes" in f8.describe(model)
    mlp, x = model.model.layers[0].mlp, varied(2, 3, 32)
    with torch.no_grad():
        assert_close(torch.compile(mlp, fullgraph=True)(x), mlp(x))
        assert_close(torch.export.export(mlp, (x,)).module()(x), mlp(x))
    assert list(map(type, f8.revert(model).modules())) == list(map(type, llama().modules()))


@torch.no_grad()
def test_gate_and_up_of_different_formats():
    mlp = llama().model.layers[0].mlp
    f8.quantize_(mlp, (16, 16), True, lambda _, name: name == "gate_proj")
    f8.quantize_(mlp, (1, None), True, lambda _, name: name != "gate_proj")
    x = varied(3, 32)
    expected = mlp(x)
    assert torch.equal(f8.fuse(mlp)(x), expected)
    assert_close(torch.compile(mlp, backend="aot_eager", fullgraph=True)(x), expected)


def test_what_the_fast_path_leaves_to_torchs_own_ops():
    layer, x = f8.quantize_(nn.Linear(64, 8)), varied(5, 64)
    plain = nn.Linear(64, 8)
    plain.load_state_dict({"weight": layer.weight.dequantize(), "bias": layer.bias})
    nested = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    with torch.no_grad():
        assert_close(layer(nested).values(), plain(x))
        assert_close(layer(f8.quantize(x)), plain(f8.quantize(x).dequantize()))
    with pytest.raises(RuntimeError, match="at least 1D"):
        layer(torch.tensor(1.0))

    layer.weight.requires_grad_()
    for each in (layer, plain):
        each(x).sum().backward()
    assert_close(layer.weight.grad, plain.weight.grad)


@pytest.mark.parametrize("shape", [(64,), (5, 64), (2, 3, 64)], ids=str)
def test_an_exported_layer_rounds_an_input_of_any_rank_as_eager_does(shape):
    layer, x = f8.quantize_(nn.Linear(64, 8), activations=True), varied(*shape)
    assert_close(torch.export.export(layer, (x,)).module()(x), layer(x))


@torch.no_grad()
def test_a_bias_that_is_no_row_broadcasts_as_in_torch():
    layer, x = f8.quantize_(nn.Linear(32, 16)), varied(3, 32)
    for shape in ((), (1,), (3, 16)):
        layer.bias = nn.Parameter(torch.randn(shape))
        assert_close(layer(x), x @ layer.weight.dequantize().t() + layer.bias)


def test_make_fx_records_a_layer_that_gives_its_inputs_gradient():
    layer, x = f8.quantize_(nn.Linear(32, 16, bias=False)), varied(3, 32).requires_grad_()
    graph = make_fx(lambda x: torch.autograd.grad(layer(x).sum(), x)[0])(x)
    assert not any("float8_scalar" in str(node.target) for node in graph.graph.nodes)
    assert_close(graph(x), layer.weight.dequantize().sum(0).expand(3, 32))
