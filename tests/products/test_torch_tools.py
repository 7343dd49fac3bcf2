"""What torch's own tools see of a product. The oracle is the plain layer, or eager autograd."""

import copy
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import float8_scalar as f8
from float8_scalar.recipe import NAMED
from tests.support import assert_same, varied

aten = torch.ops.aten
CHANGES = {name: partial(f8.convert, recipe=name) for name in NAMED}
CHANGES |= {"served": f8.quantize_, "served with inputs": partial(f8.quantize_, activations=True)}


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 40), nn.GELU(), nn.Linear(40, 32, bias=False))


def flops(function):
    with FlopCounterMode(display=False) as counter:
        y = function()
        if y.requires_grad:
            y.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_layer_counts_the_flops_of_a_plain_one(change, mode, on_each_path):
    model, x = CHANGES[change](mlp()), varied(2, 7, 32).requires_grad_()
    plain = mlp().requires_grad_(model[0].weight.requires_grad)
    with mode():
        assert flops(lambda: model(x)) == flops(lambda: plain(x)) > 0


def test_experts_count_the_flops_of_their_own_tokens(on_each_path):
    x, weights = varied(21, 32).requires_grad_(), varied(3, 8, 32).requires_grad_()
    assert flops(lambda: f8.nn.grouped_mm(x, weights, torch.tensor([5, 5, 21]))) == 6 * 21 * 32 * 8


def test_float8_gradients_add_up_while_flops_are_counted():
    w = torch.ones(4, requires_grad=True)
    with FlopCounterMode(display=False):
        w.view(2, 2).backward(f8.quantize(torch.tensor([[6.0, 6.0], [6.0, 448.0]])))
        for _ in range(200):
            w.view(2, 2).backward(f8.quantize(torch.full((2, 2), 0.01)))
    assert w.grad[0].item() == pytest.approx(8, abs=0.01)


class Products(TorchDispatchMode):
    """It also reads each operand, as a mode that looks for NaNs would."""

    def __init__(self):
        super().__init__()
        self.errors = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if re.search("mm$|matmul", op.name()):
            expected = op(*(x.clone() for x in args))
            self.errors.append(((result - expected).norm() / expected.norm()).item())
        return result


def saving_products(model, x):
    context = partial(create_selective_checkpoint_contexts, [aten.mm.default, aten.addmm.default])
    return checkpoint(model, x, use_reentrant=False, context_fn=context)


@pytest.mark.parametrize("change", CHANGES)
def test_selective_checkpointing_that_saves_products_recomputes_none(change, on_each_path):
    model, x, found = CHANGES[change](mlp()), varied(16, 32).requires_grad_(), []
    for y in (saving_products(model, x), model(x)):
        with Products() as seen:
            found.append((torch.autograd.grad(y.sum(), x)[0], len(seen.errors)))
        assert seen.errors and max(seen.errors) < 1e-5
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_compiled_selective_checkpoint_recomputes_no_product():
    model, graphs = f8.convert(mlp(), "blockwise"), []
    backend = aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or graph,
        partition_fn=torch._functorch.partitioners.min_cut_rematerialization_partition,
    )
    x = varied(40, 32).requires_grad_()
    torch.compile(saving_products, backend=backend, fullgraph=True)(model, x).sum().backward()
    assert [graph.code.count("float8_kernels.matmul.default(") for graph in graphs] == [2, 4]


@pytest.mark.parametrize(
    ("recipe", "backend"), [*((r, "aot_eager") for r in NAMED), ("delayed", None)]
)
def test_compiled_autograd(recipe, backend):
    model = f8.nn.GatedMLP(16, 32, recipe=recipe)
    twin, x = copy.deepcopy(model), varied(8, 16)
    forward = model if backend is None else torch.compile(model, backend=backend)
    for size in (1, 4):  # the second input clips, if the first was remembered
        loss = forward(size * x).square().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        twin(size * x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_delayed_scaling_trains_in_a_compiled_step():
    def step(layer, x):
        layer(x).square().sum().backward()

    layer, x = f8.nn.Linear(16, 16, recipe="delayed"), varied(16, 16)
    twin = copy.deepcopy(layer)
    with torch._dynamo.config.patch(compiled_autograd=True):
        fast = torch.compile(step, backend="aot_eager")
        fast(layer, x), fast(layer, 4 * x)
    step(twin, x), step(twin, 4 * x)
    assert_same(layer.weight.grad, twin.weight.grad)


@pytest.mark.parametrize(
    "transform", [torch.vmap, lambda f: torch.func.grad(lambda x: f(x).square().sum())]
)
def test_torch_func_in_compiled_code_runs_eagerly(transform):
    function, x = transform(f8.nn.Linear(16, 8, recipe="rowwise")), varied(3, 5, 16)
    assert torch.equal(torch.compile(lambda x: function(x), backend="aot_eager")(x), function(x))
    torch.compiler.reset()
    with pytest.raises(Exception, match="compile without fullgraph"):
        torch.compile(lambda x: function(x), backend="aot_eager", fullgraph=True)(x)


def test_a_nested_compile_region_is_used_twice():
    layer, x = f8.nn.Linear(16, 16), varied(5, 16)
    region = torch.compiler.nested_compile_region(lambda layer, x: layer(x))
    twice = torch.compile(lambda x: region(layer, region(layer, x)), backend="aot_eager")
    found = [
        torch.autograd.grad(f(x).sum(), layer.weight) for f in (twice, lambda x: layer(layer(x)))
    ]
    torch.testing.assert_close(*found)
