import copy
import pickle
import re
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.autograd import forward_ad

import float8_scalar as f8
from float8_scalar.nn import quantized as layers
from float8_scalar.ptq import weights
from tests.models import TOKENS, decoded, everything, float8_names, gpt2, llama, logits
from tests.support import E4M3, assert_close, assert_same, relative_error, varied

BLOCKS = [None, (1, None), (None, 1), (1, 32), (12, 20)]


def mlp():
    return nn.Sequential(nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, 8))


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_model_computes_with_its_rounded_weights(make, block):
    plain = make()
    model = f8.quantize_(copy.deepcopy(plain), block, filter=everything)
    assert float8_names(model) == {k for k, v in plain.state_dict().items() if v.ndim == 2}
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert all(
        isinstance(a, type(b)) for a, b in zip(model.modules(), plain.modules(), strict=True)
    )
    oracle = decoded(plain, model)
    assert_close(logits(model), logits(oracle))
    assert_close(model(TOKENS).logits, logits(oracle))
    assert 1e-3 < relative_error(logits(model), logits(plain)) < 0.15
    with torch.inference_mode():
        ours, theirs = (m.generate(TOKENS, max_new_tokens=3) for m in (model, oracle))
    assert torch.equal(ours, theirs)


def t5():
    sizes = {"vocab_size": 8, "d_model": 8, "d_ff": 8, "d_kv": 4, "num_heads": 2, "num_layers": 1}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))


def tied_by_hand():
    model = nn.ModuleDict({"embed": nn.Embedding(8, 4), "head": nn.Linear(4, 8), "mlp": mlp()})
    model.head.weight = model.embed.weight
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "make", [llama, lambda: nn.Sequential(llama(tied=False)), gpt2, t5, tied_by_hand]
)
def test_tables_and_the_output_layer_are_left_by_default(make):
    matrices = {name for name, value in make().state_dict().items() if value.ndim == 2}
    tables = {n for n in matrices if re.search("embed|head|wte|wpe|shared|attention_bias", n)}
    assert tables and float8_names(f8.quantize_(make())) == matrices - tables != set()


def test_conv1d_blocks_are_in_output_by_input_order():
    layer = gpt2().transformer.h[0].mlp.c_fc
    expected = f8.quantize(layer.weight.detach().t(), block=(1, None)).t()
    assert_same(f8.quantize_(layer).weight, expected)


def test_embeddings_come_out_plain():
    table = f8.quantize_(nn.Embedding(9, 4))
    rows = table(torch.tensor([[3, 1]]))
    assert type(rows) is torch.Tensor
    assert_same(rows[0], table.weight.dequantize()[[3, 1]])


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("shape", [(40,), (3, 5, 40), (0, 40)])
@pytest.mark.parametrize(("block", "inputs"), [(None, None), ((1, None),) * 2, ((8, 16), (1, 16))])
def test_dynamic_activations(block, inputs, shape, grad):
    layer, x = f8.quantize_(nn.Linear(40, 24), block, activations=True), varied(*shape)
    rounded = f8.quantize(x.view(-1, 40), block=inputs).dequantize().view(shape)
    with torch.set_grad_enabled(grad):
        assert_close(layer(x), nn.functional.linear(rounded, layer.weight.dequantize(), layer.bias))


@pytest.mark.parametrize("grad", [False, True])
def test_static_activations_use_the_largest_input_seen(grad):
    first, second = varied(4, 40), varied(4, 40, seed=1)
    layer = nn.Linear(40, 8)
    f8.quantize_(layer, activations="static", calibrate=lambda m: (m(first), m(input=second)))
    scale = torch.cat([first, second]).abs().max() / 448
    assert_same(layer.input_scale, scale)
    rounded = (3 * first / scale).clamp(-448, 448).to(E4M3).float() * scale
    with torch.set_grad_enabled(grad):
        assert_close(layer(3 * first), rounded @ layer.weight.dequantize().t() + layer.bias)
    assert layer.training and not layer._forward_pre_hooks
    assert_same(layer.half().input_scale, scale)


def test_a_layer_that_calibration_misses_is_refused_before_any_change():
    model = mlp()
    with pytest.raises(ValueError, match=r"2: calibrate gave them no input.*activations=True"):
        f8.quantize_(model, activations="static", calibrate=lambda m: m[0](varied(2, 40)))
    assert not float8_names(model)


def test_each_old_weight_is_freed_before_the_next_is_rounded(monkeypatch):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    old, alive = [weakref.ref(layer.weight) for layer in model], []

    def counting(*args):
        alive.append(sum(ref() is not None for ref in old))
        return weights.quantize_weight(*args)

    monkeypatch.setattr(layers, "quantize_weight", counting)
    f8.quantize_(model)
    assert alive == [4, 3, 2, 1]


