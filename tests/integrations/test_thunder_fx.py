"""Thunder's traces as FX graphs."""

import pytest
import torch
from torch import nn

import float8_scalar as f8
from float8_scalar.integrations import thunder as f8_thunder
from tests.integrations.thunder_support import (
    Block,
    assert_plain_aten,
    float8_products,
    mlp,
    results,
    twins,
)
from tests.support import E4M3, E5M2, GRANULARITIES, assert_close, assert_same, quantized, varied

thunder = f8_thunder.import_thunder()


def scaled_by(scale, block=None, seed=0):
    return f8.Float8Tensor(varied(6, 6, seed=seed).to(E4M3), scale, block=block)


SCALE_SHAPES = {
    "0-dim": lambda seed: scaled_by(torch.tensor(0.5 + seed), seed=seed),
    "1-D of one": lambda seed: scaled_by(torch.tensor([0.5 + seed]), seed=seed),
    "1-D rows": lambda seed: scaled_by(torch.rand(6) + 0.1, (1, None), seed),
    "1-D columns": lambda seed: scaled_by(torch.rand(6) + 0.1, (None, 1), seed),
    "ragged": lambda seed: quantized(varied(6, 6, seed=seed), "ragged"),
    "sliced": lambda seed: quantized(varied(7, 8, seed=seed), "ragged")[1:, 2:],
}


@pytest.mark.parametrize("shape", SCALE_SHAPES)
def test_trace_to_fx_transposes_every_scale_shape(shape):
    jitted = thunder.jit(lambda x, t: x @ t.t() + t.transpose(0, 1))
    x, t = varied(6, 6), SCALE_SHAPES[shape](1)
    jitted(x, t)
    graph = f8_thunder.trace_to_fx(thunder.last_traces(jitted)[-1], x, t)
    assert_plain_aten(graph)
    assert float8_products(graph) == 1
    x, t = varied(6, 6, seed=2), SCALE_SHAPES[shape](3)
    value = t.dequantize().t()
    assert_close(graph(*f8_thunder.flatten((x, t)))[0], x @ value + value)


def test_trace_to_fx_takes_a_backward_trace():
    jitted = thunder.jit(lambda x, w: f8.linear(x, w))
    x, w, grad = varied(4, 16).requires_grad_(), varied(8, 16).requires_grad_(), varied(4, 8)
    jitted(x, w)
    _, (saved, other) = thunder.last_traces(jitted)[-1].python_callable()(x, w)
    args = [list(saved), other], [grad]
    graph = f8_thunder.trace_to_fx(thunder.last_backward_traces(jitted)[-1], *args)
    assert float8_products(graph) == 2
    expected = torch.autograd.grad(f8.linear(x, w), (x, w), grad)
    assert_close(graph(*f8_thunder.flatten(args)), expected)


def test_trace_to_fx_names_bad_input():
    jitted = thunder.jit(lambda x: x + 1)
    jitted(torch.ones(2))
    with pytest.raises(TypeError, match="one thunder trace"):
        f8_thunder.trace_to_fx(thunder.last_traces(jitted), torch.ones(2))
    with pytest.raises(TypeError, match="takes 1 arguments"):
        f8_thunder.trace_to_fx(thunder.last_traces(jitted)[-1])


@pytest.mark.parametrize(
    ("recipe", "backward"),
    [("tensorwise", 3), ("rowwise_with_gw_hp", 1), ("blockwise", 3), ("mxfp8", 3), (None, 0)],
)
def test_to_fx_matches_eager_on_new_inputs(recipe, backward):
    model, eager = twins(mlp())
    graphs = f8_thunder.to_fx(model, varied(3, 5, 16), recipe=recipe)
    before = graphs.forward, graphs.backward
    for graph in before:
        assert_plain_aten(graph)
    assert list(map(float8_products, before)) == [2 if recipe else 0, backward]
    x, eager = varied(3, 5, 16, seed=1), f8.convert(eager, recipe) if recipe else eager
    assert_close(results(graphs, model, x), results(eager, eager, x))
    assert (graphs.forward, graphs.backward) == before


def test_the_graphs_of_a_transformer_block_chain_by_hand():
    model = f8.convert(Block())
    example, x, grad = torch.randn(3, 2, 8, 32, dtype=Block.dtype)
    graphs = f8_thunder.to_fx(model, example, 1.0)
    for graph in (graphs.forward, graphs.backward):
        assert_plain_aten(graph)
    assert (float8_products(graphs.forward), float8_products(graphs.backward)) == (4, 8)
    forward, inputs = graphs.forward, graphs.inputs(x, 0.25)
    output, *saved = forward(*inputs)
    assert graphs.output_count == 1
    expected = model(x, 0.25)
    assert_close(output, expected, rtol=1e-9, atol=1e-9)
    by_address = {p.data_ptr(): p for p in model.parameters()}
    parameters = [by_address[t.data_ptr()] for t in inputs if t.data_ptr() in by_address]
    gradients = torch.autograd.grad(expected, parameters, grad)
    assert_close(graphs.backward(*saved, grad), gradients, rtol=1e-9, atol=1e-9)


