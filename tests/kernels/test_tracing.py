import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.cast import cast_on, for_transpose
from float8_scalar.kernels import compat, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.cuda.scaled_mm import aligned
from float8_scalar.nn import grouped_mm
from tests.kernels import cuda_rules
from tests.kernels.contract import E4M3, RECIPES, assert_identical


def products_of(recipe):
    def products(x, w, g):
        (m, k), n = x.shape, w.shape[0]
        pairs = zip((x, w, g), RECIPES[recipe], strict=True)
        xs, ws, gs = (kernels.prepare(t, e, for_transpose(e)) for t, e in pairs)
        return (
            kernels.matmul(xs[0], ws[0].t(), x.dtype, shape=(m, n)),
            kernels.matmul(gs[0], ws[1], x.dtype, shape=(m, k)),
            kernels.matmul(gs[1].t(), xs[1], x.dtype, shape=(n, k)),
        )

    return products


def inputs(m, device="cpu", n=50):
    shapes = ((m, 40), (n, 40), (m, n))
    return [probes.normal(s, i).to(device, torch.bfloat16) for i, s in enumerate(shapes)]


def checked_scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype, fast=False):
    options = {"bias": bias, "out_dtype": out_dtype, "use_fast_accum": fast}
    return compat.scaled_mm(a, b, scale_a, scale_b, **options)


