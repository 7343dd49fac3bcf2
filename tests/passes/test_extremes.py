"""An `.item()` has no guards, so a rule meets whatever value the data holds."""

import math

import pytest
import torch
import torch.nn.functional as F

from float8_scalar import passes
from tests.passes.support import check, with_gradient

X = torch.tensor([[-2.5, -0.3, 0.0], [1.0, 1.7, 0.4]], dtype=torch.float64)
SIGNS = torch.tensor([[1.0, -1, 1], [-1, 1, -1]], dtype=torch.float64)
INDEX = torch.tensor([1, 0])
CALLS = {
    "elu": lambda x, s: F.elu(x + 0.1, s),
    "celu": lambda x, s: F.celu(x.float(), s),
    "softplus": lambda x, s: F.softplus(x, s),
    "softplus_threshold": lambda x, s: F.softplus(x, 2.0, s),
    "hardtanh_max": lambda x, s: F.hardtanh(x[0], -1.0, s),
    "hardtanh_min": lambda x, s: F.hardtanh(x[0], s, 1.0),
    "threshold": lambda x, s: F.threshold(x, s, 2.0) + F.threshold(x, 0.5, s),
    "hardshrink": lambda x, s: F.hardshrink(x, s),
    "softshrink": lambda x, s: F.softshrink(x, s),
    "lerp": lambda x, s: torch.lerp(x, x.flip(0), s),
    "logit": lambda x, s: torch.logit(x.sigmoid(), s),
    "index_add": lambda x, s: x.index_add(0, INDEX, x, alpha=s),
    "linspace": lambda x, s: torch.linspace(s, 1.0, 4, dtype=x.dtype),
    "huber": lambda x, s: F.huber_loss(x, SIGNS, reduction="none", delta=s),
    "smooth_l1": lambda x, s: F.smooth_l1_loss(x, SIGNS, reduction="none", beta=s),
    "ranking": lambda x, s: F.margin_ranking_loss(x, x.flip(0), SIGNS, s, reduction="none"),
    "hinge": lambda x, s: F.hinge_embedding_loss(x, SIGNS, s, reduction="none"),
    "triplet": lambda x, s: F.triplet_margin_loss(x, SIGNS, x.flip(0), s, reduction="none"),
    "layer_norm": lambda x, s: F.layer_norm(x, (3,), eps=s),
    "rms_norm": lambda x, s: F.rms_norm(x, (3,), eps=s),
    "group_norm": lambda x, s: F.group_norm(x, 1, eps=s),
    "normalize": lambda x, s: F.normalize(x, eps=s),
    "distance": lambda x, s: F.pairwise_distance(x, SIGNS, eps=s),
    "addmm": lambda x, s: torch.addmm(x[:, :2], x, SIGNS.T, beta=s),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_extreme_item(name):
    def function(x, held):
        return CALLS[name](x, held.item())

    compiled = passes.compile(function, backend="aot_eager", fullgraph=True)
    x, compared = X.clone().requires_grad_(), 0
    for s in (0.25, 0.0, -0.0, -0.5, math.inf, -math.inf, math.nan):
        held = torch.tensor(s, dtype=torch.float64)
        try:
            expected = with_gradient(function, x, held)
        except (RuntimeError, ValueError):
            continue  # out of the op's range, which a graph does not check
        actual = with_gradient(compiled, x, held)
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=f"{s}: {{}}".format)
        compared += 1
    assert compared


@pytest.mark.parametrize("name", ["hardtanh_max", "hardshrink", "softshrink", "logit", "threshold"])
def test_a_nan_input_gets_the_gradient_that_eager_gives(name):
    # One element, since before torch 2.16 eager's vector code gives another.
    x = torch.full((1, 1), math.nan, requires_grad=True)
    compiled = passes.compile(CALLS[name], backend="aot_eager", fullgraph=True)
    for s in (0.25, 0.3):
        actual, expected = (with_gradient(each, x, s) for each in (compiled, CALLS[name]))
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_constant_too_large_for_the_dtype(dtype):
    check(lambda x, s: (x // -1e308, x % 1e300, torch.add(x, 1e300, alpha=s)), X.to(dtype), (0.5,))
