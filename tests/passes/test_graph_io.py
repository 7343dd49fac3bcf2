"""Floats on other devices. `meta` stands in for a GPU: it is not the CPU, and it has a backward."""

import pytest
import torch

from float8_scalar import passes
from float8_scalar.passes.lowering import graph_io
from tests.passes.programs import CASES, make_input
from tests.passes.support import Graphs, syncs


def devices(module):
    values = [node.meta.get("val") for node in module.graph.nodes]
    return {value.device.type for value in values if torch.is_tensor(value)}


@pytest.mark.parametrize(
    "name",
    [
        *("ema", "clamp", "math_cos", "full", "setitem", "layer_norm_eps", "return_float"),
        *("item_bf16", "foreach_add_alpha", "in_checkpoint", "in_autograd_function"),
    ],
)
def test_a_device_graph_holds_no_cpu_node(name):
    graphs = Graphs()
    compiled = passes.compile(CASES[name], backend=graphs, fullgraph=True)
    for s in (0.2, 0.4):
        result = compiled(make_input(device="meta").requires_grad_(), s)
        (result if torch.is_tensor(result) else result[0]).sum().backward()
    assert len(graphs.aten) == 2
    assert [devices(module) for module in graphs.aten] == [{"meta"}, {"meta"}]
    assert not syncs(graphs.targets())


def test_all_floats_travel_in_one_transfer(monkeypatch):
    sent, upload = [], graph_io.upload

    def spy(floats, device):
        sent.append([float(value) for value in floats])
        return upload(floats, device)

    monkeypatch.setattr(graph_io, "upload", spy)
    compiled = passes.compile(lambda x, a, b, c: (x * a + b).clamp(max=c) * a, backend="aot_eager")
    compiled(make_input(device="meta"), 0.1, 0.2, 0.3)
    sent.clear()
    compiled(make_input(device="meta"), 0.4, 0.5, 0.6)
    assert sent == [[0.4, 0.5, 0.6]]


def test_each_float_reaches_its_own_consumer(monkeypatch):
    # `meta` has no values, so send the floats for CPU tensors down the device path.
    monkeypatch.setattr(graph_io, "CPU", torch.device("meta"))

    def function(x, a, b, c):
        return (x * c + a).clamp(max=b) * c

    compiled = passes.compile(function, backend=(graphs := Graphs()))
    for floats in ((0.1, 0.2, 0.3), (0.6, 0.9, 0.4)):
        torch.testing.assert_close(compiled(make_input(), *floats), function(make_input(), *floats))
    assert "aten.select.int" in graphs.targets()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_graph_that_spans_two_devices(dtype):
    def function(x, y, s):
        return (x + y.sum()) * s * y.max().item(), y * s

    x, y = make_input(device="meta"), make_input(dtype)
    compiled = passes.compile(function, backend=(graphs := Graphs()), fullgraph=True)
    for s in (0.2, 0.4):
        far, near = compiled(x, y, s)
        assert (far.device, far.dtype) == (x.device, x.dtype)
        torch.testing.assert_close(near, y * s)
    assert len(graphs) == 1
    assert not syncs(graphs.targets())
