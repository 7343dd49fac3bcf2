"""Frozen float8 weights on the device under test: few tokens, experts, fusing and the cache."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import float8_scalar as f8
from benchmarks import llama
from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.cast import cast_on
from float8_scalar.kernels import Scaled, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.works.attention import attend
from float8_scalar.kernels.works.grouped import grouped_matmul
from tests.gpu.support import SUM_ERROR, captured, no_sync, tiny_llama
from tests.kernels.contract import (
    E4M3,
    assert_attention,
    assert_identical,
    assert_product,
    random_attention,
)
from tests.support import assert_same, relative_error, varied

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16
ROW, STRIP, TILE = (1, None), (1, 128), (128, 128)
# Of an input and a weight: a plain dtype, or the block of an e4m3 operand.
KINDS = [(BF16, ROW), (torch.float16, TILE), (torch.float32, None), (ROW, ROW), (STRIP, TILE)]


def operand(shape, kind, seed=0):
    if isinstance(kind, torch.dtype):
        return probes.normal(shape, seed).to(kind)
    return probes.quantized(shape, E4M3, grid_of(kind, len(shape)), seed)


def assert_ran(device, ran, work, *names):
    gpu = gpus.gpu_at(device)
    assert gpu is None or not gpu.triton or ran[work] == set(names)


def few_tokens_kernel(tokens):
    return "gemv" if tokens == 1 else "split_k"


@pytest.mark.parametrize("tokens", [1, 7, 128])
@pytest.mark.parametrize(("x", "w"), KINDS, ids=str)
def test_few_tokens(device, x, w, tokens):
    """The first shape splits the sum. The second is ragged, and has enough tiles not to."""
    for n, k in ((256, 4096), (14001 if device.type == "cuda" else 141, 300)):
        a, b, bias = operand((tokens, k), x), operand((n, k), w, 1).t(), operand((n,), BF16, 2)
        left, right = probes.moved(a, device), probes.moved(b, device)
        with f8.use_kernels() as ran:
            first, second = (kernels.matmul(left, right, BF16, bias.to(device)) for _ in range(2))
        assert_product(first, a, b, BF16, bias, roundings=2, sum_error=SUM_ERROR)
        assert torch.equal(first, second)
        assert_ran(device, ran, "product", f"triton_{few_tokens_kernel(tokens)}")


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=str)
@pytest.mark.parametrize("tokens", [1, 2])
def test_a_product_reads_every_code_exactly(device, tokens, dtype):
    qdata = probes.codes((256, 1), E4M3, None).qdata
    weights = probes.moved(Scaled(qdata, torch.ones(()), None), device)
    actual = kernels.matmul(torch.ones(tokens, 1, dtype=dtype, device=device), weights.t(), dtype)
    assert_identical(actual[0], qdata.to(dtype)[:, 0])


@pytest.mark.parametrize("block", [None, ROW], ids=str)
def test_the_cast_of_a_few_tokens(device, block):
    x, cast = probes.values((5, 14333), BF16), cast_on(E4M3, grid_of(block, 2))
    with f8.use_kernels() as ran:
        actual = kernels.prepare(x.to(device), cast, None).rows
    with f8.use_kernels("reference"):
        assert probes.identical(actual, kernels.prepare(x.to(device), cast, None).rows)
    assert_ran(device, ran, "operand cast", "triton_token_cast")


@pytest.mark.parametrize("tokens", [6, 700])
@pytest.mark.parametrize(("x", "w"), KINDS, ids=str)
def test_grouped_products(device, x, w, tokens):
    """Two experts have no token, and the last row has no expert."""
    a, b = operand((tokens, 384), x), operand((5, 200, 384), w, 1)
    ends = torch.tensor([0, 2, 2, tokens - 2, tokens - 1])
    with f8.use_kernels("reference"):
        expected = grouped_matmul(a, b, ends, BF16)
    with f8.use_kernels("triton_grouped") as ran:
        actual = grouped_matmul(*(probes.moved(each, device) for each in (a, b, ends)), BF16)
    assert probes.same_product(actual, expected) and not actual[-1].any()
    assert_ran(device, ran, "grouped product", "triton_grouped")


def test_weights_of_more_than_2_to_the_31_elements(device):
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 4 * 2**30:
        pytest.skip("needs 4 GiB of free GPU memory")
    groups, tail = 1025 if device.type == "cuda" else 3, operand((256, 8192), None)
    qdata = torch.zeros(groups, 256, 8192, dtype=torch.uint8, device=device)
    qdata[-1] = tail.qdata.view(torch.uint8)
    stack = Scaled(qdata.view(E4M3), tail.scale.to(device), None)
    matrix = stack._replace(qdata=stack.qdata.view(-1, 8192)).t()
    for tokens in (1, 3):
        x, ends = operand((tokens, 8192), BF16), torch.tensor([0] * (groups - 1) + [tokens])
        for actual in (
            kernels.matmul(x.to(device), matrix, BF16)[:, -256:].contiguous(),
            grouped_matmul(x.to(device), stack, ends.to(device), BF16),
        ):
            assert_product(actual, x, tail.t(), BF16, sum_error=SUM_ERROR)


@pytest.mark.parametrize("block", [ROW, TILE], ids=str)
def test_frozen_experts_follow_the_routing_in_a_cuda_graph(device, block):
    stack = f8.quantize(varied(4, 256, 128, dtype=BF16).to(device), block=block)
    x = varied(24, 128, dtype=BF16).to(device).requires_grad_()
    grad = varied(24, 256, dtype=BF16, seed=1).to(device)
    ends = torch.tensor([6, 12, 18, 24], dtype=torch.int32, device=device)

    def step():
        out = F.grouped_mm(x, stack.mT, offs=ends)
        return out.detach(), *torch.autograd.grad(out, x, grad)

    with f8.use_kernels() as ran:
        replay = captured(step, device)
    assert_ran(device, ran, "grouped product", "triton_grouped")
    ends.copy_(torch.tensor([0, 21, 21, 24]))
    each = stack.dequantize().float()[[1] * 21 + [3] * 3]
    out, grad_x = replay()
    assert relative_error(out, torch.einsum("ti,toi->to", x.float(), each)) < 0.01
    assert relative_error(grad_x, torch.einsum("to,toi->ti", grad.float(), each)) < 0.01


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_experts_train_in_a_cuda_graph(device, recipe):
    x, weights, grad = (
        probes.normal(shape, seed).to(device, BF16).requires_grad_()
        for seed, shape in enumerate(((600, 256), (3, 128, 256), (600, 128)))
    )
    ends = torch.tensor([200, 400, 600], dtype=torch.int32, device=device)

    def step(*tensors):
        out = f8.nn.grouped_mm(*tensors[:3], recipe)
        return out.detach(), *torch.autograd.grad(out, tensors[:2], tensors[3])

    replay = captured(lambda: step(x, weights, ends, grad), device)
    ends.copy_(torch.tensor([5, 5, 597]))
    expected = step(*(each.cpu() for each in (x, weights, ends, grad)))
    for actual, wanted in zip(replay(), expected, strict=True):
        assert relative_error(actual.cpu(), wanted) < 0.01


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("activations", [False, True])
@torch.no_grad()
def test_fusing_a_quantised_block_changes_no_result(device, activations, tokens):
    plain = f8.quantize_(llama.Block(512, 1024, 32).to(device, BF16), activations=activations)
    fused = f8.fuse(copy.deepcopy(plain))
    x = varied(1, tokens, 512, dtype=BF16).to(device)
    angles = llama.angles_for(tokens, 32).to(device, BF16)
    with f8.use_kernels() as ran:
        first = fused(x, angles)
    assert_ran(device, ran, "paired product", f"triton_paired_{few_tokens_kernel(tokens)}")
    with no_sync(device):
        second = fused(x, angles)
    assert_same(first, second)
    assert_same(first, plain(x, angles))
    replay = captured(lambda: fused(x, angles), device)
    x.copy_(varied(1, tokens, 512, seed=1))
    assert_same(replay(), plain(x, angles))


@pytest.mark.parametrize("activations", [False, True])
@torch.no_grad()
def test_a_fused_quantised_mlp_compiles(device, backend, activations):
    torch.compiler.reset()
    mlp = nn.Sequential(llama.MLP(256, 512)).to(device)
    mlp = f8.fuse(f8.quantize_(mlp, activations=activations))
    compiled = torch.compile(mlp, backend=backend, fullgraph=True)
    for tokens in (1, 9, 200):
        x = varied(tokens, 256).to(device)
        assert relative_error(compiled(x), mlp(x)) < 0.02


@pytest.mark.parametrize("tokens", [7, 300])
@pytest.mark.parametrize(("block", "width"), [(ROW, None), (None, None), (TILE, 128)], ids=str)
def test_the_input_gradient_over_frozen_weights_is_float8(device, block, width, tokens):
    layer = nn.Linear(256, 384, bias=False)
    layer.weight.data *= torch.logspace(-1, 1, 384)[:, None]
    f8.quantize_(layer.to(BF16), block, activations=True)
    x, grad = varied(tokens, 256, dtype=BF16), varied(tokens, 384, dtype=BF16, seed=1)
    folded, weight = grad.float(), layer.weight.dequantize().float()
    if block == ROW:
        folded, weight = folded * layer.weight.scale.view(-1), layer.weight.qdata.float()
    rounded = reference.quantize(folded, cast_on(E4M3, grid_of((1, width), 2)))
    expected = reference.dequantize(rounded, torch.float32) @ weight
    layer, x, grad = layer.to(device), x.to(device).requires_grad_(), grad.to(device)
    torch.autograd.grad(layer(x), x, grad)
    with no_sync(device):
        (actual,) = torch.autograd.grad(layer(x), x, grad)
    assert relative_error(actual.cpu(), expected) < 0.01 < relative_error(folded @ weight, expected)


@pytest.mark.filterwarnings("ignore:.*past_key_values")  # the keyword that every version takes
@pytest.mark.parametrize(("length", "beams"), [(None, 1), (None, 3), (48, 1)])
@torch.no_grad()
def test_generate_with_a_float8_cache(device, length, beams):
    """On a GPU, `generate` compiles the model for a static cache."""
    model, ids = tiny_llama(device).bfloat16().eval(), torch.randint(256, (1, 40)).to(device)
    from float8_scalar.integrations.transformers import Float8Cache

    cache = Float8Cache(f8.fuse(f8.quantize_(model)).config, length)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "num_beams": beams, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, **options)
    assert cache.get_seq_length() == 43 and cache.layers[0].keys.dtype == torch.uint8
    last = out.logits[-1][out.beam_indices[0, 3] if beams > 1 else 0]
    assert relative_error(last, model(out.sequences[:, :-1]).logits[0, -1]) < 0.05


def test_a_float8_cache_rounds_as_on_the_cpu(device):
    config = tiny_llama("cpu").config
    from float8_scalar.integrations.transformers import Float8Cache

    here, there = Float8Cache(config), Float8Cache(config)
    for seed, tokens in enumerate((40, 1, 1)):
        keys, values = varied(2, 2, 2, tokens, 64, dtype=BF16, seed=seed)
        actual = there.update(keys.to(device), values.to(device), 0)
        for got, wanted in zip(actual, here.update(keys, values, 0), strict=True):
            assert_identical(got.qdata, wanted.qdata)
            assert_identical(got.scale, wanted.scale)


@pytest.mark.parametrize("seed", range(8))
def test_attention_reads_the_cache_in_place(device, seed):
    arguments = random_attention(seed, lengths=(70, 1100, 33000 if device.type == "cuda" else 31))
    moved = tree_map_only(torch.Tensor, lambda x: x.to(device), arguments)
    with f8.use_kernels() as ran:
        actual = captured(lambda: attend(*moved), device)()
    assert_ran(device, ran, "attention", "triton_attention")
    assert_attention(actual, *arguments, roundings=32)
