"""Python's arithmetic decides branches, integers and shapes."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from float8_scalar import passes
from tests.passes.support import Graphs, check, syncs

ONE = torch.ones(1, dtype=torch.float64)
EXACT = {"rtol": 0, "atol": 0}
EDGES = (0.5, 3.0, -0.0, math.inf, math.nan, 1e17, 0.75)


@pytest.mark.parametrize(
    "test",
    [
        lambda s: s % 1 == 0,
        lambda s: s < math.inf,
        lambda s: s != s,
        lambda s: s - s == 0,
        lambda s: s + 1 > s,
        lambda s: s * s >= 0,
        lambda s: s // 0.1 == 7,
        lambda s: math.copysign(1, s) < 0,
        lambda s: math.isfinite(s),
        lambda s: max(s, 1.0) == max(1.0, s),
        lambda s: s,
    ],
)
def test_a_branch_needs_one_graph_for_each_side(test):
    assert len(check(lambda x, s: x + 1 if test(s) else x * 5, ONE, EDGES, **EXACT)) == 2


@pytest.mark.parametrize(
    "number",
    [
        lambda s: int(s * 1000) * 2654435761 % 1000,
        lambda s: int(s * 1e18) ** 2 % 997,
        lambda s: round(s, 2) + math.erf(s) + math.log(s, 3),
        lambda s: float(s > 1) + (s < 0.4) + int(s > 2),
    ],
)
@pytest.mark.parametrize("where", ["argument", "item", "subgraph"])
def test_a_number_keeps_its_digits(number, where):
    def function(x, s):
        if where == "subgraph":
            return checkpoint(lambda y: y * number(s), x, use_reentrant=False)
        return x * number((x * s).item() if where == "item" else s)

    assert len(check(function, ONE, (0.3, 2.675, 12345.678), **EXACT)) == 1


def test_floor_division_under_inductor():
    def function(x, s):
        v = (x * s).item()
        return torch.cat(
            [x * (s // 0.1), x * (v // 0.1), x * (v % 0.1), x // s, x % s, x // 0.1, x % 0.1]
        )

    compiled = passes.compile(function, fullgraph=True)
    for s in (0.75, 0.25, 1.0, 0.1, -0.3):
        torch.testing.assert_close(compiled(ONE, s), function(ONE, s), **EXACT)


def test_floor_division_of_an_item_needs_no_sync():
    graphs = check(lambda x, s: x * ((x * s).item() // 0.1), ONE, (0.3, 1.0), **EXACT)
    assert not syncs(graphs.targets()) and "python_floats" not in str(graphs.targets())


@pytest.mark.parametrize(
    "test", [lambda v: v != v, lambda v: v < math.inf, math.isnan, lambda v: v]
)
def test_a_branch_on_an_item(test):
    def function(w, loss):
        value = loss.item()
        return w + 2 if test(value) else w - value

    compiled = passes.compile(function, backend="aot_eager")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for loss in map(torch.tensor, (0.5, 0.0, math.nan, math.inf)):
            torch.testing.assert_close(compiled(ONE, loss), function(ONE, loss), equal_nan=True)


def test_an_item_of_a_written_input_is_the_new_value():
    def function(x, t):
        before = t.item()
        return x * before + x * t.add_(1).item()

    compiled = passes.compile(function, backend="aot_eager", fullgraph=True)
    for s in (0.25, 0.5):
        assert compiled(ONE, torch.tensor(s, dtype=torch.float64)) == 2 * s + 1


@pytest.mark.parametrize(
    ("size", "largest"),
    [
        (lambda n: n % 4, 1e30),
        (lambda n: n * 2654435761 % 1000 // 200, 1e17),
        (lambda n: min(abs(n), 3), 1e17),
        (lambda n: max(n, 0) + 1, 1e17),
    ],
)
def test_integer_arithmetic_on_an_item_decides_a_slice(size, largest):
    def function(x, s):
        return x[: size(round((x[1] * s).item()))] + 1

    x = torch.arange(5, dtype=torch.float64)
    assert len(check(function, x, (1.5, 2.5, -7.0, largest), **EXACT)) == 1


def test_torch_sees_what_a_program_checks_of_a_size_from_an_item():
    def function(x, s):
        n = int((x * s).item())
        torch._check(n > 1)
        return x.new_ones(n) * (2 if n > 0 else 3)

    assert len(check(function, ONE, (2.0, 3.5))) == 1


def test_the_float64_gradient_of_celu_is_eagers():
    x = torch.tensor([-2.5, -0.3, 1.0], dtype=torch.float64, requires_grad=True)
    assert len(check(F.celu, x, (0.1, 0.3, 0.7), rtol=1e-13, atol=0)) <= 2


@pytest.mark.parametrize("dynamic", [None, False])
def test_celu_under_inductor_keeps_its_digits_and_refuses_zero(dynamic):
    x = torch.linspace(-3, 1, 32)
    compiled = passes.compile(lambda x, s: F.celu(x, s), dynamic=dynamic)
    torch.testing.assert_close(compiled(x, 1e7), F.celu(x, 1e7))
    with pytest.raises(RuntimeError, match="alpha cannot be 0"):
        compiled(x, 0.0)


@pytest.mark.parametrize(
    "draw", [torch.normal, lambda x, s: x * torch.empty_like(x).normal_(1.0, s)]
)
def test_two_normal_draws_in_a_training_graph_differ(draw):
    compiled = passes.compile(lambda x, s: draw(x, s) - draw(x, s), backend="aot_eager")
    difference = compiled(torch.ones(10_000, requires_grad=True), 0.5)
    assert difference.std().item() == pytest.approx(0.5 * math.sqrt(2), rel=0.05)


def test_a_size_from_an_item_is_pythons():
    def function(x, s):
        n = int((x * s).item() // 0.1)
        torch._check(n >= 0)
        return x.new_ones(n)

    assert len(check(function, ONE, (1.0, 0.3, 0.75))) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, step: x + 1 if step / 10 % 1 == 0 else x * 5,
        lambda x, step: x * (step * 0.1 // 0.1),
        lambda x, step: x.new_ones(int(step * 0.1 * 0.7 * 100)),
    ],
)
def test_a_float_made_from_an_integer(function):
    check(function, ONE, (2, 3, 10, 5, 20, 43, 81, 30), **EXACT)


def test_an_error_reaches_the_programs_own_handler():
    def function(x, s):
        try:
            return x * (1 / s)
        except ZeroDivisionError:
            return x - 1

    compiled = passes.compile(function, backend="aot_eager")
    assert [compiled(ONE, s).item() for s in (0.5, 0.0, 0.25)] == [2, 0, 4]


@pytest.mark.parametrize(
    "function",
    [
        lambda n, s: torch.addcmul(n, n, torch.ones_like(n), value=s),
        lambda n, s: F.threshold(n, s, s),
        lambda n, s: F.pad(n, (1, 0), value=s),
        lambda n, s: n * max(1, s),
        lambda n, s: n * int(s),
        lambda n, s: torch.full_like(n, s),
    ],
)
def test_promotion_beside_integer_tensors(function):
    check(function, torch.tensor([3, 2**24 + 1]), (2.0, 0.5, 3.0), **EXACT)


def test_a_float_too_large_for_an_integer_tensor_raises():
    compiled = passes.compile(torch.full_like, backend=Graphs())
    n = torch.tensor([1], dtype=torch.int8)
    assert compiled(n, 100.5) == 100
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(n, 300.0)


def test_terms_that_cancel_in_a_float_made_from_an_integer():
    def function(x, step):
        return x * (x + 1).item(), (float(step) + 1e17) - 1e17

    check(function, ONE, (19, 3, 40), compile_options={"dynamic": True}, **EXACT)


def test_the_truth_of_an_integer_from_an_item_breaks_the_graph():
    compiled = passes.compile(lambda x: x + 1 if round(x.item()) else x - 1, backend="aot_eager")
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert [compiled(torch.tensor(v)).item() for v in (0.25, 2.0)] == [-0.75, 3]
