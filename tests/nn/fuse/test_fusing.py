import copy
import pickle

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from benchmarks.memory import kept_for_backward
from float8_scalar.kernels.cuda import gpus
from float8_scalar.recipe import NAMED
from tests.kernels import cuda_rules
from tests.nn.fuse.support import MLP, assert_alike, hf, results
from tests.products import oracle
from tests.support import assert_same, relative_error, varied

pytestmark = pytest.mark.usefixtures("on_each_path")
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
IDS = torch.arange(3, 35).view(2, 16)


def fused_rows(model):
    rows = f8.describe(model).partition("\n\n")[2].splitlines()[1:]
    return [" ".join(row.split()) for row in rows]


@pytest.mark.parametrize("recipe", NAMED)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gated_mlp_is_three_linears_of_the_oracle(recipe, activation):
    mlp = f8.nn.GatedMLP(48, 160, activation, recipe=recipe)
    x, grad = varied(21, 48), varied(21, 48, seed=5)
    weights, zeros = [mlp.gate_proj.weight, mlp.up_proj.weight], torch.zeros(21, 160)
    gate, up = (oracle.linear(x, w, zeros, NAMED[recipe])[0].requires_grad_() for w in weights)
    gated = ACTIVATIONS[activation](gate) * up
    y, through, grad_down = oracle.linear(gated, mlp.down_proj.weight, grad, NAMED[recipe])
    grads = torch.autograd.grad(gated, (gate, up), through)
    of_gate, of_up = (
        oracle.linear(x, *pair, NAMED[recipe]) for pair in zip(weights, grads, strict=True)
    )
    expected = [y, of_gate[1] + of_up[1], of_gate[2], of_up[2], grad_down]
    # A value on a tie may round either way. Any other rounding would be 3e-2 away.
    for pair in zip(results(mlp, x), expected, strict=True):
        assert relative_error(*pair) < 5e-3


@pytest.mark.parametrize(
    "frozen", [(), ("w1",), ("w1", "w3"), ("w2",), ("w1", "w2", "w3")], ids=str
)
def test_biases_and_frozen_layers_get_the_gradients_of_unfused_ones(frozen):
    plain = f8.convert(MLP(bias=True))
    for name in frozen:
        getattr(plain, name).requires_grad_(False)
    fused, x = f8.fuse(copy.deepcopy(plain)), varied(2, 9, 48)
    assert_alike(fused, plain, x)
    assert fused(x[:0]).shape == (0, 9, 48) and fused(x=x[0, 0]).shape == (48,)


@pytest.mark.parametrize(
    "recipe", [*NAMED, f8.Recipe.fixed(0.05, 0.002, 1e-3)], ids=lambda r: str(r)[:20]
)
@pytest.mark.parametrize("compact", [False, True])
def test_compiled_checkpointed_and_under_autocast(recipe, compact, on_each_path):
    """In a graph for a GPU, the gated product skips its rounding to bfloat16."""
    autocast = on_each_path == "cpu"
    model = f8.fuse(f8.convert(MLP(), recipe), compact=compact)
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")

    def recomputed(x):
        return checkpoint(twin, x, use_reentrant=False)

    compiled = f8.compile(recomputed, backend=counter, fullgraph=True, dynamic=True)
    for tokens, call in ((41, compiled), (21, recomputed), (70, compiled)):
        x = varied(tokens, 48, seed=tokens)
        actual, expected = results(twin, x, call, autocast), results(model, x, None, autocast)
        assert (actual[0].dtype == torch.bfloat16) == autocast and actual[2].dtype == torch.float32
        assert max(map(relative_error, actual, expected)) < 5e-3
    assert counter.frame_count == 1
    if recipe == "delayed":
        assert all(layer.amax_history[2].count_nonzero() == 3 for layer in twin.children())


def test_inductor():
    model, x = f8.fuse(f8.convert(MLP(), "speculative"), compact=True), varied(21, 48)
    actual = results(model, x, f8.compile(model, fullgraph=True))
    assert max(map(relative_error, actual, results(model, x))) < 5e-3


@pytest.mark.parametrize("recipe", NAMED)
def test_a_fused_mlp_obeys_the_cuda_rules(recipe, monkeypatch):
    model, x = f8.fuse(f8.convert(MLP(hidden=100), recipe), compact=True), varied(21, 48)
    twin = copy.deepcopy(model)
    expected = results(model, x)
    calls = cuda_rules.pretend(monkeypatch, gpus.nvidia(90, triton=False))
    assert max(map(relative_error, results(twin, x), expected)) < 5e-3
    assert len(calls) == {"blockwise": 0, "mxfp8": 0, "rowwise_with_gw_hp": 6}.get(recipe, 9)


