"""Making a float8 tensor, and its life as a tensor."""

import copy
import io
import math
import operator
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import float8_scalar as f8
from float8_scalar.tensor import restore
from tests.support import (
    E4M3,
    E5M2,
    FORMATS,
    GRANULARITIES,
    assert_close,
    assert_same,
    quantized,
    varied,
)

granularities = pytest.mark.parametrize("granularity", GRANULARITIES)


@pytest.mark.parametrize(
    ("block", "shape"),
    [
        (None, ()),
        ((1, None), (256, 1)),
        ((None, 1), (1, 512)),
        ((1, 128), (256, 4)),
        ((128, 128), (2, 4)),
        ((32,), (256, 16)),
        ((100, 200), (3, 3)),
    ],
)
def test_scale_shapes(block, shape):
    t = f8.quantize(varied(256, 512, dtype=torch.bfloat16), block=block)
    assert (t.scale.shape, t.scale.dtype) == (shape, torch.float32)
    assert (t.shape, t.dtype, t.qdata.dtype) == ((256, 512), torch.bfloat16, E4M3)


@pytest.mark.parametrize("dtype", FORMATS)
def test_ragged_blocks_match_ml_dtypes(dtype):
    x, kind = varied(7, 11).numpy(), getattr(ml_dtypes, str(dtype).removeprefix("torch."))
    expected = np.empty_like(x)
    for i in range(0, 7, 3):
        for j in range(0, 11, 5):
            block = x[i : i + 3, j : j + 5]
            scale = np.abs(block).max() / np.float32(ml_dtypes.finfo(kind).max)
            expected[i : i + 3, j : j + 5] = (block / scale).astype(kind).astype("f") * scale
    assert_same(f8.quantize(torch.from_numpy(x), dtype, (3, 5)), torch.from_numpy(expected))


def test_mx_scales_follow_the_specification():
    x = varied(4, 64)
    exponents = x.view(4, 2, 32).abs().amax(-1).log2().floor() - 8
    assert_same(f8.quantize(x, block=(1, 32), scale="mx").scale, exponents.exp2())


@granularities
@pytest.mark.parametrize("dtype", FORMATS)
def test_zeros_tiny_values_and_non_finite_values(granularity, dtype):
    x = 1 + torch.rand(6, 8) / 2
    step = 1 / 16 if "e4m3" in str(dtype) else 1 / 8
    if granularity == "mx":
        step = 1 / 8  # the specification lets the top eighth of a block's range saturate
    assert_close(quantized(x * 1e-20, granularity, dtype), x * 1e-20, rtol=step, atol=0)
    x[2] = 0
    assert_same(quantized(x, granularity, dtype)[2], torch.zeros(8))
    clean = quantized(x, granularity, dtype).dequantize()
    for bad in (math.inf, -math.inf, math.nan):
        x[2, 3] = bad
        y = quantized(x, granularity, dtype).dequantize()
        assert not y[2, 3].isfinite()
        y[2, 3] = 0
        assert_same(y, clean)


def test_a_given_scale_saturates_and_is_copied():
    scale = torch.tensor(0.5)
    t = f8.quantize(torch.tensor([1.0, 1e6, -1e6]), scale=scale)
    scale.mul_(4)
    assert t.tolist() == [1.0, 224.0, -224.0]


@pytest.mark.parametrize(
    ("scale", "block", "spread"),
    [
        (0.5, None, 0.5),
        (torch.tensor([[0.5]]), None, 0.5),
        (torch.tensor([0.5]), (1, None), 0.5),
        (torch.tensor([1.0, 2, 4]), (1, None), torch.tensor([[1.0], [2], [4]])),
        (torch.tensor([1.0, 2, 4]), (None, 1), torch.tensor([1.0, 2, 4])),
        (torch.tensor([[1.0, 2, 4]]), None, torch.tensor([1.0, 2, 4])),
        (torch.tensor([[1.0, 2]]).to(torch.float8_e8m0fnu), (None, 2), torch.tensor([1.0, 1, 2])),
    ],
)
def test_the_constructor(scale, block, spread):
    qdata = varied(3, 3).to(E4M3)
    assert_same(f8.Float8Tensor(qdata, scale, block=block), qdata.float() * spread)
    assert_same(f8.Float8Tensor(qdata, scale, block=block).t(), (qdata.float() * spread).t())


