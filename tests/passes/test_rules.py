"""Each rule against eager, on PyTorch's own samples and on the forms that those leave out."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from float8_scalar import passes
from float8_scalar.passes.rules.table import RULES, rule
from tests.passes.programs import make_input
from tests.passes.support import Graphs, check

SWEEP = Path(__file__).parents[2] / "benchmarks" / "scalars_sweep.py"
INDEX = torch.tensor([0, 2])


def test_op_db_samples():
    names = ["add", "addmm", "addmv", "addr", "addbmm", "baddbmm", "addcmul", "lerp"]
    names += [f"nn.functional.{name}" for name in ("pad", "layer_norm", "group_norm", "softplus")]
    names += [f"nn.functional.{name}" for name in ("huber_loss", "margin_ranking_loss")]
    # Importing op_db freezes torch.backends, so it gets a process of its own.
    done = subprocess.run([sys.executable, SWEEP, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = done.stdout.splitlines()
    assert len(rows) >= len(names)
    assert [row for row in rows if not row.endswith(" rule")] == []


def test_logit_is_dynamic_up_to_one_half_and_right_above():
    """Above 0.5 the clamp's bounds cross, and the rule leaves that to torch."""
    from torch._dynamo.testing import CompileCounterWithBackend

    from float8_scalar import passes

    counter, x = CompileCounterWithBackend("aot_eager"), torch.linspace(0, 1, 11)
    fast = passes.compile(lambda x, eps: torch.logit(x, eps), backend=counter, fullgraph=True)
    for eps in (0.1, 0.2, 0.3, 0.45, 0.6, 0.7):
        torch.testing.assert_close(fast(x, eps), torch.logit(x, eps))
        assert eps > 0.5 or counter.frame_count == 1


def smoothed(x, s):
    target, weight = torch.tensor([1, -100, 7, 3]), torch.linspace(0.5, 2, 8)
    return (
        F.cross_entropy(x, target, weight, label_smoothing=s)
        + F.cross_entropy(x, target, reduction="none", label_smoothing=s)
        + F.cross_entropy(x, x.detach().softmax(1), weight, label_smoothing=s)
        + F.cross_entropy(x[0], target[0], reduction="sum", label_smoothing=s)
        + F.cross_entropy(x.T[None], target[None], weight, label_smoothing=s)
    )


def in_place(x, s):
    y = x.clone()
    y *= s
    y[1:, 2] = s
    y[y > 1] = -s
    y[0].fill_(s)
    y.lerp_(x, s).clamp_(max=s).addcmul_(x, x, value=s).addcdiv_(x, x + 3, value=s)
    return F.leaky_relu(y.masked_fill_(x > 1.5, s), s, inplace=True)


def foreach_in_place(x, s):
    results = []
    for other in (x.double(), x + 1):
        ys = [x.clone(), other.clone()]
        torch._foreach_mul_(ys, [s, 2 * s])
        torch._foreach_sub_(ys, [x, other], alpha=s)
        torch._foreach_addcmul_(ys, [x, other], [x, other], s)
        torch._foreach_clamp_max_(ys, s)
        torch._foreach_div_(ys, s)
        results += torch._foreach_add(ys, s) + torch._foreach_pow(s, ys)
    return torch.stack(results)


