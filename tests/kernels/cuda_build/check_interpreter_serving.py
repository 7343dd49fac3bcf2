"""The kernels for a few tokens and for experts, in the interpreter like check_interpreter.py."""

import random
from functools import partial
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from triton.runtime import interpreter

import float8_scalar as f8
from benchmarks import llama
from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.cast import cast_on
from float8_scalar.kernels import Scaled, reference
from float8_scalar.kernels.checks import probes, self_check
from float8_scalar.kernels.cuda import gpus, launching, triton_dot
from float8_scalar.kernels.works.attention import attend
from float8_scalar.kernels.works.grouped import grouped_matmul
from tests.kernels import contract, cuda_rules
from tests.kernels.contract import E4M3, E5M2, assert_product
from tests.kernels.cuda_build.interpreting import *  # noqa: F403
from tests.kernels.cuda_build.interpreting import run_ptx
from tests.products.test_grouped import results
from tests.support import relative_error

pytestmark = pytest.mark.filterwarnings(
    "error:float8_scalar's", "ignore:(invalid|overflow|divide).* encountered"
)
ROW, STRIP, TILE = (1, None), (1, 128), (128, 128)


def operand(shape, kind, seed=0):
    if isinstance(kind, torch.dtype):
        return probes.normal(shape, seed).to(kind)
    return probes.quantized(shape, E4M3, grid_of(kind, len(shape)), seed)


def test_the_packed_upcast_keeps_every_code_beside_every_other():
    pairs = np.arange(2**16, dtype=np.uint16).view(np.uint8)
    for codes in (pairs, np.roll(pairs, 1), np.roll(pairs, 2)):
        expected = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        for text, half in (
            (triton_dot.E4M3_TO_FLOAT16, np.float16),
            (triton_dot.E4M3_TO_BFLOAT16, ml_dtypes.bfloat16),
        ):
            actual = run_ptx(text.value, codes).view(half).astype(np.float32)
            np.testing.assert_array_equal(actual, expected)
    weights = probes.codes((256, 1), E4M3, None)
    for tokens in (1, 2):
        actual = kernels.matmul(torch.ones(tokens, 1), weights.t(), torch.float32)[0]
        contract.assert_identical(actual, reference.dequantize(weights, actual.dtype)[:, 0])


@pytest.mark.parametrize("sm", [80, 90])
def test_any_operands_of_a_few_tokens(sm, monkeypatch, launches):
    cuda_rules.pretend(monkeypatch, gpus.nvidia(sm))
    cuda_rules.assume_sound(monkeypatch)
    for seed in range(70):
        rng = random.Random(seed)
        m, n = rng.choice((1, 1, 2, 16, 33, 128)), rng.choice((1, 30, 70 if seed % 2 else 130))
        k, dtype = rng.choice((1, 50, 300, 700, 2100)), rng.choice((torch.float32, torch.float16))
        operands = []
        for rows in (m, n):
            grid = rng.choice(((1, 0), (None, 0), (128, 0), (24, 5)))
            grid = rng.choice((None, *((grid, (each, 0)) for each in (None, None, 96, 128))))
            format = rng.choice((E4M3, E4M3, E5M2, torch.float8_e4m3fnuz))
            qdata = contract.random_view(rng, lambda s, f=format: probes.normal(s).to(f), (rows, k))
            scale = contract.random_view(rng, probes.normal, probes.scales(qdata.shape, grid).shape)
            operands.append(Scaled(qdata, scale / 8, grid))
        a = rng.choice((operands[0], contract.random_view(rng, probes.normal, (m, k)).to(dtype)))
        bias = rng.choice((None, contract.random_view(rng, probes.normal, [n]).to(dtype)))
        b = operands[1].t()
        with f8.use_kernels() as ran:
            assert_product(kernels.matmul(a, b, dtype, bias), a, b, dtype, bias)
        assert ran["product"] < {"triton_gemv", "triton_split_k"}
    assert min(map(launches.count, ("gemv", "split_k", "sum_splits"))) > 5


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize(("x", "w"), [(None, ROW), (ROW, ROW), (STRIP, TILE)], ids=str)
@pytest.mark.parametrize(
    ("tokens", "k", "expected"),
    [(1, 2100, ["gemv"]), (40, 200, ["split_k"]), (6, 700, ["split_k", "sum_splits"])],
    ids=str,
)
def test_two_products_launch_as_one(tokens, k, expected, x, w, sm, monkeypatch, launches):
    cuda_rules.pretend(monkeypatch, gpus.nvidia(sm))
    rows = operand((tokens, k), x, 3) if x else probes.normal((tokens, k))
    weights = [operand((70, k), w, seed).t() for seed in (1, 2)]
    biases = [probes.normal((70,), seed) if w == ROW else None for seed in (1, 2)]
    for _ in range(2):  # the first call checks the kernels too
        launches.clear()
        outs = kernels.paired_matmul(rows, weights, torch.float32, biases, (tokens, 70))
    assert launches == expected
    for out, weight, bias in zip(outs, weights, biases, strict=True):
        assert_product(out, rows, weight, torch.float32, bias)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activations", [False, True])
