import json
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from tests.support import E5M2, assert_same, varied


def model_for(recipe):
    torch.manual_seed(0)
    layers = [
        nn.Linear(32, 32),
        nn.ReLU(inplace=True),
        nn.Linear(32, 32),
        nn.Tanh(),
        nn.Linear(32, 32),
    ]
    return f8.convert(nn.Sequential(*layers), recipe) if recipe else nn.Sequential(*layers)


def step(model, function=None):
    x = varied(2, 9, 32).requires_grad_()
    (function or model)(x).square().sum().backward()
    return x.grad


def test_the_figures():
    layer, grad = f8.nn.Linear(4, 4, recipe=f8.Recipe.fixed(input=1.0)), varied(2, 4)
    x = torch.tensor([[0, 1e-4, 1e-2, 1000], [1, 2, 3, 4.1]])
    with f8.watch(layer) as report:
        layer(x).backward(grad)
    rows = {row["tensor"]: row for row in report.rows()}
    assert (rows["input"]["amax"], rows["input"]["underflow"], rows["input"]["saturated"]) == (
        1000,
        2 / 7,
        1 / 7,
    )
    noise = (f8.quantize(grad, E5M2) - grad).norm()
    assert rows["gradient"]["snr_db"] == pytest.approx(
        20 * math.log10(grad.norm() / noise), abs=1e-3
    )
    assert json.loads(json.dumps(report.scalars()))["Linear/input/amax"] == 1000


@pytest.mark.parametrize("recipe", [None, "tensorwise", "delayed"])
def test_a_planted_outlier_comes_first(recipe):
    model = model_for(recipe)
    model[2].weight.data[3, 5] = 300
    with f8.watch(model) as report:
        step(model)
    assert str(report).splitlines()[1].split()[:2] == ["2", "weight"]
    assert len(report.rows()) == 9 and report.first_non_finite is None


def test_the_first_non_finite_layer_is_named():
    model = model_for("rowwise")
    with f8.watch(model) as report:
        step(model)
        model[2].bias.data[0] = math.nan
        step(model)
    assert report.first_non_finite == ("2", "output")
    assert str(report).startswith("First non-finite value: the output of 2")


@pytest.mark.parametrize("reentrant", [False, True])
def test_results_are_unchanged_and_recomputation_is_not_counted(reentrant):
    model, twin, third = (model_for("delayed") for _ in range(3))
    with f8.watch(model) as report, f8.watch(third) as expected:
        for _ in range(2):
            assert_same(
                step(model, lambda x: checkpoint(model, x, use_reentrant=reentrant)), step(twin)
            )
            step(third)
    assert report.rows() == expected.rows()
    assert not any(module._forward_hooks for module in model.modules())


def test_a_compiled_model_is_watched_too():
    model = model_for("tensorwise")
    fast = f8.compile(lambda x: model(x), backend="aot_eager")
    step(model, fast)
    with f8.watch(model) as report:
        step(model, fast)
    assert len(report.rows()) == 9


def test_names_stay_text(tmp_path):
    model = nn.ModuleDict({"$\\bad{ \x1b[2J": nn.Linear(4, 4)})
    with f8.watch(model) as report:
        next(iter(model.values()))(torch.ones(2, 4))
    report.plot(tmp_path / "plot.png")
    assert "\x1b" not in str(report) and (tmp_path / "plot.png").read_bytes()[1:4] == b"PNG"


def test_a_served_layer_is_measured_with_its_own_cast():
    def measured(model, x):
        with f8.watch(model) as report:
            model(x)
        return next(row for row in report.rows() if row["tensor"] == "input")

    x, build = torch.randn(64, 32), lambda: nn.Sequential(nn.Linear(32, 32))
    static = f8.quantize_(build(), activations="static", calibrate=lambda model: model(x))
    clipped = (10 * x.abs() > x.abs().max()).float().mean().item()
    assert measured(static, 10 * x)["saturated"] == pytest.approx(clipped, abs=0.05)
    tokens = x * torch.logspace(-7, 0, 64)[:, None]
    assert measured(f8.quantize_(build(), activations=True), tokens)["underflow"] < 0.01
    assert measured(f8.quantize_(build(), None, True), tokens)["underflow"] > 0.1