FORMS = {
    "smoothed": smoothed,
    "in_place": in_place,
    "foreach": lambda x, s: foreach_in_place(x.detach(), s),
    "out": lambda x, s: torch.mul(x.detach(), s, out=torch.empty(4, 8)),
    "keywords": lambda x, s: torch.sub(input=x, other=s, alpha=s) + torch.rsub(x, s),
    "methods": lambda x, s: x.where(x > 0, s) + x.fmod(s) + x.clip(min=s) + x.new_full((8,), s),
    "lists": lambda x, s: x[:2, :2] * torch.tensor([[s, 1], [2 * s, s]]) + x.new_tensor([s, 3]),
    "index": lambda x, s: x.index_fill(0, INDEX, s).index_add(0, INDEX, x[:2], alpha=s),
    "scatter": lambda x, s: x.scatter(1, INDEX[None], s) * torch.linspace(-s, s, 8),
    "nan_to_num": lambda x, s: torch.nan_to_num(x.detach().sqrt() / (x.detach() < 1), s, -s),
    "shrink": lambda x, s: F.softshrink(x, s) + F.hardshrink(x, s) + F.threshold(x, s, -s),
    "celu": lambda x, s: F.celu(x * 100, s) + F.softplus(x * 100, s),
    "normalize": lambda x, s: F.normalize(x, eps=4 * s) + F.rms_norm(x, (8,), x[0], s),
    "smooth_l1": lambda x, s: F.smooth_l1_loss(x, x.flip(0), beta=s),
    "hinge": lambda x, s: F.hinge_embedding_loss(x, x.detach().flip(1).sign(), margin=s),
    "triplet": lambda x, s: F.triplet_margin_loss(x, x * 0.9, x.sin(), margin=s, swap=True),
    "eval_batch_norm": lambda x, s: F.batch_norm(x, torch.ones(8), torch.ones(8), x[0], eps=s),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    assert len(check(FORMS[name])) == 1


def test_gradients_at_kinks():
    def function(x, s):
        y = x.clamp(-s, s) + 2 * x.clamp_min(s) + 4 * x.clamp_max(s) + 8 * F.hardtanh(x, -s, s)
        return y + F.leaky_relu(x, s) + F.elu(x, s) + F.softshrink(x, s) + F.hardshrink(x, s)

    check(function, torch.tensor([-0.5, 0.0, 0.25, 0.5], requires_grad=True), values=(0.5, 0.25))


def test_a_zero_turns_a_term_off_as_in_eager():
    def function(x, s):
        masked = torch.cat([x, torch.full((4, 1), -torch.inf)], 1)
        loss = F.cross_entropy(masked, torch.arange(4), label_smoothing=s)
        return loss, torch.addmm(x[:, :4] * torch.nan, x, x.T, beta=s)

    assert len(check(function, make_input(), values=(0.5, 0.0))) == 1


@pytest.mark.parametrize(
    ("draw", "mean", "std"),
    [
        (lambda x, s: x.clone().uniform_(s, 3 * s), lambda s: 2 * s, lambda s: s / 3**0.5),
        (lambda x, s: x.clone().normal_(s, 2 * s), lambda s: s, lambda s: 2 * s),
        (lambda x, s: torch.normal(x, s), lambda s: 1, lambda s: s),
        (lambda x, s: torch.bernoulli(x, s), lambda s: s, lambda s: (s - s * s) ** 0.5),
        (lambda x, s: F.dropout1d(x, s), lambda s: 1, lambda s: (s / (1 - s)) ** 0.5),
    ],
)
def test_random_ops_have_eagers_moments(draw, mean, std):
    compiled = passes.compile(draw, backend=(graphs := Graphs()), fullgraph=True)
    for s in (0.2, 0.6):
        sample = compiled(torch.ones(200, 200, 2), s)
        assert (sample.mean().item(), sample.std().item()) == pytest.approx(
            (mean(s), std(s)), abs=0.02
        )
    assert len(graphs) == 1


def test_a_new_rule_is_one_function():
    def function(x, s):
        return torch.renorm(x, 2, 0, s)

    @rule("renorm", floats="maxnorm")
    def renorm(op, input, p, dim, maxnorm):
        norms = input.norm(p, 1 - dim, keepdim=True)
        return input * (op.wide(maxnorm) / norms).clamp(max=1)

    try:
        assert len(check(function, make_input())) == 1
    finally:
        del RULES["renorm"]


def test_a_faulty_registration_raises():
    with pytest.raises(ValueError, match=r"already a rule.*mul"):
        rule("mul", floats="other")(lambda op, input, other: input)
    with pytest.raises(ValueError, match=r"no parameter.*alpha"):
        rule("new", floats="alpha")(lambda op, input: input)


@pytest.mark.parametrize("mode", ["floor", "trunc"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_changing_dividend_is_rounded_as_in_eager(dtype, mode):
    x = torch.linspace(0.002, 0.2, 999).to(dtype)
    check(lambda x, s: torch.div(s, x, rounding_mode=mode), x, rtol=0, atol=0)
