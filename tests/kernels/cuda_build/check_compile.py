"""Compiles each kernel for real cards, as the library's own launches specialise it."""

import re

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import Encoding, probes
from float8_scalar.kernels.cuda import cards, triton_product, trust
from tests.kernels import contract
from tests.kernels.contract import E4M3, E5M2, RECIPES

# The least that a block may use on SM 8.0 and later, which is SM 8.6's and 8.9's limit.
SHARED_MEMORY = 99 * 1024


class Compiler:
    """Stands in for Triton's driver, and keeps each launch's instructions without running it."""

    def __init__(self, sm):
        self.card, self.ptx = cards.nvidia(sm), []

    def get_current_target(self):
        return GPUTarget("cuda", self.card.sm, 32)

    def get_current_device(self):
        return self.card.sm  # Triton keeps one cache per device

    def get_current_stream(self, device):
        return 0

    def launch(self, kernel, programs, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=(programs,), **constants)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY
        self.ptx.append(set(re.findall(r"[a-z]+(?:\.[\w:]+)+", compiled.asm["ptx"])))


@pytest.fixture(params=[80, 89, 90, 100], ids="sm{}".format)
def compiler(request, monkeypatch):
    compiler = Compiler(request.param)
    monkeypatch.setattr(driver, "_active", compiler)
    monkeypatch.setattr(cards, "card_of", lambda x: compiler.card)
    monkeypatch.setattr(trust, "launch", compiler.launch)
    monkeypatch.setattr(trust, "run_if_trusted", lambda *arguments: arguments[-1]())
    return compiler


def uses(ptx, instruction):
    return any(instruction in used for used in ptx)


def assert_exact_and_vectorised(ptx, card, dtype):
    assert uses(ptx, "div.rn.f32") and not uses(ptx, "div.full") and not uses(ptx, ".ftz")
    assert uses(ptx, "ld.global.v4") and not uses(ptx, "st.global.b8")
    # A conversion by way of float16 would round twice.
    direct = f"cvt.rn.satfinite.{'e4m3' if dtype == E4M3 else 'e5m2'}x2.f32"
    assert uses(ptx, direct) == card.rounds(dtype) and not uses(ptx, "x2.f16x2")


@pytest.mark.parametrize("encoding", dict.fromkeys(sum(RECIPES.values(), ())), ids=str)
def test_training_casts(compiler, encoding):
    x = torch.empty(512, 1024, dtype=torch.bfloat16)
    kernels.prepare(x, encoding, contract.flipped(encoding))
    assert_exact_and_vectorised(compiler.ptx[-1], compiler.card, encoding.dtype)


@pytest.mark.parametrize(
    ("dtype", "block"),
    list(zip(FORMATS, [(1, None), None, (256,), (128, 128)], strict=True)),
    ids=str,
)
def test_single_casts_and_decoding(compiler, dtype, block):
    x = torch.empty(512, 1024)
    scaled = kernels.quantize(x, Encoding(dtype, grid_of(block, 2)))
    assert_exact_and_vectorised(compiler.ptx[-1], compiler.card, dtype)
    kernels.dequantize(scaled, torch.bfloat16)
    assert uses(compiler.ptx[-1], "st.global.v4")


def test_sizes_of_one_and_given_scales(compiler):
    """Triton turns an argument of 1 into a constant, which has fewer methods than a tensor."""
    x, given = torch.empty(1, 1, dtype=torch.float16), Encoding(E5M2, None, torch.ones(()))
    kernels.amax(x, None)
    scaled = kernels.quantize(x, given)
    kernels.dequantize(scaled, x.dtype)
    triton_product.matmul(scaled, scaled, x.dtype, x[0], compiler.card)
    assert len(compiler.ptx) == 4


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_block_products_use_tensor_cores(compiler, recipe):
    a, b = (probes.factor((256, 512), e.dtype, e.grid, 0) for e in RECIPES[recipe][:2])
    triton_product.matmul(a, b, torch.bfloat16, None, compiler.card)
    wanted = {80: "f16.f16.f32", 89: "e4m3.e4m3", 90: "wgmma.mma_async", 100: "kind::f8f6f4"}
    assert uses(compiler.ptx[-1], wanted[compiler.card.sm])


@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.bfloat16), (40, torch.float32)], ids=str)
def test_weight_only_products(compiler, rows, dtype):
    weights = probes.factor((256, 512), E4M3, grid_of((1, None), 2), 0)
    kernels.matmul(torch.empty(rows, 512, dtype=dtype), weights.t(), dtype, torch.empty(256))
    assert uses(compiler.ptx[-1], "mma")


def test_amd_cards_get_a_precision_that_their_triton_has(monkeypatch):
    from triton.backends.amd.compiler import HIPOptions

    seen = {}
    monkeypatch.setattr(trust, "launch", lambda *arguments, **constants: seen.update(constants))
    card = cards.Card("gfx942", 0, (), (0, 0), triton=True)
    weights = probes.factor((32, 64), E4M3, None, 0)
    triton_product.matmul(torch.empty(1, 64), weights, torch.float32, None, card)
    assert seen["PRECISION"] in HIPOptions.allowed_dot_input_precisions
