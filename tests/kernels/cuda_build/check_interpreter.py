"""Runs every Triton kernel on the CPU. `make test-cuda-build` sets TRITON_INTERPRET=1 for it.

The interpreter's float8 and bfloat16 roundings are not the hardware's, so casts here use the
integer encoder of cards without float8, and results are float32 or float16.
"""

import os

import pytest
import torch
from triton.runtime import interpreter

from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import Encoding, Scaled, probes, reference
from float8_scalar.kernels.cuda import cards, casts, trust
from tests.kernels import contract, cuda_rules
from tests.kernels.contract import BLOCKS, E4M3, E5M2, RECIPES, assert_identical, assert_product

pytestmark = pytest.mark.filterwarnings("error:float8_scalar's", "ignore::RuntimeWarning:triton")
EXACT = (torch.float32, torch.float16)


@pytest.fixture(autouse=True)
def loop_bounds(monkeypatch):
    """Triton 3.6's interpreter takes `int` of a 1-D array for them, which NumPy 2.4 refuses."""
    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    assert os.environ.get("TRITON_INTERPRET") == "1"
    cuda_rules.pretend(monkeypatch, cards.nvidia(80))
    names, launch = [], trust.launch

    def record(kernel, *arguments, **constants):
        names.append(kernel.fn.__name__)
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(trust, "launch", record)
    yield names
    assert names and not any(trust.verdicts.values())


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_casts_match_ml_dtypes(dtype):
    for wide in EXACT:
        contract.check_every_code(kernels.dequantize, dtype, wide)
        contract.check_every_input(kernels.quantize, dtype, wide)


def test_any_shape_strides_and_grid_match_the_reference():
    for seed in range(120):
        x, encoding = contract.random_cast(seed, EXACT)
        contract.check_cast(kernels.quantize, kernels.dequantize, x, encoding)
        assert_identical(kernels.amax(x, encoding.grid), reference.amax(x, encoding.grid))


@pytest.mark.parametrize("block", [*BLOCKS, (256,), (256, 256)], ids=str)
def test_each_granularity_takes_the_fewest_passes(block, launches):
    x, encoding = probes.values((300, 520), torch.float32), Encoding(E4M3, grid_of(block, 2))
    for view in (x, x.t(), x[:256, :512].contiguous()):
        contract.check_cast(kernels.quantize, kernels.dequantize, view, encoding)
    launches.clear()
    kernels.dequantize(kernels.quantize(x, encoding), x.dtype)
    measured = ["measure_tiles"] if block in (None, (None, 1), (256, 256)) else []
    assert launches == [*measured, "encode_tiles", "decode_tiles"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_prepare_writes_both_padded_layouts_at_once(recipe, launches):
    x = probes.values((135, 250), torch.float32)
    for encoding in dict.fromkeys(RECIPES[recipe]):
        given = encoding._replace(scale=probes.scales(x.shape, encoding.grid))
        for pair in ((given, given), (given, encoding), (encoding, contract.flipped(encoding))):
            for view in (x.t().contiguous().t(), x):
                made = kernels.prepare(view, *pair)
                assert [each.qdata.stride() for each in made] == [(256, 1), (1, 144)]
                for actual, each in zip(made, pair, strict=True):
                    assert probes.same_cast(actual, casts.padded_cast(x, (144, 256), each))
        launches.clear()
        kernels.prepare(x, *pair)
        measured = ["measure_tiles"] if recipe in ("tensorwise", "rowwise") else []
        assert launches == [*measured, "encode_tiles"]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("sizes", [(7, 40, 50), (150, 200, 130)], ids=str)
def test_the_three_products_of_a_linear_layer(recipe, sizes, launches):
    contract.check_linear(kernels, recipe, sizes, torch.float32)
    assert launches.count("product_tiles") >= 3


@pytest.mark.parametrize("sm", [80, 89])
@pytest.mark.parametrize("grid", [None, ((1, 0), (None, 0)), ((128, 5), (96, 0))], ids=str)
def test_weight_only_products(grid, sm, monkeypatch):
    cuda_rules.pretend(monkeypatch, cards.nvidia(sm))
    for rows, dtype in ((1, torch.float32), (20, torch.float16)):
        x, bias = probes.normal((300, rows)).t().to(dtype), probes.normal([260]).to(dtype)[::2]
        weights = probes.factor((130, 300), E4M3, grid, 1).t()
        assert_product(kernels.matmul(x, weights, dtype, bias), x, weights, dtype, bias)


def test_float8_operands_on_tensor_cores(monkeypatch):
    cuda_rules.pretend(monkeypatch, cards.nvidia(89))
    a = probes.factor((1200, 100), E5M2, grid_of((1, 32), 2), 1)
    b = probes.factor((140, 100), E4M3, grid_of((128, 128), 2), 2).t()
    assert_product(kernels.matmul(a, b, torch.float32), a, b, torch.float32)


def test_strides_beyond_32_bits():
    storage = torch.empty(2**31 + 64, dtype=torch.uint8).view(E4M3)
    qdata = storage.as_strided((3, 64), (2**30, 1)).copy_(probes.normal((3, 64)))
    scaled = Scaled(qdata, torch.tensor(2.0), None)
    assert_identical(kernels.dequantize(scaled, torch.float32), qdata.float() * 2)


def test_a_wrong_kernel_warns_and_the_reference_stands_in(monkeypatch):
    x, encoding = probes.normal((5, 64)), RECIPES["mxfp8"][0]
    with monkeypatch.context() as patch:
        patch.setattr(trust, "verdicts", {})
        patch.setitem(casts.tiles.RULE_IDS, "mx", 0)
        with pytest.warns(RuntimeWarning, match="does not match the reference"):
            actual = kernels.quantize(x, encoding)
    assert probes.same_cast(actual, reference.quantize(x, encoding))
