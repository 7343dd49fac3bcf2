"""`jit` and `executor` against eager float8."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from float8_scalar.integrations import thunder as f8_thunder
from tests.integrations.thunder_support import Block, mlp, results, traced_products, twins
from tests.support import (
    E4M3,
    E5M2,
    GRANULARITIES,
    assert_close,
    assert_same,
    quantized,
    relative_error,
    varied,
)

thunder = f8_thunder.import_thunder()
RECIPES = ["tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]


def assert_all_close(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a, b)


def test_a_transformer_block_trains_with_one_compile():
    model, eager = twins(Block())
    jitted = f8_thunder.jit(model, recipe="tensorwise")
    f8.convert(eager)
    x, target = torch.randn(2, 4, 8, 32, dtype=Block.dtype)
    for a, b in zip(results(jitted, model, x, 1.0), results(eager, eager, x, 1.0), strict=True):
        assert_close(a, b, rtol=1e-9, atol=1e-9)
    optimizer, losses = torch.optim.AdamW(jitted.parameters(), 1e-2), []
    for step in range(50):
        loss = F.mse_loss(jitted(x, 1 - step / 200), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10
    report = jitted.report()
    assert report.compiles == thunder.cache_misses(jitted) == 1
    assert report.claimed == dict.fromkeys(["qkv", "out", "up", "down"], "tensorwise")
    assert traced_products(thunder.last_traces(jitted)[-1]) == 4
    assert traced_products(thunder.last_backward_traces(jitted)[-1]) == 8


@pytest.mark.parametrize("recipe", [*RECIPES, f8.Recipe.fixed(0.05, 0.002, 1e-4)])
def test_executor_matches_eager(recipe):
    model, eager = twins(mlp())
    jitted = thunder.jit(model, executors=[f8_thunder.executor(recipe)])
    x = varied(3, 5, 16).requires_grad_()
    assert_all_close(results(jitted, model, x), results(f8.convert(eager, recipe), eager, x))


@pytest.mark.parametrize("front_end", ["jit", "thunderfx"])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_executor_claims_in_every_mode(front_end, autocast, grad):
    from thunder.dynamo import thunderfx

    model, eager = twins(mlp())
    compile = thunder.jit if front_end == "jit" else thunderfx
    jitted, x = compile(model, executors=[f8_thunder.executor("rowwise")]), varied(6, 16)
    f8.convert(eager, "rowwise")
    with torch.autocast("cpu", enabled=autocast), torch.set_grad_enabled(grad):
        actual, expected = jitted(x), eager(x)
    assert_same(actual, expected)
    fused = front_end == "thunderfx"
    assert traced_products((jitted.last_traces if fused else thunder.last_traces(jitted))[-1]) == 2
    if grad:
        actual.sum().backward()
        expected.sum().backward()
        assert_all_close(*([p.grad for p in m.parameters()] for m in (model, eager)))
        traces = jitted.last_backward_traces if fused else thunder.last_backward_traces(jitted)
        assert traced_products(traces[-1]) == 3  # the input needs no gradient


@pytest.mark.parametrize("name", ["core.prims", "torch"])
def test_executor_claims_thunders_own_symbols(name):
    symbol = (thunder.torch if name == "torch" else thunder.core.prims).linear
    jitted = thunder.jit(lambda x, w: symbol(x, w, None), executors=[f8_thunder.executor()])
    x, w = varied(4, 16), varied(8, 16, seed=1)
    assert_same(jitted(x, w), f8.linear(x, w))
    args = nn.Module(), x.requires_grad_(), w.requires_grad_()
    assert_all_close(results(jitted, *args), results(f8.linear, *args))


def test_converted_layers_keep_their_recipe_and_follow_a_change():
    model, eager = twins(f8.convert(mlp(), "rowwise", lambda _, name: name == "0"))
    jitted, x = f8_thunder.jit(model), varied(6, 16)
    assert_all_close(results(jitted, model, x), results(eager, eager, x))
    assert jitted.report().claimed == {"0": "rowwise"}
    assert "no recipe" in jitted.report().unclaimed["2"]
    assert "1 of 2 linears in float8" in str(jitted.report())
    model[0].recipe = eager[0].recipe = "mxfp8"
    assert_all_close(results(jitted, model, x), results(eager, eager, x))
    assert list(jitted.state_dict()) == list(eager.state_dict())


def test_a_shared_layer_a_write_to_its_output_and_a_checkpoint():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16)

        def forward(self, x):
            return checkpoint(self.layer, self.layer(x).relu_(), use_reentrant=False)

    model, eager = twins(Twice())
    jitted, x = f8_thunder.jit(model, "rowwise"), varied(6, 16).requires_grad_()
    assert_all_close(results(jitted, model, x), results(f8.convert(eager, "rowwise"), eager, x))


def test_delayed_scaling_keeps_its_history():
    model, eager = twins(f8.convert(mlp(), "delayed"))
    jitted = f8_thunder.jit(model)
    for step in range(3):
        x = varied(6, 16, seed=step)
        actual, expected = jitted(x), eager(x)
        assert_close(actual, expected)
        actual.square().sum().backward()
        expected.square().sum().backward()
    assert model[0].amax_history[0].count_nonzero() == 3
    assert_all_close(model.buffers(), eager.buffers())
    assert jitted.report().compiles == 1
    with pytest.raises(ValueError, match=r"f8\.convert"):
        f8_thunder.jit(mlp(), "delayed")


def test_a_scale_tensor_is_read_on_each_call():
    scale = torch.tensor(0.1)
    model = f8.convert(mlp(), f8.Recipe.fixed(input=scale))
    jitted, x = f8_thunder.jit(model), varied(6, 16)
    for value in (0.1, 0.003):
        scale.fill_(value)
        assert_all_close(results(jitted, model, x), results(model, model, x))
    assert jitted.report().compiles == 1


@pytest.mark.parametrize("recipe", [None, "tensorwise"])
def test_float8_weights(recipe):
    model = mlp()
    for layer in model[::2]:
        layer.weight = nn.Parameter(quantized(layer.weight.detach(), "rowwise"), False)
    jitted, x = f8_thunder.jit(model, recipe), varied(6, 16).requires_grad_()
    actual = results(jitted, model, x)
    assert_all_close(actual, results(f8.convert(model) if recipe else model, model, x))


@pytest.mark.parametrize(("block", "activations"), [((1, None), False), ((8, 8), True)])
def test_a_model_from_quantize_(block, activations):
    model = nn.Sequential(nn.Embedding(10, 16), *mlp())
    f8.quantize_(model, block, activations, filter=lambda layer, name: True)
    jitted, tokens = f8_thunder.jit(model), torch.randint(10, (2, 3))
    with torch.no_grad():
        assert_close(jitted(tokens), model(tokens))
        assert_close(f8_thunder.to_fx(model, tokens)(tokens), model(tokens))
    assert jitted.report().claimed == {"1": "float8 weight", "3": "float8 weight"}


def test_functions_that_quantize_and_take_float8_tensors():
    def fn(x, w, scale):
        rounded = f8.quantize(x, E5M2, scale=scale)
        return f8.linear(rounded, w.t(), recipe="rowwise") + f8.quantize(x).dequantize()[:, :8]

    jitted, x = f8_thunder.jit(fn), varied(6, 16).requires_grad_()
    weights = [quantized(varied(16, 8), name) for name in GRANULARITIES] + [varied(16, 8)]
    for index, w in enumerate(weights):
        args = nn.Module(), x, w, 0.01 * (index + 1)
        assert_all_close(results(jitted, *args), results(fn, *args))
    assert jitted.report().compiles == 1


def test_arguments_that_thunder_does_not_guard():
    jitted, x = f8_thunder.jit(lambda x, dtype, block: f8.quantize(x, dtype, block)), varied(4, 8)
    for args in [(E4M3, None), (E5M2, None), (E5M2, (1, None)), (E5M2, (None, 1))]:
        assert_same(jitted(x, *args), f8.quantize(x, *args))


FLOAT_USES = {
    "arithmetic": lambda x, s: x * (1 - s) + s / 3,
    "half": lambda x, s: (x.bfloat16() * s).float(),
    "integers": lambda x, s: x * (torch.arange(8) * s),
    "clamp": lambda x, s: x.clamp(max=s),
    "power": lambda x, s: x.abs() ** s,
    "type": lambda x, s: x * s if type(s) is float else x,
    "eps": lambda x, s: F.layer_norm(x, (8,), eps=s + 0.1),
    "isinstance": lambda x, s: x * s if isinstance(s, float) else x,
}


@pytest.mark.parametrize("use", FLOAT_USES)
def test_a_changing_float_does_not_recompile(use):
    fn, x = FLOAT_USES[use], varied(4, 8).requires_grad_()
    jitted = f8_thunder.jit(fn)
    for s in (0.3, 1.0, 0.0, 2.7):
        expected = results(fn, nn.Module(), x, s)
        assert_all_close(results(jitted, nn.Module(), x, s), expected)
    assert jitted.report().compiles == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s, gain: x * gain if s > 1 else x - gain,
        lambda x, s, gain: x * math.sqrt(s) * gain,
        lambda x, s, gain: x * {1.5: 7}.get(s, 1) * gain,
        lambda x, s, gain: x * len(f"{s}") * gain,
    ],
)
def test_a_float_that_cannot_stay_unknown_recompiles_and_is_reported(fn):
    jitted, x = f8_thunder.jit(fn), varied(4, 8)
    with pytest.warns(UserWarning, match="argument 1 recompiles"):
        jitted(x, 0.5, gain=1.0)
    for s, gain in [(0.5, 2.0), (1.5, 3.0)]:
        assert_close(jitted(x, s, gain=gain), fn(x, s, gain))
    assert list(jitted.report().constant_floats) == ["argument 1"]


def test_a_call_with_other_arguments_gets_its_own_trace():
    def fn(x, gain=None, shift=None):
        return (x if gain is None else x * gain) + (0 if shift is None else shift)

    jitted, x = f8_thunder.jit(fn), varied(4)
    calls = [((), {}), ((None,), {}), ((2.0,), {}), ((3,), {}), ((x,), {}), ((), {"shift": x})]
    for args, kwargs in calls * 2:
        assert_close(jitted(x, *args, **kwargs), fn(x, *args, **kwargs))


def test_autocast_and_eval_end_when_they_end():
    model = nn.Sequential(nn.Linear(16, 8), nn.Dropout(0.5))
    jitted, x = f8_thunder.jit(model, "tensorwise"), varied(6, 16)
    with torch.autocast("cpu"):
        assert jitted(x).dtype == torch.bfloat16
    assert_same(jitted.eval()(x), f8.linear(x, model[0].weight, model[0].bias))


def test_gradients_are_plain():
    x, t = varied(4, 8).requires_grad_(), quantized(varied(4, 8, seed=1), "tensorwise")
    f8_thunder.jit(lambda x, t: (x * t).sum())(x, t).backward()
    assert type(x.grad) is torch.Tensor
    assert_close(x.grad, t)


def test_report_says_why_a_linear_was_left():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.complex, self.idle = nn.Linear(4, 4, dtype=torch.complex64), nn.Linear(4, 4)

        def forward(self, x):
            return self.complex(x)

    jitted = f8_thunder.jit(Odd().requires_grad_(False), "tensorwise")
    with pytest.raises(RuntimeError, match="call the function once"):
        jitted.report()
    jitted(torch.randn(2, 4, dtype=torch.complex64))
    assert "complex64" in jitted.report().unclaimed["complex"]
    assert "no call to linear" in jitted.report().unclaimed["idle"]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda t: t if isinstance(t, f8.Float8Tensor) else -t, "move the isinstance"),
        (lambda t: f8.Float8Tensor(t, 1.0), "build it outside"),
        (lambda t: f8.linear(t, t.t()), "in_features"),
    ],
)
def test_what_cannot_be_traced_is_refused(fn, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        f8_thunder.jit(fn)(f8.quantize(varied(4, 8)))


def test_autograd_functions_keep_their_backward():
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return -grad

    x = torch.ones(3, requires_grad=True)
    thunder.jit(lambda x: Reverse.apply(x))(x).sum().backward()
    assert_same(x.grad, -torch.ones(3))


def test_a_deep_copy_has_its_own_weights_and_the_recipe():
    jitted, x = f8_thunder.jit(nn.Linear(16, 16), recipe="rowwise"), torch.randn(4, 16)
    before = jitted(x)
    other = copy.deepcopy(jitted)
    nn.init.eye_(other.weight)
    assert_close(other(x), f8.linear(x, torch.eye(16), other.bias, "rowwise"))
    assert_same(jitted(x), before)


def test_save_and_load_look_through_the_wrapper(tmp_path):
    model, other = (nn.Sequential(nn.Linear(16, 16)) for _ in range(2))
    f8.save(f8_thunder.jit(f8.quantize_(model, activations=True)), tmp_path)
    f8.load(tmp_path, into=f8_thunder.jit(other))
    x = torch.randn(4, 16)
    assert_same(other(x), model(x))


def test_watch_sees_a_converted_model():
    model, eager = twins(f8.convert(mlp(), "rowwise"))
    jitted, x = f8_thunder.jit(model), varied(6, 16)
    before = results(jitted, model, x)
    with f8.watch(model) as report, f8.watch(eager) as expected:
        assert_all_close(results(jitted, model, x), before)
        results(eager, eager, x)
    assert len(report.rows()) == 6 and report.rows() == expected.rows()
    assert "Not seen" not in str(report)


@pytest.mark.parametrize("traced_before", [False, True])
def test_watch_says_what_a_trace_hid(traced_before):
    model, eager = twins(mlp())
    jitted, x = f8_thunder.jit(model, "rowwise"), varied(6, 16)
    expected = f8.convert(eager, "rowwise")(x)
    if traced_before:
        jitted(x)
    with f8.watch(model) as report:
        assert_same(jitted(x), expected)
    assert "Not seen: 0, 2." in str(report) and "thunder.jit with no recipe" in str(report)
    assert_same(jitted(x), expected)


def test_each_batch_in_flight_keeps_its_delayed_scales():
    model, eager = twins(f8.convert(mlp(), "delayed"))
    for call in (f8_thunder.jit(model), eager):
        for loss in [call(varied(8, 16, seed=i) * 3**i).square().sum() for i in range(3)]:
            loss.backward()
    assert_all_close(*([p.grad for p in each.parameters()] for each in (model, eager)))


def test_a_fused_model_is_traced_as_its_own_forward():
    model = nn.Sequential(nn.RMSNorm(16), f8.nn.GatedMLP(16, 32, recipe="mxfp8"))
    model, eager = twins(f8.fuse(model))
    x = varied(8, 16)
    pairs = zip(results(f8_thunder.jit(model), model, x), results(eager, eager, x), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 5e-3


def test_a_model_that_is_converted_after_a_call_is_traced_again():
    model, x = nn.Sequential(nn.Linear(32, 16)), varied(8, 32)
    jitted = f8_thunder.jit(model)
    before = jitted(x)
    f8.convert(model, "rowwise")
    assert_close(jitted(x), model(x))
    assert not torch.allclose(jitted(x), before)


@pytest.mark.parametrize("front_end", ["ours", "thunder's"])
@pytest.mark.parametrize("passed", [False, True])
def test_a_function_follows_the_layers_of_a_model_that_it_uses(front_end, passed):
    model, x = mlp(), varied(8, 16)
    jit = f8_thunder.jit if front_end == "ours" else thunder.jit
    jitted = jit((lambda x, given: given(x)) if passed else (lambda x: model(x)))
    args = (x, model) if passed else (x,)
    for change in (lambda _: None, f8.convert, f8.revert):
        change(model)
        for _ in range(2):
            assert_close(jitted(*args), model(x))
    assert len(jitted._lc_cs.interpreter_cache) == 2
    f8.quantize_(model, activations=True)
    assert_close(jitted(*args), model(x))


def with_thunderfx(fn, executor=True):
    from thunder.dynamo import thunderfx

    return thunderfx(fn, executors=[f8_thunder.executor("rowwise")] if executor else None)


def test_thunderfx_refuses_a_linear_that_it_leaves_to_inductor(monkeypatch):
    monkeypatch.setattr(torch._inductor, "compile", lambda graph, _: graph.forward)
    model, x = mlp(), varied(6, 16)

    def fn(x):
        return checkpoint(lambda x: torch.sinc(model(x)), x, use_reentrant=False)

    with pytest.raises(RuntimeError, match=r"leaves a linear to Inductor.*f8\.convert"):
        with_thunderfx(fn)(x)
    assert_close(with_thunderfx(fn, executor=False)(x), fn(x))
    actual = with_thunderfx(lambda x: torch.sinc(model(x)))(x)
    assert_close(actual, torch.sinc(f8.convert(model, "rowwise")(x)))


def test_thunderfx_refuses_to_pass_the_recompile_limit():
    x, w = varied(6, 16), varied(8, 16, seed=1)
    compiled = with_thunderfx(lambda x, w, name: F.linear(x, w) * len(name))
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(x, w, "a")
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"recompile limit.*f8\.convert"):
                compiled(x, w, "ab")
    assert_close(compiled(x, w, "ab"), 2 * f8.linear(x, w, recipe="rowwise"))


def test_thunderfx_refuses_an_executor_inside_watch():
    model, x = mlp(), varied(6, 16)
    with f8.watch(model), pytest.raises(RuntimeError, match=r"f8\.watch.*f8\.convert"):
        with_thunderfx(model)(x)
    expected = f8.convert(model, "rowwise")(x)
    with f8.watch(model) as report:
        assert_same(with_thunderfx(model, executor=False)(x), expected)
    assert report.rows()


def test_thunderfx_refuses_a_linear_in_a_function_that_dynamo_skips():
    x, w = varied(6, 16), varied(16, 16, seed=1)

    def looping(x, step):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = step(x, w)
        return x

    with pytest.raises(RuntimeError, match=r"graph break in a loop.*f8\.convert"):
        with_thunderfx(looping)(x, F.linear)
    actual = with_thunderfx(looping)(x, lambda x, w: F.linear(x, w))  # which compiles by itself
    assert_close(actual, f8.linear(f8.linear(x, w, recipe="rowwise"), w, recipe="rowwise"))
