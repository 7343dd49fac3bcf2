import copy
import io
import math

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from tests.products import oracle
from tests.support import assert_close, assert_same, varied

pytestmark = pytest.mark.usefixtures("on_each_path")

X, GRAD = varied(7, 16), varied(7, 16, seed=1)


def make(**options):
    torch.manual_seed(0)
    return f8.nn.Linear(16, 16, bias=False, recipe=f8.Recipe.delayed(**options))


def step(layer, size=1.0, function=None):
    layer.zero_grad()
    x = (X * size).requires_grad_()
    y = (layer if function is None else function)(x)
    y.backward(GRAD * size)
    return y.detach(), x.grad, layer.weight.grad


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_scales_come_from_the_history(backend):
    layer, counter = make(history=2, margin=1), CompileCounterWithBackend(backend or "eager")
    function = backend and f8.compile(layer, backend=counter, fullgraph=True)
    sizes = [1.0, 8.0, 0.5, 0.25, 1.0]
    for i, size in enumerate(sizes):
        past = 2 * max(sizes[max(i - 2, 0) : i], default=size)
        scales = {"input": X.abs().max() * past / 448, "grad": GRAD.abs().max() * past / 57344}
        expected = oracle.linear(X * size, layer.weight, GRAD * size, f8.Recipe.fixed(**scales))
        for pair in zip(step(layer, size, function), expected, strict=True):
            assert_close(*pair, rtol=1e-4, atol=1e-4)
    assert counter.frame_count <= 1


def test_accumulated_batches_each_count_once():
    layer = make(history=4)
    outputs = [layer(X * size) for size in (1, 2, 4)]
    for y in outputs:
        y.backward(GRAD)
    assert_same(layer.amax_history[0], X.abs().max() * torch.tensor([4.0, 2, 1, 0]))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_layer_used_twice_under_checkpointing(backend):
    plain, recomputed = make(), make()

    def function(x):
        for _ in range(2):
            x = checkpoint(recomputed, x * 30, use_reentrant=False)
        return x

    function = f8.compile(function, backend=backend, fullgraph=True) if backend else function
    for size in (1.0, 3.0, 0.1):
        expected = step(plain, size, lambda x: plain(plain(x * 30) * 30))
        for pair in zip(step(recomputed, size, function), expected, strict=True):
            assert_same(*pair)
    assert_same(recomputed.amax_history, plain.amax_history)
    assert plain.amax_history[0].count_nonzero() == 3
    assert_close(
        plain.amax_history[2, 2], (GRAD @ plain.weight.detach() * 30).abs().max(), rtol=0.1, atol=0
    )


def test_reentrant_checkpointing():
    plain, recomputed = make(), make()
    for size in (1.0, 3.0):
        actual = step(recomputed, size, lambda x: checkpoint(recomputed, x, use_reentrant=True))
        for pair in zip(actual, step(plain, size), strict=True):
            assert_same(*pair)
    assert_same(recomputed.amax_history, plain.amax_history)


def test_an_overflow_is_seen_and_then_forgotten():
    model = nn.Sequential(make(), make())
    model(X).backward(GRAD)
    before, grad = copy.deepcopy(model.state_dict()), GRAD * 1e30
    grad[0, 0] = math.inf
    model(X).backward(grad)
    assert not model[0].weight.grad.isfinite().all()
    for name, value in model.state_dict().items():
        assert_same(value, before[name])


def test_evaluation_leaves_the_history_alone():
    layer = make()
    step(layer)
    before = layer.amax_history.clone()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            layer(X * 100)
    step(layer.eval(), 100)
    assert_same(layer.amax_history, before)


def test_resuming_copying_and_pickling():
    layer, resumed, file = make(), make(), io.BytesIO()
    step(layer, 4)
    resumed.load_state_dict(layer.state_dict())
    torch.save(layer, file)
    twins = (
        resumed,
        copy.deepcopy(layer),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    )
    expected = step(layer, 7)
    for twin in twins:
        for pair in zip(step(twin, 7), expected, strict=True):
            assert_same(*pair)
        assert_same(twin.amax_history, layer.amax_history)


