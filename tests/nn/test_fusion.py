import copy
import pickle

import accelerate
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import float8_scalar as f8
from benchmarks.memory import kept_for_backward
from float8_scalar import kernels
from float8_scalar.kernels.cuda import gpus
from float8_scalar.recipe import NAMED
from tests.kernels import cuda_rules
from tests.nn import oracle
from tests.support import assert_close, assert_same, relative_error, varied

ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
IDS = torch.arange(3, 35).view(2, 16)


class MLP(nn.Module):
    """Its layers are declared in another order than they are used."""

    def __init__(
        self, middle=lambda self, gate, up: F.silu(gate) * up, width=48, hidden=128, bias=False
    ):
        super().__init__()
        self.w2, self.w3 = nn.Linear(hidden, width, bias), nn.Linear(width, hidden, bias)
        self.w1, self.middle = nn.Linear(width, hidden, bias), middle

    def forward(self, x):
        up = self.w3(x)
        return self.w2(self.middle(self, self.w1(x), up))


def hf(kind="Llama", **more):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 128, "pad_token_id": 0}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes | {"head_dim": 16} | more)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, param in model.named_parameters():
        if "norm" in name:
            param.data += 0.3 * torch.randn_like(param)
    return model


def results(model, x, call=None, **context):
    x = x.detach().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16, enabled=bool(context.get("autocast"))):
        y = (model if call is None else call)(x)
    model.zero_grad()
    y.backward(varied(*y.shape, seed=5).to(y.dtype))
    return [y.detach(), x.grad, *(p.grad for p in model.parameters() if p.requires_grad)]


def fused_rows(model):
    rows = f8.describe(model).partition("\n\n")[2].splitlines()[1:]
    return [" ".join(row.split()) for row in rows]


@pytest.mark.parametrize("recipe", NAMED)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gated_mlp_is_two_linears_of_the_oracle(recipe, activation):
    mlp = f8.nn.GatedMLP(48, 160, activation, recipe=recipe)
    x, grad = varied(21, 48), varied(21, 48, seed=5)
    inner, down = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), mlp.down_proj.weight
    hidden = oracle.linear(x, inner, torch.zeros(21, 320), NAMED[recipe])[0].requires_grad_()
    gated = ACTIVATIONS[activation](hidden[:, :160]) * hidden[:, 160:]
    y, through, grad_down = oracle.linear(gated, down, grad, NAMED[recipe])
    (both,) = torch.autograd.grad(gated, hidden, through)
    _, grad_x, grad_inner = oracle.linear(x, inner, both, NAMED[recipe])
    # A value on a tie may round either way. Any other rounding would be 3e-2 away.
    for pair in zip(results(mlp, x), [y, grad_x, *grad_inner.chunk(2), grad_down], strict=True):
        assert relative_error(*pair) < 5e-3


@pytest.mark.parametrize(
    "frozen", [(), ("w1",), ("w1", "w3"), ("w2",), ("w1", "w2", "w3")], ids=str
)
def test_biases_and_frozen_layers_get_the_gradients_of_unfused_ones(frozen):
    plain = f8.convert(MLP(bias=True), "mxfp8")  # no block spans gate and up
    for name in frozen:
        getattr(plain, name).requires_grad_(False)
    fused, x = f8.fuse(copy.deepcopy(plain)), varied(2, 9, 48)
    assert max(map(relative_error, results(fused, x), results(plain, x))) < 5e-3
    assert fused(x[:0]).shape == (0, 9, 48) and fused(x=x[0, 0]).shape == (48,)


@pytest.mark.parametrize(
    "recipe", [*NAMED, f8.Recipe.fixed(0.05, 0.002, 1e-3)], ids=lambda r: str(r)[:20]
)
@pytest.mark.parametrize("compact", [False, True])
def test_compiled_checkpointed_and_under_autocast(recipe, compact):
    model = f8.fuse(f8.convert(MLP(), recipe), compact=compact)
    twin, counter = copy.deepcopy(model), CompileCounterWithBackend("aot_eager")

    def recomputed(x):
        return checkpoint(twin, x, use_reentrant=False)

    compiled = f8.compile(recomputed, backend=counter, fullgraph=True, dynamic=True)
    for tokens, call in ((41, compiled), (21, recomputed), (70, compiled)):
        x = varied(tokens, 48, seed=tokens)
        actual, expected = results(twin, x, call, autocast=True), results(model, x, autocast=True)
        assert actual[0].dtype == torch.bfloat16 and actual[2].dtype == torch.float32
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
    assert len(calls) == {"blockwise": 0, "mxfp8": 0, "rowwise_with_gw_hp": 4}.get(recipe, 6)


