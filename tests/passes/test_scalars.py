"""Float arithmetic inside the graph."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from float8_scalar import passes
from tests.passes.programs import make_input
from tests.passes.support import Graphs, check, syncs

EXACT = {"rtol": 0, "atol": 0}


def test_terms_do_not_cancel():
    def function(x, s):
        return x * ((s + 1e17) - 1e17) + x * s + x * ((s * 0.1) * 3.0 - s * (0.1 * 3.0)) * 1e16

    assert len(check(function, make_input(torch.float64), **EXACT)) == 1


def test_a_branch_sees_pythons_rounding():
    def function(x, s):
        return x + 1 if s * 3.0 - 0.30000000000000004 == 0 and math.exp(s) > 1 else x

    check(function, values=(0.1, math.nextafter(0.1, 0), 0.2, 0.1))


def test_a_shared_expression_is_computed_once():
    def function(x, s):
        v = (x * s).sum().item()
        return x * math.cos(v * 2) + (x + math.cos(v * 2))

    assert check(function, make_input()).targets().count("aten.cos.default") == 1


@pytest.mark.parametrize("first", [0.5, math.inf, math.nan, -0.0])
def test_special_values(first):
    def function(x, s):
        return 1 / (x * s), x + s, x.clamp(max=s), 1 / torch.full_like(x, -s), 1 / (x * (s * 0))

    check(function, make_input(), values=(first, 0.5, math.inf, -math.inf, math.nan, -0.0, 0.0))


def test_a_specialised_zero_keeps_its_sign():
    def function(x, s):
        return 1 / x.new_zeros(3).scatter(0, torch.tensor([0]), s, reduce="multiply")

    check(function, make_input(), values=(0.5, -0.0, 0.5))


def test_a_specialised_float_is_guarded_to_its_last_bit():
    near = (0.1 + 0.2, 0.3, 0.1 + 0.2)
    x = make_input(torch.float64)
    graphs = check(lambda x, s: torch.arange(s, 1.0, dtype=x.dtype), x, values=near, **EXACT)
    assert len(graphs) == 2


def test_a_negative_base_takes_a_whole_exponent():
    assert len(check(lambda x, s: x * (s - 0.5) ** 3)) == 1


def test_python_operators():
    def function(x, s):
        t = -s
        t += 1
        return x * (t % 0.3 + s // 0.2 + round(s * 9) + math.ceil(s * 5) + int(s * 7) / 3)

    assert len(check(function)) == 1


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, s: x * (1 / s), 0.0, "division by zero"),
        (lambda x, s: x * math.log(s), -1.0, "math domain error|expected a positive"),
        (lambda x, s: x * math.sqrt(s), -1.0, "math domain error|expected a nonnegative"),
    ],
)
def test_what_raises_in_python_still_raises(function, bad, message):
    compiled = passes.compile(function, backend="aot_eager")
    compiled(make_input(), 0.5)
    with pytest.raises(Exception, match=message):
        compiled(make_input(), bad)


def test_floats_mix_with_dynamic_sizes_and_integers():
    def function(x, s, step):
        y = x * (s / x.shape[0]) + s * min(1.0, step / 10)
        return F.layer_norm(y, y.shape[-1:], eps=s) + torch.full(x.shape, s)

    graphs = Graphs()
    compiled = passes.compile(function, backend=graphs, dynamic=True, fullgraph=True)
    for rows, s, step in ((3, 0.2, 4), (5, 0.4, 7), (6, 0.7, 9)):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(compiled(x, s, step), function(x, s, step))
    assert len(graphs) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (1, 1)])
def test_item_of_an_input_disappears(dtype, shape):
    values = [torch.full(shape, s, dtype=dtype) for s in (0.3, 0.7)]
    graphs = check(lambda x, s: (x * s.item() ** 2).clamp(max=s.item()), values=values)
    assert len(graphs) == 1
    assert not syncs(graphs.targets())


def test_item_is_read_before_a_later_write_and_carries_no_gradient():
    def function(x, s):
        total = (x * s).sum().double()
        before = total.item()
        total.add_(100)
        return x * before + total

    assert not syncs(check(function).targets())


def test_an_integer_item_stays_an_integer():
    graphs = check(lambda x, s: (x > s).sum().item() * torch.arange(3), make_input())
    assert len(graphs) == 1


def test_returned_floats_are_python_floats():
    def function(x, s):
        total = (x * s).sum()
        return total.item() * s, s / 3, s > 0.5, math.floor(s * 10), total.add_(1)

    compiled = passes.compile(function, backend=(graphs := Graphs()), fullgraph=True)
    for s in (0.2, 0.7):
        result, expected = compiled(make_input(), s), function(make_input(), s)
        assert result == expected
        assert list(map(type, result)) == list(map(type, expected))
    assert len(graphs) == 1
    assert not syncs(graphs.targets())


def test_a_long_chain_of_arithmetic():
    def function(x, s):
        for _ in range(40):
            s = s * 0.99 + s * 0.001
        return x * s

    assert len(check(function, make_input())) == 1


NUMBERS = (
    "({a} + {b})", "({a} - {b})", "({a} * {b})", "({a} / (1.5 + abs({b})))", "-{a}", "({a}) ** 2",
    "max({a}, {b})", "min({a}, 0.4)", "math.sqrt(abs({a}))", "math.cos({a})",
    "math.exp(-abs({a}))", "math.log(1.5 + abs({a}))", "math.erf({a})",
    "({a} if {b} > 0.45 else 0.3)",
)  # fmt: skip
TENSORS = (
    "{x} * {a}", "{a} - {x}", "{x} / (1 + abs({a}))", "torch.add({x}, {y}, alpha={a})",
    "{x}.clamp(max={a})", "torch.lerp({x}, {y}, {a})", "F.leaky_relu({x}, {a})",
    "torch.where({x} > {a}, {y}, {b})", "{x}.clone().mul_({a}).clamp_(min={b})",
    "F.rms_norm({x}, (8,), eps=0.1 + abs({a}))", "{x} + torch.full_like({y}, {a})",
    "torch.addcmul({x}, {x}, {y}, value={a})", "{x} + torch.dist({x}, {y} + 1, 2 + abs({a}))",
    "{x} * ({y}.detach().mean().item() + s)", "F.elu({x}.clone(), abs({a}), inplace=True)",
)  # fmt: skip


def random_program(seed):
    rng, numbers, tensors, lines = random.Random(seed), ["s", "t", "0.7"], ["x"], []

    def assign(templates, names, name):
        picks = {key: rng.choice(numbers) for key in "ab"}
        picks |= {"x": tensors[-1], "y": rng.choice(tensors)}
        lines.append(f"{name} = {rng.choice(templates).format(**picks)}")
        names.append(name)

    for i in range(4):
        assign(NUMBERS, numbers, f"n{i}")
        assign(TENSORS, tensors, f"x{i}")
    return "def program(x, floats):\n    " + "\n    ".join(["s, t = floats", *lines, "return x3"])


@pytest.mark.parametrize("seed", range(16))
def test_random_programs_match_eager(seed):
    scope = {"math": math, "torch": torch, "F": F}
    exec(random_program(seed), scope)
    rng = random.Random(seed)
    values = [(rng.uniform(-1, 1), rng.uniform(-1, 1)) for _ in range(4)]
    check(scope["program"], make_input(torch.float64).requires_grad_(), values=values)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: x * torch.as_tensor(s).item(),
        lambda x, s: x * x.new_tensor([s]).item(),
        lambda x, s: x * torch.tensor(2.0).mul_(s).item(),
        lambda x, s: x * (torch.tensor(2.0) + s).item(),
    ],
)
def test_a_tensor_made_from_a_float_is_no_constant(function):
    assert len(check(function)) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: x * len(f"{s * 3}"),
        lambda x, s: x * sorted([s, 0.3])[0],
        lambda x, s: x * s if math.isfinite(s) else x,
        lambda x, s: x * round(s % 0.3, 2),
    ],
)
def test_what_needs_a_constant_float_still_compiles(function):
    check(function)
