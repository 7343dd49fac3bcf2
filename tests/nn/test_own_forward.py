"""torch's attention, and linear layers with a forward of their own."""

import copy
import io
import random

import pytest
import torch
from torch import nn

import float8_scalar as f8
from tests.support import relative_error

UNROUNDED = f8.Recipe(None, None, None)


@pytest.mark.parametrize("seed", range(60))
def test_with_no_casts_attention_is_torchs(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)

    def coin():
        return rng.random() < 0.5

    names = "bias", "add_bias_kv", "add_zero_attn", "batch_first"
    options, width = {name: coin() for name in names}, rng.choice((8, 8, 6))
    plain = nn.MultiheadAttention(8, 2, kdim=width, vdim=width, **options).double().train(coin())
    for param in plain.parameters():
        nn.init.normal_(param, std=0.3)
    ours, batch = f8.convert(copy.deepcopy(plain), UNROUNDED), rng.choice((None, 1, 3))

    def tokens(count, width):
        shape = (
            (count,)
            if batch is None
            else (batch, count)
            if options["batch_first"]
            else (count, batch)
        )
        return torch.randn(*shape, width).double()

    query, is_self = tokens(4, 8), width == 8 and coin()
    key, value = (query, query) if is_self else (tokens(4, width), tokens(4, width))
    hidden = torch.ones(4, 4, dtype=torch.bool).triu(1)
    given = {"need_weights": coin(), "average_attn_weights": coin()}
    given["attn_mask"] = rng.choice((None, hidden, hidden.expand(2 * (batch or 1), 4, 4)))
    given["is_causal"] = given["attn_mask"] is hidden and coin()
    given["key_padding_mask"] = rng.choice((None, hidden[2].repeat(*[batch, 1] if batch else [1])))
    if coin():
        given |= {
            n: x * -3.0 * torch.ones(1).double() for n, x in given.items() if torch.is_tensor(x)
        } | {"is_causal": False}
    outputs = [each(query, key, value, **given) for each in (ours, plain)]
    torch.testing.assert_close(*outputs)
    grads = [
        torch.autograd.grad(y.square().sum(), [*m.parameters()])
        for m, (y, _) in zip((ours, plain), outputs, strict=True)
    ]
    torch.testing.assert_close(*grads)


def transformer():
    torch.manual_seed(0)
    return nn.Transformer(32, 2, 1, 1, 64, dropout=0.0, batch_first=True)


def products_of(model, *inputs):
    with f8.watch(nn.Linear(1, 1)), torch.profiler.profile() as profile:
        y = model(*inputs)
    return y, sum(each.name == "Product" for each in profile.events())


@pytest.mark.parametrize("weights", [None, "float8"])
def test_every_projection_of_a_transformer_is_float8_in_training_and_evaluation(weights):
    x, y = torch.randn(2, 2, 5, 32)
    model = f8.convert(transformer(), "rowwise", weights=weights)
    trained, count = products_of(model, x, y)
    assert (
        count == (2 + 2) + (2 + 4 + 2) and 0.01 < relative_error(trained, transformer()(x, y)) < 0.1
    )
    trained.square().sum().backward()
    assert all(p.grad is not None for p in model.parameters())
    with torch.no_grad():
        assert torch.equal(model.eval()(x, y), trained)
    compiled = torch.compile(model.decoder.layers[0], backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x, y), model.decoder.layers[0](x, y))
    torch.save(model, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x, y), trained)
    assert type(f8.revert(model).encoder.layers[0].self_attn) is nn.MultiheadAttention
    if weights is None:
        with f8.autocast("rowwise"), torch.no_grad():
            assert torch.equal(model(x, y), trained)


@pytest.mark.parametrize("activations", [False, True, "static"])
@torch.no_grad()
def test_a_served_transformer_saves_and_loads(activations, tmp_path):
    x, y = torch.randn(2, 2, 5, 32)
    options = {"calibrate": lambda m: m(x, y)} if activations == "static" else {}
    model = f8.quantize_(transformer().eval(), activations=activations, **options)
    assert all(isinstance(p, f8.Float8Tensor) for p in model.parameters() if p.ndim == 2)
    attention, plain = (
        m.encoder.layers[0].self_attn for m in (model, f8.revert(copy.deepcopy(model)))
    )
    assert (relative_error(attention(x, x, x)[0], plain(x, x, x)[0]) > 0.01) == bool(activations)
    f8.save(model, tmp_path), f8.load(tmp_path, into=(other := transformer().eval()))
    assert torch.equal(other(x, y), model(x, y))


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * (x @ self.weight.T) + self.bias


class Masked(nn.Linear):
    def forward(self, x):
        return x @ self.weight.tril().T


def test_a_linear_layer_with_a_forward_of_its_own():
    layer, x = Scaled(32, 16), torch.randn(8, 32)
    expected = 2 * f8.linear(x, layer.weight, recipe="rowwise") + layer.bias
    assert torch.equal(f8.convert(copy.deepcopy(layer), "rowwise")(x), expected)
    rows = [f8.quantize(each, block=(1, None)) for each in (x, layer.weight)]
    served = f8.quantize_(copy.deepcopy(layer), activations=True)
    torch.testing.assert_close(served(x), 2 * (rows[0] @ rows[1].T) + layer.bias)
    with pytest.warns(UserWarning, match="keeps no history"):
        assert type(f8.convert(layer, "delayed")) is Scaled
    with pytest.warns(UserWarning, match="multiplied in high precision"):
        f8.convert(Masked(32, 16))(x)
