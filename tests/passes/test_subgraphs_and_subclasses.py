"""Subgraphs, subclasses and calls that have no rule."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from float8_scalar import passes
from tests.passes.programs import make_input
from tests.passes.support import Graphs, check, syncs, with_gradient


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, s):
        ctx.s = s * 2
        return x * torch.full((), s, dtype=x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return (grad * ctx.s).clamp(max=ctx.s), None


def nested(x, s):
    def inner(t):
        return checkpoint(lambda u: F.leaky_relu(u * s, s), t, use_reentrant=False) + s

    return checkpoint(inner, x, use_reentrant=False) * s


def cond_and_after(x, s):
    half = s / 2
    return torch.cond((x * s).sum() > 4, lambda t: t * half, lambda t: t.clamp(max=s), (x,)) + s


@pytest.mark.parametrize(
    "function",
    [
        nested,
        cond_and_after,
        lambda x, s: Scale.apply(x, s) * s,
        lambda x, s: checkpoint(Scale.apply, x, s + 1, use_reentrant=False),
        lambda x, s: torch.vmap(lambda row: (row * s).clamp(min=-s))(x),
        lambda x, s: torch.func.grad(lambda t: (t * s).sin().sum())(x.detach()),
    ],
)
def test_subgraphs_and_transforms(function):
    graphs = check(function)
    assert len(graphs) == 1
    assert not syncs(graphs.targets())


def test_batch_norm_with_a_changing_momentum():
    ours, eager = torch.nn.BatchNorm1d(8), torch.nn.BatchNorm1d(8)
    compiled = passes.compile(ours, backend=(graphs := Graphs()), fullgraph=True)
    for momentum in (0.5, 0.3, 0.2, 0.1):
        ours.momentum = eager.momentum = momentum
        x = torch.randn(4, 8, requires_grad=True)
        torch.testing.assert_close(with_gradient(compiled, x), with_gradient(eager, x))
        torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert len(graphs) == 2


def test_a_call_with_no_rule_inside_a_subgraph():
    def function(x, s):
        return checkpoint(lambda t: t.norm(1 + s) * s, x, use_reentrant=False) * s

    assert len(check(function, values=(0.2, 0.4, 0.2))) == 2


def test_only_the_float_with_no_rule_recompiles():
    graphs = Graphs()

    def function(x, p, eps):
        return F.normalize(x, p=p, eps=eps) * eps

    compiled = passes.compile(function, backend=graphs, fullgraph=True)
    for p, eps in ((1.5, 0.1), (1.5, 9.0), (2.5, 0.3), (2.5, 0.4)):
        torch.testing.assert_close(compiled(make_input(), p, eps), function(make_input(), p, eps))
    assert len(graphs) == 2


@torch.library.custom_op("float8_scalar_tests::shift", mutates_args=())
def shift(x: torch.Tensor, by: torch.Tensor, times: float) -> torch.Tensor:
    return x + by * times


shift.register_fake(lambda x, by, times: torch.empty_like(x))


def test_custom_ops():
    x = make_input()
    assert len(check(lambda x, s: shift(x, torch.tensor(s), 2.0), x)) == 1
    assert len(check(lambda x, s: shift(x * s, x, s), x, values=(0.1, 0.2, 0.1))) == 2


def test_a_subclass_is_scaled_without_an_upcast():
    def function(t, s):
        return (s * t / s).mul_(s)

    graphs, x = Graphs(), make_input(torch.bfloat16)
    compiled = passes.compile(function, backend=graphs, fullgraph=True)
    for s in (0.3, 0.7):
        result = compiled(TwoTensor(x, x + 1), s)
        torch.testing.assert_close((result.a, result.b), (function(x, s), function(x + 1, s)))
    assert len(graphs) == 1
    values = [node.meta.get("val") for node in graphs.aten[0].graph.nodes]
    assert {v.dtype for v in values if torch.is_tensor(v) and v.ndim} == {torch.bfloat16}


@pytest.fixture
def process_group():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


class Buckets(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(600, 600) for _ in range(3))

    def forward(self, x, s):
        for layer in self.layers:
            x = F.leaky_relu(layer(x * s), s / 2)
        return x


def test_floats_cross_the_cuts_that_ddp_makes(process_group):
    model = Buckets()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    compiled = passes.compile(wrapped, backend=(graphs := Graphs()))
    for s in (0.2, 0.4, 0.7):
        x = torch.randn(2, 600, requires_grad=True)
        (result := compiled(x, s)).sum().backward()
        expected = model(x, s)
        gradient = torch.autograd.grad(expected.sum(), x)[0]
        torch.testing.assert_close((result, x.grad), (expected, gradient))
    assert len(graphs) == 3  # one for each bucket


def test_dtensors_take_changing_floats(process_group):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def function(x, s):
        y = torch.lerp((x * s).clamp(max=s), x / s, s) + torch.full_like(x, s)
        torch._foreach_add_([y], [x], alpha=-s)
        return y

    x = distribute_tensor(make_input(), init_device_mesh("cpu", (1,)), [Shard(0)])
    compiled = passes.compile(function, backend=(graphs := Graphs()), fullgraph=True)
    for s in (0.2, 0.4, 0.7):
        torch.testing.assert_close(compiled(x, s).full_tensor(), function(make_input(), s))
    assert len(graphs) == 1


def test_autocast_and_inference_mode():
    def function(x, s):
        with torch.autocast("cpu", torch.bfloat16):
            y = torch.addmm(x[:, :4], x, x.T, alpha=s) * s
            return y, F.layer_norm(y, (4,), eps=s), F.huber_loss(y, x[:, :4], delta=s)

    with torch.inference_mode():
        assert len(check(function, make_input(), rtol=0.02, atol=0.02)) == 1


def test_attention_keeps_its_fused_kernel():
    def function(x, s):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=s)

    graphs = check(function, make_input()[None, None])
    assert any("flash_attention" in target for target in graphs.targets())
