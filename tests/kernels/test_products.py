import math
import random
from types import SimpleNamespace

import pytest
import torch

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.cast import cast_on
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import Scaled, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cpu import casts as cpu_casts
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.generic import dequantized_product
from float8_scalar.kernels.ids import RULE_IDS
from tests.kernels import contract
from tests.kernels.contract import BLOCKS, DTYPES, E4M3, assert_product


@pytest.fixture(params=["best", "avx2"])
def instructions(request):
    with f8.use_kernels(*["-*avx512"] * (request.param == "avx2")):
        yield


@pytest.mark.usefixtures("instructions")
def test_any_shape_strides_and_grid_match_float64():
    for seed in range(500):
        rng = random.Random(seed)
        m = rng.choice((1, 1, 2, 3, 5, 6, 7, 16, 33, 70))
        k, n = rng.choice((1, 5, 16, 96, 250)), rng.choice((1, 5, 12, 50))
        k, n = rng.choice(((k, n), (k, n), (k, n), (1120, n), (k, 600)))
        dtype = rng.choice(DTYPES)
        a = contract.random_view(rng, lambda s, dtype=dtype: probes.normal(s, 7).to(dtype), (m, k))
        a = rng.choice((a, a, contract.random_scaled(rng, (m, k), finite=True)))
        b = contract.random_scaled(rng, (k, n), finite=True)
        bias = rng.choice((None, contract.random_view(rng, probes.normal, [n]).to(dtype)))
        assert_product(kernels.matmul(a, b, dtype, bias), a, b, dtype, bias)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.usefixtures("instructions")
def test_weight_only_products_on_two_threads(block, rows):
    weights = kernels.quantize(probes.normal((301, 576), 1), cast_on(E4M3, grid_of(block, 2))).t()
    x, before = probes.normal((rows, 576)), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert_product(kernels.matmul(x, weights, x.dtype), x, weights, x.dtype)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.usefixtures("instructions")
def test_a_non_finite_value_spoils_only_its_own_outputs(dtype, rows):
    x, w = probes.normal((rows, 64)), probes.normal((13, 64), 1)
    w[3, 20], w[12, 63] = math.nan, -math.inf
    x[1:2, 5] = math.inf
    for weights in (w, w.t().contiguous().t()):
        scaled = kernels.quantize(weights, cast_on(dtype, grid_of((1, None), 2))).t()
        actual, expected = kernels.matmul(x, scaled, x.dtype), reference.matmul(x, scaled, x.dtype)
        assert torch.equal(actual.isfinite(), expected.isfinite())


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
@pytest.mark.usefixtures("instructions")
def test_every_code_at_every_place_of_a_vector(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    for k in (1, 63, 64, 65, 130):
        for place in range(0, k, 7):
            qdata = torch.zeros(256, k, dtype=dtype)
            qdata[:, place] = codes
            x = torch.arange(1.0, k + 1)[None]
            actual = kernels.matmul(x, Scaled(qdata.t(), torch.ones(()), None), x.dtype)
            expected = codes.float()[None] * (place + 1)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_large_weights_are_dequantized_in_slabs(monkeypatch):
    monkeypatch.setattr(dequantized_product, "SLAB", 2**10)
    for seed in range(40):
        rng = random.Random(seed)
        k, n = rng.choice(((700, 40), (40, 700)))
        a, b = probes.normal((33, k)), contract.random_scaled(rng, (k, n), finite=True)
        bias = rng.choice((None, probes.normal([n])))
        assert_product(kernels.matmul(a, b, a.dtype, bias), a, b, a.dtype, bias)


@pytest.mark.parametrize("recipe", contract.RECIPES)
@pytest.mark.parametrize("sizes", [(7, 40, 50), (130, 256, 64), (0, 40, 50)], ids=str)
def test_the_three_products_of_a_linear_layer(recipe, sizes):
    contract.check_linear(kernels, recipe, sizes, torch.float32)


def test_bad_products_raise():
    x, w = torch.ones(2, 8), Scaled(torch.ones(8, 4).to(E4M3), torch.ones(()), None)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        kernels.matmul(x[:, :7], w, x.dtype)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        kernels.matmul(x[:, :7], w, x.dtype, shape=(2, 4))
    with pytest.raises(RuntimeError, match="less than"):
        kernels.matmul(x, w, x.dtype, shape=(2, 5))
    with pytest.raises(RuntimeError, match="bias has shape"):
        kernels.matmul(x, w, x.dtype, torch.ones(3))
    with pytest.raises(RuntimeError, match="one device"):
        kernels.matmul(x, w, x.dtype, torch.ones(4, device="meta"))
    with pytest.raises(ValueError, match="the scale has shape"):
        kernels.matmul(x, w._replace(grid=grid_of((1, None), 2)), x.dtype)


def test_check_device_passes_and_names_the_kernels():
    checks = kernels.check_device("cpu")
    assert all(check.ok for check in checks)
    assert checks[0].kernel == "cpu_cast, cpu_dequantize" and checks[-1].kernel == "cpu_adamw"
    with f8.use_kernels("reference"):
        assert {name for c in kernels.check_device("cpu") for name in c.kernel.split(", ")} == {
            "reference"
        }


def test_check_device_notices_a_wrong_kernel(monkeypatch):
    monkeypatch.setitem(RULE_IDS, "mx", RULE_IDS["amax"])
    monkeypatch.setattr(cpu_casts, "_plan", cpu_casts._plan.__wrapped__)
    failed = {check.name for check in kernels.check_device("cpu") if not check.ok}
    assert "mxfp8 casts" in failed and "tensorwise casts" not in failed


def test_without_the_extension_describe_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(extension, "native", None)
    text = f8.describe(f8.nn.Linear(576, 576), tokens=1)
    assert "reference" in text and "C compiler" in text
    assert all(check.ok for check in kernels.check_device("cpu"))


def test_large_enough():
    sizes = (4096, 14336), (4096, 4096), (2048, 1024), (576, 49152), (0, 0)
    layers = [SimpleNamespace(weight=torch.empty(size, device="meta")) for size in sizes]
    assert [f8.large_enough(layer, "") for layer in layers] == [True, True, False, False, False]


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (0, 3), (7, 9)], ids=str)
def test_linear_takes_any_rank(leading):
    weight = kernels.quantize(probes.normal((50, 64), 1), cast_on(E4M3, grid_of((1, 32), 2)))
    x, bias = probes.normal((*leading, 128))[..., ::2], probes.normal([50], 2)
    out = kernels.linear(x, weight.t(), bias)
    assert out.shape == (*leading, 50)
    assert_product(out.view(-1, 50), x.reshape(-1, 64), weight.t(), x.dtype, bias)


def test_linear_checks_its_arguments():
    x, w = torch.ones(2, 8), Scaled(torch.ones(4, 8).to(E4M3), torch.ones(()), None)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        kernels.linear(x[:, :7], w.t())
    with pytest.raises(RuntimeError, match="bias has shape"):
        kernels.linear(x, w.t(), torch.ones(3))
    with pytest.raises(ValueError, match="the scale has shape"):
        kernels.linear(x, Scaled(w.qdata, torch.ones(3, 1), grid_of((1, None), 2)).t())
