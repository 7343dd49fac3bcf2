"""The oracle is torch's own call, under a recipe that rounds nothing."""

import random

import pytest
import torch
import torch.nn.functional as F

import float8_scalar as f8
from float8_scalar.products import torch_calls
from tests.support import assert_close, varied

EXACT = f8.Recipe(None, None, None)
OFFSETS = torch.tensor([3, 3, 8], dtype=torch.int32)


def multiplied(function, args, kwargs, weight):
    return torch_calls.multiply(torch_calls.parse(function, args, kwargs), weight, EXACT)


def check(function, *args, weights=(0, 1), **kwargs):
    """A tuple among `args` is the shape of a tensor."""
    args = [
        varied(*each, dtype=torch.float64, seed=i).requires_grad_() if type(each) is tuple else each
        for i, each in enumerate(args)
    ]
    leaves = [each for each in args if isinstance(each, torch.Tensor)]
    expected = function(*args, **kwargs)
    for weight in weights:
        actual = multiplied(function, args, kwargs, weight)
        assert_close(actual, expected)
        grads = (
            torch.autograd.grad(y, leaves, expected.detach(), True, materialize_grads=True)
            for y in (actual, expected)
        )
        torch.testing.assert_close(*grads)


SHAPES = [(4,), (3, 4), (2, 3, 4), (1, 3, 4), (5, 1, 3, 4), (5, 2, 1, 4)]


@pytest.mark.parametrize("a", SHAPES, ids=str)
def test_matmul_broadcasts(a):
    for b in [(4,), (4, 6), (2, 4, 6), (1, 4, 1), (5, 1, 4, 6)]:
        check(torch.matmul, a, b)


def test_products_that_add():
    check(F.linear, (2, 3, 4), (6, 4), (6,))
    check(F.linear, (3, 4), (4,))
    check(torch.addmm, (3, 1), (3, 4), (4, 6), alpha=2, beta=0.5)
    check(torch.addmm, (6,), (3, 4), (4, 6), beta=0)
    check(torch.baddbmm, (6,), (2, 3, 4), (2, 4, 6))


@pytest.mark.parametrize("seed", range(20))
def test_random_einsums(seed):
    rng = random.Random(seed)
    sizes = {letter: rng.randint(1, 3) for letter in "abcdefgh"}
    batch, left, right = (pair[: rng.randint(0, 2)] for pair in ("ab", "cd", "ef"))
    summed = "gh"[: rng.randint(1, 2)]
    groups = batch + left + summed, batch + right + summed, batch + left + right
    x, y, out = ("".join(rng.sample(each, len(each))) for each in groups)
    shapes = (tuple(sizes[letter] for letter in term) for term in (x, y))
    check(torch.einsum, f"{x},{y}->{out}" if batch or seed % 2 else f"{x}, {y}", *shapes)


def test_an_einsum_with_ellipses():
    check(torch.einsum, "...ti,...oi->t...o", (5, 2, 3, 4), (2, 6, 4))


@pytest.mark.parametrize("equation", ["ij,ij->ij", "ii,ij->j", "ij,jk->k", "ij,kl->ik"])
def test_an_einsum_that_is_no_matrix_product_is_left(equation):
    assert multiplied(torch.einsum, (equation, varied(3, 3), varied(3, 3)), {}, 1) is None


def test_grouped_mm_and_out():
    x, stack = varied(8, 4), varied(3, 4, 8, seed=1)
    actual = multiplied(F.grouped_mm, (x, stack), {"offs": OFFSETS}, 1)
    assert_close(actual, F.grouped_mm(x, stack, offs=OFFSETS))
    out = torch.empty(0)
    assert multiplied(torch.mm, (x, stack[0]), {"out": out}, 1) is out
    assert_close(out, x @ stack[0])
