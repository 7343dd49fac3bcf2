"""The catalogue of programs, against eager."""

import pytest
import torch

from float8_scalar import passes
from tests.passes.programs import CASES, MUST_SPECIALISE, RANDOM, VALUES, make_input
from tests.passes.support import Graphs, check, syncs

DETERMINISTIC = sorted(CASES.keys() - MUST_SPECIALISE - RANDOM)


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_one_graph_and_no_sync(name):
    graphs = check(CASES[name], values=VALUES)
    assert len(graphs) == 1
    assert not syncs(graphs.targets())


@pytest.mark.parametrize(
    ("name", "count"), [("shape_from_float", 3), ("branch_on_float", 2), ("interpolate_scale", 4)]
)
def test_a_float_that_decides_the_program_is_guarded(name, count):
    assert len(check(CASES[name], make_input(), values=(0.11, 0.12, 0.59, 0.97, 0.11))) == count


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_arithmetic_rounds_as_eager_does(dtype):
    names = "mul add_div ema rsub remainder compare inplace clamp masked_fill where leaky_relu"

    def all_of_them(x, s):
        return [CASES[name](x, s) for name in names.split()]

    assert len(check(all_of_them, make_input(dtype), rtol=0, atol=0)) == 1


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float16, torch.complex64])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_float_promotes_as_in_eager(dtype, shape):
    def function(x, s):
        return x * s, x + s, x / s, x == s, torch.where(x != 0, x, s), torch.full_like(x, s * 3)

    assert len(check(function, torch.ones(shape, dtype=dtype))) == 1


def test_dropout_keeps_the_right_share():
    graphs = Graphs()
    compiled = passes.compile(CASES["dropout_p"], backend=graphs, fullgraph=True)
    for p in (0.3, 0.0, 0.8, 1.0):
        x = torch.ones(40_000, requires_grad=True)
        y = compiled(x, p)
        assert (y == 0).float().mean().item() == pytest.approx(p, abs=0.01)
        torch.testing.assert_close(y[y != 0] * (1 - p), x[y != 0])
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert len(graphs) == 1
    with pytest.raises(Exception, match="between 0 and 1"):
        compiled(x, 1.5)