def test_compact_changes_only_the_gradients_that_pass_the_activation():
    model, x = f8.fuse(f8.convert(MLP(), "rowwise")), varied(64, 48)
    full, small = results(model, x), results(f8.fuse(model, compact=True), x)
    errors = list(map(relative_error, small, full))
    assert errors[0] == errors[2] == 0 and all(0.005 < errors[i] < 0.08 for i in (1, 3, 4))


@pytest.mark.parametrize("kind", ["Llama", "Qwen2", "Qwen3", "Mistral", "Gemma", "Gemma2", "Phi3"])
def test_model_families(kind):
    exact = hf(kind)
    plain = f8.convert(copy.deepcopy(exact), "mxfp8")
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
    assert list(fused.state_dict()) == before[1]
    for model in (plain, fused):
        model(IDS, labels=IDS).loss.backward()
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.02
    assert_same(pickle.loads(pickle.dumps(fused))(IDS).logits, fused(IDS).logits)
    assert list(map(type, f8.revert(fused).modules())) == list(map(type, exact.modules()))
    assert_same(fused(IDS).logits, exact(IDS).logits)
    assert all(
        vars(a).keys() == vars(b).keys()
        for a, b in zip(fused.model.layers.modules(), exact.model.layers.modules(), strict=True)
    )


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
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


def counting_casts(monkeypatch):
    shapes, prepare = [], kernels.prepare
    monkeypatch.setattr(kernels, "prepare", lambda x, *a: shapes.append(x.shape) or prepare(x, *a))
    return lambda: shapes.count((7, 16))


class Siblings(nn.Module):
    def __init__(self, between=lambda x: x):
        super().__init__()
        self.q, self.k, self.v, self.between = *(nn.Linear(16, n) for n in (8, 4, 4)), between

    def forward(self, x):
        x = x + 0
        return torch.cat([self.q(x), self.k(x := self.between(x)), self.v(x)], -1)


@pytest.mark.parametrize("recipe", [name for name in NAMED if NAMED[name].grad_weight])
@pytest.mark.parametrize(
    ("between", "casts"),
    [
        (lambda x: x, 1),
        (lambda x: x * 2, 2),
        (lambda x: x.mul_(2), 2),
        (lambda x: [x[0].mul_(2), x][1], 2),
    ],
    ids=["same", "other", "changed", "changed through a view"],
)
def test_siblings_share_a_cast_only_of_the_same_values(recipe, between, casts, monkeypatch):
    plain = f8.convert(Siblings(between), recipe)
    fused, x = f8.fuse(copy.deepcopy(plain)), varied(7, 16)
    compiled = f8.compile(copy.deepcopy(fused), backend="aot_eager", fullgraph=True)
    expected, count = results(plain, x), counting_casts(monkeypatch)
    for pair in zip(results(fused, x), expected, strict=True):
        assert_same(*pair)
    assert count() == (3 if recipe == "delayed" else casts)
    for pair in zip(results(compiled, x), expected, strict=True):
        assert_close(*pair)
    with torch.inference_mode():
        assert_same(fused(x), plain(x))


def test_a_layer_never_reuses_its_own_cast():
    """A CUDA graph's input changes with no trace in its version, as here."""
    fused, x = f8.fuse(f8.convert(Siblings())), varied(7, 16)
    first = fused.q(x) - fused.q.bias
    x.data.mul_(2)
    assert_close(fused.q(x) - fused.q.bias, 2 * first)


