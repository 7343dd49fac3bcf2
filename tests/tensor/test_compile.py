"""Float8 tensors under torch.compile, make_fx and torch.export."""

import subprocess
import sys
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import float8_scalar as f8
from float8_scalar.kernels.scales import reduce_blocks
from tests.support import E4M3, E5M2, assert_close, assert_same, quantized, value, varied

SOME = ["tensorwise", "rowwise", "ragged"]


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, **{"fullgraph": True, **options})


def moves(t):
    return t.t() * 2, t[1:, 2:].relu(), torch.cat([t, -t]), t.reshape(-1, 4).sin(), t @ t.t()


@pytest.mark.parametrize("granularity", SOME)
@pytest.mark.parametrize("dynamic", [False, True])
def test_input_and_outputs(granularity, dynamic):
    function = compiled(moves, dynamic=dynamic)
    for rows in (6, 9):
        t = quantized(varied(rows, 8), granularity)
        for actual, expected in zip(function(t), moves(t), strict=True):
            assert type(actual) is type(expected)
            assert_close(actual, expected)


def test_inductor_with_dynamic_shapes():
    def function(t, x):
        made = f8.quantize(x, block=(1, 4))
        t[1:3].mul_(100)
        return made.t(), torch.cat([t, made]), t @ made.t()

    counter = CompileCounterWithBackend("inductor")
    fast = compiled(function, counter, dynamic=True)
    for rows in (6, 9, 13):
        x, t = varied(rows, 12, seed=1), quantized(varied(rows, 12), "rowwise")
        twin = t.clone()
        for actual, expected in zip(fast(t, x), function(twin, x), strict=True):
            assert_close(actual, expected, rtol=1e-4, atol=1e-3)
        assert_close(t, twin)
    assert counter.frame_count == 1


@pytest.mark.parametrize("granularity", SOME)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_mutated_input_and_its_views(granularity, backend):
    def function(t, x):
        flat = t.view(-1)
        t[2:4] = x
        t.t()[0].add_(1)
        return flat + 0

    t, x = quantized(varied(6, 8), granularity), varied(2, 8, seed=1) * 100
    twin, outside = t.clone(), t.view(-1)
    assert_close(compiled(function, backend)(t, x), function(twin, x))
    assert_close(t, twin)
    assert_same(outside, t.dequantize().view(-1))


@pytest.mark.parametrize("granularity", SOME)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_as_input(granularity, dynamic):
    t = quantized(varied(12, 8), granularity)
    function = compiled(lambda v: (v * 2, v.exp()), dynamic=dynamic)
    for view in (t.t(), t[2:7], t[4:9], t.view(-1), t.view(2, 6, 8), t[3], t.detach()[1:]):
        torch._dynamo.reset()
        doubled, exp = function(view)
        assert_same(doubled, view * 2)
        assert_close(exp, view.exp())


@pytest.mark.parametrize("granularity", SOME)
def test_a_write_to_a_view_input_lands_or_raises(granularity):
    t = quantized(varied(6, 8), granularity)
    before = t.dequantize()
    with pytest.raises(Exception, match="without its base"):
        compiled(lambda v: v.mul_(1000))(t[1])
    assert_same(t, before)


@pytest.mark.parametrize("granularity", SOME)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_views_that_are_outputs_see_later_writes(granularity, backend):
    def function(t, x):
        made = quantized(x, granularity)
        return t[1:].t(), made.view(-1), made

    t = quantized(varied(6, 8), granularity)
    of_input, of_made, made = compiled(function, backend)(t, varied(6, 8, seed=1))
    t[2] = 1e4
    made[2] = 1e4
    assert_same(of_input, t.dequantize()[1:].t())
    assert_same(of_made, made.dequantize().view(-1))
    of_made[0] = -3e3
    assert made[0, 0].item() == pytest.approx(-3e3, rel=0.07)


@pytest.mark.parametrize("granularity", SOME)
@pytest.mark.parametrize("graph_break", [False, True])
def test_gradients_cross_graph_boundaries(granularity, graph_break):
    def function(x, factor):
        t = quantized(x * 2, granularity) * factor
        if graph_break:
            torch._dynamo.graph_break()
        return t.t(), t.dequantize().sin()

    def gradients(run):
        x, factor = varied(6, 8).requires_grad_(), torch.tensor(0.5, requires_grad=True)
        t, y = run(x, factor)
        assert isinstance(t, f8.Float8Tensor)
        ((t @ varied(6, 3)).sum() + y.sum()).backward()
        return x.grad, factor.grad

    for pair in zip(
        gradients(compiled(function, fullgraph=not graph_break)), gradients(function), strict=True
    ):
        assert type(pair[0]) is torch.Tensor
        assert_close(*pair)


