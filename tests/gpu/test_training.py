"""Whole training steps and the tensor on the device under test."""

import pytest
import torch
from torch import nn

import float8_scalar as f8
from tests.support import assert_close, assert_same, quantized, relative_error, varied

pytestmark = pytest.mark.gpu


def trainer(device, recipe, lr):
    torch.manual_seed(0)
    model = f8.convert(nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)), recipe)
    return model.to(device), f8.optim.AdamW(model.parameters(), lr=lr), varied(64, 128).to(device)


def test_views_writes_and_host_scalars(device):
    t = quantized(varied(6, 8), "ragged")
    moved = t.to(device)
    for x in (t, moved):
        x[1:3].mul_(100)
    assert_close(moved.view(-1).cpu(), t.view(-1))
    assert_same((moved * torch.tensor(2.0)).cpu(), moved.cpu() * 2)
    assert f8.quantize(moved, scale=torch.tensor(0.5)).scale.device == moved.device


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_changing_floats_under_reduce_overhead(device, recipe):
    def losses(compile):
        model, optimizer, x = trainer(device, recipe, 1e-3)
        loss, update = (
            compile(lambda s: (model(x) * s - x).square().mean()),
            compile(optimizer.step),
        )
        for step in range(6):
            torch.compiler.cudagraph_mark_step_begin()
            optimizer.param_groups[0]["lr"] = 1e-3 / (1 + step)
            value = loss(1.0 + step)
            value.backward()
            yield value.item()
            update()
            optimizer.zero_grad()

    options = {"mode": "reduce-overhead"} if device.type == "cuda" else {"backend": "aot_eager"}
    fast = list(losses(lambda function: f8.compile(function, **options)))
    assert fast == pytest.approx(list(losses(lambda function: function)), rel=0.01)


@pytest.mark.parametrize("recipe", ["rowwise", "delayed", "speculative"])
def test_forward_backward_and_optimizer_replay_in_one_cuda_graph(device, recipe):
    if device.type != "cuda":
        pytest.skip("needs a GPU")

    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    captured, eager = (trainer(device, recipe, torch.tensor(1e-3, device=device)) for _ in range(2))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*captured)
    with torch.cuda.graph(graph, stream=stream):  # a host sync would raise here
        step(*captured)
    for _ in range(3):
        graph.replay()
    for _ in range(4):
        step(*eager)
    assert relative_error(captured[0][0].weight, eager[0][0].weight) < 1e-4
