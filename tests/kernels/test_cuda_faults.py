"""A kernel that is missing or wrong on a GPU costs one warning, and never the right answer."""

import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.kernels import compat
from float8_scalar.kernels.checks import probes, self_check
from float8_scalar.kernels.cuda import gpus
from tests.kernels import contract, cuda_rules
from tests.kernels.test_tracing import inputs, products_of, targets

FAULTS = ["does not match", "failed to build or run"]


def break_scaled_mm(monkeypatch, fault, applies=lambda a, scale_a: True):
    calls = cuda_rules.pretend(monkeypatch, gpus.nvidia(100, triton=False))
    sound = compat.scaled_mm

    def faulty(a, b, scale_a, scale_b, **options):
        if not applies(a, scale_a):
            return sound(a, b, scale_a, scale_b, **options)
        if "failed" in fault:
            raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
        return sound(a, b, scale_a, scale_b, **options).roll(1, 1)

    monkeypatch.setattr(compat, "scaled_mm", faulty)
    return calls


@pytest.fixture
def warned():
    """The library's warnings so far."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(w.message) for w in caught if "float8_scalar's" in str(w.message)]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
def test_a_faulty_kernel_is_replaced(monkeypatch, warned, recipe, fault):
    break_scaled_mm(monkeypatch, fault)
    for dtype in (torch.float32, torch.bfloat16):
        contract.check_linear(kernels, recipe, (7, 40, 50), dtype)
    (message,) = warned()
    assert fault in message


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_rowwise_kernel_gives_way_to_the_tensorwise_one(monkeypatch, warned, fault):
    calls = break_scaled_mm(monkeypatch, fault, lambda a, scale_a: scale_a.ndim == 2)
    contract.check_linear(kernels, "rowwise", (7, 40, 50), torch.bfloat16)
    assert calls == ["tensorwise"] * 3 and len(warned()) == 1


def test_a_kernel_that_passes_its_probe_and_refuses_a_size(monkeypatch, warned):
    break_scaled_mm(monkeypatch, FAULTS[1], lambda a, scale_a: len(a) < 100)
    contract.check_linear(kernels, "tensorwise", (7, 40, 50), torch.bfloat16)
    assert len(warned()) == 1


def test_a_kernel_that_writes_nothing_cannot_pass_on_an_earlier_answer(monkeypatch, warned):
    cuda_rules.pretend(monkeypatch, gpus.nvidia(100, triton=False))
    sound, memory = compat.scaled_mm, {}

    def idle_when_fast(a, b, *scales, **options):
        if not options["use_fast_accum"]:
            memory[len(a)] = sound(a, b, *scales, **options)
        return memory[len(a)]

    monkeypatch.setattr(compat, "scaled_mm", idle_when_fast)
    for fast in (False, True):
        a = probes.quantized((32, 32), contract.E4M3, None, int(fast))
        out = kernels.matmul(a, a.t(), torch.float32, fast_accum=fast)
        contract.assert_product(out, a, a.t(), torch.float32)
    assert len(warned()) == 1


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_a_graph_never_holds_a_faulty_kernel(monkeypatch, warned, recipe, fault):
    products = products_of(recipe)
    expected = products(*inputs(133))
    break_scaled_mm(monkeypatch, fault)
    graph = make_fx(products, tracing_mode="symbolic")(*inputs(200))
    assert targets(graph).count("float8_kernels.matmul.default") == 3
    torch.testing.assert_close(graph(*inputs(133)), expected)
    assert len(warned()) == (1 if recipe == "tensorwise" else 2)


def step(layer):
    x, weight, grad = (t.requires_grad_() for t in inputs(7))
    out = layer(x, weight)
    return out, *torch.autograd.grad(out, (x, weight), grad)


def test_torch_compile_falls_back_too(monkeypatch, warned):
    expected = step(f8.linear)
    break_scaled_mm(monkeypatch, FAULTS[1])
    compiled = torch.compile(lambda x, w: f8.linear(x, w), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(compiled), expected)
    assert len(warned()) == 1


def test_a_comparison_is_hidden_from_selective_checkpointing(monkeypatch, warned):
    expected, seen = step(f8.linear), {False: [], True: []}
    cuda_rules.pretend(monkeypatch, gpus.nvidia(100, triton=False))

    def policy(context, op, *arguments, **options):
        seen[context.is_recompute].extend(t.shape for t in arguments if isinstance(t, torch.Tensor))
        return False

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    def layer(x, weight):
        return checkpoint(f8.linear, x, weight, use_reentrant=False, context_fn=contexts)

    torch.testing.assert_close(step(layer), expected)
    assert seen[False] and all(size <= 64 for shape in seen[False] for size in shape)
    assert not warned()


def test_a_check_inside_a_check_blames_no_kernel(monkeypatch, warned):
    """As when a product first runs a Triton cast."""
    cuda_rules.pretend(monkeypatch, gpus.nvidia(90, triton=False))
    sound = compat.scaled_mm

    def with_a_check(*arguments, **options):
        self_check.faults[self_check.Variant(None, "part", len(self_check.faults))] = None
        return sound(*arguments, **options)

    monkeypatch.setattr(compat, "scaled_mm", with_a_check)
    contract.check_linear(kernels, "tensorwise", (7, 40, 50), torch.bfloat16)
    assert not warned()
