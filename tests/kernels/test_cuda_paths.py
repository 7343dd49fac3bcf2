"""The GPU paths' own argument preparation, on CPU data, against a checker of CUDA's rules."""

import random
import sys

import pytest
import torch
from torch.torch_version import TorchVersion

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.cast import cast_on
from float8_scalar.kernels import Scaled, compat, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.cuda import gpus, scaled_mm
from tests.kernels import contract, cuda_rules
from tests.kernels.contract import DTYPES, E4M3, E5M2, RECIPES, assert_product
from tests.support import relative_error

pytestmark = pytest.mark.filterwarnings("error:float8_scalar's")


@pytest.fixture
def on_card(monkeypatch):
    return lambda sm, **k: cuda_rules.pretend(monkeypatch, gpus.nvidia(sm, triton=False, **k))


@pytest.mark.parametrize("sm", [80, 89, 90, 100])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_7_tokens_and_50_features_in_all_three_products(on_card, sm, recipe, dtype):
    calls = on_card(sm)
    contract.check_linear(kernels, recipe, (7, 40, 50), dtype)
    if sm > 80 and recipe in ("tensorwise", "rowwise"):
        has_float32 = sm == 90 or torch.__version__ >= "2.14"
        fused = gpus.nvidia(sm).cutlass and (has_float32 or dtype != torch.float32)
        assert calls == [recipe if fused else "tensorwise"] * 3
    else:
        assert set(calls) == ({"1x32"} if (sm, recipe) == (100, "mxfp8") else set())


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("sizes", [(0, 32, 16), (1, 1, 1), (16, 0, 5), (200, 300, 130)], ids=str)
def test_degenerate_and_ragged_sizes(on_card, recipe, sizes):
    for sm in (90, 100):
        on_card(sm)
        contract.check_linear(kernels, recipe, sizes, torch.bfloat16)


@pytest.mark.parametrize(("cuda", "kinds"), [((12, 9), {"blockwise", "1x128"}), ((12, 8), set())])
def test_block_scales_use_cublas_where_it_has_them(on_card, cuda, kinds):
    calls = on_card(90, cuda=cuda)
    contract.check_linear(kernels, "blockwise", (250, 512, 510), torch.bfloat16)
    assert set(calls) == kinds


def test_128x128_scales_are_padded_where_k_is_no_multiple_of_512(on_card):
    calls = on_card(90)
    contract.check_linear(kernels, "blockwise", (250, 384, 640), torch.bfloat16)
    assert calls == ["padded blockwise", "padded blockwise", "1x128"]


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950", "gfx1200", "gfx1201"])
@pytest.mark.parametrize("recipe", ["tensorwise", "speculative", "rowwise"])
def test_amd_gpus_get_the_formats_that_they_multiply(monkeypatch, architecture, recipe):
    expected = linear_results(recipe, torch.bfloat16)
    calls = cuda_rules.pretend(monkeypatch, gpus.amd(architecture, triton=False))
    actual = linear_results(recipe, torch.bfloat16)
    assert len(calls) == 3 and max(map(relative_error, actual, expected)) < 0.1


@pytest.mark.parametrize(
    ("platform", "version", "sm", "cuda", "kind"),
    [
        ("win32", "2.13.0", 120, (13, 0), "tensorwise"),
        ("linux", "2.11.0+cu130", 89, (13, 0), "tensorwise"),
        ("linux", "2.13.0+cu126", 89, (12, 6), "rowwise"),
        ("linux", "2.11.0", 90, (12, 8), "rowwise"),
        ("linux", "2.13.0", 103, (12, 8), "tensorwise"),
        ("linux", "2.13.0", 103, (13, 0), "rowwise"),
        ("linux", "2.13.0", 110, (13, 0), "tensorwise"),
        ("linux", "2.13.0", 121, (12, 9), "tensorwise"),
        ("linux", "2.13.0", 121, (13, 0), "rowwise"),
        ("linux", "2.13.0", 130, (13, 0), "tensorwise"),
    ],
    ids=str,
)
def test_the_rowwise_kernel_is_called_only_where_it_is_known_to_be_safe(
    monkeypatch, platform, version, sm, cuda, kind
):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        patch.setattr(torch, "__version__", TorchVersion(version))
        gpu = gpus.nvidia(sm, cuda, triton=False)
    calls = cuda_rules.pretend(monkeypatch, gpu)
    contract.check_linear(kernels, "rowwise", (7, 40, 50), torch.bfloat16)
    assert calls == [kind] * 3


