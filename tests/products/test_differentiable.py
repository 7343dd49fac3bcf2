"""`torch.func` and second derivatives. The oracles are `backward`, and plain layers."""

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, jvp, vmap

import float8_scalar as f8
from float8_scalar.recipe import NAMED
from tests.support import relative_error

RECIPES = NAMED | {
    "fixed": f8.Recipe.fixed(0.01, 0.001, 0.001),
    "none": f8.Recipe(None, None, None),
}


def network(recipe=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 48), nn.Tanh(), nn.Linear(48, 16), nn.Tanh())
    return model if recipe is None else f8.convert(model, RECIPES[recipe], **options)


@pytest.mark.parametrize("recipe", RECIPES)
def test_per_sample_gradients_are_those_of_backward(recipe):
    model, samples = network(recipe), torch.randn(3, 5, 32)
    params = {name: p.detach() for name, p in model.named_parameters()}
    each = vmap(grad(lambda p, x: functional_call(model, p, x).square().sum()), (None, 0))
    actual = each(params, samples)
    for i, x in enumerate(samples):
        expected = torch.autograd.grad(model(x).square().sum(), [*model.parameters()])
        for ours, theirs in zip(actual.values(), expected, strict=True):
            assert relative_error(ours[i], theirs) < 2e-3


def penalties(model, x):
    """The first derivatives, then those of their squares."""
    leaves = [x.requires_grad_(), *model.parameters()]
    first = torch.autograd.grad(model(x).square().sum(), leaves, create_graph=True)
    return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)


@pytest.mark.parametrize(
    ("recipe", "weights"), [*((name, None) for name in RECIPES), ("rowwise", "float8")]
)
def test_second_derivatives(recipe, weights, on_each_path):
    model, x = network(recipe, weights=weights), torch.randn(2, 9, 32)
    actual = penalties(model, x)
    for ours, theirs in zip(actual, penalties(network(), x), strict=True):
        assert relative_error(ours, theirs) < (1e-5 if recipe == "none" else 0.2)
    plainly = torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])
    assert all(relative_error(*pair) < 2e-3 for pair in zip(actual, plainly, strict=False))


@pytest.mark.parametrize(("recipe", "error"), [("none", 1e-5), ("rowwise", 0.08)])
def test_jacobians_and_tangents(recipe, error):
    x, tangent = torch.randn(2, 32)
    for transform in (lambda m: jacrev(m)(x), lambda m: jvp(m, (x,), (tangent,))[1]):
        assert relative_error(transform(network(recipe)), transform(network())) < error
