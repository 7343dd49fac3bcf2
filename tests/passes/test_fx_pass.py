import math

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from float8_scalar.passes import tensorify_python_scalars
from tests.passes.programs import CASES, make_input
from tests.passes.support import syncs, targets

PROGRAMS = (
    "mul add_div ema rsub rdiv remainder compare inplace int_tensor_mul "
    "div_floor add_alpha add_const_alpha clamp clamp_min lerp addcmul addcdiv masked_fill where "
    "full full_like fill_ py_abs leaky_relu elu softplus foreach_mul foreach_add_alpha "
    "foreach_lerp foreach_addcdiv item_f16 item_bf16 item_f32 item_f64 item_clamp"
)


def boxed(s):
    return torch.tensor(s, dtype=torch.float64)


def trace(function, x, mode="fake"):
    return make_fx(lambda x, s: function(x, s.item()), tracing_mode=mode)(x, boxed(0.5))


@pytest.mark.parametrize("name", PROGRAMS.split())
def test_make_fx_graphs(name):
    module = trace(CASES[name], make_input())
    assert syncs(targets(module))
    assert tensorify_python_scalars(module) is module
    module.graph.lint()
    assert all(t.startswith("aten.") or "getitem" in t for t in targets(module))
    assert not syncs(targets(module))
    for s in (0.2, 0.7):
        torch.testing.assert_close(module(make_input(), boxed(s)), CASES[name](make_input(), s))


def test_symbolic_shapes_and_a_second_run():
    def function(x, s):
        return x * (s / x.shape[0]) + torch.full(x.shape, s)

    module = tensorify_python_scalars(trace(function, make_input(), "symbolic"))
    code = module.code
    assert tensorify_python_scalars(module).code == code
    assert not syncs(targets(module))
    x = torch.randn(5, 3)
    torch.testing.assert_close(module(x, boxed(0.3)), function(x, 0.3))


def test_an_exported_program():
    class Model(torch.nn.Module):
        def forward(self, x, s):
            return F.leaky_relu(x * s.item(), 1 - s.item()).clamp(max=x.mean().item())

    module = torch.export.export(Model(), (make_input(), boxed(0.5))).module()
    assert not syncs(targets(tensorify_python_scalars(module)))
    torch.testing.assert_close(module(make_input(), boxed(0.2)), Model()(make_input(), boxed(0.2)))


def test_a_float_with_no_rule_stays_a_float():
    def function(x, s):
        return x * s, torch.linalg.vector_norm(x).item() * s, math.floor(s * 10)

    module = tensorify_python_scalars(trace(function, make_input()))
    torch.testing.assert_close(module(make_input(), boxed(0.3)), function(make_input(), 0.3))


def test_errors_name_the_remedy():
    with pytest.raises(TypeError, match=r"not a function.*make_fx"):
        tensorify_python_scalars(lambda x: x)
    with pytest.raises(ValueError, match=r"no traced value.*make_fx"):
        tensorify_python_scalars(torch.fx.symbolic_trace(lambda x, s: x * s.item()))
