"""A fused model gives what the unfused one gives, whatever its forward does or changes later."""

import copy
import ctypes
import gc
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import float8_scalar as f8
from float8_scalar import compat
from float8_scalar.kernels.works import operands
from float8_scalar.recipe import NAMED
from tests.nn.fuse.support import (
    MLP,
    Siblings,
    assert_alike,
    count_casts,
    hf,
    results,
    swiglu,
    twins,
)
from tests.support import assert_same, varied

pytestmark = pytest.mark.usefixtures("on_each_path")
X = varied(9, 48)


class Doubled(torch.autograd.Function):
    """`apply` shows its arguments to no tensor subclass."""

    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def frozen_gate(self, gate, up):
    with torch.no_grad():
        gate = F.silu(gate)
    return gate * up


def writing(write, when):
    def middle(self, gate, up):
        values = {"gate": gate, "up": up}
        for name, make in (("a", lambda: F.silu(gate)), ("h", lambda: values["a"] * up)):
            if when in values and (name == "a") == (when != "a"):
                write(values[when])
            values[name] = make()
        if when == "h":
            write(values["h"])
        return values["h"]

    return middle


def assigned(t):
    other = torch.empty(0)
    other.data = t
    return other


@torch.no_grad()
def set_to(t):
    return torch.empty(0).set_(t)


def tagged(self, gate, up):
    hidden = F.silu(gate) * up
    hidden.tag = 3.0
    return hidden.sin() * hidden.tag


def by_address(t):
    """As an extension gets a tensor: its class is not asked, and its version does not move."""
    with torch._C.DisableTorchFunction():
        floats = (ctypes.c_float * t.numel()).from_address(t.data_ptr())
    return torch.frombuffer(floats, dtype=torch.float32)


def by_capsule(t):
    with torch._C.DisableTorchFunction():
        return torch.from_dlpack(torch.to_dlpack(t))


WRITES = {
    "through set_": lambda t: set_to(t).mul_(2),
    "through as_subclass": lambda t: t.as_subclass(torch.Tensor).data.mul_(2),
    "in place": lambda t: t.mul_(2),
    "through .data": lambda t: t.data.mul_(2),
    "through NumPy": lambda t: t.detach().numpy().__imul__(2),
    "through a view": lambda t: t[1].zero_(),
    "in a list": lambda t: torch._foreach_mul_([t.detach()], 2),
}
MIDDLES = {
    "relu": lambda _, gate, up: F.relu(gate) * up,
    "silu in place": lambda _, gate, up: F.silu(gate, inplace=True) * up,
    "clamped": lambda _, gate, up: F.silu(gate.clamp(max=0.5)) * up,
    "saved, then used": lambda _, g, u: checkpoint(
        lambda a, u: (a * u).sin(), F.silu(g), u, use_reentrant=False
    ),
    "detached": lambda _, gate, up: F.silu(gate) * up.detach(),
    "shifted": lambda _, gate, up: F.silu(gate) * (up + 1e-4),
    "scaled": lambda _, gate, up: F.silu(gate) * up * 3,
    "squared": lambda _, gate, up: F.silu(gate) * gate,
    "two activations": lambda _, gate, up: F.silu(gate) * F.gelu(up),
    "broadcast": lambda _, gate, up: F.silu(gate) * up.chunk(9)[0],
    "used twice": lambda _, gate, up: (a := F.silu(gate)) * up + a,
    "no_grad": frozen_gate,
    "an attribute": tagged,
    "a function of the product": lambda _, gate, up: Doubled.apply(F.silu(gate) * up),
    "a function of the activation": lambda _, gate, up: Doubled.apply(F.silu(gate)) * up,
    "a function after a write": lambda _, g, u: Doubled.apply([h := F.silu(g) * u, h.mul_(3)][0]),
    "a later write to gate": lambda _, g, u: [a := F.silu(g), g.data.mul_(2), a * u][2],
    "reshaped in place": lambda _, g, u: [h := F.silu(g) * u, h.unsqueeze_(0), h.view(h.shape)][2],
    "checkpointed": lambda m, g, u: checkpoint(partial(swiglu, m), g, u, use_reentrant=False),
} | {
    f"{when} written {how}": writing(write, when)
    for when in ("gate", "up", "a", "h")
    for how, write in WRITES.items()
}
for when in ("gate", "up"):
    MIDDLES[f"{when} as another's .data"] = writing(lambda t: assigned(t).mul_(2), when)


