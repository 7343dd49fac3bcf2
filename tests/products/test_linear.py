import math
import random

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from float8_scalar import compat, kernels
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.works import casts, operands, product
from float8_scalar.recipe import NAMED
from tests.kernels import cuda_rules
from tests.products import oracle
from tests.support import E5M2, assert_close, assert_same, relative_error, varied

pytestmark = pytest.mark.usefixtures("on_each_path")

RECIPES = NAMED | {
    "fixed": f8.Recipe.fixed(input=0.02, weight=0.125, grad=1e-3),
    "mixed": f8.Recipe(
        output=(None, f8.Cast(block=(4, 16))),
        grad_input=None,
        grad_weight=(f8.Cast(E5M2, (1, 3), "pow2"), f8.Cast(torch.float8_e4m3fnuz, (None, 1))),
    ),
}
recipes = pytest.mark.parametrize("name", RECIPES)


def layer_for(name, k=160, n=50, **options):
    layer = f8.nn.Linear(k, n, recipe=RECIPES[name], **options)
    layer.weight.data.copy_(varied(n, k, seed=1))
    return layer


def products(function, layer, x, grad):
    x = x.detach().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y, [x, layer.weight], grad)


def check(function, layer, tokens):
    n, k = layer.weight.shape
    x, grad = varied(tokens, k), varied(tokens, n, seed=2)
    expected = oracle.linear(x, layer.weight, grad, layer.recipe)
    for actual, wanted in zip(products(function, layer, x, grad), expected, strict=True):
        assert type(actual) is torch.Tensor
        assert_close(
            actual,
            wanted,
            rtol=1e-4,
            atol=1e-5 * wanted.norm().item() / max(wanted.numel(), 1) ** 0.5,
        )


@recipes
@pytest.mark.parametrize(
    ("tokens", "k", "n"), [(7, 160, 50), (140, 33, 130), (1, 1, 1), (0, 16, 5)]
)
def test_the_three_products_match_the_oracle(name, tokens, k, n):
    layer = layer_for(name, k, n, bias=False)
    check(layer, layer, tokens)


@recipes
@pytest.mark.parametrize("sm", [89, 90, 100])
def test_7_tokens_and_50_outputs_satisfy_the_cuda_rules(name, sm, monkeypatch):
    calls = cuda_rules.pretend(monkeypatch, gpus.nvidia(sm, triton=False))
    layer = layer_for(name, 100, bias=False, dtype=torch.bfloat16)
    x, grad = varied(7, 100).bfloat16(), varied(7, 50, seed=2).bfloat16()
    expected = oracle.linear(x, layer.weight, grad, layer.recipe)
    for pair in zip(products(layer, layer, x, grad), expected, strict=True):
        assert relative_error(*pair) < 2**-7
    if name in ("tensorwise", "rowwise", "delayed", "fixed"):
        assert len(calls) == 3
    if name in ("tensorwise", "rowwise", "mxfp8"):  # an unpadded weight, as FSDP gathers it
        cast = layer.recipe.output[1]
        weight = f8.quantize(layer.weight, block=cast.block, scale=cast.scale)
        actual = products(lambda x: f8.linear(x, weight, recipe=name), layer, x, grad)
        for pair in zip(actual, expected, strict=True):
            assert relative_error(*pair) < 2**-7


@recipes
def test_compiled_with_dynamic_shapes(name):
    layer, counter = layer_for(name, bias=False), CompileCounterWithBackend("aot_eager")
    fast = f8.compile(layer, backend=counter, fullgraph=True)
    for tokens in (140, 150, 200):
        check(fast, layer, tokens)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("name", NAMED)
def test_two_checkpoints_of_one_graph_share_a_layer(name):
    layer, x, grad = layer_for(name, 32, 32, bias=False), varied(7, 32), varied(7, 32, seed=2)
    twin = layer_for(name, 32, 32, bias=False)

    def twice(x):
        return checkpoint(layer, checkpoint(layer, x, use_reentrant=False), use_reentrant=False)

    fast = torch.compile(twice, backend="aot_eager", fullgraph=True)
    assert_same(products(fast, layer, x, grad), products(lambda x: twin(twin(x)), twin, x, grad))


@pytest.mark.parametrize("name", ["tensorwise", "blockwise", "mxfp8"])
def test_inductor(name):
    layer = layer_for(name, bias=False)
    check(f8.compile(layer, fullgraph=True), layer, 140)


@recipes
@pytest.mark.parametrize("shape", [(160,), (2, 3, 160), (2, 0, 160), (0, 160)])
def test_any_rank_and_the_bias(name, shape):
    layer, x = layer_for(name), varied(*shape)
    y = layer(x).relu_()
    y.sum().backward()
    flat = x.view(-1, 160)
    expected = (
        oracle.linear(flat, layer.weight, torch.zeros(len(flat), 50), layer.recipe)[0] + layer.bias
    )
    assert_close(y, expected.relu().view(*shape[:-1], 50), rtol=1e-4, atol=1e-3)
    assert_close(layer.bias.grad, (y > 0).view(-1, 50).sum(0).float())
    assert layer.weight.grad.any() == (x.numel() > 0)