def targets(graph):
    return [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_cpu_trace_holds_the_custom_ops_and_replays(recipe, mode):
    products = products_of(recipe)
    graph = make_fx(products, tracing_mode=mode)(*inputs(7))
    assert targets(graph).count("float8_kernels.matmul.default") == 3
    other = [t * 2 for t in inputs(7 if mode == "real" else 133)]
    for actual, expected in zip(graph(*other), products(*other), strict=True):
        assert_identical(actual, expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_symbolic_gpu_trace_replays_at_other_sizes(recipe, monkeypatch):
    gpu, products = gpus.nvidia(100, triton=False), products_of(recipe)
    expected = products(*inputs(133))
    with monkeypatch.context() as patch:
        patch.setattr(gpus, "gpu_at", lambda device: gpu)
        cuda_rules.assume_sound(patch)
        graph = make_fx(products, tracing_mode="symbolic")(*inputs(200, "cpu"))
    calls = cuda_rules.pretend(monkeypatch, gpu)
    for node in graph.graph.find_nodes(
        op="call_function", target=torch.ops.aten._scaled_mm.default
    ):
        node.target = checked_scaled_mm
    graph.recompile()
    torch.testing.assert_close(graph(*inputs(133)), expected)
    assert len(calls) >= 3 or recipe == "blockwise"


def test_a_gpu_trace_holds_only_ops_that_inductor_knows(monkeypatch):
    monkeypatch.setattr(gpus, "gpu_at", lambda device: gpus.nvidia(90))
    graph = make_fx(products_of("rowwise"), tracing_mode="fake")(*inputs(135, "meta", 150))
    assert targets(graph).count("aten._scaled_mm.default") == 3
    assert not any("float8_kernels" in name or "local_scalar" in name for name in targets(graph))


@pytest.mark.parametrize(("sm", "dtype"), [(80, E4M3), (90, torch.float8_e4m3fnuz)], ids=str)
@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_inductor_gets_no_cast_that_triton_has_no_type_for(sm, dtype, given, mode, monkeypatch):
    def casts(x, scale):
        cast = cast_on(dtype, grid_of((1, None), 2), scale if given else "amax")
        made = (kernels.quantize(x, cast), *kernels.prepare(x, cast, cast)[:2])
        return [t for each in made for t in (*each[:2], kernels.dequantize(each, x.dtype))]

    cuda_rules.pretend(monkeypatch, gpus.nvidia(sm, triton=False))
    x, scale = probes.normal((7, 40)), probes.normal((7, 1)).abs()
    graph = make_fx(casts, tracing_mode=mode)(x, scale)
    assert not {"aten._to_copy.default", "aten.clone.default"} & {
        str(user.target)
        for node in graph.graph.nodes
        if getattr(node.meta.get("val"), "dtype", None) == dtype
        for user in (node, *node.users)
    }
    for actual, expected in zip(graph(x * 2, scale), casts(x * 2, scale), strict=True):
        assert_identical(actual, expected)
        assert actual.dtype != dtype or actual.stride() == expected.stride()


@pytest.mark.parametrize("shape", [(), (16,), (2, 16)], ids=str)
def test_inductor_keeps_the_copy_that_aligns(shape):
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    x = probes.normal([33])[1 : 1 + torch.Size(shape).numel()].view(shape)
    graph = make_fx(lambda t: (torch.neg(aligned(t)),), tracing_mode="fake")(x)
    remove_noop_ops(graph.graph)
    (consumer,) = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.neg.default)
    assert consumer.args[0].meta["val"].storage_offset() == 0
    assert torch.equal(aligned(x), x)


@pytest.mark.parametrize(
    ("sm", "dtype", "syncs"),
    [(90, torch.bfloat16, False), (90, torch.float32, True), (100, torch.bfloat16, True)],
    ids=str,
)
def test_a_grouped_product_that_syncs_stays_out_of_cuda_graphs(sm, dtype, syncs, monkeypatch):
    monkeypatch.setattr(gpus, "gpu_at", lambda device: gpus.nvidia(sm, triton=False))
    arguments = torch.ones(7, 32, dtype=dtype), torch.ones(2, 16, 32, dtype=dtype)
    trace = make_fx(lambda *each: grouped_mm(*each), tracing_mode="symbolic")
    graph = trace(*arguments, torch.tensor([3, 7]))
    (op,) = (node.target for node in graph.graph.nodes if "grouped_matmul" in str(node.target))
    assert (torch.Tag.cudagraph_unsafe in op.tags) == syncs


@pytest.mark.parametrize("recipe", RECIPES)
def test_meta_tensors(recipe):
    shapes = [out.shape for out in products_of(recipe)(*inputs(7, "meta"))]
    assert shapes == [(7, 50), (7, 40), (50, 40)]


@pytest.mark.parametrize("x", [probes.normal((40, 6)).t(), probes.normal((6, 40)).double()])
def test_opcheck(x):
    ops, grid = torch.ops.float8_kernels, [1, 0, 32, 0]
    qdata, scale = ops.quantize(x, E4M3, grid, "amax")
    for op, arguments in (
        (ops.amax, (x, grid)),
        (ops.quantize, (x, E4M3, grid, "amax")),
        (ops.encode, (x, E4M3, grid, scale)),
        (ops.dequantize, (qdata, scale, grid, x.dtype)),
        (ops.matmul, (qdata, scale, grid, x.t(), None, [], x.dtype, None, [6, 6], False)),
    ):
        report = torch.library.opcheck(op.default, arguments, test_utils="test_faketensor")
        assert report == {"test_faketensor": "SUCCESS"}


def test_vmap_takes_plain_ops():
    x, cast = probes.normal((3, 4, 40)), cast_on(E4M3, grid_of((None,), 2))
    actual = torch.vmap(lambda t: kernels.dequantize(kernels.quantize(t, cast), t.dtype))(x)
    rowwise = reference.quantize(x, cast_on(E4M3, grid_of((None,), 3)))
    assert_identical(actual, reference.dequantize(rowwise, x.dtype))


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_padding_does_not_recompile_for_each_token_count(recipe, monkeypatch):
    monkeypatch.setattr(gpus, "gpu_at", lambda device: gpus.nvidia(100))
    torch.compiler.reset()
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    compiled = torch.compile(lambda x, w: f8.linear(x, w, None, recipe), backend=backend)
    for tokens in (7, 200, 256, 257, 304, 1000):
        x, w, g = (t.requires_grad_() for t in inputs(tokens, "meta"))
        assert torch.autograd.grad(compiled(x, w), (x, w), g)[0].shape == x.shape
    assert len(graphs) <= 2


def test_inductor_agrees_with_eager_on_the_custom_ops():
    def layer(x, weight):
        return f8.linear(x.t(), weight, None, "mxfp8")

    torch.compiler.reset()
    x, weight = probes.normal((40, 7)).requires_grad_(), probes.normal((50, 40)).requires_grad_()
    results = []
    for function in (torch.compile(layer, fullgraph=True), layer):
        out = function(x, weight)
        results.append((out, *torch.autograd.grad(out, (x, weight), probes.normal(out.shape))))
    torch.testing.assert_close(*results)