@pytest.mark.parametrize("middle", MIDDLES)
def test_any_forward(middle):
    assert_alike(*twins(MLP(MIDDLES[middle])), X)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_write_by_torchscript_to_what_is_still_to_be_read_is_refused():
    double = torch.jit.CompilationUnit("def double(x):\n    return x.mul_(2)\n").double
    fused, _ = twins(MLP(lambda _, gate, up: [F.silu(gate) * up, double(up)][0]))
    with torch.no_grad(), pytest.raises(RuntimeError, match="write to a clone"):
        fused(X)


@pytest.mark.parametrize("reach", [by_address, by_capsule])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
class TestCodeThatTakesTheAddress:
    def test_a_sibling_sees_its_write(self, reach, mode):
        def between(x):
            reach(x).detach().mul_(2)
            return x

        with mode():
            assert_same(*(model(varied(7, 16)) for model in twins(Siblings(between))))

    @pytest.mark.parametrize("which", [0, 1])
    def test_an_address_from_before_the_activation_stays_good(self, reach, mode, which):
        def middle(_, *pair):
            early = reach(pair[which])
            hidden = swiglu(_, *pair)
            assert reach(pair[which]).data_ptr() == early.data_ptr()
            early.mul_(2)
            return hidden

        models = twins(MLP(middle).requires_grad_(False))
        with mode():
            assert_same(*(model(X) for model in models))

    def test_so_does_one_from_before_the_first_sibling(self, reach, mode):
        class Early(Siblings):
            def forward(self, x):
                self.between = lambda x, early=reach(x): [early.mul_(2), x][1]  # noqa: B008
                return super().forward(x)

        with mode():
            assert_same(*(model(varied(7, 16)) for model in twins(Early())))

    @pytest.mark.parametrize("which", [0, 1])
    def test_its_write_to_what_is_still_to_be_read_is_refused(self, reach, mode, which):
        def middle(_, *pair):
            hidden = swiglu(_, *pair)
            reach(pair[which]).mul_(2)
            return hidden

        fused = twins(MLP(middle).requires_grad_(False))[0]
        with mode(), pytest.raises(RuntimeError, match="write to a clone"):
            fused(X)

    def test_it_may_read_at_any_time_and_write_when_nothing_waits(self, reach, mode):
        def middle(_, gate, up):
            F.silu(gate)
            reach(gate).mul_(2)
            activation = F.silu(gate)
            reach(up).mul_(3)
            hidden = activation * up
            assert reach(gate).isfinite().all() and reach(up).isfinite().all()
            return hidden

        models = twins(MLP(middle).requires_grad_(False))
        with mode():
            assert_same(*(model(X) for model in models))