def test_compact_changes_only_the_gradients_that_pass_the_activation():
    model, x = f8.fuse(f8.convert(MLP(), "rowwise")), varied(64, 48)
    full, small = results(model, x), results(f8.fuse(model, compact=True), x)
    errors = list(map(relative_error, small, full))
    assert errors[0] == errors[2] == 0 and all(0.005 < errors[i] < 0.08 for i in (1, 3, 4))


@pytest.mark.parametrize("kind", ["Llama", "Qwen2", "Qwen3", "Mistral", "Gemma", "Gemma2", "Phi3"])
def test_model_families(kind):
    exact = hf(kind)
    plain = f8.convert(copy.deepcopy(exact), "tensorwise")
    fused = copy.deepcopy(plain)
    before = (
        dict(fused.named_parameters()),
        list(fused.state_dict()),
        list(map(type, fused.modules())),
    )
    assert f8.fuse(fused) is fused
    rows = fused_rows(fused)
    assert all(row.endswith(" yes") for row in rows)
    assert {"model.layers.0.mlp gated MLP yes", "model.norm RMSNorm yes"} <= set(rows)
    assert all(p is before[0][name] for name, p in fused.named_parameters())
    assert list(fused.state_dict()) == before[1] and list(map(type, fused.modules())) == before[2]
    for model in (plain, fused):
        model(IDS, labels=IDS).loss.backward()
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 1e-5
    assert_same(pickle.loads(pickle.dumps(fused))(IDS).logits, fused(IDS).logits)
    assert list(map(type, f8.revert(fused).modules())) == list(map(type, exact.modules()))
    assert_same(fused(IDS).logits, exact(IDS).logits)
    assert all(
        vars(a).keys() == vars(b).keys()
        for a, b in zip(fused.model.layers.modules(), exact.model.layers.modules(), strict=True)
    )


@pytest.mark.parametrize(
    ("on_each_path", "backend"),  # a graph for a GPU also keeps its weights' casts
    [("cpu", None), ("h100", None), ("cpu", "aot_eager_decomp_partition")],
    indirect=["on_each_path"],
)
def test_what_a_llama_block_keeps(backend):
    """In bytes per token and feature. Attention keeps 5, and the rest follows from the design."""
    model = hf(
        hidden_size=128, intermediate_size=512, head_dim=32, num_key_value_heads=1
    ).bfloat16()
    f8.fuse(f8.convert(model, "speculative"), compact=True)
    block, x = model.model.layers[0], varied(4, 64, 128, dtype=torch.bfloat16).requires_grad_()
    angles = model.model.rotary_emb(x, torch.arange(64)[None])
    call = block if backend is None else f8.compile(block, backend=backend, fullgraph=True)
    kept = kept_for_backward(block, lambda: call(x, position_embeddings=angles)) / x.numel()
    norms, inputs, gate_and_up = 2 * 2, 1 + 1 + 1 + 4, 2 * 4
    assert 0 <= kept - (5 + norms + inputs + gate_and_up) < 0.9


def test_the_filter_and_bad_arguments():
    model = f8.fuse(f8.convert(hf()), lambda module, name: name.endswith("mlp"))
    assert [row for row in fused_rows(model) if row.endswith("yes")] == [
        "model.layers.0.mlp gated MLP yes"
    ]
    with pytest.raises(ValueError, match=r"call f8\.convert or f8\.quantize_ first"):
        f8.fuse(MLP())
    with pytest.warns(UserWarning, match="nothing to fuse"):
        f8.fuse(f8.nn.Linear(4, 4))
    with pytest.raises(ValueError, match="accepted are silu"):
        f8.nn.GatedMLP(4, 4, "relu")
    with pytest.raises(ValueError, match="the input has shape"):
        f8.nn.GatedMLP(4, 4)(torch.ones(5))


def test_delayed_siblings_keep_to_their_own_histories():
    def run(layers):
        x = varied(8, 32)
        (layers["a"](x) + layers["b"](100 * x)).sum().backward()
        x = 100 * x
        return torch.cat([layers["a"](x), layers["b"](x)])

    layers = f8.convert(nn.ModuleDict({name: nn.Linear(32, 16) for name in "ab"}), "delayed")
    assert torch.equal(run(f8.fuse(copy.deepcopy(layers))), run(layers))


def test_offloading_leaves_no_trace_on_fuse_or_revert():
    def offload_and_back():
        accelerate.cpu_offload(model, "cpu")
        accelerate.hooks.remove_hook_from_submodules(model)

    model = hf()
    expected = model(IDS).logits
    fused = f8.fuse(f8.convert(copy.deepcopy(model)))(IDS).logits
    f8.convert(model)
    offload_and_back()
    assert torch.equal(f8.fuse(model)(IDS).logits, fused)
    offload_and_back()
    assert torch.equal(f8.revert(model)(IDS).logits, expected)


def test_fuse_keeps_a_compact_layer_compact():
    assert f8.fuse(nn.Sequential(f8.nn.GatedMLP(32, 64, compact=True)))[0].compact
