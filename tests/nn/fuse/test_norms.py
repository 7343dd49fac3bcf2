import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from benchmarks.memory import kept_for_backward
from tests.nn.fuse.support import Siblings, results, twins
from tests.support import assert_same, relative_error, varied

pytestmark = pytest.mark.usefixtures("on_each_path")


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.randn(16)), 1e-3, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def inverse(x, eps, dim=-1):
    return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + eps)


def llama(x, weight, eps):
    wide = x.to(torch.float32)
    return weight * (wide * inverse(wide, eps)).to(x.dtype)


def gemma(x, weight, eps):
    return (x.float() * inverse(x.float(), eps) * (1.0 + weight.float())).type_as(x)


def written(x, weight, eps):
    factor = inverse(wide := x.float(), eps)
    factor.data.mul_(2)
    return weight * (wide * factor).to(x.dtype)


RMS_NORMS = {
    "llama": llama,
    "gemma": gemma,
    "t5": lambda x, w, e: w * (x * inverse(x.float(), e)).to(w.dtype),
    "divided": lambda x, w, e: x / (e + x.float().square().mean(dim=2, keepdim=True)).sqrt() * w,
    "torch": lambda x, w, e: F.rms_norm(x, (16,), w, e),
    "torch's eps": lambda x, w, e: F.rms_norm(x, (16,), w),
}
OTHERS = {
    "eps outside": lambda x, w, e: x / (x.square().mean(-1, keepdim=True).sqrt() + e) * w,
    "another dimension": lambda x, w, e: x * inverse(x.float(), e, 1) * w,
    "a cube": lambda x, w, e: x * (x.float().pow(4).mean(-1, keepdim=True) + e).rsqrt() * w,
    "no weight": lambda x, w, e: x * inverse(x.float(), e),
    "a matrix": lambda x, w, e: x * inverse(x.float(), e) * w.expand(7, 16),
    "layer norm": lambda x, w, e: F.layer_norm(x, (16,), w),
    "a function": lambda x, w, e: Doubled.apply(x * inverse(x.float(), e)) * w,
    "a checkpoint": lambda x, w, e: checkpoint(
        torch.mul, x, inverse(x.float(), e), use_reentrant=False
    ),
    "written": written,
    "a written input": lambda x, w, e: llama(x.mul_(2), w, e),
}


def norms(formula, dtype):
    model = nn.ModuleDict({"norm": Norm(formula), "siblings": Siblings()}).to(dtype)
    return [each.norm for each in twins(model)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", RMS_NORMS | OTHERS)
def test_a_norm_gives_what_its_forward_says(name, dtype, on_each_path):
    (fused, unfused), x = norms((RMS_NORMS | OTHERS)[name], dtype), varied(3, 7, 16).to(dtype) / 30
    (y, *grads), (expected, *wanted) = results(fused, x), results(unfused, x)
    assert_same(y, expected)
    is_exact = on_each_path == "cpu" or name in OTHERS  # a GPU's backward is torch's one kernel
    for pair in zip(grads, wanted, strict=True):
        if pair[1] is not None:
            assert relative_error(*pair) <= (0 if is_exact else 2 * torch.finfo(dtype).eps)
    kept = [kept_for_backward(m, lambda m=m: m(x.requires_grad_() + 0)) for m in (fused, unfused)]
    if name in RMS_NORMS:
        assert x.nbytes <= kept[0] <= x.nbytes + 64 < kept[1]


def test_second_derivatives():
    fused = norms(lambda x, w, e: x * inverse(x, e) * w, torch.float64)[0]
    assert torch.autograd.gradgradcheck(fused, varied(2, 16).double().requires_grad_())


def test_the_input_may_be_added_to_in_place_afterwards():
    found = []
    for norm in norms(llama, torch.bfloat16):
        found.append(results(norm, varied(7, 16).bfloat16(), lambda x, f=norm: x.add_(f(x)))[0])
    assert_same(*found)


def test_a_norm_runs_once_its_weight_is_removed():
    fused, unfused = twins(nn.Sequential(nn.RMSNorm(16), Siblings()))
    fused[0].weight = unfused[0].weight = None
    torch.testing.assert_close(results(fused, varied(7, 16)), results(unfused, varied(7, 16)))


def test_a_kept_step_has_its_values_and_refuses_to_show_a_gradient():
    def formula(x, weight, eps):
        steps.append(inverse(x, eps))
        return x * steps[-1] * weight

    steps, x = [], varied(7, 16).requires_grad_()
    for norm in norms(formula, torch.float32):
        norm(x)
    with pytest.raises(RuntimeError, match="step of a fused RMSNorm"):
        steps[0].retain_grad()
    assert_same(*steps)
    assert_same(*(torch.autograd.grad(step.sum(), x)[0] for step in steps))


def test_a_write_between_two_reads_of_the_input_is_refused():
    x = varied(7, 16).requires_grad_()
    array = x.detach().numpy()
    fused = norms(lambda x, w, e: [r := inverse(x, e), array.__imul__(2), x * r * w][2], x.dtype)[0]
    with pytest.raises(RuntimeError, match="changed during its forward"):
        fused(x)


def test_revert_removes_the_hooks():
    model = f8.revert(twins(nn.Sequential(nn.RMSNorm(16), Siblings()))[0])
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_threads_may_share_an_input():
    model = nn.ModuleDict({"norm": Norm(llama), "siblings": Siblings()})
    (fused, unfused), x = twins(model), varied(7, 16).requires_grad_() + 0
    expected, interval = {name: each(x) for name, each in unfused.items()}, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert all(pool.map(lambda n: torch.equal(fused[n](x), expected[n]), [*model] * 300))
    finally:
        sys.setswitchinterval(interval)


def test_a_write_that_python_does_not_see_is_refused():
    def doubled(x):
        with torch._C.DisableTorchFunctionSubclass():  # as TorchScript and C++ call an op
            return x.mul_(2)

    fused = norms(lambda x, w, e: w * doubled(x * inverse(x, e)), torch.float32)[0]
    with pytest.raises(RuntimeError, match="step of a fused norm"):
        fused(varied(7, 16).requires_grad_())
