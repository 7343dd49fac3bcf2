"""Canaries for the private torch names in kernels/compat.py."""

import inspect

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from float8_scalar.kernels import compat


def test_plain_tensors_and_parameters_have_no_tracer():
    assert (
        compat.tracer_of(torch.ones(2))
        is compat.tracer_of(torch.nn.Parameter(torch.ones(2)))
        is None
    )


def test_traced_tensors_take_custom_ops():
    assert compat.tracer_of(FakeTensorMode().from_tensor(torch.ones(2))) == "graph"
    x, seen = torch.ones(2), []
    with FunctionalTensorMode():
        seen.append(compat.tracer_of(FunctionalTensor.to_functional(x)))
    make_fx(lambda t: seen.append(compat.tracer_of(t)))(x)
    assert seen == ["graph"] * 2


@pytest.mark.filterwarnings("ignore")
def test_the_rest_take_plain_ops():
    class Foreign(torch.Tensor):
        pass

    seen = [compat.tracer_of(torch.ones(2).as_subclass(Foreign))]
    torch.vmap(lambda t: seen.append(compat.tracer_of(t)) or t)(torch.ones(2))
    assert seen == ["transform"] * 2


def has_jit_trace():
    try:
        torch.jit.trace(lambda t: t + 1, torch.ones(2), check_trace=False)
    except Exception:
        return False
    return True


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_takes_plain_ops():
    if not has_jit_trace():
        pytest.skip("this torch has no working torch.jit.trace")
    seen = []
    torch.jit.trace(
        lambda t: seen.append(compat.tracer_of(t)) or t + 1, torch.ones(2), check_trace=False
    )
    assert seen == ["transform"]
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(lambda t: t + compat.is_known(t.shape[0] == 2), torch.ones(2))


def test_a_guard_sees_all_that_a_signature_holds():
    class Foreign(torch.Tensor):
        pass

    x = torch.ones(4, 1, 8)
    is_alike, seen = compat.guard_of([x]), []
    assert is_alike(torch.zeros(33)[1:].view(4, 1, 8))
    others = [x.double(), x.to("meta"), x[:3], x[:, 0], x.as_strided(x.shape, (8, 3, 1))]
    others += [x._neg_view(), x.as_subclass(Foreign), FakeTensorMode().from_tensor(x)]
    assert not any(map(is_alike, others))
    torch.vmap(lambda t: seen.append(is_alike(x)) or t)(x)
    y = torch.ones_like(x, requires_grad=True) * 1
    y.register_hook(lambda grad: seen.append(is_alike(grad)))
    torch.autograd.grad(y * 1, y, torch.ones(2, 4, 1, 8), is_grads_batched=True)
    assert seen == [False, False]


def test_is_known_adds_no_guard():
    seen = []

    def ask(x):
        seen.extend(compat.is_known(size % 16 == 0) for size in (x.shape[0], x.shape[0] * 16))

    graph = make_fx(ask, tracing_mode="symbolic")(torch.ones(32))
    assert seen == [False, True] and not graph.shape_env.guards


def test_the_scaled_products_take_our_keywords():
    a = torch.empty(32, 16, dtype=torch.float8_e4m3fn, device="meta")
    one, options = torch.ones((), device="meta"), {"out_dtype": torch.bfloat16}
    out = compat.scaled_mm(a, a.t(), one, one, bias=None, use_fast_accum=True, **options)
    assert out.shape == (32, 32)
    schema = torch.ops.aten._scaled_grouped_mm.default._schema
    assert {"offs", "out_dtype"} <= {argument.name for argument in schema.arguments[4:]}


def test_assert_async_raises_its_message():
    with pytest.raises(RuntimeError, match="the reason"):
        compat.assert_async(torch.tensor(False), "the reason")


def test_an_unsafe_view_is_no_view_to_autograd():
    view = compat.unsafe_view(torch.arange(4.0), (2, 2))
    assert view.tolist() == [[0, 1], [2, 3]] and not view._is_view()


def test_a_product_can_have_a_float32_result():
    half = torch.empty(4, 4, dtype=torch.bfloat16, device="meta")
    assert compat.mm_to_float32(half, half).dtype == torch.float32


def test_spin_takes_a_count_of_cycles():
    assert list(inspect.signature(compat.spin).parameters) == ["cycles"]
