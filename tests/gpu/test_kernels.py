"""The kernels on a real GPU. A fall-back from a tuned kernel is a failure here."""

import pytest
import torch

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.cast import cast_on, for_transpose, with_scale
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import CastState, Computed, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.computed import ACTIVATIONS
from float8_scalar.nn import grouped_mm
from tests.gpu.support import SUM_ERROR, captured
from tests.kernels import contract
from tests.kernels.contract import BLOCKS, DTYPES, E4M3, E5M2, RECIPES

pytestmark = pytest.mark.gpu


@pytest.fixture
def casts(device):
    def quantize(x, cast):
        if isinstance(cast.scale, torch.Tensor):
            cast = with_scale(cast, cast.scale.to(device))
        return kernels.quantize(x.to(device), cast)

    return quantize, lambda scaled, dtype: kernels.dequantize(probes.moved(scaled, device), dtype)


def assert_near(actual, expected, tolerance):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.cpu().float() - wanted.cpu().float()).norm() <= tolerance * wanted.norm().item()


def test_check_device(device):
    assert [check for check in kernels.check_device(device) if not check.ok] == []


@pytest.mark.parametrize("dtype", FORMATS, ids=str)
def test_casts_match_ml_dtypes(casts, dtype):
    pytest.importorskip("ml_dtypes")
    for wide in DTYPES:
        contract.check_every_input(casts[0], dtype, wide)
        contract.check_every_code(casts[1], dtype, wide)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_each_granularity_matches_the_cpu(casts, block):
    x = probes.values((1040, 2064), torch.bfloat16)
    contract.check_cast(*casts, x, cast_on(E4M3, grid_of(block, 2)))


def test_any_shape_and_grid_match_the_cpu(casts):
    for seed in range(20):
        contract.check_cast(*casts, *contract.random_cast(seed))


@pytest.mark.parametrize("rule", ["amax", "pow2", "mx"])
def test_a_block_with_nothing_finite_gets_the_least_scale(casts, rule):
    x = probes.values((48, 64), torch.float32)
    x[1] = torch.nan
    for block in ((1, 1), (1, 32)):
        contract.check_cast(*casts, x, cast_on(E4M3, grid_of(block, 2), rule))


def test_more_than_2_to_the_31_elements(device):
    if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GiB of free GPU memory")
    x = torch.zeros(
        2**18 + 16 if device.type == "cuda" else 32, 8192, dtype=torch.bfloat16, device=device
    )
    x[-16:] = tail = probes.normal((16, 8192)).to(x.dtype)
    cast = cast_on(E4M3, None)
    scaled, expected = kernels.quantize(x, cast), reference.quantize(tail, cast)
    contract.assert_identical(scaled.qdata[-16:], expected.qdata)
    decoded = kernels.dequantize(scaled, x.dtype)[-16:]
    contract.assert_identical(decoded, reference.dequantize(expected, x.dtype))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("sizes", "dtype"), [((7, 40, 50), torch.float32), ((512, 512, 1024), torch.bfloat16)], ids=str
)
def test_the_three_products_of_a_linear_layer(device, recipe, sizes, dtype):
    contract.check_linear(kernels, recipe, sizes, dtype, device, sum_error=SUM_ERROR)


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_one_pass_casts_match_the_reference(device, dtype):
    x = probes.values((2100 if device.type == "cuda" else 50, 1030), torch.bfloat16).to(device)
    guess = kernels.new_guesses(1, device)[0]
    for rule, past in (("speculative", 0), ("speculative", 0), ("delayed", 0), ("delayed", 3)):
        cast, state = (
            cast_on(dtype, None, rule),
            CastState(guess, x.new_full((), past).float()),
        )
        with f8.use_kernels("triton_tensor_cast"):
            actual = kernels.prepare(x, cast, cast, state)
        with f8.use_kernels("reference"):
            expected = kernels.prepare(x, cast, cast, state)
        assert all(
            probes.identical(a, e) for a, e in zip(actual, expected, strict=True) if e is not None
        )


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_fused_casts_are_within_one_code(device, recipe, activation):
    gate, up, grad = (3 * probes.normal((300, 256), i).to(device, torch.bfloat16) for i in range(3))
    cast = RECIPES[recipe][-1]
    for extra, states in ((None, [CastState()]), (grad, [CastState()] * 2)):
        arguments = Computed(gate, up, activation, extra), cast, for_transpose(cast), *states
        actual = kernels.prepare_each(*arguments)
        with f8.use_kernels("reference"):
            for made, expected in zip(actual, kernels.prepare_each(*arguments), strict=True):
                assert all(map(probes.within_one_code, made[:2], expected))


@pytest.mark.parametrize("rows", [1, 40, 300])
def test_weight_only_products(device, rows):
    x = probes.normal((rows, 576)).bfloat16()
    weights = probes.quantized((1000, 576), E4M3, grid_of((128, 128), 2), 1)
    actual = kernels.linear(x.to(device), probes.moved(weights, device).t())
    contract.assert_product(actual, x, weights.t(), x.dtype, sum_error=SUM_ERROR)


def gradients(function, shapes, device, *extra, dtype=torch.bfloat16):
    *inputs, grad = (
        probes.normal(shape, seed).to(device, dtype).requires_grad_()
        for seed, shape in enumerate(shapes)
    )
    out = function(*inputs, *(each.to(device) for each in extra))
    return out, *torch.autograd.grad(out, inputs, grad)


def test_grouped_mm_matches_the_cpu(device):
    shapes, offsets = ((200, 72), (4, 50, 72), (200, 50)), torch.tensor([5, 5, 133, 197])
    actual, expected = (gradients(grouped_mm, shapes, d, offsets) for d in (device, "cpu"))
    assert_near(actual, expected, 0.01)


@pytest.mark.parametrize("recipe", RECIPES)
def test_inductor_matches_the_cpu(device, backend, recipe):
    def layer(x, weight):
        return f8.linear(x, weight, None, recipe)

    torch.compiler.reset()
    shapes = ((250, 512), (520, 512), (250, 520))
    # Inductor divides exactly only by powers of two. Under other scales, one bfloat16 value in
    # sixteen can lie on a tie, and rounding those the other way moves a product by 2%.
    dtype = torch.float32 if RECIPES[recipe][0].scale == "amax" else torch.bfloat16
    actual = gradients(
        torch.compile(layer, backend=backend, fullgraph=True), shapes, device, dtype=dtype
    )
    assert_near(actual, gradients(layer, shapes, "cpu", dtype=dtype), 0.01)


@pytest.mark.parametrize("recipe", [*RECIPES, "speculative"])
def test_a_step_replays_in_a_cuda_graph(device, recipe):
    x, weight = (
        probes.normal((512, 512), seed).to(device, torch.bfloat16).requires_grad_()
        for seed in (0, 1)
    )

    def step():
        out = f8.linear(x, weight, None, recipe)
        return out.detach(), *torch.autograd.grad(out, (x, weight), out.detach())

    replay = captured(step, device)
    x.detach().mul_(37)
    assert_near(replay(), step(), 1e-6)


def test_a_repeated_launch_follows_its_arguments_addresses(device):
    """Triton builds other code for an input that is off a 16-byte boundary."""
    memory, cast = probes.normal((256 * 256 + 8,)).to(device, torch.bfloat16), cast_on(E4M3, None)
    for start in (0, 8, 1, 0, 1):
        x = memory[start : start + 256 * 256].view(256, 256)
        actual = kernels.prepare(x, cast, cast)
        assert probes.identical(actual.columns, reference.quantize(x, cast))