def remembering(self, gate, up):
    self.last = gate
    return F.silu(gate) * up


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda _, gate, up: F.relu(gate) * up, "also calls relu"),
        (lambda _, gate, up: F.silu(gate.clamp(max=1e4)) * up, "also calls clamp"),
        (lambda _, gate, up: F.silu(gate) * up.detach(), "also calls detach"),
        (lambda _, gate, up: F.silu(gate) * (up + 1e-4), "does not multiply"),
        (lambda _, gate, up: gate * torch.sigmoid(1.702 * gate) * up, "does not multiply"),
        (lambda self, gate, up: F.silu(gate) * up * (1 + self.training), "training and evaluation"),
        (lambda _, gate, up: F.silu(gate) * up if gate.shape[0] < 99 else up, "cannot be traced"),
        (remembering, "changes the module"),
    ],
)
def test_a_forward_that_is_another_function_is_left_alone(middle, reason):
    plain = f8.convert(MLP(middle))
    with pytest.warns(UserWarning, match=reason):
        fused = f8.fuse(copy.deepcopy(plain))
    assert type(fused) is MLP and reason in f8.describe(fused) and not hasattr(fused, "last")
    assert_same(fused(varied(5, 48)), plain(varied(5, 48)))


def test_an_activation_is_known_by_its_values():
    def spelled_out(_, gate, up):
        return up * 0.5 * gate * (1 + torch.tanh(0.7978845608028654 * (gate + 0.044715 * gate**3)))

    assert f8.fuse(f8.convert(MLP(spelled_out)))._fusion["activation"] == "gelu_tanh"


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.in_features, self.out_features = base, base.in_features, base.out_features

    def forward(self, x):
        return self.base(x) + 1


OBSTACLES = {
    "w1 has hooks": lambda m: m.w1.register_forward_hook(lambda _, x, y: y * 2),
    "w2 has hooks": lambda m: m.w2.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "adapter": lambda m: setattr(m, "w3", Adapter(m.w3)),
    "different recipes": lambda m: setattr(m.w1, "recipe", "rowwise"),
}


@pytest.mark.filterwarnings("ignore:left unfused")
@pytest.mark.parametrize("reason", OBSTACLES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_what_fusion_would_bypass_still_runs(reason, when):
    plain = f8.convert(MLP())
    fused = copy.deepcopy(plain)
    OBSTACLES[reason](plain)
    for step in (f8.fuse, OBSTACLES[reason])[:: 1 if when == "after" else -1]:
        step(fused)
    assert reason in f8.describe(fused)
    assert_same(fused(varied(5, 48)), plain(varied(5, 48)))


class Norm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.eps, self.formula = nn.Parameter(torch.randn(16)), 1e-3, formula

    def forward(self, x):
        return self.formula(x, self.weight, self.eps)


@pytest.mark.parametrize(
    ("make", "is_rms"),
    [
        (lambda: nn.RMSNorm(16), True),
        (
            lambda: Norm(
                lambda x, w, e: x / (x.square().mean(-1, keepdim=True) + e).sqrt() * (1 + w)
            ),
            True,
        ),
        (
            lambda: Norm(lambda x, w, e: x / (x.square().mean(-1, keepdim=True).sqrt() + e) * w),
            False,
        ),
        (
            lambda: Norm(lambda x, w, e: x * (x.square().mean(1, keepdim=True) + e).rsqrt() * w),
            False,
        ),
        (lambda: nn.LayerNorm(16, bias=False), False),
    ],
)
def test_norms(make, is_rms):
    plain = nn.ModuleDict({"norm": make(), "siblings": f8.convert(Siblings())}).double()
    fused, x = f8.fuse(copy.deepcopy(plain)).norm, varied(3, 7, 16).double() / 30
    assert (type(fused) is not type(plain.norm)) == is_rms
    assert_close(results(fused, x)[1], results(plain.norm, x)[1])
    assert_close(fused.weight.grad, plain.norm.weight.grad)
    assert torch.autograd.gradgradcheck(fused, x[:1, :2].requires_grad_())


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


@pytest.mark.parametrize(("name", "new"), [("factor", 0.5), ("act", F.relu)])
def test_a_changed_setting_brings_back_the_modules_own_forward(name, new):
    mlp = MLP(lambda self, gate, up: self.act(gate) * up * self.factor)
    mlp.act, mlp.factor = F.silu, 1.0
    fused = f8.fuse(copy.deepcopy(f8.convert(mlp)))
    x, compiled = varied(8, 48), f8.compile(fused, backend="aot_eager", fullgraph=True)
    assert "changed" not in str(f8.describe(fused))
    assert torch.equal(compiled(x), fused(x))
    for each in (mlp, fused):
        setattr(each, name, new)
    assert torch.equal(fused(x), mlp(x))
    assert torch.equal(compiled(x), mlp(x))
    assert f"{name} has changed" in str(f8.describe(fused))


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