@torch.no_grad()
def test_the_launches_of_a_fused_block_for_one_token(activations, compiled, monkeypatch, launches):
    with f8.use_kernels("reference"):
        block = f8.fuse(f8.quantize_(llama.Block(64, 128, 16), activations=activations))
        inputs = probes.normal((1, 1, 64)), llama.angles_for(1, 16)
        expected = block(*inputs)
    cuda_rules.assume_sound(monkeypatch)
    torch.compiler.reset()
    block = torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block
    cast = ["cast_tokens"] * activations
    for _ in range(2):  # the second call takes the bound kernels
        launches.clear()
        assert relative_error(block(*inputs), expected) < 1e-5
        counts = 3, 1, 1 if compiled else 2, 1  # in a graph, gate and up are one launch
        assert launches == [name for count in counts for name in cast + ["gemv"] * count]


def test_a_gradient_through_row_scales_and_exponent_scales(launches):
    grad, weights = probes.normal((5, 300)), operand((300, 70), ROW)
    assert_product(kernels.matmul(grad, weights, grad.dtype), grad, weights, grad.dtype)
    for tokens in (1, 5):
        a, b = operand((tokens, 64), (1, 32)), operand((20, 64), (1, 32), 1).t()
        actual = kernels.matmul(kernels.scales.with_exponent_scale(a), b, grad.dtype)
        assert_product(actual, a, b, grad.dtype)
    assert set(launches) == {"gemv", "split_k", "sum_splits"}


@pytest.mark.parametrize("tokens", [1, 3, 20])
@pytest.mark.parametrize("block", [ROW, STRIP, None, "given"], ids=str)
def test_a_quantised_input_takes_one_launch_for_its_cast(block, tokens, launches):
    x = probes.values((tokens, 17000 if block == ROW else 4200), torch.float32)[:, :-3]
    cast = cast_on(E4M3, None, torch.tensor(0.3))
    cast = cast if block == "given" else cast_on(E4M3, grid_of(block, 2))
    kernels.prepare(x, cast, None)
    launches.clear()
    with f8.use_kernels() as ran:
        made = kernels.prepare(x, cast, None).rows
    assert len(launches) == len(ran) == 1
    with f8.use_kernels("reference"):
        assert probes.identical(made, kernels.prepare(x, cast, None).rows)


@pytest.mark.parametrize("sm", [80, 100])
@pytest.mark.parametrize("block", [None, ROW, TILE, (1, 32)], ids=str)
@torch.no_grad()
def test_a_layers_bound_kernels_repeat_its_first_call(block, sm, monkeypatch):
    """On SM 10.0, blocks of 32 have exponent bytes for scales."""
    with f8.use_kernels("reference"):
        layer = f8.quantize_(torch.nn.Linear(300, 40), block, activations=True)
    cuda_rules.pretend(monkeypatch, gpus.nvidia(sm))
    cuda_rules.assume_sound(monkeypatch)
    for shape in ((1, 1, 300), (2, 3, 300)):
        x = probes.normal(shape)
        first = layer(x)
        layer(probes.normal(shape, 1))
        assert torch.equal(layer(x), first) and first.isfinite().all()


@pytest.mark.parametrize(("block", "k"), [(STRIP, 300), (ROW, 300), (ROW, 16500)], ids=str)
def test_a_bound_block_cast_matches_the_reference(block, k, monkeypatch):
    cuda_rules.assume_sound(monkeypatch)
    monkeypatch.setattr(kernels.restriction, "current", "triton_block_cast")
    x, cast = probes.values((3, k), torch.float32), cast_on(E4M3, grid_of(block, 2))
    with f8.use_kernels("reference"):
        expected = kernels.prepare(x, cast, None).rows
    kernels.prepare(torch.ones(1, 3, k), cast, None)
    monkeypatch.setattr(kernels.works.operands, "run", None)
    assert probes.identical(kernels.prepare(x[None], cast, None).rows, expected)