def test_a_plain_checkpoint_loads_and_clears_the_history():
    layer, state = make(), nn.Linear(16, 16, bias=False).state_dict()
    step(layer)
    layer.load_state_dict(state)
    assert not layer.amax_history.any() and list(state) == ["weight"]


@pytest.mark.parametrize("assign", [False, True])
def test_meta_initialisation_and_dtype_changes(assign):
    with torch.device("meta"):
        layer = make()
    if not assign:
        assert not layer.to_empty(device="cpu").amax_history.any()
    layer.load_state_dict({"weight": varied(16, 16)}, assign=assign)
    step(layer, 1e6)
    assert_same(layer.half().amax_history[0, 0], (X * 1e6).abs().max())


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("overflow", [False, True])
def test_reentrant_checkpoints_are_one_pass(compiled, overflow):
    def run(wrap):
        layer = make()
        call = torch.compile(layer, backend="aot_eager") if compiled else layer

        def uses(x):
            if overflow:  # only the segment that backward reaches last meets it
                x = x + 0 * wrap(call, x * math.inf).nan_to_num(0, 0, 0)
            return call(10 * wrap(lambda h: wrap(call, 10 * h), wrap(call, x)))

        step(layer)
        return *step(layer, 3.0, uses)[: 1 if overflow else 3], layer.amax_history

    actual = run(lambda f, x: checkpoint(f, x, use_reentrant=True))
    torch.testing.assert_close(actual, run(lambda f, x: f(x)))
    assert actual[-1][0].count_nonzero() == (1 if overflow else 2)


def nested(layer, x):
    return checkpoint(lambda h: checkpoint(layer, h + 0, use_reentrant=True), x, use_reentrant=True)


def compiled_inside(layer):
    def function(x):
        return checkpoint(layer, x, use_reentrant=False)

    return f8.compile(function, backend="aot_eager", fullgraph=True)


RECOMPUTATIONS = {
    "plain": lambda layer: lambda x: checkpoint(layer, x, use_reentrant=False),
    "reentrant": lambda layer: lambda x: checkpoint(layer, x, use_reentrant=True),
    "nested": lambda layer: lambda x: nested(layer, x),
    "in a graph": compiled_inside,
    "around a graph": lambda layer: RECOMPUTATIONS["plain"](f8.compile(layer, backend="aot_eager")),
    "reentrant around a graph": lambda layer: RECOMPUTATIONS["reentrant"](
        f8.compile(layer, backend="aot_eager")
    ),
}


def pipelined(model, call, schedule="0 0 1 2 1 3 2 4 5 5 3 4"):
    """A number is a batch's forward the first time, and its backward the second."""
    flying, found = {}, []
    for batch in map(int, schedule.split()):
        if batch not in flying:
            x = (X * 3.0**batch).requires_grad_()
            flying[batch] = x, call(x)
        else:
            x, y = flying.pop(batch)
            model.zero_grad()
            y.backward(GRAD * 3.0**batch)
            found += [x.grad, *(p.grad for p in model.parameters())]
    return found


@pytest.mark.parametrize("how", RECOMPUTATIONS)
@pytest.mark.parametrize("fused", [False, True])
def test_each_batch_in_flight_is_recomputed_with_the_scales_that_it_had(how, fused):
    plain = f8.nn.GatedMLP(16, 32, recipe="delayed") if fused else nn.Sequential(make(), make())
    recomputed = copy.deepcopy(plain)
    actual = pipelined(recomputed, RECOMPUTATIONS[how](recomputed))
    torch.testing.assert_close(actual, pipelined(plain, plain))


def test_a_forward_too_old_to_recompute_is_refused():
    layer = make()
    y = checkpoint(layer, X, use_reentrant=False)
    for _ in range(65):
        step(layer)
    with pytest.raises(RuntimeError, match="fewer batches in flight"):
        y.backward(GRAD)


def test_backward_has_the_fixed_scale_of_its_forward():
    scale = torch.tensor(1e-3)
    layer = f8.convert(make(), f8.Recipe.fixed(grad=scale))
    expected, y = step(layer)[2], layer(X)
    scale.mul_(1e-3)
    assert_same(torch.autograd.grad(y, layer.weight, GRAD)[0], expected)
