import math
from types import SimpleNamespace

import pytest
import torch

from float8_scalar import passes
from float8_scalar.passes.backend import Backend
from tests.passes.support import Graphs, check


@torch.library.custom_op("zeros_test::sign_of", mutates_args=())
def sign_of(x: torch.Tensor, s: float) -> torch.Tensor:
    return x * math.copysign(1.0, s)


sign_of.register_fake(lambda x, s: torch.empty_like(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: sign_of(x, s),
        lambda x, s: sign_of(x * s + 1, s),
        lambda x, s: sign_of(x, s * 2),
        lambda x, s: x * math.copysign(1.0, s),
        lambda x, s: x * math.atan2(-s, -1.0),
        lambda x, s: x * len(str(s)),
    ],
)
@pytest.mark.parametrize("values", [(0.0, -0.0, 0.0), (0.5, -0.0, 0.0)], ids=str)
def test_a_specialised_zero_keeps_its_sign(function, values):
    check(function, torch.ones(3), values)


def test_a_zero_product_keeps_the_sign_of_each_factor():
    compiled = passes.compile(lambda x, s, t: sign_of(x, s * t), backend="aot_eager")
    assert [compiled(torch.ones(()), 0.0, t).item() for t in (2.0, -2.0)] == [1, -1]


def test_a_constant_zero_keeps_its_sign():
    settings = SimpleNamespace(s=0.0)
    compiled = passes.compile(lambda x: x / settings.s, backend="aot_eager")
    assert compiled(torch.ones(())) == math.inf
    settings.s = -0.0
    assert compiled(torch.ones(())) == -math.inf


def test_a_schedule_that_starts_at_zero_needs_one_graph():
    graphs = Graphs()
    compiled = passes.compile(lambda x, s: x / s, backend=graphs)
    results = [compiled(torch.ones(()), s).item() for s in (0.0, 0.5, -0.0)]
    assert results == [math.inf, 2, -math.inf] and len(graphs) == 1


def test_a_dropout_of_zero_draws_nothing():
    compiled = passes.compile(torch.nn.Dropout(0.0), backend="aot_eager", dynamic=True)
    compiled(torch.ones(3))
    state = torch.get_rng_state()
    assert torch.equal(compiled(torch.ones(3)), torch.ones(3))
    assert torch.equal(torch.get_rng_state(), state)


def test_the_back_end_takes_a_graph_outside_dynamo():
    x = torch.ones(2)
    compiled = Backend("eager")(torch.fx.symbolic_trace(lambda x: x + 1), [x])
    assert torch.equal(compiled(x), x + 1)