@recipes
def test_inference_mode(name):
    layer, x = layer_for(name), varied(7, 160)
    with torch.inference_mode():
        y = layer(x)
    assert_same(y, layer(x).detach())


@recipes
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_float32_weights_under_bfloat16_autocast(name, backend):
    layer, x, grad = layer_for(name, bias=False), varied(7, 160), varied(7, 50).bfloat16()
    function = layer if backend is None else f8.compile(layer, backend=backend, fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16):
        results = products(function, layer, x, grad)
    assert [t.dtype for t in results] == [torch.bfloat16, torch.float32, torch.float32]
    for pair in zip(
        results, oracle.linear(x.bfloat16(), layer.weight, grad, layer.recipe), strict=True
    ):
        assert relative_error(*pair) < 2**-8


def test_only_the_needed_gradients_are_computed(monkeypatch):
    shapes, matmul = [], kernels.matmul
    monkeypatch.setattr(kernels, "matmul", lambda *a: shapes.append(a[4]) or matmul(*a))
    layer = layer_for("rowwise")
    layer(varied(7, 160)).sum().backward()
    layer.weight.requires_grad_(False)
    layer(varied(7, 160).requires_grad_()).sum().backward()
    assert shapes == [(7, 50), (50, 160), (7, 50), (7, 160)]


@recipes
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_non_finite_value_reaches_only_its_own_results(name, bad):
    layer, x, grad = layer_for(name), varied(7, 160), varied(7, 50)
    x[2, 3] = grad[4, 5] = bad
    y, grad_x, grad_weight = products(layer, layer, x, grad)
    assert y.isfinite().all(1).tolist() == [i != 2 for i in range(7)]
    assert grad_x.isfinite().all(1).tolist() == [i != 4 for i in range(7)]
    assert not grad_weight[5].isfinite().any() and grad_weight[:5, :3].isfinite().all()


@torch.library.custom_op("tests::opaque_product", mutates_args=())
def opaque_product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    """One op, as `_scaled_mm` is. The partitioner would fuse a cast into the checker's many."""
    return ((a.float() * a_scale) @ (b.float() * b_scale)).bfloat16()


opaque_product.register_fake(lambda a, b, *_: a.new_empty(len(a), b.shape[1], dtype=torch.bfloat16))


@pytest.mark.parametrize("name", [name for name in NAMED if NAMED[name].grad_weight])
@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
def test_the_input_is_kept_as_float8(name, backend, monkeypatch):
    def scaled_mm(a, b, *scales, checked=kernels.compat.scaled_mm, **options):
        if compat.is_traced(a):
            return opaque_product(a, b, *scales)
        return checked(a, b, *scales, **options)

    monkeypatch.setattr(kernels.compat, "scaled_mm", scaled_mm)
    layer, saved = layer_for(name, 256, 16, bias=False, dtype=torch.bfloat16), {}
    x = varied(1024, 256, dtype=torch.bfloat16).requires_grad_()
    function = layer if backend is None else f8.compile(layer, backend=backend)

    def pack(t):
        saved[t.untyped_storage().data_ptr()] = t.untyped_storage().nbytes()
        return t

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        function(x)
    saved.pop(layer.weight.data_ptr(), None)
    assert 0.5 * x.nbytes <= sum(saved.values()) <= 0.55 * x.nbytes


@pytest.mark.parametrize("how", ["attribute", "argument"])
def test_fixed_scales_change_without_a_recompile(how):
    layer, counter = layer_for("fixed", bias=False), CompileCounterWithBackend("aot_eager")

    def with_argument(x, s):
        return f8.linear(x, layer.weight, recipe=f8.Recipe.fixed(input=s, weight=s * 2, grad=s / 8))

    fast = f8.compile(
        layer if how == "attribute" else with_argument, backend=counter, fullgraph=True
    )
    for s in (0.01, 0.02, 0.03, 0.04, 0.05):
        layer.recipe = f8.Recipe.fixed(input=s, weight=s * 2, grad=s / 8)
        check(fast if how == "attribute" else lambda x, s=s: fast(x, s), layer, 7)
    assert counter.frame_count <= 2


def test_float8_operands_enter_as_they_are():
    x, w = varied(7, 160).requires_grad_(), varied(50, 160, seed=1).requires_grad_()
    qx, qw = f8.quantize(x, block=(1, 32)), f8.quantize(w, block=(1, None))
    y = f8.linear(qx, qw)
    assert_close(y, qx.dequantize() @ qw.dequantize().t(), rtol=1e-4, atol=1e-3)
    y.sum().backward()
    assert relative_error(x.grad, torch.ones(7, 50) @ qw) < 1e-5
    assert relative_error(w.grad, torch.ones(50, 7) @ qx) < 1e-5


def test_experts_refuse_a_second_derivative():
    x = varied(7, 160).requires_grad_()
    grouped = f8.nn.grouped_mm(x, varied(1, 4, 160), torch.tensor([7]))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(grouped.sum(), x, create_graph=True)


