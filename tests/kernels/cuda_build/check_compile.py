"""Compiles each kernel for real GPUs, as the library's own launches specialise it."""

import copy
import re
import subprocess

import pytest
import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.blocks import grid_of, scale_shape
from float8_scalar.cast import cast_on, for_transpose
from float8_scalar.formats import FORMATS
from float8_scalar.kernels import CastState, Computed, compat, reference
from float8_scalar.kernels.checks import probes
from float8_scalar.kernels.computed import COMPACT_GRID
from float8_scalar.kernels.cuda import gpus, launching
from float8_scalar.kernels.works.attention import GRID, attend
from float8_scalar.kernels.works.grouped import grouped_matmul
from tests.kernels import cuda_rules
from tests.kernels.contract import E4M3, E5M2, RECIPES

# The least that a block may use on SM 8.0 and later, which is SM 8.6's and 8.9's limit.
SHARED_MEMORY = 99 * 1024
WITH_TMA = 227 * 1024  # on SM 9.0 and 10.0, the only ones for which such kernels are built


class Compiler:
    """Stands in for Triton's driver, and keeps each launch's instructions without running it."""

    def __init__(self, sm):
        self.gpu, self.ptx = gpus.nvidia(sm), []

    def get_current_target(self):
        return GPUTarget("cuda", self.gpu.sm, 32)

    def get_current_device(self):
        return self.gpu.sm  # Triton keeps one cache per device

    def get_current_stream(self, device):
        return 0

    def launch(self, kernel, device, programs, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=(programs,), **constants)
        assert compiled.metadata.shared <= (WITH_TMA if constants.get("TMA") else SHARED_MEMORY)
        assert spilled_bytes(compiled) == 0, (kernel.__name__, constants)
        self.ptx.append(re.findall(r"[a-z]+(?:\.[\w:]+)+", compiled.asm["ptx"]))

    def autotune(self, launcher, arguments):
        for tile in launcher.tiles[1:]:
            launch_with(tile, launcher, arguments)
        return launcher.tiles[0]


def launch_with(tile, launcher, arguments):
    trial = copy.copy(launcher)
    trial.tiles = (tile,)
    trial(*arguments)


def spilled_bytes(compiled):
    (cubin,) = (path for name, path in compiled.metadata_group.items() if name.endswith(".cubin"))
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compiling_for(sm, monkeypatch):
    monkeypatch.setattr(compat, "assert_async", lambda *_: None)
    compiler = Compiler(sm)
    cuda_rules.assume_sound(monkeypatch)
    monkeypatch.setattr(driver, "_active", compiler)
    monkeypatch.setattr(gpus, "gpu_at", lambda device: compiler.gpu)
    monkeypatch.setattr(launching, "launch", compiler.launch)
    monkeypatch.setattr(launching, "_tuned", {})
    return compiler


@pytest.fixture(params=[80, 89, 90, 100], ids="sm{}".format)
def compiler(request, monkeypatch):
    compiler = compiling_for(request.param, monkeypatch)
    monkeypatch.setattr(launching, "autotune", compiler.autotune)
    return compiler


pytestmark = pytest.mark.filterwarnings("error:float8_scalar's")


def uses(ptx, instruction):
    return any(instruction in used for used in ptx)


def assert_exact_and_vectorised(ptx, gpu, dtype):
    # The first guess at a reciprocal is of a normal number, and Newton's steps then make it exact.
    assert {each for each in ptx if ".ftz" in each} <= {"rcp.approx.ftz.f32"}
    assert not uses(ptx, "div.full")
    assert uses(ptx, "ld.global.v4") and not uses(ptx, "st.global.b8")
    # A conversion by way of float16 would round twice.
    direct = f"cvt.rn.satfinite.{'e4m3' if dtype == E4M3 else 'e5m2'}x2.f32"
    assert uses(ptx, direct) == gpu.has_native_cast(dtype) and not uses(ptx, "x2.f16x2")