@pytest.mark.parametrize("tokens", [1, 5])
def test_the_padding_of_a_cast_is_never_read(tokens):
    x, weights = probes.normal((tokens, 300)), operand((50, 300), TILE).t()
    cast = cast_on(E4M3, grid_of(STRIP, 2))
    padded = kernels.prepare(x, cast, None).rows
    padded.qdata[tokens:], padded.qdata[:, 300:] = torch.nan, torch.nan
    actual = kernels.matmul(padded, weights, x.dtype, shape=(tokens, 50))
    assert_product(actual, reference.quantize(x, cast), weights, x.dtype)


@pytest.fixture
def variants(monkeypatch, launches):
    """What Triton would build for each launch: constants, dtypes, and integers' specialisation."""
    seen, launch = [], launching.launch

    def specialised(x):
        if isinstance(x, tuple):
            return tuple(map(specialised, x))
        return (x == 1, x % 16 == 0) if isinstance(x, int) else getattr(x, "dtype", x)

    def record(kernel, device, programs, *arguments, **constants):
        names = kernel.arg_names
        free = ("m", "groups", "splits", "size")
        kept = [x for name, x in zip(names, arguments, strict=False) if name not in free]
        kept = [x[:2] if isinstance(x, tuple) and len(x) == 6 else x for x in kept]
        kept = [x[0] if isinstance(x, tuple) and len(x) == 4 else x for x in kept]
        seen.append((kernel.fn.__name__, specialised(tuple(kept)), constants))
        if programs < 200:
            launch(kernel, device, programs, *arguments, **constants)

    monkeypatch.setattr(launching, "launch", record)
    return seen


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "sizes", [(1, 4096, 1024), (1, 75, 50), (9, 4096, 1024), (9, 512, 14336), (100, 4096, 4096)]
)
def test_the_probe_of_a_product_runs_the_variant_of_the_call(sizes, transposed, variants):
    (m, k, n), dtype = sizes, torch.float16
    qdata = torch.zeros((k, n) if transposed else (n, k), dtype=E4M3)
    weights = Scaled(qdata.t() if transposed else qdata, torch.ones(n, 1), grid_of(ROW, 2))
    kernels.matmul(torch.ones(m, k, dtype=dtype), weights.t(), dtype, torch.ones(n, dtype=dtype))
    assert variants[: len(variants) // 2] == variants[len(variants) // 2 :]


@pytest.mark.parametrize(("tokens", "groups"), [(2, 8), (90, 3), (500, 2), (8, 40)])
def test_the_probe_of_a_grouped_product_runs_the_variant_of_the_call(tokens, groups, variants):
    a, b = operand((tokens, 64), torch.float16), operand((groups, 32, 64), ROW)
    grouped_matmul(a, b, torch.full((groups,), tokens), a.dtype)
    probe, call = variants
    assert probe == call


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize(("sm", "counts"), [(80, (5, 0, 33, 16)), (100, (130, 0, 257))], ids=str)
def test_experts_train_as_on_the_cpu(recipe, sm, counts, monkeypatch, launches):
    shapes = ((sum(counts) + 3, 200), (len(counts), 130, 200), (sum(counts) + 3, 130))
    x, weights, grad = (probes.normal(s, i).requires_grad_() for i, s in enumerate(shapes))
    step = partial(results, partial(f8.nn.grouped_mm, recipe=recipe), x, weights)
    monkeypatch.setattr(gpus, "gpu_at", lambda device: None)
    expected = step(torch.tensor(counts).cumsum(0), grad)
    cuda_rules.pretend(monkeypatch, gpus.nvidia(sm))
    with f8.use_kernels("triton_grouped") as ran:
        actual = step(torch.tensor(counts).cumsum(0), grad)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)
    assert ran["grouped product"] == {"triton_grouped"} and "grouped_sums" in launches


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("block", [None, ROW, (64, 32), (2, 1, None)], ids=str)
def test_frozen_experts_and_their_input_gradient(block, activations, compiled, monkeypatch):
    cuda_rules.assume_sound(monkeypatch)
    with f8.use_kernels("reference"):
        stack = f8.quantize(
            probes.normal((5, 72, 100)) * probes.scales((5, 72, 1), ((1, 0),) * 3), block=block
        )[1:]
    x, grad = probes.normal((45, 100), 1).requires_grad_(), probes.normal((45, 72), 2)
    ends = torch.tensor([0, 37, 37, 45], dtype=torch.int32)

    def experts(x, stack):
        rows = f8.quantize(x, block=ROW) if activations else x
        return F.grouped_mm(rows, stack.mT, offs=ends)

    torch.compiler.reset()
    function = torch.compile(experts, backend="aot_eager", fullgraph=True) if compiled else experts
    with f8.use_kernels("triton_grouped") as ran:
        out = function(x, stack)
        actual = out, *torch.autograd.grad(out, x, grad)
    assert ran["grouped product"] == {"triton_grouped"} and "dequantize" not in ran
    rows = f8.quantize(x, block=ROW).dequantize() if activations else x
    each = stack.dequantize()[[1] * 37 + [3] * 8]
    expected = torch.einsum("ti,toi->to", rows, each), torch.einsum("to,toi->ti", grad, each)
    assert max(map(relative_error, actual, expected)) < 1e-5


