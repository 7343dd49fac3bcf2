"""The rewrite of Dynamo's graph, and graphs that start inside a fused module."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from float8_scalar.recipe import NAMED
from tests.nn.fuse.support import MLP, Siblings, assert_alike, compiled, hf, results, twins
from tests.support import assert_close, assert_same, varied

X = varied(9, 48)


@pytest.mark.parametrize("change", [f8.convert, partial(f8.quantize_, activations=True)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_llama_block_has_four_products(change, mode):
    block, angles = f8.fuse(change(hf())).model.layers[0], (torch.ones(1, 21, 16),) * 2
    call, products = compiled(block)
    with mode():
        y, expected = (f(varied(1, 21, 64), position_embeddings=angles) for f in (call, block))
    assert_close(y, expected)
    assert products == [("", 3), ("", 1), ("", 2), ("silu", 1)]


def test_gate_and_up_in_one_layer():
    fused, unfused = (model.model.layers[0].mlp for model in twins(hf("Phi3")))
    call, products = compiled(fused)
    assert_alike(fused, unfused, varied(9, 64), call)
    assert products == [("", 1), ("silu", 1)]


def in_mode(mode, function, *arguments):
    with mode():
        return function(*arguments)


@pytest.mark.parametrize(
    ("middle", "activation"),
    [
        (lambda _, gate, up: up * F.gelu(gate, approximate="tanh"), "gelu_tanh"),
        (lambda _, gate, up: torch.mul(F.gelu(gate), up), "gelu"),
        (lambda _, gate, up: F.relu(gate) * up, ""),
        (lambda _, gate, up: F.silu(gate, True) * up, ""),
        (lambda _, gate, up: F.silu(gate) * gate, ""),
        (lambda _, gate, up: F.silu(gate) * 2.0, ""),
        (lambda _, gate, up: in_mode(torch.no_grad, F.silu, gate) * up, ""),
        (lambda _, gate, up: [a := F.silu(gate), a.mul_(2), a * up][2], ""),
        (lambda _, gate, up: [h := F.silu(gate) * up, h[0].zero_()][0], ""),
        (lambda _, gate, up: [up.data.mul_(2), F.silu(gate) * up][1], ""),
    ],
)
def test_an_activation_is_fused_only_where_nothing_else_sees_it(middle, activation):
    fused, unfused = twins(MLP(middle))
    call, products = compiled(fused)
    actual, expected = results(fused, X, call), results(unfused, X, compiled(unfused)[0])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert products[-1] == (activation, 1)


def test_a_hook_that_comes_after_the_product_is_called():
    fused, unfused = twins(MLP())
    for model in (fused, unfused):
        model.w2.register_forward_hook(lambda _, x, y: [x[0].register_hook(lambda g: 2 * g), y][1])
    assert_alike(fused, unfused, X, compiled(fused, fullgraph=False)[0])


@pytest.mark.parametrize(
    ("between", "weights"),
    [
        (lambda x: x, [3]),
        (lambda x: [F.linear(F.dropout(x, 0.0), torch.ones(1, 16)), x][1], [3]),
        (lambda x: [F.linear(x, torch.ones(1, 16)), x][1], [3]),
        (lambda x: x * 2, [1, 2]),
        (lambda x: [x.mul_(2), x][1], [1, 2]),
        (lambda x: [x.data.mul_(2), x][1], [1, 2]),
        (lambda x: [x[0].mul_(2), x][1], [1, 2]),
    ],
)
def test_siblings_are_joined_only_if_nothing_can_write_between(between, weights):
    fused, unfused = twins(Siblings(between))
    call, products = compiled(lambda x: fused(x + 0))
    torch.testing.assert_close(results(fused, X[:, :16], call), results(unfused, X[:, :16]))
    assert [count for _, count in products] == weights


@pytest.mark.parametrize("mode", [torch.no_grad, partial(torch.autocast, "cpu")])
def test_siblings_in_different_modes_stay_apart(mode):
    def run(model, x):
        return model.q(x), in_mode(mode, model.k, x), model.v(x)

    (fused, unfused), x = twins(Siblings()), varied(7, 16)
    for actual, expected in zip(compiled(run)[0](fused, x), run(unfused, x), strict=True):
        assert_same(actual, expected)
        assert actual.requires_grad == expected.requires_grad


@torch.no_grad()
def test_a_sibling_is_not_moved_before_a_write_to_its_weight():
    def run(model, x):
        first = model.q(x)
        model.k.weight.mul_(2)
        return first, model.k(x)

    (fused, unfused), x = twins(Siblings()), varied(7, 16)
    torch.testing.assert_close(compiled(run)[0](fused, x), run(unfused, x))


def test_a_checkpoints_own_graph_is_rewritten():
    fused, unfused = twins(MLP())
    call, products = compiled(lambda x: checkpoint(fused, x, use_reentrant=False))
    assert_alike(fused, unfused, X, call)
    assert products == [("", 2), ("silu", 1)]


@pytest.mark.parametrize("part", ["forward", "middle", "w1", "w2"])
def test_a_part_of_an_eager_module_compiles_once(part):
    fused, unfused = twins(MLP())
    setattr(fused, part, compiled(getattr(fused, part), fullgraph=part != "w2")[0])
    for step in range(3):
        with torch.compiler.set_stance("fail_on_recompile") if step else contextlib.nullcontext():
            assert_alike(fused, unfused, X)


def test_a_whole_graph_that_starts_at_the_activation_is_refused_with_a_remedy():
    fused = twins(MLP())[0]
    fused.w2 = compiled(fused.w2)[0]
    with pytest.raises(Exception, match="compile all of it"):
        fused(X)


@pytest.mark.parametrize("recipe", NAMED)
def test_an_unmarked_mlp_is_fused_where_inductor_would_store_its_activation(recipe):
    model, twin = (f8.convert(copy.deepcopy(each), recipe) for each in [MLP()] * 2)
    call, products = compiled(model)
    for _ in range(2):
        assert_alike(model, twin, X, call)
    is_fused = recipe in ("delayed", "speculative", "blockwise", "mxfp8")
    assert products == ([("", 2), ("silu", 1)] if is_fused else [("", 1)] * 3)


def test_a_chunk_by_keyword():
    def middle(_, gate, up):
        return torch.chunk(input=up, chunks=1, dim=-1)[0] * F.silu(gate)

    fused, unfused = twins(MLP(middle))
    assert_alike(fused, unfused, X, compiled(fused)[0])


def test_the_eager_back_end_still_gives_second_derivatives():
    def penalty(function):
        x = X.clone().requires_grad_()
        (grad,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)[0]

    model = f8.convert(MLP(), "blockwise")
    assert_close(penalty(torch.compile(model, backend="eager")), penalty(model))
