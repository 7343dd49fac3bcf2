"""Autograd sees every write, and gradients are plain tensors."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from tests.support import assert_close, assert_same, varied


def test_a_foreach_write_reaches_the_gradient_of_an_earlier_view():
    x = torch.ones(4, requires_grad=True)
    t = f8.quantize(x)
    view = t[1:]
    torch._foreach_mul_([t], 2.0)
    view.sum().backward()
    assert x.grad.tolist() == [0, 2, 2, 2]


@pytest.mark.parametrize("make", [f8.quantize, torch.clone])
def test_a_foreach_write_to_a_saved_tensor_is_noticed(make):
    saved = make(varied(4))
    loss = (torch.ones(4, requires_grad=True) * saved).sum()
    torch._foreach_add_([saved], [f8.quantize(varied(4))])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_foreach_entry_reads_the_write_before_it():
    t, u = f8.quantize(torch.ones(4)), f8.quantize(torch.ones(4))
    torch._foreach_add_([t, u], [torch.ones(4), t[:]])
    assert_close(u, torch.full((4,), 3.0))


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, t):
        ctx.t = t
        return x * t.dequantize()

    @staticmethod
    def backward(ctx, grad):
        return ctx.t * grad[0, 0], None


@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
@pytest.mark.parametrize("times", [torch.mul, Times.apply])
def test_gradients_stay_plain(hooks, times):
    x = torch.ones(8, 8, requires_grad=True)
    factors = [f8.quantize(varied(8, 8, seed=seed)) for seed in range(2)]
    with hooks():
        for t in factors:
            times(x, t).sum().backward()
    assert type(x.grad) is torch.Tensor
    assert_close(x.grad, factors[0] + factors[1])


def test_recomputation_under_hooks_rounds_as_the_forward_pass_did():
    def forward(x):
        with torch.autograd.graph.save_on_cpu():
            t = (f8.quantize(x) * 3).add_(1)
        return t.sin().sum()

    x = varied(8, 8).requires_grad_()
    with torch.autograd.graph.save_on_cpu():
        actual = torch.autograd.grad(checkpoint(forward, x, use_reentrant=False), x)
    assert_same(actual[0], torch.autograd.grad(forward(x), x)[0])


def test_a_hook_that_runs_after_accumulation_can_write_through_detach():
    t, x = f8.quantize(torch.ones(4)), torch.ones(4, requires_grad=True)
    x.register_post_accumulate_grad_hook(lambda _: t.detach().fill_(5) is None or None)
    x.sum().backward()
    assert_close(t, torch.full((4,), 5.0))