@pytest.mark.skipif(find_spec("transformers") is None, reason="needs transformers")
@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_transformers_experts_dequantize_nothing(family, implementation, activations, monkeypatch):
    from tests.integrations.huggingface.families import FAMILIES

    monkeypatch.setattr(gpus, "gpu_at", lambda device: None)
    model = f8.quantize_(FAMILIES[family](), activations=activations)
    model.set_experts_implementation(implementation)
    experts = model.model.layers[0].mlp.experts
    inputs = torch.randn(3, 32), torch.tensor([[3, 1], [0, 3], [2, 0]]), torch.rand(3, 2)
    expected = experts(*inputs)
    cuda_rules.pretend(monkeypatch, gpus.nvidia(80))
    cuda_rules.assume_sound(monkeypatch)
    with f8.use_kernels() as ran:
        actual = experts(*inputs)
    assert "dequantize" not in ran and relative_error(actual, expected) < 1e-5
    assert ("grouped product" in ran) == (implementation != "eager")


@pytest.mark.usefixtures("each_gpu")
def test_attention(monkeypatch):
    cuda_rules.assume_sound(monkeypatch)
    with f8.use_kernels() as ran:
        for seed in range(30):
            arguments = contract.random_attention(seed, lengths=(1, 70, 600))
            contract.assert_attention(attend(*arguments), *arguments, roundings=2)
    assert ran == {"attention": {"triton_attention"}}


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_attention_takes_bfloat16_queries_that_float16_lacks(monkeypatch, size):
    cuda_rules.assume_sound(monkeypatch)
    query, keys, values, mask, scale, cap = contract.random_attention(3, [torch.bfloat16], [70])
    arguments = query * size, keys, values, mask, scale / size, cap
    contract.assert_attention(attend(*arguments), *arguments, roundings=2)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_experts_with_many_tokens_are_copied_by_tma(recipe, monkeypatch, variants):
    shapes = (403, 256), (3, 128, 256), (403, 128)
    x, weights, grad = (probes.normal(s, i).requires_grad_() for i, s in enumerate(shapes))
    step = partial(results, partial(f8.nn.grouped_mm, recipe=recipe), x, weights)
    monkeypatch.setattr(gpus, "gpu_at", lambda device: None)
    expected = step(ends := torch.tensor([137, 137, 400]), grad)
    cuda_rules.pretend(monkeypatch, gpus.nvidia(90))
    with f8.use_kernels("triton*"):
        torch.testing.assert_close(step(ends, grad), expected, rtol=1e-5, atol=1e-4)
    copied = {name for name, _, constants in variants if constants.get("TMA")}
    assert copied == {"grouped_rows"} | ({"grouped_sums"} if recipe == "blockwise" else set())


def test_only_experts_that_have_tokens_are_read(monkeypatch):
    x, stack = probes.normal((6, 64)), operand((40, 16, 64), ROW)
    ends = torch.tensor([0] * 7 + [2] * 30 + [5] * 3)
    grouped_matmul(x, stack, ends, x.dtype)
    read, load = set(), interpreter.InterpreterBuilder.create_masked_load

    def recording(self, pointers, mask, *rest):
        places = pointers.data[mask.data].astype(np.int64) - stack.qdata.data_ptr()
        read.update(places[(places >= 0) & (places < stack.qdata.numel())] // (16 * 64))
        return load(self, pointers, mask, *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", recording)
    assert not grouped_matmul(x, stack, ends, x.dtype)[5:].any()
    assert read == {7, 37}


@pytest.mark.parametrize("ends", [[9, 5], [5, 15], [-1, 5], [5, 2**32 + 6]], ids=str)
def test_bad_offsets_fail_an_assertion_on_the_device(ends, monkeypatch):
    monkeypatch.setattr(self_check, "record_error", lambda variant, error: pytest.fail(str(error)))
    with pytest.raises(pytest.fail.Exception, match="running total"):
        f8.nn.grouped_mm(torch.ones(14, 32), torch.ones(2, 8, 32), torch.tensor(ends))
