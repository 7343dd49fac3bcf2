"""Floats that a program computes from an integer argument."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from float8_scalar import passes
from tests.passes.programs import make_input
from tests.passes.support import Graphs, check

STEPS = (2, 3, 5, 8, 13)
LABELS = torch.tensor([1, 0, 7, 3])

SCHEDULES = {
    "exp": lambda x, step: x * math.exp(-step / 10),
    "exp_of_an_int": lambda x, step: x * math.exp(-step),
    "log": lambda x, step: x / math.log(step + 1),
    "cosine": lambda x, step: x * (1 + math.cos(math.pi * step / 20)) / 2,
    "power": lambda x, step: x / (1 - 0.9**step),
    "inverse_root": lambda x, step: x.clamp(max=step**-0.5),
    "warm_up": lambda x, step: F.leaky_relu(x, min(1.0, step / 10)),
    "smoothing": lambda x, step: F.cross_entropy(x, LABELS, label_smoothing=step / 100),
    "eps": lambda x, step: F.layer_norm(x, (8,), eps=math.exp(-step / 4) * 0.5 + 1e-3),
    "checkpointed": lambda x, step: checkpoint(
        lambda y: F.elu(y, step / 10) * math.exp(-step / 10), x, use_reentrant=False
    ),
    "also_a_size": lambda x, step: x.new_full((int(step * 1.5),), step / 7) + x.sum(),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_needs_two_graphs(name):
    assert len(check(SCHEDULES[name], values=STEPS)) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, step: x.norm(1 + step / 10),
        lambda x, step: x.norm(1 + math.exp(-step / 10)),
        lambda x, step: x[:, : int(math.log(step) * 3)] * 2,
        lambda x, step: x * 2 if math.exp(-step / 5) > 0.5 else x + 1,
        lambda x, step: (x * 2, step / 10, math.exp(step / 10)),
    ],
)
def test_what_has_no_rule_stays_right(function):
    check(function, values=STEPS)


def test_a_float_beside_a_counter_under_inductor():
    def function(x, step, rate):
        return F.softplus(x, 1 + step / 10) * math.exp(-step * rate) * math.exp(-step / 10)

    compiled, x = passes.compile(function, fullgraph=True), make_input()
    for index, step in enumerate(STEPS):
        with torch.compiler.set_stance("fail_on_recompile" if index > 1 else "default"):
            actual = compiled(x, step, step / 50)
        torch.testing.assert_close(actual, function(x, step, step / 50))


def test_a_float_made_from_a_size_is_left_to_torch():
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q, scale=q.shape[-1] ** -0.5)

    graphs = Graphs()
    passes.compile(attend, backend=graphs, dynamic=True)(torch.randn(2, 3, 5, 8))
    assert "float64" not in graphs.dynamo[0].code


@pytest.mark.parametrize(
    ("function", "steps", "backend"),
    [
        (lambda x, n: x * (n**3 / 1e18), (10, 20, 3_000_000, 30), "inductor"),
        (lambda x, n: x * (172_032_000_000_000 * n / 1e21), (10, 20, 100_000), "inductor"),
        (lambda x, n: x * (1 / 2**n), (10, 20, 62, 63, 64, 100), "aot_eager"),
        (lambda x, n: x * (n / 10**21), (10, 20, 30), "aot_eager"),
    ],
)
def test_integers_beyond_int64_do_not_wrap(function, steps, backend):
    compiled, x = passes.compile(function, backend=backend), torch.ones(2, dtype=torch.float64)
    for step in steps:
        torch.testing.assert_close(compiled(x, step), function(x, step), rtol=1e-6, atol=0)


def test_an_integer_beyond_int64_beside_a_float():
    def function(x, n, rate):
        return x * (rate * n**3)

    compiled, x = passes.compile(function), torch.ones(2, dtype=torch.float64)
    for n in (10, 20, 3_000_000):
        torch.testing.assert_close(compiled(x, n, 1 / n), function(x, n, 1 / n))


@pytest.mark.parametrize(
    "use",
    [
        lambda v: len(f"{v:.4f}"),
        lambda v: float(v > 1.7),
        lambda v: sorted([v, 1.7])[0],
        lambda v: math.isnan(v),
    ],
)
def test_what_dynamo_needs_a_constant_for_still_compiles(use):
    check(lambda x, step: x * use(math.log(step)), values=(3, 4, 9))


def test_arithmetic_with_no_tensor_form_is_left_to_torch():
    assert len(check(lambda x, step: x * round(step / 3, 1), values=STEPS)) == 2