def test_one_block_along_the_sum_is_not_passed_off_as_rowwise(on_card):
    calls = on_card(90)
    a, b = (probes.quantized((32, 128), E5M2 if i else E4M3, ((1, 0), (128, 0)), i) for i in (0, 1))
    assert_product(kernels.matmul(a, b.t(), torch.float32), a, b.t(), torch.float32)
    assert not calls


@pytest.mark.parametrize("shape", [(128, 4), (16, 1), (272, 33)], ids=str)
def test_mx_scales_are_ordered_as_torchao_orders_them(shape):
    from torchao.prototype.mx_formats.utils import to_blocked

    exponents = torch.randint(1, 255, shape, dtype=torch.uint8)
    expected = to_blocked(exponents).flatten()
    assert torch.equal(scaled_mm.swizzled(exponents).view(torch.uint8), expected)
    assert torch.equal(cuda_rules.unswizzled(expected, *shape), 2 ** (exponents.double() - 127))


def test_mx_kernel_is_not_given_scales_that_are_not_powers_of_two(on_card):
    calls = on_card(100)
    x = probes.normal((32, 64))
    scaled, _, _ = kernels.prepare(x, cast_on(E4M3, grid_of((1, 32), 2), "amax"), None)
    assert_product(kernels.matmul(scaled, scaled.t(), x.dtype), scaled, scaled.t(), x.dtype)
    assert not calls


def test_prepared_mx_operands_decode(on_card):
    on_card(100)
    x, cast = probes.normal((32, 64)), RECIPES["mxfp8"][0]
    expected = reference.dequantize(reference.quantize(x, cast), x.dtype)
    assert torch.equal(kernels.dequantize(kernels.prepare(x, cast, None)[0], x.dtype), expected)


def test_any_operands_obey_the_rules(on_card):
    calls = on_card(90)
    grids = (None, None, grid_of((1, None), 2), grid_of((1, None), 2), ((8, 3), (None, 0)))
    for seed in range(300):
        rng = random.Random(seed)
        m, k, n = (rng.choice((1, 7, 16, 32, 50)) for _ in range(3))
        operands = []
        for shape in ((m, k), (n, k)):
            dtype, grid = rng.choice((E4M3, E4M3, E5M2)), rng.choice(grids)
            qdata = contract.random_view(rng, lambda s, d=dtype: probes.normal(s).to(d), shape)
            scale = contract.random_view(rng, probes.normal, probes.scales(shape, grid).shape)
            usual = Scaled(qdata, scale, grid)
            operands.append(rng.choice([usual] * 5 + [contract.random_scaled(rng, shape, True)]))
        a, b, dtype = operands[0], operands[1].t(), rng.choice(DTYPES)
        bias = rng.choice((None, contract.random_view(rng, probes.normal, [n]).to(dtype)))
        assert_product(kernels.matmul(a, b, dtype, bias), a, b, dtype, bias)
    assert calls.count("tensorwise") > 50 and calls.count("rowwise") > 10


def test_a_padded_operand_meets_a_plain_one(on_card):
    on_card(90)
    x, w = probes.normal((7, 40)), probes.normal((50, 40), 1)
    cast = cast_on(E4M3, grid_of((1, None), 2), probes.scales(w.shape, grid_of((1, None), 2)))
    padded, exact = kernels.prepare(w, cast, None)[0], reference.quantize(w, cast)
    assert padded.qdata.shape == (64, 48)
    assert_product(kernels.matmul(x, padded.t(), x.dtype, shape=(7, 50)), x, exact.t(), x.dtype)
    assert_product(kernels.matmul(padded, x.t(), x.dtype, shape=(50, 7)), exact, x.t(), x.dtype)


