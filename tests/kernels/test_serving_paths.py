"""Which kernels quantized models launch on an H100, with every launch stubbed.

tests/kernels/cuda_build checks the kernels' values.
"""

from functools import partial

import pytest
import torch
from torch import nn

import float8_scalar as f8
from benchmarks import llama
from benchmarks.host import stubbed_h100
from float8_scalar import kernels
from float8_scalar.kernels import compat
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cuda import gpus, launching
from tests.kernels import cuda_rules
from tests.kernels.contract import E4M3
from tests.nn.fuse.support import Siblings


@pytest.fixture
def on_h100(monkeypatch):
    """Runs a function, and gives the names of its launches and of the kernels that it chose."""

    def run(function):
        names = []
        with stubbed_h100(), monkeypatch.context() as patch:
            cuda_rules.forget(patch)
            patch.setattr(launching, "launch", lambda kernel, *_, **__: names.append(kernel[1]))
            patch.setattr(compat, "assert_async", lambda *_: None)
            with f8.use_kernels() as ran:
                function()
            chosen = names.copy()
            for _ in range(2):  # these take the bound kernels
                function()
            cuda_rules.forget(patch)
        assert names == chosen * 3
        return chosen, set().union(*ran.values())

    return run


def described(model, tokens):
    """The kernels in the table of `describe`, by layer."""
    head, *rows = f8.describe(model, tokens, capability=(9, 0)).partition("\n\n")[0].splitlines()
    found = {}
    for row in rows[:-1]:
        found.setdefault(row.split()[0], set()).add(row[head.index("kernel") :].split()[0])
    return found


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize(("tokens", "product"), [(1, "gemv"), (2, "split_k"), (128, "split_k")])
@torch.no_grad()
def test_a_fused_block_casts_each_input_once(on_h100, tokens, product, activations):
    block = f8.fuse(f8.quantize_(llama.Block(64, 128, 16), activations=activations))
    inputs = torch.ones(1, tokens, 64), llama.angles_for(tokens, 16)
    launches, ran = on_h100(lambda: block(*inputs))
    cast = ["cast_tokens"] * activations
    assert launches == [
        *cast,
        *[product] * 3,
        *cast,
        product,
        *cast,
        product,
        product,
        *cast,
        product,
    ]
    named = described(block, tokens)
    assert named["mlp.gate"] == named["attention.q"] == {f"triton_{product}"} <= ran
    assert f"compiled, triton_paired_{product}" in f8.describe(block, tokens, capability=(9, 0))


@torch.no_grad()
def test_a_cast_is_not_shared_across_streams(on_h100, monkeypatch):
    def switch(stream, x):
        monkeypatch.setattr(gpus, "stream_of", lambda device: stream)
        return x

    model = f8.fuse(f8.quantize_(Siblings(partial(switch, 2)), activations=True))

    def project():
        model(switch(1, torch.ones(1, 16)))

    assert on_h100(project)[0] == ["cast_tokens", "gemv"] * 3


def test_a_stand_in_during_a_capture_is_not_kept(monkeypatch):
    calls = cuda_rules.pretend(monkeypatch, gpus.nvidia(90, triton=False))
    rounded, weight = (probes.quantized((32, 64), E4M3, None, seed) for seed in (0, 1))
    products = rounded, [weight.t()] * 2, torch.bfloat16, [None] * 2, (32, 32)
    with monkeypatch.context() as patch:
        patch.setattr(gpus, "is_capturing", lambda device: True)
        kernels.paired_matmul(*products)
    assert calls == []
    kernels.paired_matmul(*products)
    assert calls == ["tensorwise"] * 2


@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("block", [None, (1, None), (128, 128)], ids=str)
@torch.no_grad()
def test_describe_names_the_kernel_that_a_quantised_layer_runs(on_h100, block, activations, tokens):
    model = nn.Sequential(nn.Linear(512, 256, dtype=torch.bfloat16))
    f8.quantize_(model, block=block, activations=activations)
    _, ran = on_h100(lambda: model(torch.ones(tokens, 512, dtype=torch.bfloat16)))
    assert described(model, tokens)["0"] <= ran
    assert "0 of 1 layers train in float8, and 1 have frozen" in f8.describe(model)


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("block", [None, (1, None), (128, 128)], ids=str)
@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_frozen_experts_neither_dequantize_nor_sync(
    on_h100, family, implementation, block, activations, monkeypatch
):
    pytest.importorskip("transformers")
    from tests.integrations.huggingface.families import FAMILIES

    model = f8.quantize_(FAMILIES[family](), block=block, activations=activations)
    model.requires_grad_(False).set_experts_implementation(implementation)
    x, routing = torch.ones(3, 32, requires_grad=True), torch.tensor([[3, 1], [0, 3], [2, 0]])

    def step():
        with monkeypatch.context() as patch:
            for name in ("tolist", "item", "nonzero", "__bool__", "__int__", "__index__"):
                patch.setattr(torch.Tensor, name, lambda _: pytest.fail("the host read a tensor"))
            model.model.layers[0].mlp.experts(x, routing, torch.ones(3, 2)).sum().backward()

    launches, ran = on_h100(step)
    assert launches.count("grouped_rows") == 4
    assert ran - {"triton_cast"} == {"triton_grouped"}
    assert described(model, 6)["model.layers.0.mlp.experts"] == {"triton_grouped"}
    model.set_experts_implementation("eager")
    assert described(model, 6)["model.layers.0.mlp.experts"] < {"triton_gemv", "triton_split_k"}