CASTS = [
    *dict.fromkeys(sum(RECIPES.values(), ())),
    cast_on(E4M3, None, "speculative"),
    cast_on(E5M2, None, "delayed"),
]


def prepare(x, cast):
    state = CastState(kernels.new_guesses(1, "cpu")[0], torch.ones(()))
    states = [state] * (2 if getattr(x, "op", None) == "gated_backward" else 1)
    with f8.use_kernels() as ran:
        kernels.prepare_each(x, cast, for_transpose(cast), *states)
    assert ran["operand cast"] <= {"triton_tensor_cast", "triton_block_cast"}


@pytest.mark.parametrize("cast", CASTS, ids=str)
def test_training_casts(compiler, cast):
    prepare(torch.empty(2048, 1024, dtype=torch.bfloat16), cast)
    assert_exact_and_vectorised(compiler.ptx[-1], compiler.gpu, cast.dtype)
    if cast.grid is None:  # one division for the scale, and one for its reciprocal
        assert compiler.ptx[-1].count("div.rn.f32") <= 2


@pytest.mark.parametrize("cast", [CASTS[i] for i in (2, 3, 5, 6, 7)], ids=str)
def test_fused_casts(compiler, cast):
    gate, up = torch.empty(2048, 2048, dtype=torch.bfloat16).chunk(2, 1)
    grad = torch.empty(2048, 1024, dtype=torch.bfloat16)
    small = reference.quantize(grad, cast_on(E4M3, COMPACT_GRID))
    activation = {80: "gelu", 89: "gelu_tanh"}.get(compiler.gpu.sm, "silu")
    for x in (
        Computed(gate, up, activation),
        Computed(gate, up, activation, grad),
        Computed(small, small, activation, grad),
    ):
        if x.op == "gated_backward" and compiler.gpu.sm != 90 and cast == CASTS[3]:
            continue  # the kernel refuses that, as it would spill
        prepare(x, cast)
        assert uses(compiler.ptx[-1], "ld.global.v4") and not uses(compiler.ptx[-1], "st.global.b8")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_adamw_builds_two_kernels_for_any_parameters(compiler, dtype):
    shapes = [(16 + i, 256 + 16 * i) for i in range(11)] + [(1,), (3, 200), (), (8, 20, 3, 3)]
    params = [torch.nn.Parameter(torch.empty(shape, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.empty_like(param)
    f8.optim.AdamW(params).step()
    first, second, irregular = compiler.ptx
    assert first == second != irregular
    assert uses(first, "st.global.v4") and not uses(first, "global.b8")


def test_the_autotuner_picks_the_fastest_tile_once_and_keeps_it_on_disk(monkeypatch, tmp_path):
    compiler, tried = compiling_for(90, monkeypatch), []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(JITFunction, "run", lambda self, *_, **options: tried.append(options))
    monkeypatch.setattr(launching, "launch", lambda *_, **options: tried.append(options))

    def benchmark(call, **_):
        call()
        timed.append(tried[-1])
        return [1.0 if tried[-1]["TILE_R"] == 128 else 2.0] * 3

    compiler.get_benchmarker, timed = lambda: benchmark, []
    cast = cast_on(E4M3, None, torch.ones(()))
    for rows in (2048, 4096, 8192):
        kernels.prepare(torch.empty(rows, 1008), cast, cast)
        assert (tried[-1]["TILE_R"], len(timed)) == (128, 3)
        if rows == 4096:
            launching._tuned.clear()  # as in a new process


@pytest.mark.parametrize(
    ("dtype", "block"),
    list(zip(FORMATS, [(1, None), None, (256,), (128, 128)], strict=True)),
    ids=str,
)
def test_single_casts_and_dequantizing(compiler, dtype, block):
    x = torch.empty(512, 1024)
    scaled = kernels.quantize(x, cast_on(dtype, grid_of(block, 2)))
    assert_exact_and_vectorised(compiler.ptx[-1], compiler.gpu, dtype)
    kernels.dequantize(scaled, torch.bfloat16)
    assert uses(compiler.ptx[-1], "st.global.v4")


def test_sizes_of_one_and_given_scales(compiler):
    """Triton turns an argument of 1 into a constant, which has fewer methods than a tensor."""
    x, given = torch.empty(1, 1, dtype=torch.float16), cast_on(E5M2, None, torch.ones(()))
    kernels.amax(x, None)
    scaled = kernels.quantize(x, given)
    kernels.dequantize(scaled, x.dtype)
    kernels.prepare(x, given, given)
    kernels.prepare(x, cast_on(E5M2, None), None)
    for name in ("triton", "triton_gemv", "triton_split_k"):
        with f8.use_kernels(name):
            kernels.matmul(scaled, scaled, x.dtype, x[0])
    stack = scaled._replace(qdata=scaled.qdata[None])
    grouped_matmul(x, stack, torch.ones(1, dtype=torch.int32), x.dtype)
    assert len(compiler.ptx) == 9


@pytest.mark.parametrize("recipe", ["blockwise", "mxfp8"])
def test_block_products_use_tensor_cores(compiler, recipe):
    a, b = (probes.quantized((256, 512), e.dtype, e.grid, 0) for e in RECIPES[recipe][:2])
    with f8.use_kernels("triton"):
        kernels.matmul(a, b.t(), torch.bfloat16)
    wanted = {80: "f16.f16.f32", 89: "e4m3.e4m3", 90: "wgmma.mma_async", 100: "kind::f8f6f4"}
    assert uses(compiler.ptx[-1], wanted[compiler.gpu.sm])


ROW, STRIP, TILE = (1, None), (1, 128), (128, 128)
BF16 = torch.bfloat16


def unset(shape, kind, transposed=False):
    """A plain operand if `kind` is a dtype, and else an e4m3 one with that block."""
    if isinstance(kind, torch.dtype):
        return torch.empty(shape, dtype=kind)
    grid = grid_of(kind, len(shape))
    qdata = torch.empty(shape, dtype=E4M3)
    qdata = qdata.mT.contiguous().mT if transposed else qdata
    return kernels.Scaled(qdata, torch.empty(scale_shape(shape, grid)), grid)


@pytest.fixture(params=[80, 86, 89, 90, 100], ids="sm{}".format)
def serving(request, monkeypatch):
    return compiling_for(request.param, monkeypatch)


def assert_streams_weights(ptx, gpu):
    """Tensor cores multiply, while the next weights are copied to shared memory."""
    assert uses(ptx, "mma") and uses(ptx, "cp.async") and not uses(ptx, "atom.")
    assert uses(ptx, "e4m3") == (gpu.sm >= 89) or uses(ptx, "kind::f8f6f4")


PAIRS = [(BF16, ROW), (BF16, TILE), (ROW, ROW), (STRIP, TILE)]


@pytest.mark.parametrize(("x", "w"), [*PAIRS, (torch.float32, (1, 32)), (None, None)], ids=str)
def test_one_token(serving, x, w):
    kernels.matmul(unset((1, 4096), x), unset((1024, 4096), w).t(), BF16, torch.empty(1024))
    (ptx,) = serving.ptx
    assert uses(ptx, "ld.global.v4") and not uses(ptx, "ld.global.b8") and not uses(ptx, "mma")


@pytest.mark.parametrize(("x", "w"), [*PAIRS, (torch.float32, ROW), (BF16, (1, 32))], ids=str)
def test_few_tokens(serving, x, w):
    for tokens, n in ((16, 1024), (32, 14336), (64, 14336), (128, 1024)):
        serving.ptx.clear()
        kernels.matmul(unset((tokens, 4096), x), unset((n, 4096), w).t(), BF16, torch.empty(n))
        assert_streams_weights(serving.ptx[0], serving.gpu)
        assert len(serving.ptx) == (2 if n == 1024 else 1)


@pytest.mark.parametrize(("x", "w"), [*PAIRS[:3], (BF16, (None, 1))], ids=str)
def test_few_tokens_with_transposed_weights(serving, x, w):
    for tokens in (1, 128):
        kernels.matmul(unset((tokens, 4096), x), unset((1024, 4096), w, True).t(), BF16)
        assert_streams_weights(serving.ptx[-2], serving.gpu)


@pytest.mark.parametrize(("x", "w"), [PAIRS[0], PAIRS[3]], ids=str)
def test_paired_products(serving, x, w):
    for tokens, n, launches in ((1, 14336, 1), (16, 1024, 2), (128, 14336, 1)):
        serving.ptx.clear()
        weights, biases = [unset((n, 4096), w).t()] * 2, [torch.empty(n)] * 2
        kernels.paired_matmul(unset((tokens, 4096), x), weights, BF16, biases, (tokens, n))
        assert len(serving.ptx) == launches
        if tokens == 1:
            assert uses(serving.ptx[0], "ld.global.v4") and not uses(serving.ptx[0], "global.b8")
        else:
            assert_streams_weights(serving.ptx[0], serving.gpu)


@pytest.mark.parametrize("block", [None, ROW], ids=str)
def test_token_casts(serving, block):
    kernels.prepare(torch.empty(3, 28672, dtype=BF16), cast_on(E4M3, grid_of(block, 2)), None)
    (ptx,) = serving.ptx
    assert_exact_and_vectorised(ptx, serving.gpu, E4M3)


@pytest.mark.parametrize(("x", "w"), [*PAIRS, (BF16, (None, 1))], ids=str)
def test_frozen_experts(serving, x, w):
    for tokens, groups, transposed in ((8, 256, False), (1024, 4, False), (1024, 4, True)):
        a, b = unset((tokens, 512), x), unset((groups, 256, 512), w, transposed)
        with f8.use_kernels("triton_grouped"):
            grouped_matmul(a, b, torch.zeros(groups, dtype=torch.int32), BF16)
        assert_streams_weights(serving.ptx[-1], serving.gpu)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_training_experts(serving, recipe):
    x, w = (torch.ones(s, dtype=BF16, requires_grad=True) for s in ((512, 256), (2, 256, 256)))
    with f8.use_kernels("triton_grouped"):
        f8.nn.grouped_mm(x, w, torch.tensor([100, 512]), recipe).sum().backward()
    assert len(serving.ptx) == 3
    for ptx in serving.ptx:
        assert_streams_weights(ptx, serving.gpu)


@pytest.mark.parametrize(
    ("dtype", "width", "mask"),
    [(BF16, 128, torch.bool), (torch.float16, 256, None), (torch.float32, 80, torch.float32)],
    ids=str,
)
def test_attention(serving, dtype, width, mask):
    packed = torch.empty(1, 8, 4001, width + 4, dtype=torch.uint8)[:, :, 1:]
    rows = kernels.Scaled(
        packed[..., :width].view(E4M3), packed.view(torch.float32)[..., -1:], GRID
    )
    seen = mask and torch.empty(1, 1, 1, 4000, dtype=mask)
    attend(torch.empty(1, 32, 1, width, dtype=dtype), rows, rows, seen, 0.1, 30.0 * (width == 256))
    spans, _ = serving.ptx
    assert uses(spans, "mma") and uses(spans, "cp.async") and not uses(spans, "atom.")
    assert spans.count("ld.global.b8") <= (16 if mask is torch.bool else 0)


@pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (16, BF16), (16, torch.float32)], ids=str)
def test_few_tokens_build_for_amd_gpus(tokens, dtype, monkeypatch):
    compiler, built = compiling_for(942, monkeypatch), []

    def launch(kernel, device, programs, *arguments, **constants):
        built.append(kernel.warmup(*arguments, grid=(programs,), **constants).asm["amdgcn"])

    compiler.gpu = gpus.amd("gfx942")
    compiler.get_current_target = lambda: GPUTarget("hip", "gfx942", 64)
    compiler.get_current_device = lambda: 942
    monkeypatch.setattr(launching, "launch", launch)
    kernels.matmul(unset((tokens, 512), dtype), unset((256, 512), ROW).t(), dtype)
    assert ("mfma" in built[0]) == (tokens > 1)