def test_a_float_is_an_input_and_the_graphs_compile_under_inductor():
    def fn(x, w, s):
        return x @ (w * s).t() + (1 - s)

    x, w, grad = varied(4, 16).requires_grad_(), quantized(varied(8, 16), "rowwise"), varied(4, 8)
    graphs = f8_thunder.to_fx(fn, x, w, 0.5)
    for graph in (graphs.forward, graphs.backward):
        assert_plain_aten(graph)
    forward, backward = (
        torch.compile(g, fullgraph=True) for g in (graphs.forward, graphs.backward)
    )
    for s in (0.5, 3.0):
        output, *saved = forward(*graphs.inputs(x, w, s))
        expected = fn(x, w, s)
        assert_close(output, expected, rtol=1e-5, atol=1e-4)
        assert_close(backward(*saved, grad), torch.autograd.grad(expected, x, grad))
    assert graphs.report().compiles == 1


def test_no_stale_graph_for_another_kind_of_input():
    x, w = varied(4, 16), varied(8, 16, seed=1)
    kinds = [quantized(w, name, dtype) for name in GRANULARITIES for dtype in (E4M3, E5M2)]
    kinds += [f8.quantize(w, block=(3, 4)), f8.quantize(w, block=(3, 5))]  # scales of one shape
    kinds += [w, w.t().contiguous().t()]
    graphs = f8_thunder.to_fx(lambda x, w: x @ w.t(), x, kinds[0])
    for weight in kinds:
        assert_close(graphs(x, weight), x @ weight.t())


def test_slices_of_one_tensor_share_a_graph_and_keep_their_place():
    data = quantized(varied(12, 8), "rowwise")
    graphs = f8_thunder.to_fx(lambda t: t.t()[1:].sum(0), data[:4])
    first = graphs.forward
    for start in (4, 8):
        assert_close(graphs(data[start : start + 4]), data[start : start + 4, 1:].sum(1))
    assert graphs.forward is first


def test_a_bare_graph_refuses_other_scales_and_formats():
    x = varied(8, 8)
    graph = f8_thunder.to_fx(lambda t: t.t() + 1, f8.quantize(x)).forward
    for other in (quantized(x, "rowwise"), f8.quantize(x, E5M2)):
        with pytest.raises(TypeError, match="trace again"):
            graph(*f8_thunder.flatten(other))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bare_graph_refuses_other_blocks_with_scales_of_the_same_shape(compiled):
    x = varied(8, 16)
    t = f8.quantize(x, block=(3, 4))
    graphs = f8_thunder.to_fx(lambda t: t.t() + 1, t)
    graph = torch.compile(graphs.forward, backend="eager") if compiled else graphs.forward
    assert_close(graph(*f8_thunder.flatten(t))[0], t.t() + 1)
    others = f8.quantize(x, block=(3, 5)), f8.quantize(varied(9, 16), block=(3, 4))[1:]
    for other in (*others, f8.quantize(x.bfloat16(), block=(3, 4))):
        for inputs in (f8_thunder.flatten(other), graphs.inputs(other)):
            with pytest.raises(TypeError, match=r"blocks.*trace again"):
                graph(*inputs)


def test_one_tensor_given_twice_stays_two_inputs():
    x, y = varied(4), varied(4, seed=1)
    jitted = thunder.jit(lambda a, b: a - 2 * b)
    jitted(x, y)
    graph = f8_thunder.trace_to_fx(thunder.last_traces(jitted)[-1], x, x)
    assert_close(graph(x, y)[0], x - 2 * y)


def test_float8_results_and_a_float_scale():
    def fn(x, s):
        return {"t": f8.quantize(x, scale=s).t()}

    graphs = f8_thunder.to_fx(fn, varied(4, 8), 0.5)
    assert_plain_aten(graphs.forward)
    assert graphs.backward is None
    assert graphs.output_count == 2
    x = varied(4, 8, seed=1)
    assert isinstance(graphs(x, 0.02)["t"], f8.Float8Tensor)
    assert_same(graphs(x, 0.02)["t"], fn(x, 0.02)["t"])


def test_tracing_computes_nothing_and_a_call_updates_buffers():
    model, eager = twins(nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8)))
    x = varied(6, 16)
    graphs = f8_thunder.to_fx(model, x)
    assert_same(model[1].running_mean, torch.zeros(8))
    assert_close(graphs(x), eager(x))
    assert_close(model[1].running_mean, eager[1].running_mean)