def test_inductor_backward_through_a_float8_output():
    x = varied(6, 8).requires_grad_()
    t = compiled(lambda x: f8.quantize(x * 2, block=(1, None)), "inductor")(x)
    (t * varied(6, 8, seed=1)).sum().backward()
    assert_close(x.grad, 2 * varied(6, 8, seed=1))


def test_the_constructor_and_attributes_trace():
    def function(qdata, scale):
        t = f8.Float8Tensor(qdata, scale, torch.bfloat16, (1, None))
        assert isinstance(t, f8.Float8Tensor) and t.block == (1, None)
        return t.t(), t.scale * 2, t.qdata.float(), t.dequantize()

    source = quantized(varied(6, 8), "rowwise")
    parts = source.qdata, source.scale
    for pair in zip(compiled(function)(*parts), function(*parts), strict=True):
        assert_same(*pair)


def test_another_granularity_or_format_gets_its_own_graph():
    function, x = compiled(lambda t: t[1:] @ t.t()), varied(8, 8)
    for t in [quantized(x, g, d) for g in ("rowwise", "columnwise") for d in (E4M3, E5M2)] + [x]:
        assert_close(function(t), value(t)[1:] @ value(t).t())


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_changing_factor_or_scale_needs_one_graph(backend):
    def function(t, x, s):
        return t * s, s * t, t / s, f8.quantize(x, scale=s)

    counter = CompileCounterWithBackend(backend)
    fast, x = f8.compile(function, backend=counter, fullgraph=True), varied(6, 8)
    t = quantized(x, "rowwise")
    for s in (0.1, 0.2, 0.3, -0.7):
        for actual, expected in zip(fast(t, x, s), function(t, x, s), strict=True):
            assert isinstance(actual, f8.Float8Tensor)
            assert_close(actual, expected)
    assert counter.frame_count == 1


def traced_function(t, x):
    made = f8.quantize(x, block=(1, None))
    return made.t() * 2, (t.t() @ made).relu(), t.dequantize(), f8.linear(x, x)


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_make_fx_bakes_nothing_in(mode):
    first, second = (
        (quantized(varied(6, 8, seed=s), "ragged"), varied(6, 8, seed=s + 1)) for s in (0, 2)
    )
    graph = make_fx(traced_function, tracing_mode=mode)(*first)
    for pair in zip(graph(*second), traced_function(*second), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(
                quantized(varied(4, 8), "rowwise"), requires_grad=False
            )
            self.head = f8.nn.Linear(4, 3)

        def forward(self, x):
            return self.head(torch.nn.functional.linear(f8.quantize(x), self.weight))

    model, batch = Model(), torch.export.Dim("batch")
    program = torch.export.export(
        model, (varied(6, 8),), dynamic_shapes=({0: batch},), strict=strict
    )
    x = varied(9, 8, seed=1)
    assert_close(program.module()(x), model(x))
    assert_close(program.run_decompositions().module()(x), model(x))


@pytest.mark.parametrize("granularity", SOME)
def test_fake_and_meta_tensors(granularity):
    real = quantized(varied(6, 8), granularity)
    mode = FakeTensorMode()
    fake = mode.from_tensor(real)
    with mode:
        fake[1:3].add_(1)
        from_fake = moves(fake)
    meta = real.to("meta")
    meta[1:3].add_(1)
    for results in (from_fake, moves(meta)):
        assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in moves(real)]
        assert results[0].block == real.t().block


@pytest.mark.parametrize("alias", [lambda t: t[1], lambda t: t.detach(), lambda t: t.view(-1)])
def test_an_input_never_misses_a_write_to_another_input(alias):
    def function(t, v):
        t.add_(1000)
        return v + 0

    t = quantized(varied(6, 8), "ragged")
    before = t.dequantize()
    with pytest.raises(Exception, match="also takes an alias"):
        compiled(function)(t, alias(t))
    assert_same(t, before)


def test_inductor_reaches_the_end_of_a_ragged_block():
    def function(t, x):
        t[1].copy_(x[0] * 50)
        columns = t.index_select(1, torch.arange(300))
        return columns + 0, t.as_strided((200,), (1,)) * 3 + 0, (t[:2, :200] + 1).exp2()

    t, x = f8.quantize(varied(4, 300), block=(1, 128)), varied(4, 300, seed=1)
    twin = t.clone()
    for pair in zip(compiled(function, "inductor")(t, x), function(twin, x), strict=True):
        assert_close(*pair, rtol=1e-4, atol=0)
    assert_close(t, twin)


def read_after_write(t):
    before = t.scale
    t.add_(2000)
    return t.qdata.float() * t.scale, before + 0


def write_to_parts(t):
    t.scale.mul_(2)
    doubled = t + 0
    t.qdata.zero_()
    return doubled, t + 0


