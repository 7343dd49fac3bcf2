"""The products for processors with bfloat16 instructions. The oracle is float64.

The extension's run with the instructions emulated, and also as built if the processor has them.
"""

import importlib.util
import math
import random
import subprocess
import sysconfig
from pathlib import Path

import pytest
import torch

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.blocks import grid_of, scale_shape
from float8_scalar.kernels import Scaled, selection
from float8_scalar.kernels.checks import probes, self_check
from float8_scalar.kernels.cpu import extension
from float8_scalar.kernels.cuda import gpus
from float8_scalar.kernels.generic import bfloat16_product
from tests.kernels import cuda_rules
from tests.kernels.contract import DTYPES, E4M3, E5M2, assert_product, random_view

BF16 = torch.bfloat16
SOURCES = Path(kernels.__file__).with_name("csrc")
pytestmark = pytest.mark.filterwarnings("error:float8_scalar's")


@pytest.fixture(scope="module")
def emulating(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emulating")
    build = ["cc", "-fPIC", "-O1", "-w", f"-I{SOURCES}", f"-I{sysconfig.get_path('include')}"]
    header = Path(__file__).with_name("emulated_bf16.h")
    subprocess.run(
        [*build, "-c", "-include", header, SOURCES / "product_bf16.c"], cwd=folder, check=True
    )
    others = [path for path in SOURCES.glob("*.c") if path.name != "product_bf16.c"]
    link = [
        "-shared",
        "-D__builtin_cpu_supports(name)=1",
        "product_bf16.o",
        "-lm",
        "-o",
        "_native.so",
    ]
    subprocess.run([*build, *others, *link], cwd=folder, check=True)
    spec = importlib.util.spec_from_file_location("_native", folder / "_native.so")
    module = importlib.util.module_from_spec(spec)
    module.limit_instructions(1)
    return module


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    cuda_rules.forget(monkeypatch)
    monkeypatch.setattr(bfloat16_product, "MIN_ROWS", 1)
    monkeypatch.setattr(bfloat16_product, "MIN_WEIGHTS", 1)


REAL = [f"{name} as built" for name in ("bf16", "amx") if extension.has(name)]


@pytest.fixture(params=["bf16", "amx", *REAL])
def kernel(request, monkeypatch):
    if request.param not in REAL:
        monkeypatch.setattr(extension, "native", request.getfixturevalue("emulating"))
    with f8.use_kernels(name := f"cpu_{request.param.split()[0]}", "cpu_dequantize") as ran:
        yield
    assert ran["product"] == {name}


def operand(rng, shape, block, offset=0):
    """With K last, and rows that may be apart."""
    grid = grid_of(block, 2)
    grid = grid and ((grid[0][0], offset % (grid[0][0] or 1)), grid[1])
    values = probes.normal((shape[0], shape[1] + rng.choice((0, 0, 5))), rng.randrange(99))
    scale = random_view(rng, probes.normal, scale_shape(shape, grid))
    return Scaled(values.to(rng.choice((E4M3, E5M2)))[:, : shape[1]], scale, grid)


@pytest.mark.usefixtures("kernel")
def test_any_shape_and_grid():
    for seed in range(80):
        rng = random.Random(seed)
        m, k, n = (rng.choice(each) for each in ((1, 4, 7, 33), (2, 31, 64, 97, 300), (1, 6, 37)))
        m, k = rng.choice(((m, k),) * 6 + ((290, k), (m, 2200)))
        width, dtype = rng.choice((32, 96, 128)), rng.choice(DTYPES)
        blocks = (None, (1, None), (1, width), (5, width), (None, width))
        a = rng.choice(
            (probes.normal((m, k)).to(BF16), operand(rng, (m, k), rng.choice(blocks), 2))
        )
        b = operand(rng, (n, k), rng.choice(blocks), 3).t()
        bias = rng.choice((None, probes.normal([n]).to(dtype)))
        assert_product(kernels.matmul(a, b, dtype, bias), a, b, dtype, bias)


@pytest.mark.usefixtures("kernel")
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_code_at_every_place_of_a_vector(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype)
    for place in range(0, 70, 3):
        qdata = torch.zeros(256, 70, dtype=dtype)
        qdata[:, place] = codes
        x = torch.arange(1.0, 71)[None].to(BF16)
        actual = kernels.matmul(x, Scaled(qdata.t(), torch.ones(()), None), torch.float32)
        torch.testing.assert_close(
            actual[0], codes.float() * (place + 1), rtol=0, atol=0, equal_nan=True
        )


@pytest.mark.usefixtures("kernel")
def test_a_served_layer_and_a_token_that_is_not_finite():
    with f8.use_kernels("reference"):
        layer = f8.quantize_(torch.nn.Linear(70, 40).to(BF16))
    x = probes.normal((2, 5, 70)).to(BF16)
    x[0, 1, 69] = math.inf
    with torch.no_grad():
        first, bound = layer(x), layer(x)
    assert first.isfinite().all(2).sum() == 9 and torch.equal(
        first.nan_to_num(), bound.nan_to_num()
    )
    weight = Scaled(layer.weight.qdata, layer.weight.scale, grid_of((1, None), 2)).t()
    assert_product(first[1], x[1], weight, BF16, layer.bias)


@pytest.fixture
def has_instructions(monkeypatch):
    monkeypatch.setattr(bfloat16_product, "cpu_has", lambda *_: True)


@pytest.mark.usefixtures("has_instructions")
@pytest.mark.parametrize("sm", [None, 90])
def test_torchs_bfloat16_kernel_takes_only_exact_terms(sm, monkeypatch):
    monkeypatch.setattr(bfloat16_product, "SLAB", 2**8)
    if sm:
        cuda_rules.pretend(monkeypatch, gpus.nvidia(sm, triton=False))
    rng, bias = random.Random(0), probes.normal([600]).to(BF16)
    with f8.use_kernels("bfloat16") as ran:
        for blocks in ((None, None), ((1, None), (4, None)), ((1, 32), (1, None))):
            a, b = operand(rng, (20, 70), blocks[0]), operand(rng, (600, 70), blocks[1]).t()
            if blocks[0] == (1, 32):
                a = a._replace(scale=a.scale.abs().to(torch.float8_e8m0fnu))
            assert_product(kernels.matmul(a, b, BF16, bias), a, b, BF16, bias, roundings=2)
        if sm is None:
            x = probes.normal((20, 70)).to(BF16)
            assert_product(kernels.matmul(x, b, BF16), x, b, BF16)
    assert ran["product"] == {"bfloat16"}
    a = operand(rng, (20, 70), (1, 32))
    with f8.use_kernels("bfloat16", "dequantize") as ran:
        assert_product(kernels.matmul(a, b, BF16), a, b, BF16)
    assert ran["product"] == {"dequantize"}


@pytest.mark.usefixtures("has_instructions")
@pytest.mark.parametrize("instructions", [0, 1])
def test_the_extension_scales_bfloat16_sums_as_torchs_ops_do(instructions, monkeypatch):
    rng, found, calls, native = random.Random(0), [], [], extension.native
    for n in (1, 7, 16, 45):
        for blocks in ((None, None), ((1, None), (1, None)), ((3, None), (4, None))):
            a, b = operand(rng, (9, 20), blocks[0]), operand(rng, (n, 20), blocks[1]).t()
            a.qdata.view(torch.uint8)[2, 3] = 0xFF
            bias = probes.values((1, 2 * n), BF16)[0, ::2]
            calls += [(a, b, BF16, bias), (a, b._replace(scale=b.scale * 1e37), BF16)]
    native.limit_instructions(instructions)
    try:
        for built in (native, None):
            monkeypatch.setattr(extension, "native", built)
            with f8.use_kernels("bfloat16"):
                found.append([kernels.matmul(*call) for call in calls])
    finally:
        native.limit_instructions(len(extension.INSTRUCTION_SETS))
    torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True)