@pytest.mark.parametrize("name", ["tensorwise", "blockwise"])
def test_batched_gradients_are_those_of_a_loop(name):
    x, grads = varied(7, 160).requires_grad_(), varied(3, 7, 50, seed=2)
    y = layer_for(name)(x)
    looped = [torch.autograd.grad(y, x, grad, retain_graph=True)[0] for grad in grads]
    assert_close(torch.autograd.grad(y, x, grads, is_grads_batched=True)[0], torch.stack(looped))


X, W = torch.ones(2, 4), torch.ones(3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: f8.linear(X, W, recipe="rowise"), "'rowise'; accepted are tensorwise, rowwise"),
        (lambda: f8.linear(X, W, recipe="delayed"), "use f8.nn.Linear"),
        (lambda: f8.linear(X, W.t()), r"\(2, 4\) and the weight \(4, 3\)"),
        (lambda: f8.linear(X, W, torch.ones(4)), r"accepted is \(3,\)"),
        (lambda: f8.linear(X.long(), W), "torch.int64; accepted"),
        (lambda: f8.linear(X.half(), W), "torch.float16, torch.float32.*autocast"),
        (lambda: f8.linear(X, W.to("meta")), "cpu, meta"),
        (lambda: f8.Cast(block=(128,)), "tuple of two"),
        (lambda: f8.Cast(scale=-1.0), "-1.0; accepted"),
        (lambda: f8.Cast(block=(1, 32), scale="delayed"), "block=None"),
        (lambda: f8.Recipe(output=f8.Cast()), "tuple of two Casts"),
        (lambda: f8.Recipe.delayed(history=0), "0; accepted"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_experts_refuse_other_kinds_of_derivative_with_a_remedy():
    weight, x = varied(1, 8, 16), varied(4, 16)

    def function(x):
        return f8.nn.grouped_mm(x, weight, torch.tensor([4])).sum()

    for transformed in (torch.func.grad(function), lambda x: torch.func.vmap(function)(x[None])):
        with pytest.raises(RuntimeError, match=r"torch\.func.*f8\.revert"):
            transformed(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"forward-mode.*f8\.revert"):
        function(forward_ad.make_dual(x, x))


@recipes
def test_a_bound_kernel_takes_only_calls_like_its_first(name):
    """A `use_kernels` that restricts nothing makes each call select its kernels."""
    rng, layer = random.Random(0), layer_for(name, 32, 16)
    views = [lambda t: t[..., :32].contiguous(), lambda t: t[..., ::2], lambda t: t[..., 1:33]]
    for step in range(40):
        layer.to(dtype := rng.choice([torch.float32, torch.float32, torch.float64]))
        if rng.random() < 0.2:
            layer.weight.data = layer.weight.data.mT.contiguous().mT
        shape = rng.choice([(), (6,), (2, 3), (3, 2)])
        x = rng.choice(views)(varied(*shape, 64, seed=step).to(dtype))
        grad = rng.choice(views)(varied(*shape, 64, seed=-step).to(dtype))[..., :16]
        grad = rng.choice([grad, grad.contiguous(), grad[..., :1].expand_as(grad)])
        with f8.use_kernels():
            expected = products(layer, layer, x, grad)
        for _ in range(2):
            torch.testing.assert_close(products(layer, layer, x, grad), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMED)
def test_a_repeated_step_works_out_no_signature(name, monkeypatch):
    layer, x, grad = layer_for(name, 32, 16), varied(2, 8, 32), varied(2, 8, 16)
    expected = products(layer, layer, x, grad)
    for work in (casts, operands, product):
        monkeypatch.setattr(work, "run", None)
    torch.testing.assert_close(products(layer, layer, x, grad), expected, rtol=0, atol=0)


def test_backward_casts_the_weight_with_the_scale_that_forward_found(monkeypatch):
    layer, rules, prepare_each = layer_for("tensorwise"), [], kernels.prepare_each

    def listing(x, rows, columns, *states):
        rules.extend(cast.scaling for cast in (rows, columns) if cast and x.shape == (50, 160))
        return prepare_each(x, rows, columns, *states)

    monkeypatch.setattr(kernels, "prepare_each", listing)
    products(layer, layer, varied(7, 160), varied(7, 50))
    assert rules == ["amax", "fixed"]


def test_a_float8_input_is_cast_along_its_columns_for_the_weights_gradient():
    layer, x, grad = layer_for("rowwise"), f8.quantize(varied(7, 160)), varied(7, 50, seed=2)
    (actual,) = torch.autograd.grad(layer(x), layer.weight, grad)
    expected = oracle.linear(x.dequantize(), layer.weight, grad, layer.recipe)[2]
    assert relative_error(actual, expected) < 1e-5


def test_the_weights_gradient_has_a_derivative_by_the_input():
    layer, x, grad = layer_for("tensorwise"), varied(7, 160).requires_grad_(), varied(7, 50, seed=2)
    (of_weight,) = torch.autograd.grad(layer(x), layer.weight, grad, create_graph=True)
    (actual,) = torch.autograd.grad(of_weight.sum(), x)
    rounded = f8.quantize(grad, E5M2).dequantize()
    assert relative_error(actual, rounded.sum(1, keepdim=True).expand_as(x)) < 1e-5
