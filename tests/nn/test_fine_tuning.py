"""Gradients through frozen float8 weights, and what they keep."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import float8_scalar as f8
from benchmarks.memory import kept_for_backward, lora_peak
from float8_scalar import kernels
from tests.models import gpt2
from tests.support import E4M3, assert_close, relative_error, varied

pytestmark = pytest.mark.usefixtures("on_each_path")


def layer_of(block, activations=True, bias=False):
    layer = nn.Linear(256, 384, bias)
    layer.weight.data *= torch.logspace(-2, 2, 384)[:, None]
    return f8.quantize_(layer, block, activations)


def gradient(layer, grad, x=None):
    x = (varied(*grad.shape[:-1], layer.in_features) if x is None else x).requires_grad_()
    return torch.autograd.grad(layer(x), x, grad)[0]


def rounded(x, width):
    """By torch's own cast, with a scale for each `width` elements."""
    blocks = x.unflatten(-1, (-1, width))
    scale = blocks.abs().amax(-1, keepdim=True) / 448
    return ((blocks / scale).to(E4M3).float() * scale).flatten(-2)


def test_row_scales_are_folded_into_the_gradient_before_its_cast():
    layer, grad = layer_of((1, None)), torch.randn(2, 5, 384)
    expected = rounded(grad * layer.weight.scale.view(-1), 384) @ layer.weight.qdata.float()
    assert_close(gradient(layer, grad), expected)


@pytest.mark.parametrize(("block", "width"), [(None, 384), ((None, 1), 384), ((128, 128), 128)])
def test_other_scales_stay_with_the_weight(block, width):
    layer, grad = layer_of(block), torch.randn(7, 384)
    assert_close(gradient(layer, grad), rounded(grad, width) @ layer.weight.dequantize())


@pytest.mark.parametrize(("block", "activations"), [((1, 32), True), ((1, None), False)])
def test_the_gradient_stays_unrounded(block, activations):
    layer, grad = layer_of(block, activations), torch.randn(7, 384)
    assert_close(gradient(layer, grad), grad @ layer.weight.dequantize())


def test_both_operands_of_the_gradients_product_are_float8(monkeypatch):
    seen, matmul = [], kernels.matmul
    monkeypatch.setattr(kernels, "matmul", lambda *x: seen.append(x[:2]) or matmul(*x))
    gradient(layer_of((1, None)), torch.randn(7, 384))
    _, (a, b) = seen
    assert (a.qdata.dtype, b.qdata.dtype, b.grid) == (E4M3, E4M3, None)


def test_a_transposed_weight():
    conv = f8.quantize_(gpt2().transformer.h[0].mlp.c_fc, activations=True)
    x, grad = varied(3, 32).requires_grad_(), torch.randn(3, 128)
    conv(x).backward(grad)
    assert_close(x.grad, rounded(grad * conv.weight.scale, 128) @ conv.weight.qdata.float().t())
    assert_close(conv.bias.grad, grad.sum(0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_small_gradients_survive_the_fold(dtype):
    layer = f8.quantize_(nn.Linear(256, 384, dtype=dtype), activations=True)
    grad = (1e-3 * torch.randn(7, 384)).to(dtype)
    found = gradient(layer, grad, torch.randn(7, 256, dtype=dtype))
    assert relative_error(found.float(), grad.float() @ layer.weight.dequantize().float()) < 0.04


def test_a_loss_scaler_sees_an_overflow():
    grad = torch.randn(3, 384)
    grad[1, 5] = torch.inf
    finite = gradient(layer_of((1, None)), grad).isfinite()
    assert finite[[0, 2]].all() and not finite[1].any()


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("activations", [False, True])
def test_a_frozen_layer_keeps_nothing(activations, autocast, backend):
    torch.compiler.reset()
    layer = layer_of((1, None), activations)
    call = layer if backend is None else torch.compile(layer, backend=backend, fullgraph=True)
    x, grad = varied(2, 40, 256).requires_grad_(), torch.randn(2, 40, 384)
    with torch.autocast("cpu", enabled=autocast):
        assert kept_for_backward(layer, lambda: call(x)) == 0
        outputs = call(x), layer(x)
    assert outputs[0].dtype == (torch.bfloat16 if autocast else torch.float32)
    found, eager = (torch.autograd.grad(y, x, grad.to(y.dtype))[0] for y in outputs)
    assert torch.equal(found, eager)
    assert relative_error(found, grad @ layer.weight.dequantize()) < 0.04


def test_a_write_to_the_weight_before_backward_raises():
    layer, x = layer_of((1, None)), varied(2, 256).requires_grad_()
    y = layer(x)
    layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_second_derivatives_and_transforms_use_the_unrounded_gradient():
    layer, x = layer_of((1, None)), varied(2, 256).requires_grad_()
    weight, grad = layer.weight.dequantize(), torch.randn(2, 384, requires_grad=True)
    (first,) = torch.autograd.grad(layer(x), x, grad, create_graph=True)
    second = torch.autograd.grad(first.sum(), grad)[0]
    assert relative_error(second, weight.sum(1).expand(2, -1)) < 1e-6
    assert_close(torch.func.grad(lambda x: layer(x).sum())(x), weight.sum(0).expand(2, -1))


@pytest.mark.parametrize("block", [None, (1, None), (128, 128)])
@pytest.mark.parametrize("activations", [False, True])
def test_batched_gradients_are_unrounded(block, activations):
    layer, x = layer_of(block, activations, bias=True), varied(2, 256).requires_grad_()
    grads = torch.randn(3, 2, 384)
    (found,) = torch.autograd.grad(layer(x), x, grads, is_grads_batched=True)
    assert_close(found, grads @ layer.weight.dequantize())


def test_a_bias_of_one_element_is_broadcast():
    layer, x = layer_of((1, None), False), varied(2, 256)
    layer.bias = nn.Parameter(torch.tensor([3.0]))
    assert_close(layer(x), F.linear(x, layer.weight.dequantize()) + 3)


def test_a_traced_graph_takes_its_weight_as_an_input():
    layer, x = layer_of((1, None), False), varied(2, 256)
    other = f8.quantize(torch.randn(384, 256), block=(1, None))
    layer(x)
    graph = make_fx(lambda w, x: torch.func.functional_call(layer, {"weight": w}, x))(
        layer.weight, x
    )
    assert torch.equal(graph(other, x), F.linear(x, other))


@pytest.mark.parametrize("on_each_path", ["cpu"], indirect=True)  # its GPU kernels need Triton
def test_a_lora_step_needs_little_more_than_the_float8_weights():
    sizes = [(512, 16384), (16384, 512)] * 3
    model = nn.Sequential(*(nn.Linear(*size, False, dtype=torch.bfloat16) for size in sizes))
    weights = sum(2 * p.numel() for p in model.requires_grad_(False).parameters())
    x = torch.randn(33, 512, dtype=torch.bfloat16, requires_grad=True)
    served = f8.quantize_(copy.deepcopy(model))
    assert lora_peak(served, lambda: served(x).sum()) < 0.75 * weights


@pytest.mark.parametrize("trained", ["input", "bias"])
def test_either_of_input_and_bias_alone_gets_its_gradient(trained):
    layer, x = layer_of((1, None), False, True).requires_grad_(False), varied(2, 256)
    leaf = (x if trained == "input" else layer.bias).requires_grad_()
    expected = F.linear(x, layer.weight.dequantize(), layer.bias)
    grads = (torch.autograd.grad(y.sum(), leaf)[0] for y in (layer(x), expected))
    assert relative_error(*grads) < 1e-6
