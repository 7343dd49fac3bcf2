from functools import partial

import pytest
import torch

import float8_scalar as f8
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cuda import gpus
from float8_scalar.nn import grouped_mm
from float8_scalar.recipe import NAMED
from tests.kernels import cuda_rules
from tests.products import oracle
from tests.support import varied

pytestmark = pytest.mark.usefixtures("on_each_path")

COUNTS = [(5, 0, 33, 16), (0, 0, 0, 9), (40,), (0, 0)]


def problem(counts, dtype=torch.float32, spare=0, device="cpu"):
    tokens = sum(counts) + spare
    shapes = ((tokens, 40), (len(counts), 50, 40), (tokens, 50))
    x, weights, grad = (probes.normal(s, i).to(device, dtype) for i, s in enumerate(shapes))
    offsets = torch.tensor(counts, device=device).cumsum(0)
    return x.requires_grad_(), weights.requires_grad_(), offsets, grad


def results(function, x, weights, offsets, grad):
    out = function(x, weights, offsets)
    return out, *torch.autograd.grad(out, (x, weights), grad)


def expert_by_expert(linear):
    def function(x, weights, offsets):
        *groups, spare = x.tensor_split(offsets.tolist())
        outs = [linear(group, weight) for group, weight in zip(groups, weights, strict=True)]
        return torch.cat([*outs, spare.new_zeros(len(spare), weights.shape[1])])

    return function


rowwise = expert_by_expert(lambda x, weight: f8.linear(x, weight, recipe="rowwise"))


STRIPS = f8.Cast(block=(1, 24))
RECIPES = {name: recipe for name, recipe in NAMED.items() if not recipe.is_delayed} | {
    "no casts": f8.Recipe(None, None, None),
    "weight-only": f8.Recipe((None, f8.Cast(block=(1, None))), None, None),
    "fixed": f8.Recipe.fixed(0.05, torch.tensor(0.1), 1e-3),
    "mixed": f8.Recipe((f8.Cast(block=(None, 8)), None), (STRIPS, STRIPS), (STRIPS, None)),
    "one operand": f8.Recipe(grad_weight=(None, f8.Cast(block=(4, None)))),
    "two lengths": f8.Recipe(grad_weight=(STRIPS, f8.Cast(block=(None, 32)))),
}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("counts", [*COUNTS, (130, 128, 0, 257)], ids=str)
def test_each_expert_is_a_linear_layer_of_the_oracle(counts, recipe):
    shapes = ((sum(counts) + 3, 200), (len(counts), 130, 200), (sum(counts) + 3, 130))
    x, weights, grad = (varied(*s, seed=i).requires_grad_() for i, s in enumerate(shapes))
    offsets = torch.tensor(counts).cumsum(0)
    x.data[-1] *= 1e4  # it belongs to no expert, so it must reach no scale
    actual = results(partial(grouped_mm, recipe=RECIPES[recipe]), x, weights, offsets, grad)
    parts = x.tensor_split(offsets.tolist()), weights, grad.tensor_split(offsets.tolist())
    y, grad_x, grad_weights = zip(
        *(oracle.linear(*each, RECIPES[recipe]) for each in zip(*parts, strict=False)), strict=True
    )
    expected = [torch.cat([*each, torch.zeros(3, each[0].shape[1])]) for each in (y, grad_x)]
    expected = *expected, torch.stack(grad_weights)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-2)


TILE = f8.Cast(block=(16, 16))


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        ("delayed", "history for each expert"),
        (f8.Recipe(output=(TILE, TILE)), "several tokens"),
        (f8.Recipe(grad_input=(TILE, TILE)), "several tokens"),
        (f8.Recipe(grad_weight=(STRIPS, f8.Cast())), "both operands, or in neither"),
    ],
)
def test_a_recipe_that_experts_cannot_follow_is_refused(recipe, cause):
    with pytest.raises(ValueError, match=f"{cause}.*filter"):
        grouped_mm(*problem((5, 9))[:3], recipe)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_padded_product_can_be_changed_in_place(grouped):
    x, weights, offsets, _ = problem((60, 70), torch.bfloat16)

    def gradient(inplace):
        y = grouped_mm(x, weights[:, :32], offsets) if grouped else f8.linear(x, weights[0, :32])
        return torch.autograd.grad(torch.nn.functional.relu(y, inplace).sum(), weights)[0]

    assert torch.equal(gradient(True), gradient(False))