@pytest.mark.parametrize("kind", ["Llama", "Phi3"])
@pytest.mark.parametrize("compact", [False, True])
def test_watching_for_addresses_copies_nothing_and_ends_with_the_call(kind, compact):
    model, saved = f8.fuse(f8.convert(hf(kind)), compact=compact), []

    def pack(t):
        saved.append((t.detach(), t.data_ptr()))
        return saved[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        loss = model(torch.arange(9)[None]).logits.sum()
    assert not any(compat.is_untouched(t) for t, _ in saved)
    loss.backward()
    assert all(t.data_ptr() == before for t, before in saved)


def test_a_kept_activation_makes_backward_copy_nothing():
    (fused, unfused), kept, moved = twins(MLP()), [], []
    for model in (fused, unfused):
        model.w2.register_forward_hook(lambda _, inputs, y: kept.append(inputs[0]))
    hooks = (
        (lambda t: (t, t.data_ptr())),
        lambda p: [moved.append(p[0].data_ptr() != p[1]), p[0]][1],
    )
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert_alike(fused, unfused, X)
    assert moved and not any(moved)
    assert_same(kept[0] + 0, kept[1])


def test_a_real_input_under_a_fake_mode():
    fused = twins(MLP())[0]
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert fused(X).shape == X.shape


def test_memory_that_other_processes_share_is_cast_by_each_sibling(monkeypatch):
    (fused, unfused), x = twins(Siblings()), varied(7, 16).share_memory_()
    expected, casts = unfused(x), count_casts(monkeypatch)
    assert_same(fused(x), expected)
    assert casts[7, 16] == 3


@pytest.mark.parametrize("take", [torch.to_dlpack, assigned])
def test_the_address_of_a_value_with_no_memory_is_refused(take):
    fused, _ = twins(MLP(lambda _, gate, up: take(F.silu(gate) * up)))
    with torch.no_grad(), pytest.raises(RuntimeError, match=r"data pointer|value\.detach"):
        fused(X)


@pytest.mark.parametrize("recipe", NAMED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_recipe_rounds_gate_and_up_apart(recipe, dtype, monkeypatch):
    mlp = MLP().to(dtype)
    mlp.w3.weight.data *= 1e-6
    (fused, unfused), casts = twins(mlp, recipe), count_casts(monkeypatch)
    for size in (1, 5):  # the second step has a history
        assert_alike(fused, unfused, size * X.to(dtype))
    assert casts["gated"] == 2
    assert casts["gated_backward"] == (0 if recipe == "rowwise_with_gw_hp" else 2)


class Masked(MLP):
    gain = 1.0

    def forward(self, x):
        hidden = self.act(self.w1(x)) * self.w3(x)
        hidden = hidden if self.mask is None else hidden * self.mask
        return self.w2(
            hidden if isinstance(self.gain, float) and self.gain == 1 else hidden * self.gain
        )


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x) + 1


EDITS = {
    "a buffer becomes a mask": lambda m: setattr(m, "mask", torch.arange(128.0) % 2),
    "a class default": lambda m: setattr(m, "gain", 2.0),
    "a vector for a number": lambda m: setattr(m, "gain", torch.linspace(0, 1, 128)),
    "a patched activation": lambda m: setattr(m.act, "forward", F.relu),
    "a hook": lambda m: m.w1.register_forward_hook(lambda _, x, y: y * 2),
    "a hook before": lambda m: m.w2.register_forward_pre_hook(lambda _, x: x[0] + 1),
    "a backward hook": lambda m: m.w2.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "an adapter": lambda m: setattr(m, "w3", Adapter(m.w3)),
    "another recipe": lambda m: setattr(m.w1, "recipe", "rowwise"),
    "another margin": lambda m: [
        setattr(layer, "recipe", f8.Recipe.delayed(margin=i))
        for i, layer in enumerate([m.w1, m.w3])
    ],
    "a frozen gate": lambda m: m.w1.requires_grad_(False),
    "a reverted layer": lambda m: f8.revert(m.w2),
    "a quantized layer": lambda m: f8.quantize_(m.w2, activations=True),
}


@pytest.mark.parametrize("edit", EDITS)
def test_any_later_edit(edit):
    model = Masked()
    model.act = nn.SiLU()
    model.register_buffer("mask", None)
    fused, unfused = twins(model)
    assert_alike(fused, unfused, X)
    EDITS[edit](fused), EDITS[edit](unfused)
    assert_alike(fused, unfused, X)


def test_a_wrapped_function_of_torch_runs_once(monkeypatch):
    stock = F.silu
    monkeypatch.setattr(F, "silu", lambda x, inplace=False: 2 * stock(x))
    assert_alike(*twins(MLP()), X)


@pytest.mark.parametrize("name", ["gate", "activation", "product"])
def test_a_kept_value_has_its_values_and_its_gradient(name):
    def middle(self, gate, up):
        self.kept = {"gate": gate, "activation": (a := F.silu(gate)), "product": a * up}
        return self.kept["product"]

    found = []
    for model in twins(MLP(middle)):
        y, kept = model(X), model.kept[name]
        values = kept.detach().numpy(), kept.tolist(), pickle.loads(pickle.dumps(kept.detach()))
        loss = y.square().sum() + kept.sum()
        (asked,) = torch.autograd.grad(loss, kept, retain_graph=True)
        kept.retain_grad()
        kept.register_hook(lambda grad: grad * 2)
        loss.backward()
        found.append((values, asked + 0, kept.grad, model.w1.weight.grad, model.w3.weight.grad))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("recipe", NAMED)
@pytest.mark.parametrize("write", [None, *WRITES])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_siblings_share_a_cast_only_of_the_same_values(recipe, write, mode, monkeypatch):
    def between(x):
        if write is not None:
            WRITES[write](x)
        return x

    (fused, unfused), x = twins(Siblings(between), recipe), varied(7, 16)
    with mode():
        expected, casts = unfused(x.clone()), count_casts(monkeypatch)
        assert_same(fused(given := x.clone()), expected)
    assert casts[7, 16] == (3 if write or recipe == "delayed" else 1)
    assert type(given) is torch.Tensor and not vars(given)


def aliased_by_assignment(x):
    other = torch.empty(0)
    return lambda: (setattr(other, "data", x), other.mul_(2))


@pytest.mark.parametrize(
    "alias",
    [
        lambda x: partial(x.numpy().__imul__, 2),
        lambda x: partial(x.data.mul_, 2),
        lambda x: partial(x._base.data.mul_, 2),
        lambda x: (lambda base: lambda: base.data.mul_(2))(x._base),
        lambda x: partial(torch.from_dlpack(x).mul_, 2),
        aliased_by_assignment,
    ],
)
def test_a_sibling_sees_a_write_by_another_way_to_its_input(alias):
    found = []
    for model in twins(Siblings()):
        x = varied(7 * 16).view(7, 16)
        write = alias(x)
        model.between = lambda x, write=write: [write(), x][1]
        found.append(model(x))
    assert_same(*found)


def test_memory_of_numpy_is_never_shared():
    found = []
    for model in twins(Siblings()):
        array = varied(7, 16).numpy().copy()
        model.between = lambda x, array=array: [array.__imul__(2), x][1]
        found.append(model(torch.from_numpy(array)))
    assert_same(*found)


def test_nothing_is_remembered_from_an_earlier_call():
    (fused, unfused), prompt = twins(Siblings()), varied(7, 16).requires_grad_()
    fused(prompt).square().sum().backward()
    torch.optim.AdamW([prompt], lr=0.5, fused=True).step()
    assert_same(fused.k(prompt), unfused.k(prompt))
    prompt.detach().numpy()[:] = varied(7, 16, seed=1).numpy()
    assert_same(fused.v(prompt), unfused.v(prompt))


def test_an_input_is_plain_again_after_an_error():
    fused, x = twins(Siblings(lambda x: 1 / 0))[0], varied(7, 16)
    with pytest.raises(ZeroDivisionError):
        fused(x)
    assert type(x) is torch.Tensor


@pytest.mark.parametrize("change", [f8.convert, partial(f8.quantize_, activations=True)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_q_k_and_v_of_a_llama_share_one_cast(change, mode, monkeypatch):
    block = f8.fuse(change(hf())).model.layers[0]
    x, angles = varied(1, 21, 64), (torch.ones(1, 21, 16),) * 2
    casts = count_casts(monkeypatch)
    with mode():
        block(x, position_embeddings=angles)
    assert casts[21, 64] == 3  # those of the attention, of its output, and of the MLP


def test_siblings_share_the_output_of_their_own_norm(monkeypatch):
    class Normed(Siblings):
        def forward(self, x):
            return super().forward(self.norm(x))

    model = Normed()
    model.norm = nn.RMSNorm(16)
    fused, casts = twins(model)[0], count_casts(monkeypatch)
    fused(varied(7, 16))
    assert casts[7, 16] == 1


def test_siblings_under_adapters_share_a_cast(monkeypatch):
    import peft

    model = f8.fuse(f8.quantize_(Siblings(), activations=True))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q", "v"], lora_dropout=0.1))
    x, casts = varied(7, 16).requires_grad_() + 0, count_casts(monkeypatch)
    model(x)
    assert casts[7, 16] == 1


@pytest.mark.parametrize("reentrant", [False, True, "selective"])
def test_a_checkpointed_llama(reentrant):
    options = {"use_reentrant": reentrant is True}
    if reentrant == "selective":
        ops = [torch.ops.aten.mm.default, torch.ops.aten.mul.Tensor]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, ops)
    (fused, unfused), ids = twins(hf()), torch.arange(3, 19)[None]
    plain = copy.deepcopy(fused)
    fused.gradient_checkpointing_enable(options)
    for model in (fused, plain):
        model.train()(ids, labels=ids, use_cache=False).loss.backward()
    grads = ([p.grad for p in model.parameters()] for model in (fused, plain))
    torch.testing.assert_close(*grads, rtol=0, atol=0)
    assert_same(fused(ids).logits, unfused(ids).logits)


def test_deleting_a_fused_model_frees_its_weights_and_activations_at_once():
    made = []
    model = twins(
        MLP(lambda self, *both: made.extend(map(weakref.ref, both)) or swiglu(self, *both))
    )[0]
    made += [weakref.ref(weight) for weight in model.parameters()]
    gc.collect(), gc.disable()
    try:
        results(model, X)
        del model
        assert len(made) == 5 and not any(each() is not None for each in made)
    finally:
        gc.enable()


@pytest.mark.parametrize("kept", ["activation", "product"])
@pytest.mark.parametrize("how", ["inputs", "function", "edge", "hook"])
def test_every_way_to_ask_for_a_values_gradient(how, kept):
    def middle(_, gate, up):
        values["activation"] = F.silu(gate)
        values["product"] = values["activation"] * up
        return values["product"]

    found, values = [], {}
    for model in twins(MLP(middle)):
        loss, h = model(X.clone()).square().sum(), values[kept]
        loss = loss + h.abs().sum()
        if how == "edge":
            found += torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(h))
        elif how == "hook":
            torch.autograd.graph.register_multi_grad_hook([h], found.extend)
            loss.backward()
        else:
            (torch.Tensor.backward if how == "inputs" else torch.autograd.backward)(
                loss, inputs=[h]
            )
            found.append(h.grad)
    torch.testing.assert_close(*(each + 0 for each in found))


def test_a_step_casts_each_matrix_once_and_only_as_it_is_read(monkeypatch):
    (fused, _), made, run = twins(MLP(), "rowwise"), [], operands.run

    def listing(work, fields, x, rows, columns, *states):
        made.append((getattr(x, "op", None) or tuple(x.shape), bool(rows), bool(columns)))
        return run(work, fields, x, rows, columns, *states)

    monkeypatch.setattr(operands, "run", listing)
    with f8.use_kernels():  # or a repeated cast would be bound
        fused(X.clone().requires_grad_()).sum().backward()
    assert made.count(((128, 48), True, False)) == made.count(((128, 48), False, True)) == 2
    # The staged cast of a computed matrix casts its values, so these are not cast again.
    assert made.count(("gated", True, True)) == made.count(("gated_backward", True, True)) == 1
    assert made.count(((9, 128), True, True)) == 3