@pytest.mark.parametrize("make", [llama, gpt2])
def test_moving_copying_and_pickling(make):
    model = f8.quantize_(make(), activations="static", filter=everything, calibrate=logits)
    expected, names = logits(model), float8_names(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.double().float()):
        assert_same(logits(other), expected)
        assert other.lm_head.weight is other.get_input_embeddings().weight
    assert logits(model.to(torch.bfloat16)).dtype == torch.bfloat16
    assert float8_names(model.to("meta")) == names and model.lm_head.weight.qdata.is_meta


@pytest.mark.parametrize("activations", [False, True])
def test_autocast(activations):
    model, x = f8.quantize_(mlp(), activations=activations), varied(4, 40)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    assert y.dtype == torch.bfloat16 and relative_error(y, model(x)) < 0.05


def test_forward_mode_gradients():
    layer, x, tangent = f8.quantize_(nn.Linear(8, 4)), varied(2, 8), varied(2, 8, seed=1)
    with torch.no_grad(), forward_ad.dual_level():
        found = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
    assert_close(found, tangent @ layer.weight.dequantize().t())


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Parameter(varied(base.in_features, 2) / 10)
        self.b = nn.Parameter(varied(2, base.out_features) / 10)

    def forward(self, x):
        return self.base(x) + x @ self.a @ self.b


def test_lora_gradients_flow_through_frozen_weights():
    plain = llama()
    with torch.inference_mode():
        model = f8.quantize_(copy_outside_inference(plain))
    gradients = []
    for each in (decoded(plain, model), model):
        attention = each.requires_grad_(False).model.layers[0].self_attn
        attention.v_proj = Lora(attention.v_proj)
        each(TOKENS, labels=TOKENS).loss.backward()
        gradients.append((attention.v_proj.a.grad, attention.v_proj.b.grad))
    assert gradients[0][0].abs().max() > 1e-3
    torch.testing.assert_close(*gradients)


@torch.inference_mode(False)
def copy_outside_inference(model):
    return copy.deepcopy(model)


@pytest.mark.parametrize("activations", [False, True, "static"])
def test_compiled_in_one_graph(activations):
    x = varied(2, 3, 40).requires_grad_()
    calibrate = (lambda m: m(x)) if activations == "static" else None
    model = f8.quantize_(mlp(), activations=activations, calibrate=calibrate)
    compiled = f8.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), model(x))
    assert_close(*(torch.autograd.grad(m(x).sum(), x)[0] for m in (compiled, model)))


@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_compiled_language_model(make):
    model = f8.quantize_(make())
    assert_close(logits(f8.compile(model, backend="aot_eager", fullgraph=True)), logits(model))


def test_a_model_that_convert_trained():
    plain = gpt2()
    model = f8.quantize_(f8.convert(copy.deepcopy(plain), "delayed"))
    assert model.state_dict().keys() == plain.state_dict().keys()
    assert_same(logits(model), logits(f8.quantize_(plain)))


def test_float8_weights_are_not_rounded_again():
    model = f8.quantize_(mlp())
    before = model[0].weight.dequantize()
    for options in ({"block": None}, {"dtype": torch.float8_e5m2}):
        with pytest.raises(ValueError, match=r"already.*f8\.revert"):
            f8.quantize_(model, activations=True, **options)
    assert not model[0].activations
    f8.quantize_(model, activations=True)
    assert_same(model[0].weight, before)
    assert model[0].activations
    whole = f8.quantize_(llama(), (8, 8), activations=True, filter=everything)
    assert not f8.quantize_(whole, activations=False).lm_head.activations


def test_a_tie_to_a_layer_that_is_filtered_out_stays_plain():
    with pytest.warns(UserWarning, match="embed_tokens: .* tied to lm_head"):
        model = f8.quantize_(llama(), filter=lambda _, name: name != "lm_head")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert len(float8_names(model)) == 7


def test_a_layer_keeps_its_own_forward():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = f8.quantize_(Doubled(8, 4, bias=False), activations=True), varied(2, 8)
    assert_close(layer(x), 2 * f8.quantize(x, block=(1, None)) @ layer.weight.dequantize().t())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nn.LazyLinear(4), "lazy"),
        (lambda: nn.Embedding(4, 4, max_norm=1.0), "max_norm"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "computed"),
        (lambda: nn.ReLU(), "nothing was quantised"),
    ],
)
def test_what_is_left_is_named(make, cause):
    with pytest.warns(UserWarning, match=cause):
        model = f8.quantize_(make())
    assert not any(isinstance(p, f8.Float8Tensor) for p in model.parameters())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"block": 128}, "block is 128"),
        ({"block": (1, 1, 1)}, "3 entries"),
        ({"scale": "best"}, "scale is 'best'"),
        ({"dtype": torch.int8}, "int8"),
        ({"activations": "yes"}, "activations is 'yes'"),
        ({"activations": "static"}, "needs one"),
        ({"calibrate": print}, "no effect"),
        ({"scale": "mse", "calibrate": lambda m: None}, "ran none"),
        ({"filter": ["0"]}, "filter is"),
    ],
)
def test_bad_options_change_nothing(options, cause):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=cause):
        f8.quantize_(model, **options)
    assert type(model[0]) is nn.Linear and not float8_names(model)
