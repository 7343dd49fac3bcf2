"""Calls with no rule: a decomposition, an opaque call, or a constant."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from float8_scalar import passes
from tests.passes.programs import make_input
from tests.passes.support import VALUES, Graphs, check, syncs, with_gradient

CALLS = []


@torch.library.custom_op("routes_test::power", mutates_args=())
def power(x: torch.Tensor, labels: torch.Tensor, p: float) -> tuple[torch.Tensor, torch.Tensor]:
    CALLS.append(p)
    return x.abs() ** p, x.sign()


def keep(ctx, inputs, output):
    ctx.p = inputs[2]
    ctx.save_for_backward(inputs[0], output[1])
    ctx.mark_non_differentiable(output[1])


def power_gradient(ctx, grad, _):
    x, sign = ctx.saved_tensors
    return grad * ctx.p * x.abs() ** (ctx.p - 1) * sign, None, None


power.register_fake(lambda x, labels, p: (torch.empty_like(x), torch.empty_like(x)))
power.register_autograd(power_gradient, setup_context=keep)


@torch.library.custom_op("routes_test::decay_", mutates_args=("x",))
def decay_(x: torch.Tensor, rate: float) -> None:
    x.mul_(rate)


@torch.library.custom_op("routes_test::head", mutates_args=())
def head(x: torch.Tensor, share: float) -> torch.Tensor:
    return x[: 1 if share > 5000 else 2].clone()


head.register_fake(lambda x, share: torch.empty_like(x[: 1 if share > 5000 else 2]))


def is_opaque(graphs):
    return any("python_floats.call" in target for target in graphs.targets())


def decayed(x, s):
    y = x.detach() + 1
    decay_(y[1:], s)
    return y


OPAQUE = {
    "norm": lambda x, s: x.norm(1 + s, dim=1) * s,
    "two_results": lambda x, s: torch.stack(torch.std_mean(x, 0, correction=s)),
    "transposed": lambda x, s: torch.renorm(x.T, 2, 0, s).T.flatten(),
    "in_place": lambda x, s: x.clone().renorm_(2, 0, s),
    "no_tensor": lambda x, s: x * torch.kaiser_window(8, True, s),
    "custom": lambda x, s: power(x, x, 1 + s)[0],
    "custom_by_name": lambda x, s: torch.ops.routes_test.power(x, x.detach(), s)[0],
    "custom_in_place": decayed,
    "checkpointed": lambda x, s: checkpoint(torch.renorm, x, 2, 0, s, use_reentrant=False),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_a_changing_float_is_read_at_run_time(name):
    graphs = check(OPAQUE[name])
    assert len(graphs) <= 2 and is_opaque(graphs)
    assert not syncs(graphs.targets())


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_float_that_never_changes_stays_a_constant(dynamic):
    graphs = check(OPAQUE["norm"], values=(0.5, 0.5), compile_options={"dynamic": dynamic})
    assert len(graphs) == 1 and not is_opaque(graphs)


def test_an_item_takes_the_opaque_route_at_once():
    assert len(check(lambda x, s: power(x, x, (x * s).mean().item())[0])) == 1


def test_sizes_stay_dynamic():
    def function(x, s):
        return x.norm(1 + s, dim=1) + torch.native_layer_norm(x.T, [x.shape[0]], None, None, s)[0]

    compiled = passes.compile(function, backend=(graphs := Graphs()), fullgraph=True)
    for rows, s in enumerate(VALUES, 3):
        x = torch.randn(rows, 8, requires_grad=True)
        torch.testing.assert_close(with_gradient(compiled, x, s), with_gradient(function, x, s))
    assert len(graphs) == 2


def test_a_custom_op_runs_once_and_leaves_unused_inputs_without_a_gradient():
    compiled = passes.compile(lambda x, y, s: power(x, y, s)[0].sum(), backend="aot_eager")
    for s in VALUES:
        x, y = (make_input().requires_grad_() for _ in range(2))
        CALLS.clear()
        compiled(x, y, s).backward()
        assert [s] == CALLS and y.grad is None


def test_a_custom_op_whose_shape_follows_its_float():
    check(lambda x, s: head(x, s).sum(0) * len(head(x, s)), make_input(), (0.1, 0.2, 6000.0, 0.3))


def test_running_statistics_are_updated_once():
    ours, eager = (torch.nn.InstanceNorm1d(4, track_running_stats=True) for _ in range(2))
    compiled = passes.compile(ours, backend=(graphs := Graphs()), fullgraph=True)
    for ours.momentum in VALUES:
        eager.momentum, x = ours.momentum, torch.randn(3, 4, 8, requires_grad=True)
        torch.testing.assert_close(with_gradient(compiled, x), with_gradient(eager, x))
        torch.testing.assert_close(ours.state_dict(), eager.state_dict())
    assert len(graphs) == 2


def test_autocast_applies_inside():
    def function(x, s):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.cdist(x @ x.T, x[:, :4], p=1 + s)

    assert is_opaque(check(function))


def test_a_bad_value_raises_eagers_error():
    compiled = passes.compile(lambda x, q: x.quantile(q), backend="aot_eager")
    for q in VALUES:
        compiled(make_input(), q)
    with pytest.raises(RuntimeError, match=r"range \[0, 1\]"):
        compiled(make_input(), 1.5)


def test_a_subgraph_reads_its_float_on_the_host():
    def function(x, s):
        return checkpoint(lambda y: power(y, y, s)[0], x, use_reentrant=False)

    compiled = passes.compile(function, backend=(graphs := Graphs()), fullgraph=True)
    for s in VALUES:
        compiled(make_input(device="meta"), s)  # a `meta` float could not be read
    (call,) = (n for n in graphs.aten[-1].graph.nodes if "python_floats" in str(n.target))
    assert [number.meta["val"].device.type for number in call.args[2]] == ["cpu"]


def test_random_draws_are_fresh_and_the_backward_pass_sees_the_same():
    def attend(v, p):
        zeros = torch.zeros_like(v)
        return F.scaled_dot_product_attention(zeros, zeros, v, dropout_p=p)

    def function(v, p):
        return checkpoint(attend, v, p, use_reentrant=False), attend(v, p), attend(v, p)

    compiled = passes.compile(function, backend=(graphs := Graphs()), fullgraph=True)
    for p in (0.2, 0.4, 0.6):
        v = torch.eye(200)[None, None].requires_grad_()  # so the result is the dropped weights
        first, second, third = compiled(v, p)
        assert (first == 0).float().mean().item() == pytest.approx(p, abs=0.02)
        assert not torch.equal(second, third) and not torch.equal(second, compiled(v, p)[1])
        (gradient,) = torch.autograd.grad(first, v, v)
        torch.testing.assert_close(gradient, first.mT)
    assert len(graphs) == 2


@pytest.mark.parametrize(
    ("function", "grad", "count"),
    [
        (lambda x, s: F.local_response_norm(x[None], 2, alpha=s, beta=s), True, 1),
        (lambda x, s: x * torch.signal.windows.general_hamming(8, alpha=s), True, 2),
        (lambda x, s: torch.isclose(x, x.flip(0), atol=4 * s), False, 2),
    ],
)
def test_a_decomposition_keeps_the_float_a_tensor(function, grad, count):
    graphs = check(function, make_input().requires_grad_(grad))
    assert len(graphs) <= count and not is_opaque(graphs)


def test_gumbel_softmax_needs_one_graph_and_keeps_its_distribution():
    logits = torch.tensor([0.1, 0.2, 0.7]).log().expand(20_000, 3)
    compiled = passes.compile(
        lambda s: F.gumbel_softmax(logits, tau=s), backend=(graphs := Graphs())
    )
    for s in (0.9, 0.4, 0.2):
        ours, eager = compiled(s), F.gumbel_softmax(logits, tau=s)
        torch.testing.assert_close(
            torch.std_mean(ours, 0), torch.std_mean(eager, 0), rtol=0, atol=0.02
        )
    assert len(graphs) == 1 and not is_opaque(graphs)


def test_opaque_calls_under_inductor():
    def function(x, s):
        return OPAQUE["custom"](x, s) + OPAQUE["in_place"](x, s) + decayed(x, s)

    compiled, x = passes.compile(function, fullgraph=True), make_input().requires_grad_()
    for index, s in enumerate(VALUES):
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            torch.testing.assert_close(with_gradient(compiled, x, s), with_gradient(function, x, s))


def test_inductor_is_not_left_to_round_a_float_to_an_integer():
    def function(n, s):
        return torch.cat([F.threshold(n, s, 7), F.threshold(n, -0.25, 7)])

    n = torch.tensor([-3, 0, 7])
    assert torch.equal(passes.compile(function)(n, -0.5), function(n, -0.5))


def test_a_nan_on_the_first_call_is_no_constant():
    compiled = passes.compile(lambda x, s: x.quantile(0.5) * torch.dist(x, -x, s), backend=Graphs())
    assert compiled(make_input(), float("nan")).isnan()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(make_input(), 1.5).isfinite()


def test_two_functions_in_the_graph_may_share_a_name():
    def compiled_with(k):
        inner = torch.compiler.allow_in_graph(lambda x, s: x * s + k)
        return passes.compile(lambda x, s: inner(x, s), backend=Graphs(), fullgraph=True)

    functions = {k: compiled_with(k) for k in (1, 2)}
    for s in VALUES:
        for k, function in functions.items():
            assert function(torch.ones(()), s).item() == pytest.approx(s + k)


_LIBRARY = torch.library.Library("test_meta_kernels", "DEF")
_LIBRARY.define("drop(Tensor x, float p) -> Tensor")
_LIBRARY.impl("drop", lambda x, p: x * (torch.rand_like(x) > p), "CPU")
_LIBRARY.impl("drop", lambda x, p: torch.empty_like(x), "Meta")
torch.library.register_autograd(
    "test_meta_kernels::drop",
    lambda ctx, grad: (grad * (ctx.saved_tensors[0] != 0), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def test_the_gradient_of_a_custom_op_with_a_meta_kernel_belongs_to_its_own_draws():
    graphs = Graphs()
    compiled = passes.compile(lambda x, p: torch.ops.test_meta_kernels.drop(x, p), backend=graphs)
    for p in (0.3, 0.5, 0.6):
        x = torch.ones(200, requires_grad=True)
        y = compiled(x, p)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert len(graphs) == 2
