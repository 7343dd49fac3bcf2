"""Weights that are stored and trained in float8. The oracle is torch's AdamW on precise weights."""

import copy
import dataclasses
import io
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import float8_scalar as f8
from float8_scalar.recipe import NAMED
from tests.support import relative_error, varied

WEIGHT_ONLY = f8.Recipe((None, f8.Cast(block=(1, None))), None, None)
RECIPES = NAMED | {"weight only": WEIGHT_ONLY}


def plain(dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(256, 200), nn.Tanh(), nn.Linear(200, 16, bias=False)).to(dtype)


def converted(recipe="rowwise", dtype=torch.float32, seed=0):
    return f8.convert(plain(dtype, seed), RECIPES.get(recipe, recipe), weights="float8")


def train(model, optimizer, steps, start=0):
    for i in range(start, start + steps):
        x = varied(8, 256, seed=i).tanh().to(model[0].weight.dtype)
        (model(x) - x[:, :16]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_equal(model, other):
    for ours, theirs in zip(model.parameters(), other.parameters(), strict=True):
        assert torch.equal(ours, theirs)


def reloaded(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(thing, dict))


def llama(kind="Llama", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 1}
    sizes |= {"num_key_value_heads": 1, "num_hidden_layers": 1, "vocab_size": 64}
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_parameters_stay_the_same_objects_and_get_plain_gradients():
    model = plain(torch.bfloat16)
    before = list(model.parameters())
    f8.convert(model, "blockwise", weights="float8")
    assert all(p is q for p, q in zip(before, model.parameters(), strict=True))
    model(torch.ones(2, 256).bfloat16()).sum().backward()
    weight = model[0].weight
    assert (type(weight), weight.block, type(weight.grad)) == (
        f8.Float8Tensor,
        (128, 128),
        torch.Tensor,
    )
    assert type(model[0].bias) is nn.Parameter and "blockwise, weights=float8" in repr(model)


@pytest.mark.parametrize("recipe", RECIPES)
def test_revert_gives_bfloat16_weights_back(recipe):
    model, original = f8.revert(converted(recipe, torch.bfloat16).to("cpu")), plain(torch.bfloat16)
    for ours, theirs in zip(model.parameters(), original.parameters(), strict=True):
        is_normal = theirs.abs() > theirs.abs().max() * 2.0**-13
        assert torch.equal(ours[is_normal], theirs[is_normal]) and ours.requires_grad
        assert (ours - theirs).abs().max() <= theirs.abs().max() * 2.0**-17


@pytest.mark.parametrize("kernel", ["cpu_*", "reference"])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp8"])
def test_steps_far_below_a_codes_gap_add_up(recipe, kernel):
    model, twin, start = converted(recipe), plain(), plain()
    ours, theirs = (
        kind(m.parameters(), lr=1e-5)
        for kind, m in ((f8.optim.AdamW, model), (torch.optim.AdamW, twin))
    )
    with f8.use_kernels(kernel):
        for _ in range(40):
            for p, q in zip(model.parameters(), twin.parameters(), strict=True):
                p.grad = q.grad = varied(*p.shape).sign()
            ours.step(), theirs.step()
    codes = model[0].weight.detach().dequantize()
    moved = f8.revert(model, optimizer=ours)[0].weight - start[0].weight
    wanted = twin[0].weight - start[0].weight
    assert relative_error(moved, wanted) < 0.15
    assert ((moved * wanted).sum() / wanted.square().sum()).item() == pytest.approx(1, abs=0.01)
    assert ((codes - model[0].weight).abs() <= codes.abs() / 16).all()
    train(model, ours, 1)  # it goes on with the new parameters
    assert not torch.equal(model[0].weight - start[0].weight, moved)


@pytest.mark.parametrize("seed", range(40))
def test_the_extension_matches_the_reference_on_any_blocks(seed):
    rng = random.Random(seed)
    shape = [rng.choice((1, 3, 40, 130, 300)) for _ in range(rng.choice((1, 2, 2)))]
    shape = [3, *shape] if len(shape) == 2 and rng.random() < 0.4 else shape
    block = rng.choice((None, *[tuple(rng.choice((None, 1, 2, 32, 128)) for _ in shape)] * 5))
    values = varied(*shape, seed=seed)
    values.view(-1)[::7] = 0
    results = []
    for kernel in ("cpu_*", "reference"):
        param = nn.Parameter(
            f8.quantize(
                values.mT.contiguous().mT if seed % 5 == 0 and values.ndim > 1 else values,
                block=block,
            )
        )
        before, optimizer = (
            param.detach().dequantize(),
            f8.optim.AdamW([param], lr=0.1, weight_decay=0),
        )
        param.grad = varied(*shape, seed=1).sign()
        with f8.use_kernels(kernel):
            optimizer.step()
        results.append(
            (param.qdata.view(torch.uint8), param.scale, optimizer.state[param]["residual"])
        )
        wanted = before - 0.1 * param.grad
        assert ((param - wanted).abs() <= wanted.abs() / 15 + param.scale.max() / 512).all()
    for ours, theirs in zip(*results, strict=True):
        assert (ours != theirs).float().mean() <= 0.002


def test_weights_that_start_at_zero_grow_and_a_nan_stays_where_it_is():
    model = converted()
    nn.init.zeros_(weight := model[0].weight)
    optimizer = f8.optim.AdamW([weight], lr=0.25, weight_decay=0)
    for _ in range(64):
        weight.grad = -torch.ones(weight.shape)
        weight.grad[3, 5] = torch.nan
        optimizer.step()
    assert weight.isnan().nonzero().tolist() == [[3, 5]] and (weight[4] - 16).abs().max() <= 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adafactor])
