"""`autocast`. The oracle is `f8.linear`, or the same model converted."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from tests.nn.test_trained_weights import llama
from tests.support import relative_error, varied

SPELLINGS = {
    "linear": lambda x, w: F.linear(x, w),
    "keywords": lambda x, w: F.linear(input=x, weight=w, bias=None),
    "@ and T": lambda x, w: x @ w.T,
    "on the left": lambda x, w: torch.matmul(w, x.mT).mT,
    "addmm": lambda x, w: torch.addmm(x.new_zeros(()), x, w.t()),
    "bmm": lambda x, w: torch.bmm(x[None], w.mT.unsqueeze(0))[0],
    "einsum": lambda x, w: torch.einsum("ti,hdi->thd", x, w.view(3, 8, 32)).flatten(1),
    "slices": lambda x, w: torch.cat([F.linear(x, w[:8]), x @ w.chunk(3)[1].t(), x @ w[16:].T], 1),
    "casts": lambda x, w: x @ w.double().t().contiguous().float(),
    "grouped": lambda x, w: F.grouped_mm(x, w[None].mT, offs=torch.tensor([16], dtype=torch.int32)),
}
ROWS = f8.Cast(block=(1, None))
RECIPE = f8.Recipe((ROWS, ROWS), (f8.Cast(block=(1, 8)), f8.Cast(block=(1, 8))), (ROWS, ROWS))


def results(function, *leaves):
    y = function(*leaves)
    return y, *torch.autograd.grad(y, leaves, varied(*y.shape, seed=3).to(y.dtype))


def operands():
    return varied(16, 32).requires_grad_(), nn.Parameter(varied(24, 32, seed=1))


@pytest.mark.parametrize("how", ["eager", "block inside the graph", "block around the graph"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_the_one_product(spelling, how):
    counter, function = CompileCounterWithBackend("aot_eager"), SPELLINGS[spelling]

    def inside(x, w):
        with f8.autocast(RECIPE):
            return function(x, w)

    ways = {
        "eager": f8.autocast(RECIPE)(function),
        "block inside the graph": torch.compile(inside, backend=counter, fullgraph=True),
        "block around the graph": f8.autocast(RECIPE)(
            torch.compile(function, backend=counter, fullgraph=True)
        ),
    }
    expected = results(lambda x, w: f8.linear(x, w, recipe=RECIPE), *operands())
    for _ in range(2):
        torch.testing.assert_close(results(ways[how], *operands()), expected, rtol=1e-4, atol=1e-3)
    assert counter.frame_count == (how != "eager")


def test_it_reports_what_it_took_and_what_it_left():
    (x, _), model = operands(), nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    first, second = (layer.weight for layer in model)
    others = [
        lambda: x @ x.T,
        lambda: first @ second,
        lambda: x @ model[0].bias,
        lambda: x @ (first * 2),
        lambda: torch.einsum("ti,ij,tj->t", x, first, x),
        lambda: model[1](x),
        lambda: torch.inner(x, first),
    ]
    with f8.autocast("rowwise", filter=lambda p: p is not second) as products:
        y, inside = model[0](x), [each() for each in others]
    assert torch.equal(y, f8.linear(x, first, model[0].bias, "rowwise"))
    torch.testing.assert_close(inside, [each() for each in others], rtol=0, atol=0)
    assert products.report(model) == [
        ("linear", "0.weight", None, 1),
        ("matmul", None, "no factor is a parameter", 2),
        ("matmul", "1.weight", "both factors are parameters", 1),
        ("matmul", "0.bias", "the parameter is a vector", 1),
        ("einsum", "0.weight", "it has not two factors; split it into pairs", 1),
        ("linear", "1.weight", "it was not chosen", 1),
        ("inner", "0.weight", "it has no float8 form; write it with einsum", 1),
    ]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_innermost_block_decides_and_layers_keep_their_recipes(backend):
    (x, w), layer = operands(), f8.nn.Linear(32, 8, recipe=f8.Recipe((ROWS, None), None, None))

    def function(x):
        with f8.autocast("rowwise"):
            with f8.autocast("mxfp8"):
                inner = x @ w.T
            with f8.autocast("mxfp8", filter=lambda _: False):
                left = x @ w.T
            return inner, left, x @ w.T, layer(x)

    expected = f8.linear(x, w, None, "mxfp8"), x @ w.T, f8.linear(x, w, None, "rowwise"), layer(x)
    function = torch.compile(function, backend=backend, fullgraph=True) if backend else function
    torch.testing.assert_close(function(x), expected, rtol=0, atol=0)


def test_a_cast_is_followed_in_inference_mode():
    x, w = operands()
    with torch.inference_mode(), f8.autocast("rowwise"):
        assert torch.equal(
            x.double() @ w.double().T, f8.linear(x.double(), w.double(), None, "rowwise")
        )


def test_other_threads_torchs_autocast_and_refusals():
    x, w = operands()
    with f8.autocast("rowwise"), ThreadPoolExecutor() as pool:
        other = pool.submit(F.linear, x, w).result()
        with torch.autocast("cpu", torch.bfloat16):
            half, expected = x @ w.T, f8.linear(x, w, recipe="rowwise")
    assert torch.equal(other, F.linear(x, w)) and torch.equal(half, expected)
    with pytest.raises(ValueError, match="nowhere to store"):
        f8.autocast("delayed")
    with pytest.raises(ZeroDivisionError), f8.autocast():
        _ = 1 / 0
    assert torch.equal(other, F.linear(x, w))


@pytest.mark.parametrize("inner", [None, False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_checkpoints_recompute_under_the_recipe_of_their_forward(outer, inner):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))

    def gradients(wrap):
        def block(x):
            x = model[1](x).tanh()
            with f8.autocast("mxfp8"):
                return wrap(lambda x: model[2](x).tanh(), inner)(x).sin()

        model.zero_grad()
        with f8.autocast("rowwise"):
            y = wrap(block, outer)(model[0](operands()[0]))
        wrap(lambda x: model[3](x).sin(), outer)(y).square().sum().backward()
        return [p.grad for p in model.parameters()]

    def checkpointed(function, how):
        return function if how is None else lambda x: checkpoint(function, x, use_reentrant=how)

    expected = gradients(lambda function, _: function)
    torch.testing.assert_close(gradients(checkpointed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_is_given_the_parameter(reentrant, backend):
    def function(x, w):
        return checkpoint(lambda x, w: (x @ w.T).sin(), x, w, use_reentrant=reentrant)

    function = torch.compile(function, backend=backend, fullgraph=True) if backend else function
    ours, theirs = operands(), operands()
    f8.autocast("rowwise")(function)(*ours).sum().backward()
    f8.linear(*theirs, recipe="rowwise").sin().sum().backward()
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs])


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("kind", ["Llama", "Mixtral", "GPT2"])
def test_a_model_gives_what_it_gives_converted(kind, backend):
    model, ids = llama(kind, use_cache=False), torch.arange(24)[None]
    twin = f8.convert(copy.deepcopy(model), "rowwise")
    routers = [p for name, p in model.named_parameters() if name.endswith("mlp.gate.weight")]
    call = torch.compile(model, backend=backend, fullgraph=True) if backend else model
    with f8.autocast("rowwise", lambda p: all(p is not each for each in routers)):
        ours = call(ids).logits
    losses = [F.cross_entropy(each[0], ids[0]) for each in (ours, twin(ids).logits)]
    sum(losses).backward()
    torch.testing.assert_close(*losses)
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        assert relative_error(p.grad, q.grad) < 1e-3