def test_prepared_operands_reach_the_kernel_without_a_copy(on_card, monkeypatch):
    on_card(90)
    seen, checked = [], compat.scaled_mm
    monkeypatch.setattr(compat, "scaled_mm", lambda *a, **k: seen.extend(a[:2]) or checked(*a, **k))
    cast = cast_on(E4M3, None)
    g, x = (kernels.prepare(probes.normal(s), None, cast)[1] for s in ((7, 50), (7, 40)))
    kernels.matmul(g.t(), x, torch.bfloat16, shape=(50, 40))
    assert [t.data_ptr() for t in seen[-2:]] == [g.qdata.data_ptr(), x.qdata.data_ptr()]


@pytest.mark.parametrize(
    "change",
    [
        {"a": torch.ones(7, 32).to(E5M2), "b": torch.ones(48, 32).to(E5M2).t()},
        {"b": torch.ones(50, 32).to(E4M3).t()},
        {"b": torch.ones(32, 48).to(E4M3)},
        {"scale_a": torch.ones(7, 1)},
        {"scale_a": torch.ones((), dtype=torch.float64)},
        {"bias": torch.ones(48)},
    ],
    ids=lambda change: "-".join(change),
)
def test_the_checker_refuses_what_cuda_refuses(change):
    valid = {"a": torch.ones(7, 32).to(E4M3), "b": torch.ones(48, 32).to(E4M3).t()}
    valid |= {"scale_a": torch.ones(()), "scale_b": torch.ones(()), "bias": None}
    valid |= {"out_dtype": torch.float32, "use_fast_accum": False}
    assert (cuda_rules.scaled_mm(gpus.nvidia(90), [], **valid) == 32).all()
    with pytest.raises(cuda_rules.Refused):
        cuda_rules.scaled_mm(gpus.nvidia(90), [], **valid | change)


@pytest.mark.parametrize(
    ("recipe", "capability", "name"),
    [
        ("tensorwise", (8, 9), "scaled_mm_tensorwise"),
        ("tensorwise", (8, 0), "triton"),
        ("tensorwise", (7, 5), "dequantize"),
        ("rowwise", (9, 0), "scaled_mm_rowwise"),
        ("blockwise", (9, 0), "scaled_mm_blockwise"),
        ("blockwise", (8, 9), "triton"),
        ("mxfp8", (9, 0), "triton"),
        ("mxfp8", (10, 0), "scaled_mm_mx"),
    ],
)
def test_describe_answers_for_an_absent_gpu(recipe, capability, name):
    layer = f8.nn.Linear(4096, 4096, device="meta", dtype=torch.bfloat16, recipe=recipe)
    rows = f8.describe(layer, capability=capability).splitlines()[1:4]
    assert [row.split()[2] for row in rows] == [name] * 3


def test_the_kernel_for_plain_inputs_depends_on_their_rows():
    recipe = f8.Recipe(output=(None, f8.Cast(block=(1, None))))
    layer = f8.nn.Linear(4096, 4096, device="meta", dtype=torch.bfloat16, recipe=recipe)
    rows = (1, 2, 128, 129)
    names = [f8.describe(layer, m, capability=(9, 0)).splitlines()[1].split()[2] for m in rows]
    assert names == ["triton_gemv", "triton_split_k", "triton_split_k", "dequantize"]


def linear_results(recipe, dtype):
    shapes = ((7, 40), (50, 40), (50,), (7, 50))
    *inputs, grad = (probes.normal(s, i).to(dtype).requires_grad_() for i, s in enumerate(shapes))
    out = f8.linear(*inputs, recipe)
    return out, *torch.autograd.grad(out, inputs, grad)


@pytest.mark.parametrize("sm", [89, 100])
@pytest.mark.parametrize("recipe", [*RECIPES, "rowwise_with_gw_hp"])
def test_linear_gives_the_cpu_results_on_a_card(on_card, recipe, sm):
    expected = linear_results(recipe, torch.bfloat16)
    calls = on_card(sm)
    torch.testing.assert_close(
        linear_results(recipe, torch.bfloat16), expected, rtol=0.016, atol=0.03
    )
    if recipe in ("tensorwise", "rowwise"):
        assert calls == [recipe if gpus.nvidia(sm).cutlass else "tensorwise"] * 3