def test_another_optimizer_raises_and_names_ours(kind):
    model = converted()
    with pytest.raises(RuntimeError, match=r"f8\.optim\.AdamW"):
        train(model, kind(model.parameters(), lr=1e-3), 1)
    assert_equal(model, converted())


@pytest.mark.parametrize("how", ["state_dict", "dequantized", "file", "pickle"])
@pytest.mark.parametrize("recipe", ["delayed", "rowwise", "blockwise"])
def test_a_run_resumes_bit_for_bit(recipe, how, tmp_path):
    model, other = converted(recipe), converted(recipe, seed=1)
    optimizer, resumed = (f8.optim.AdamW(m.parameters(), lr=3e-3) for m in (model, other))
    train(model, optimizer, 3)
    resumed.load_state_dict(reloaded(optimizer.state_dict()))
    if how == "pickle":
        other, resumed = reloaded((model, optimizer))
    elif how == "file":
        f8.save(model, tmp_path), f8.load(tmp_path, into=other)
    else:
        state = reloaded(model.state_dict())
        other.load_state_dict(
            state if how == "state_dict" else {n: t + 0 for n, t in state.items()}
        )
    train(model, optimizer, 3, 3), train(other, resumed, 3, 3)
    assert_equal(f8.revert(model, optimizer=optimizer), f8.revert(other, optimizer=resumed))


@pytest.mark.parametrize("assign", [False, True])
def test_precise_values_that_are_loaded_keep_their_residual(assign):
    with torch.device("meta"):
        model = converted()
    model = model if assign else model.to_empty(device="cpu")
    model.load_state_dict(plain().state_dict(), assign=assign)
    assert_equal(model, converted())
    assert_equal(f8.revert(copy.deepcopy(model)), f8.revert(converted()))


@torch.no_grad()
def test_writes_keep_what_their_rounding_lost():
    model, values = converted(), plain(seed=1)
    model[0].weight.copy_(values[0].weight)
    for rows in (slice(0, 5), slice(5, 16)):
        model[2].weight[rows] = values[2].weight[rows]
    f8.revert(model.to("cpu", torch.float32))
    assert all(relative_error(model[i].weight, values[i].weight) < 0.004 for i in (0, 2))


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "mxfp8"])
def test_a_compiled_model_and_step_match_eager(recipe):
    model, twin = converted(recipe), converted(recipe)
    optimizer = f8.optim.AdamW(model.parameters())
    optimizer.step = f8.compile(optimizer.step, backend="aot_eager")
    model.compile(backend="aot_eager", fullgraph=True)
    train(model, optimizer, 3), train(twin, f8.optim.AdamW(twin.parameters()), 3)
    assert_equal(model, twin)


SERVED = [(name, "native") for name in RECIPES]
SERVED += [
    ("blockwise", "fp8"),
    ("rowwise", "compressed-tensors"),
    ("weight only", "compressed-tensors"),
]


@pytest.mark.parametrize("kind", ["Llama", "Mixtral", "GPT2"])
@pytest.mark.parametrize(("recipe", "format"), SERVED)
def test_what_was_trained_is_what_is_served(kind, recipe, format, tmp_path):
    if (kind, recipe) == ("Mixtral", "delayed") or (kind == "GPT2" and format != "native"):
        kind = "Qwen3"
    if (kind, recipe, format) == ("Mixtral", "weight only", "compressed-tensors"):
        kind = "Qwen3"
    model, ids = f8.convert(llama(kind), RECIPES[recipe], weights="float8"), torch.arange(24)[None]
    assert type(model.lm_head) is nn.Linear and type(model.lm_head.weight) is nn.Parameter
    optimizer = f8.optim.AdamW(model.parameters())
    for _ in range(2):
        model.train()(ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    f8.save(model, tmp_path, format)
    state = f8.load(tmp_path, into=(served := llama(kind)))
    stored = {n: p for n, p in model.named_parameters() if isinstance(p, f8.Float8Tensor)}
    assert len(stored) >= 4
    for name, p in stored.items():
        assert torch.equal(state[name].qdata.view(torch.uint8), p.qdata.view(torch.uint8))
    with torch.no_grad():
        torch.testing.assert_close(served(ids).logits, model.eval()(ids).logits, rtol=0, atol=1e-5)


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="accepted are None"):
        f8.convert(plain(), weights="fp8")
    for recipe in (f8.Recipe(None), f8.Recipe.fixed(weight=0.1)):
        with pytest.raises(ValueError, match="rounds the weight to e4m3"):
            f8.convert(plain(), recipe, weights="float8")
    with pytest.raises(TypeError, match="float64"):
        converted(dtype=torch.float64)
    with pytest.raises(ValueError, match="does not hold the weight of 0, 2"):
        f8.revert(converted(), optimizer=f8.optim.AdamW(plain().parameters()))
    odd = dataclasses.replace(WEIGHT_ONLY, output=(f8.Cast(block=(1, 32)), f8.Cast()))
    with pytest.raises(ValueError, match="no served layer rounds"):
        f8.save(f8.convert(plain(), odd, weights="float8"), tmp_path)
    with pytest.raises(ValueError, match='by the rule "mx"'):
        f8.save(converted("mxfp8", torch.bfloat16), tmp_path, "compressed-tensors")


def test_a_saved_model_and_state_with_residuals_load():
    saved = torch.load(Path(__file__).parents[1] / "fixtures/adamw_v3.pt", weights_only=True)
    param = nn.Parameter(saved["param"])
    optimizer = f8.optim.AdamW([param])
    optimizer.load_state_dict(saved["state"])
    param.grad = saved["grad"]
    optimizer.step()
    assert torch.equal(param, saved["next"])