@pytest.mark.parametrize("function", [read_after_write, write_to_parts])
@pytest.mark.parametrize("granularity", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_input_and_its_parts_see_each_others_writes(function, granularity, mode):
    with mode():
        t, twin = (quantized(varied(6, 8), granularity) for _ in range(2))
        actual = f8.compile(function, "aot_eager", fullgraph=True)(t)
        torch.testing.assert_close(actual, function(twin))
        assert_same(t, twin)


@pytest.mark.parametrize(
    ("function", "mode"),
    [
        (read_after_write, torch.enable_grad),
        (read_after_write, torch.inference_mode),
        (write_to_parts, torch.enable_grad),
        (write_to_parts, torch.inference_mode),
    ],
)
def test_stock_compile_refuses_a_write_that_a_part_would_miss(function, mode):
    with mode():
        t = quantized(varied(6, 8), "rowwise")
        before = t.dequantize()
        with pytest.raises(Exception, match=r"compile with f8\.compile"):
            torch.compile(function, backend="aot_eager", fullgraph=True)(t)
        assert_same(t, before)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_stock_compile_reads_the_parts_of_an_input_that_was_written_before_the_call(mode):
    def function(t, other):
        other.add_(1)
        return t + t.scale

    with mode():
        t, other = (quantized(varied(n, 8), "rowwise") for n in (6, 4))
        t.add_(1), t.scale.mul_(2)
        actual = torch.compile(function, backend="aot_eager", fullgraph=True)(t, other)
        assert_same(actual, t + t.scale)


@pytest.mark.parametrize(
    "function",
    [
        lambda t, s: t.index_fill(0, torch.tensor([1]), s),
        lambda t, s: torch.fill(t, s),
        lambda t, s: torch.full_like(t, s, device="cpu"),
    ],
)
def test_a_changing_fill_value_is_not_rounded_to_float8(function):
    t = quantized(varied(6, 8), "tensorwise")
    actual = f8.compile(function, "aot_eager", fullgraph=True)(t, 0.3)
    assert type(actual) is torch.Tensor
    assert torch.equal(actual, function(t, 0.3))


@pytest.mark.parametrize("granularity", SOME)
def test_a_slice_whose_end_depends_on_data(granularity):
    def function(t, length):
        return t[: length.item()] + 0

    t, fast = quantized(varied(6, 8), granularity), compiled(function)
    for length in map(torch.tensor, (4, 0, 9, -1)):
        assert torch.equal(fast(t, length), function(t, length))


def test_inductor_returns_the_right_views_of_written_inputs():
    def function(source, *targets):
        targets[0][1:3] = 9.0
        targets[1].neg_()
        targets[2].copy_((source * 2)[3:9, :].t().contiguous().t())
        targets[3].copy_((source * 2)[3:9])
        return [view for t in targets for view in (t[1:, 2:].t(), t[2])]

    source = quantized(varied(12, 8), "tensorwise")
    targets = [quantized(varied(6, 8, seed=seed), "tensorwise") for seed in range(1, 5)]
    twins = [t.clone() for t in targets]
    actual = compiled(function, "inductor")(source, *targets)
    for pair in zip(actual, function(source, *twins), strict=True):
        assert_close(*pair)


def test_inductor_with_a_dynamic_size_below_its_block():
    def function(t, x):
        t.add_(20.0)
        return reduce_blocks(x, ((128, 0), (128, 0))) + t.scale

    t, x = f8.quantize(varied(64, 300), block=(128, 128)), varied(64, 300, seed=1).abs()
    twin = t.clone()
    assert_close(f8.compile(function, dynamic=True)(t, x), function(twin, x))
    assert_same(t, twin)


def test_inductor_results_share_neither_bytes_nor_scales():
    def function(v, x):
        made = f8.quantize(x, block=(1, None))
        v[0] = 3.0
        return v * 1.5, made * 2, made * 3, -made, made.relu()

    def outcome(run):
        v = f8.quantize(varied(4, 6).requires_grad_(), block=(1, None)).T
        results = run(v, varied(4, 6, seed=1))
        results[1].add_(100), results[3].add_(100)
        return v, *results

    for pair in zip(outcome(compiled(function, "inductor")), outcome(function), strict=True):
        assert_close(*pair)


def test_data_and_its_transpose_cross_a_graph_break():
    def function(t):
        data, transposed = t.data, t.data.T
        torch._dynamo.graph_break()
        return data + 1, transposed

    t = f8.quantize(torch.randn(6, 10), block=(4, 4))
    total, transposed = f8.compile(function, backend="aot_eager")(t)
    assert torch.equal(total, t.dequantize() + 1)
    assert torch.equal(transposed.dequantize(), t.dequantize().T)


@pytest.mark.parametrize("rows", [(2, 3, 6), (6, 2)], ids=str)
def test_a_result_may_have_a_dynamic_size_of_one(rows):
    def program(t):
        half = t.chunk(2)[1]
        return half, half.T, t[1:], t[1:] * 2

    compiled = f8.compile(program, backend="aot_eager", dynamic=True)
    for count in rows:
        t = f8.quantize(varied(count + 1, 10), block=(1, None))[1:]
        for pair in zip(compiled(t), program(t), strict=True):
            assert_same(*pair)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("compile", [f8.compile, torch.compile], ids=["ours", "stock"])
def test_a_view_of_an_input_with_an_offset_holds_the_right_rows(compile, backend):
    base = f8.quantize(varied(12, 10), block=(1, None))
    compiled = compile(lambda t: (t[1:3], t.T), backend=backend)
    for start in (2, 0, 5):
        t = base[start : start + 4]
        assert_same(compiled(t), (value(t)[1:3], value(t).T))


@pytest.mark.parametrize("made_in_the_mode", [True, False])
def test_a_view_with_a_refined_scale_crosses_a_graph_break_in_inference_mode(made_in_the_mode):
    def program(t):
        view = t[..., -1][::2]
        torch._dynamo.graph_break()
        return view, t * 2.0

    with torch.inference_mode(made_in_the_mode):
        t = f8.quantize(varied(9, 20), block=(1, 4))
    with torch.inference_mode():
        assert_same(torch.compile(program, backend="aot_eager")(t), program(t))


def test_a_views_scale_outlives_the_guard_that_reads_it():
    view = f8.quantize(varied(9, 20), block=(1, 4))[:, ::3]
    scale = weakref.ref(view.scale)
    assert scale() is not None


def test_a_write_to_a_dynamic_transpose_that_requires_grad():
    def program(t):
        t.detach().zero_()
        return t.mul_(2).contiguous()

    t = f8.quantize(varied(3, 10).requires_grad_() * 2, block=(16, 4)).mT
    result = torch.compile(program, backend="aot_eager", dynamic=True)(t)
    assert_same(result, torch.zeros(10, 3))
    assert_same(t, torch.zeros(10, 3))


@pytest.mark.parametrize("weight", [0.25, 0.75, torch.tensor(0.75)], ids=str)
@pytest.mark.parametrize("compile", [f8.compile, torch.compile], ids=["ours", "stock"])
def test_foreach_lerp_rounds_once(compile, weight):
    def program(t, x, ends, weight):
        torch._foreach_lerp_([t, x], ends, weight)

    def outcome(run):
        t, x = quantized(varied(6, 8), "rowwise"), varied(6, 8)
        run(t, x, [varied(6, 8, seed=1), varied(6, 8, seed=2)], weight)
        return t, x

    for pair in zip(outcome(compile(program, backend="aot_eager")), outcome(program), strict=True):
        assert_close(*pair)


def test_foreach_lerp_rounds_once_if_the_tensor_is_older_than_dynamo():
    program = """
import torch, float8_scalar as f8
t, end = f8.quantize(torch.randn(64)), torch.randn(64)
expected = t.clone().lerp_(end, 0.75)
torch.compile(lambda t, end: torch._foreach_lerp_([t], [end], 0.75), backend="eager")(t, end)
assert torch.equal(t, expected)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("granularity", SOME)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_join_of_dynamic_sizes_has_eagers_blocks(granularity, dim):
    def program(t):
        return torch.cat([t, t * 2], dim).add_(1)

    function = compiled(program, dynamic=True)
    for shape in ((6, 8), (9, 12)):
        t = quantized(varied(*shape), granularity)
        assert function(t).block == program(t).block
        assert_same(function(t), program(t))


@pytest.mark.parametrize("block", [(3, 5), (128, 128), (1, None)], ids=str)
def test_a_copy_of_a_view_from_another_graph_rounds_as_in_eager(block):
    def program(t):
        views = t.unflatten(-1, (2, -1)), t.diagonal()
        torch._dynamo.graph_break()
        return [view.clone().add_(1) for view in views]

    t = f8.quantize(varied(3, 4), block=block)
    for pair in zip(torch.compile(program, backend="aot_eager")(t), program(t), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_writes_to_an_input_that_requires_grad(dynamic):
    def program(t, x):
        t.mul_(x)
        return t.mH

    def outcome(run):
        source, x = varied(6, 4).requires_grad_(), varied(6, 4, seed=1).requires_grad_()
        result = run(f8.quantize(source), x)
        (result * varied(4, 6, seed=2)).sum().backward()
        return result.detach(), source.grad, x.grad

    for pair in zip(
        outcome(torch.compile(program, dynamic=dynamic)), outcome(program), strict=True
    ):
        assert_close(*pair)