@pytest.mark.parametrize("counts", COUNTS, ids=str)
@pytest.mark.parametrize("spare", [0, 3])
def test_equals_a_rowwise_linear_per_expert(counts, spare):
    inputs = problem(counts, spare=spare)
    torch.testing.assert_close(results(grouped_mm, *inputs), results(rowwise, *inputs))


def test_each_expert_keeps_float8_precision_beside_much_larger_ones():
    x, weights, offsets, grad = problem((20, 0, 20))
    grad[20:] *= 1e-12
    exact = results(expert_by_expert(torch.nn.functional.linear), x, weights, offsets, grad)[2]
    actual = results(grouped_mm, x, weights, offsets, grad)[2]
    assert not actual[1].any()
    for expert in (0, 2):
        assert 0.01 < (actual[expert] - exact[expert]).norm() / exact[expert].norm() < 0.06


def test_a_nan_token_spoils_only_its_own_expert():
    x, weights, offsets, grad = problem((5, 0, 7), spare=1)
    x.data[[0, -1]] = float("nan")
    out, _, grad_weights = results(grouped_mm, x, weights, offsets, grad)
    assert out[0].isnan().all() and out[1:].isfinite().all()
    assert grad_weights[0].isnan().all() and grad_weights[1:].isfinite().all()


@pytest.mark.filterwarnings("error:float8_scalar's")
@pytest.mark.parametrize("counts", COUNTS, ids=str)
@pytest.mark.parametrize("sm", [89, 90])
def test_obeys_the_cuda_rules(counts, sm, monkeypatch):
    inputs = problem(counts, torch.bfloat16, spare=3)
    expected = results(grouped_mm, *inputs)
    calls = cuda_rules.pretend(monkeypatch, gpus.nvidia(sm, triton=False))
    results(grouped_mm, *inputs)  # the first use also compares the kernel with the reference
    calls.clear()
    torch.testing.assert_close(results(grouped_mm, *inputs), expected)
    assert calls == ["fast grouped", "grouped", "grouped"] if sm == 90 else "grouped" not in calls


def test_one_graph_serves_any_routing():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(grouped_mm, backend=backend, fullgraph=True, dynamic=True)
    for counts in ((5, 0, 33), (0, 70, 2), (16, 16, 0)):
        inputs = problem(counts)
        torch.testing.assert_close(results(compiled, *inputs), results(grouped_mm, *inputs))
    assert len(graphs) == 1


def test_autocast_and_a_frozen_expert():
    x, weights, offsets, grad = problem((5, 9))
    with torch.autocast("cpu", torch.bfloat16):
        out, grad_x, grad_weights = results(grouped_mm, x, weights, offsets, grad.bfloat16())
    assert (out.dtype, grad_x.dtype, grad_weights.dtype) == (torch.bfloat16, x.dtype, x.dtype)
    out = grouped_mm(x, weights.detach(), offsets)  # on torch 2.11 its node ends with it
    saved = out.grad_fn.saved_tensors
    assert [t.shape for t in saved if t is not None] == [weights.shape, offsets.shape]


def test_the_input_is_kept_as_float8():
    out = grouped_mm(*problem((5, 9))[:3])
    assert out.grad_fn.saved_tensors[3].dtype == torch.float8_e4m3fn


def test_bad_arguments():
    x, weights, offsets, _ = problem((5, 9))
    for wrong in ([9, 5], [5, 15], [-1, 5]):
        with pytest.raises(ValueError, match="running total"):
            grouped_mm(x, weights, torch.tensor(wrong))
    with pytest.raises(TypeError, match="offsets is list"):
        grouped_mm(x, weights, [5, 14])
    with pytest.raises(ValueError, match=r"accepted are \(tokens, in_features\)"):
        grouped_mm(x, weights.mT, offsets)
    with pytest.raises(TypeError, match="one dtype"):
        grouped_mm(x.half(), weights, offsets)