X, Q = varied(4, 4), varied(4, 4).to(E4M3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: f8.quantize(X, torch.int8), "torch.int8; accepted are torch.float8_e4m3fn"),
        (lambda: f8.quantize(X.long()), "torch.int64; accepted are torch.float32"),
        (lambda: f8.quantize([1.0]), "list; accepted is a torch.Tensor"),
        (lambda: f8.quantize(X, block=(0, 1)), r"\(0, 1\); accepted are"),
        (lambda: f8.quantize(X, block=128), "128; accepted are"),
        (lambda: f8.quantize(X, block=(1, 1, 1)), "3 entries.*2 dimension"),
        (lambda: f8.quantize(X, scale="max"), "'max'; accepted are"),
        (lambda: f8.quantize(X, scale=0.0), "0.0; accepted is a finite"),
        (lambda: f8.quantize(X, scale=math.nan), "nan; accepted is a finite"),
        (lambda: f8.Float8Tensor(X, 1.0), "qdata is torch.float32; accepted are"),
        (lambda: f8.Float8Tensor(Q, 1.0, E5M2), "float8_e5m2; accepted are torch.float32"),
        (lambda: f8.Float8Tensor(Q, torch.ones(4)), r"shape \(4,\).*pass block"),
        (lambda: f8.Float8Tensor(Q, torch.ones(2, 2)), r"shape \(2, 2\).*pass block"),
        (
            lambda: f8.Float8Tensor(Q, torch.ones(1, 4), block=(1, None)),
            r"\(1, 4\).*needs \(4, 1\)",
        ),
        (lambda: f8.Float8Tensor(Q, torch.ones(()).byte()), "torch.uint8 tensor; accepted"),
    ],
)
def test_errors_say_what_was_given_and_what_is_accepted(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@granularities
def test_gradients_reach_the_source_and_the_factor(granularity):
    x, factor, seed = (
        varied(6, 8).requires_grad_(),
        torch.tensor(3.0).requires_grad_(),
        varied(8, 6),
    )
    t = quantized(x, granularity)
    (t * factor).t().dequantize().backward(seed)
    assert type(x.grad) is type(factor.grad) is torch.Tensor
    assert_close(x.grad, 3 * seed.t())
    assert_close(factor.grad, (t.dequantize() * seed.t()).sum().detach())


def test_the_gradient_of_a_scale():
    scale, seed = torch.rand(2, 2, requires_grad=True), varied(4, 4, seed=1)
    f8.Float8Tensor(Q, scale, block=(3, 2)).backward(seed)
    spread = scale[[0, 0, 0, 1]][:, [0, 0, 1, 1]]
    assert_close(scale.grad, torch.autograd.grad(Q.float() * spread, scale, seed)[0])


def test_a_gradient_is_never_float8():
    t, x = f8.quantize(varied(6, 8)), torch.ones(6, 8, requires_grad=True)
    for _ in range(3):
        (t * x).sum().backward()
    assert type(x.grad) is torch.Tensor
    assert_close(x.grad, 3 * t.dequantize())


def layer(granularity, seed=0):
    module = nn.Linear(8, 6)
    module.weight = nn.Parameter(quantized(varied(6, 8, seed=seed), granularity))
    return module


@granularities
def test_module_moves(granularity):
    module = layer(granularity)
    weight, before = module.weight, module.weight.detach().dequantize()
    assert isinstance(weight, nn.Parameter) and isinstance(weight, f8.Float8Tensor)
    assert module.to(torch.bfloat16).weight is weight
    assert_same(weight.detach(), before.bfloat16())
    assert_same(module.double().float().weight.detach(), before)

    empty = module.to("meta").to_empty(device="cpu")
    assert isinstance(empty.weight, f8.Float8Tensor) and empty.weight.qdata.is_cpu
    empty.load_state_dict(layer(granularity).state_dict())
    assert_same(empty.weight.detach(), before)


@pytest.mark.parametrize("granularity", ["tensorwise", "rowwise", "ragged"])
def test_load_state_dict_in_both_directions(granularity):
    plain, module = nn.Linear(8, 6), layer(granularity)
    source = copy.deepcopy(plain.state_dict())
    plain.load_state_dict(module.state_dict())
    assert_same(plain.weight.detach(), module.weight.detach())
    module.load_state_dict(source)
    assert_same(module.weight.detach(), quantized(source["weight"], granularity))


def test_the_constructor_shares_only_bytes_that_start_their_storage():
    assert f8.Float8Tensor(Q, 1.0).qdata.data_ptr() == Q.data_ptr()
    part = f8.Float8Tensor(Q[1:], 1.0)
    assert part.storage_offset() == 0
    assert_same(part, Q[1:].float())


def test_empty_like_is_a_plain_buffer():
    assert type(torch.empty_like(f8.quantize(X), device="cpu")) is torch.Tensor
    assert isinstance(layer("rowwise").to_empty(device="cpu").weight, f8.Float8Tensor)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_plain_parameter_refuses_float8_data_and_keeps_its_own(mode):
    layer = torch.nn.Linear(4, 4)
    before = layer.weight.detach().clone()
    with mode(), pytest.raises(TypeError, match=r"module.weight = torch.nn.Parameter"):
        layer.weight.data = f8.quantize(before * 2)
    assert_same(layer.weight.detach(), before)


def test_other_subclasses_still_take_new_data():
    f8.quantize(torch.ones(1))
    with torch._subclasses.FakeTensorMode():
        x = torch.ones(3)
        x.data = torch.ones(5)
    assert x.shape == (5,)


def test_setting_data_replaces_the_values():
    weight, other = layer("rowwise").weight, quantized(varied(3, 5, seed=1), "ragged", E5M2)
    weight.data = other
    assert (weight.shape, weight.block, weight.requires_grad) == ((3, 5), (3, 5), True)
    assert_same(weight.data, other)
    weight.data = torch.empty(0)
    weight.data = varied(6, 8, seed=2)
    assert_close(weight.data, varied(6, 8, seed=2), rtol=1 / 8, atol=0)
    weight.data.fill_(2)
    assert_close(weight.detach(), torch.full((6, 8), 2.0))


def through_torch_save(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@granularities
@pytest.mark.parametrize(
    "trip", [copy.deepcopy, through_torch_save, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copies_are_exact_and_independent(granularity, trip):
    t = quantized(varied(6, 8, dtype=torch.bfloat16), granularity)
    for source in (t, t[1:, 2:].t(), t.view(-1), t[0, 0], t[:0], nn.Parameter(t)):
        result = trip(source)
        assert type(result) is f8.Float8Tensor and result.block == source.block
        assert isinstance(result, nn.Parameter) == result.requires_grad == source.requires_grad
        assert_same(result.detach(), source.detach())
        result.detach().zero_()
    assert_same(t, quantized(varied(6, 8, dtype=torch.bfloat16), granularity))


@pytest.mark.parametrize("trip", [copy.deepcopy, through_torch_save])
def test_views_that_are_copied_together_stay_together(trip):
    t = quantized(varied(6, 8), "ragged")
    t, flat = trip([t, t.view(-1)])
    t[1] = 500
    assert_same(flat, t.dequantize().view(-1))


def test_a_version_1_file_loads():
    saved = torch.load(Path(__file__).parents[1] / "fixtures/tensor_v1.pt", weights_only=True)
    assert_same(saved["tensor"], saved["value"])
    assert_same(saved["view"], saved["value"][1:].t())
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        restore(2)


def test_sharing_between_processes():
    t = quantized(varied(6, 8), "ragged").share_memory_()
    twin, flat = t.clone(), t.view(-1)
    process = torch.multiprocessing.get_context("spawn").Process(
        target=operator.iadd, args=(t[1:3], 1000)
    )
    process.start()
    process.join()
    twin[1:3].add_(1000)
    assert t.is_shared() and process.exitcode == 0
    assert_same(flat, twin.view(-1))


def test_reading_from_python():
    t = f8.Float8Tensor(torch.tensor([[1.0, 2], [3, 4]]).to(E4M3), 0.5)
    assert t.tolist() == t.numpy().tolist() == np.asarray(t).tolist() == [[0.5, 1], [1.5, 2]]
    assert (f"{t[1, 0]:.2f}", float(t[1, 1]), bool(t[0, 0]), len(t)) == ("1.50", 2.0, True, 2)
    with pytest.raises(ValueError, match="read-only"):
        t.numpy()[0] = 1
    facts = "dtype=torch.float32, format=torch.float8_e4m3fn, block=None"
    assert repr(t[0]) == f"Float8Tensor([0.5000, 1.0000], shape=(2,), {facts})"
    assert repr(t[1, 1]) == f"Float8Tensor(2., shape=(), {facts})"
    assert repr(t.to("meta")) == f"Float8Tensor(shape=(2, 2), {facts}, device='meta')"


@pytest.mark.parametrize("block", [None, (1, None), (3,), (2, 3)])
@pytest.mark.parametrize("scale", [None, "mx", 0.25, torch.tensor(0.25)])
def test_quantize_under_vmap_scales_each_sample_alone(block, scale):
    def cast(x):
        return f8.quantize(x, block=block, scale=scale) + 0

    x = varied(4, 3, 8)
    assert torch.equal(torch.vmap(cast, 1)(x), torch.stack([cast(row) for row in x.unbind(1)]))


def test_quantize_under_vmap_over_scales():
    x, scales = varied(4, 8), torch.tensor([0.1, 3.0])
    actual = torch.vmap(lambda s: f8.quantize(x, scale=s) + 0)(scales)
    assert torch.equal(actual, torch.stack([f8.quantize(x, scale=s) + 0 for s in scales]))


def test_derivatives_pass_through_quantize_under_transforms():
    def loss(weight, x):
        return (f8.quantize(weight, block=(1, None)) @ f8.quantize(x)).square().sum()

    weight, batch = varied(4, 8).requires_grad_(), varied(3, 8, seed=1)
    expected = torch.stack([torch.autograd.grad(loss(weight, x), weight)[0] for x in batch])
    per_sample = torch.vmap(torch.func.grad(loss), (None, 0))(weight.detach(), batch)
    torch.testing.assert_close(per_sample, expected, rtol=1e-4, atol=0)
    _, tangent = torch.func.jvp(lambda x: f8.quantize(x) * 2, (batch,), (batch + 1,))
    assert torch.equal(tangent, (batch + 1) * 2)