@pytest.mark.usefixtures("has_instructions")
def test_a_float32_result_gets_no_bfloat16_rounding():
    rng = random.Random(0)
    a, b = operand(rng, (40, 70), None), operand(rng, (30, 70), (1, None)).t()
    with f8.use_kernels("bfloat16", "dequantize"):
        assert_product(kernels.matmul(a, b, torch.float32), a, b, torch.float32)


@pytest.mark.usefixtures("has_instructions")
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_torchs_own_float8_product(dtype):
    rng, bias = random.Random(1), probes.normal([30]).to(dtype)
    a, b = operand(rng, (70, 40), None).t(), operand(rng, (30, 70), None).t()
    with f8.use_kernels("onednn") as ran:
        assert_product(kernels.matmul(a, b, dtype, bias), a, b, dtype, bias)
    assert ran["product"] == {"onednn"}


@pytest.mark.usefixtures("has_instructions")
@pytest.mark.parametrize(("sm", "first"), [(None, "cpu_fused"), (90, "scaled_mm_tensorwise")])
@pytest.mark.parametrize(("rival_takes", "wins"), [(0.5, True), (0.95, False)])
def test_a_rival_must_be_clearly_faster_at_the_calls_size(
    sm, first, rival_takes, wins, monkeypatch
):
    if sm:
        cuda_rules.pretend(monkeypatch, gpus.nvidia(sm, triton=False))
    sizes, rows = [], 200 if sm else 20

    def time_of(device, call):
        sizes.append(call().shape)
        return rival_takes if call.func is bfloat16_product.run else 1.0

    def winner(rows):
        a, b = (probes.quantized((n, 48), E4M3, None, 0) for n in (rows, 100))
        with f8.use_kernels(first, "bfloat16") as ran:
            kernels.matmul(a, b.t(), BF16)
        return ran["product"].pop()

    monkeypatch.setattr(self_check, "time_of", time_of)
    assert winner(rows) == winner(rows + 1) == ("bfloat16" if wins else first)
    assert sizes == [(256 if sm else 32, 128)] * 2
    selection.chosen.clear()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert winner(rows) == first
