import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import float8_scalar as f8
from float8_scalar.checkpoint import shards
from tests.models import float8_names, gpt2, llama, logits
from tests.support import E5M2, FORMATS, GRANULARITIES, assert_same, quantized, varied

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_v1.safetensors"
VIEWS = {
    "transposed": lambda t: t.t(),
    "sliced": lambda t: t[2:7, 3::2],
    "flat": lambda t: t.view(-1),
    "element": lambda t: t[4, 7],
    "expanded": lambda t: t[1].expand(3, -1),
    "windows": lambda t: t.unfold(1, 4, 2),
    "empty": lambda t: t[:0],
    "empty_copy": lambda t: t[:0].clone(),
    "copy_of_slice": lambda t: t[2:, 1:].clone(),
    "copy_of_transpose": lambda t: t.t().clone(),
    "double": lambda t: t.double(),
}


def assert_identical(a, b):
    def facts(t):
        return (
            type(t),
            t.dtype,
            t.qdata.dtype,
            t.stride(),
            t.block,
            t.block_offset,
            t._base_state.pow2,
        )

    assert facts(a) == facts(b)
    assert torch.equal(a.qdata.view(torch.uint8), b.qdata.view(torch.uint8))
    assert_same(a.scale, b.scale)


@pytest.mark.parametrize("name", ["one.safetensors", "folder"])
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("granularity", GRANULARITIES)
def test_any_tensor_returns_bit_for_bit(tmp_path, monkeypatch, granularity, format, name):
    monkeypatch.setattr(shards, "SHARD_BYTES", 400)
    x = varied(8, 12, dtype=torch.bfloat16)
    x[0, :2] = torch.tensor([torch.nan, torch.inf])
    root = quantized(x, granularity, format)
    state = {key: view(root) for key, view in VIEWS.items()} | {"root": root, "tied": root.detach()}
    f8.save(state, tmp_path / name)
    loaded = f8.load(tmp_path / name)
    assert list(loaded) == list(state) and loaded["tied"] is loaded["root"]
    for key in state:
        assert_identical(loaded[key], state[key])
    for each in (state, loaded):
        each["sliced"].mul_(50)
    for key in state:
        assert_identical(loaded[key], state[key])


def test_bytes_that_lie_inside_a_larger_storage(tmp_path):
    t = f8.Float8Tensor(varied(9, 4).to(E5M2)[3:], varied(6, 1))
    f8.save({"part": t[1:, 2:]}, tmp_path / "a")
    assert_identical(f8.load(tmp_path / "a")["part"], t[1:, 2:])


def test_plain_tensors_and_their_ties(tmp_path):
    x = varied(4, 6)
    state = {"x": x, "tie": x, "t": x.t(), "row": x[1], "n": torch.tensor(3), "on": x > 0}
    f8.save(state, tmp_path / "a")
    loaded = f8.load(tmp_path / "a")
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)
    assert loaded["tie"] is loaded["x"]
    converted = f8.load(tmp_path / "a", dtype=torch.float16)
    assert (converted["x"].dtype, converted["n"].dtype) == (torch.float16, torch.int64)
    f8.save({}, tmp_path / "a")
    assert f8.load(tmp_path / "a") == {}


def test_version_1_still_loads():
    state = f8.load(FIXTURE)
    codes = torch.arange(1.0, 9.0).repeat(3).view(4, 6)
    scales = torch.tensor([[1.0, 2.0], [0.5, 4.0]]).repeat_interleave(3, 0).repeat_interleave(4, 1)
    expected = codes * scales[:4, :6]
    assert_same(state["weight"], expected)
    assert_same(state["view"], expected.t()[1:, 2:])
    assert_same(state["bias"], torch.arange(4.0))
    assert state["tied"] is state["weight"] and state["weight"].block == (3, 4)


@pytest.mark.parametrize("activations", [False, True, "static"])
@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_model_returns_as_it_was(tmp_path, make, activations):
    calibrate = logits if activations == "static" else None
    model = f8.quantize_(make(), activations=activations, calibrate=calibrate)
    f8.save(model, tmp_path / "a")
    for other in (make(), f8.quantize_(make(), None, "static", calibrate=logits)):
        f8.load(tmp_path / "a", into=other)
        assert_same(logits(other), logits(model))
        assert float8_names(other) == float8_names(model)
        assert other.lm_head.weight is other.get_input_embeddings().weight
    assigned = make()
    assigned.load_state_dict(f8.load(tmp_path / "a"), assign=True)
    assert float8_names(assigned) == float8_names(model)


def test_a_calibrated_state_dict_keeps_its_input_scales(tmp_path):
    model, other = f8.quantize_(llama(), activations="static", calibrate=logits), llama()
    f8.save(model.state_dict(), tmp_path / "a")
    f8.load(tmp_path / "a", into=other)
    assert_same(logits(other), logits(model))


def test_loading_into_a_meta_model_of_another_dtype(tmp_path):
    saved, x = f8.quantize_(torch.nn.Linear(8, 4)), varied(2, 8).double()
    f8.save(f8.compile(saved, backend="eager"), tmp_path / "a")
    with torch.device("meta"):
        layer = torch.nn.Linear(8, 4, dtype=torch.float64)
        f8.load(tmp_path / "a", into=layer)
    assert_same(layer(x), saved.double()(x))
    assert layer.bias.requires_grad and not layer.weight.requires_grad


def test_a_tie_gives_way_only_to_different_tensors(tmp_path):
    untied, model = llama(tied=False), llama()
    f8.save(untied, tmp_path / "a")
    f8.load(tmp_path / "a", into=model)
    assert_same(logits(model), logits(untied))
    f8.save({key: t.clone() for key, t in llama().state_dict().items()}, tmp_path / "a")
    f8.load(tmp_path / "a", into=(model := llama()))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_training_model_gets_its_history_back(tmp_path):
    first, second = (f8.convert(torch.nn.Linear(8, 4), "delayed") for _ in range(2))
    first(varied(3, 8)).sum().backward()
    f8.save(first, tmp_path / "a")
    f8.load(tmp_path / "a", into=second)
    for layer in (first, second):
        layer(varied(3, 8, seed=1)).sum().backward()
    assert first.amax_history.any()
    assert_same(second.amax_history, first.amax_history)


def test_a_model_that_does_not_fit_is_left_alone(tmp_path):
    f8.save(f8.quantize_(llama()), tmp_path / "a")
    extended = llama()
    extended.extra = torch.nn.Linear(2, 2)
    for model, cause in [(llama(intermediate=16), "gate_proj.* has shape"), (extended, "extra")]:
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ValueError, match=cause):
            f8.load(tmp_path / "a", into=model)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    f8.load(tmp_path / "a", into=extended, strict=False)
    assert len(float8_names(extended)) == 7


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda h, t: h.update(version=2), "version 2.*upgrade"),
        (lambda h, t: t.pop("weight:scale"), "'weight:scale' is missing"),
        (lambda h, t: t.update({"weight:scale": torch.ones(3, 2)}), r"needs .* \(2, 2\)"),
        (lambda h, t: h["tensors"]["weight"].update(stride=[10**12, 1]), "strides"),
        (lambda h, t: h["tensors"]["weight"].update(grid=[[0, 0], [4, 0]]), "malformed"),
        (lambda h, t: h["tensors"]["tied"].update(same_as="nobody"), "malformed"),
        (lambda h, t: h["tensors"]["view"]["view"].update(offset=20), "beyond its data"),
        (
            lambda h, t: h["tensors"]["view"]["view"].update(size=[10**9] * 2, stride=[0, 0]),
            "beyond its data",
        ),
    ],
)
def test_a_damaged_description_is_refused(tmp_path, edit, cause):
    with safe_open(FIXTURE, "pt") as file:
        header, tensors = json.loads(file.metadata()["float8_scalar"]), load_file(FIXTURE)
    edit(header, tensors)
    save_file(tensors, tmp_path / "bad.safetensors", {"float8_scalar": json.dumps(header)})
    with pytest.raises(ValueError, match=f"bad.safetensors: .*{cause}"):
        f8.load(tmp_path / "bad.safetensors")


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"step": 3}, "'step' maps to a int"),
        ({"w": torch.empty(2, device="meta")}, "meta"),
        ({"w": torch.eye(2).to_sparse()}, "dense"),
        ([torch.ones(2)], "cannot save a list"),
    ],
)
def test_what_cannot_be_saved(tmp_path, state, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        f8.save(state, tmp_path / "a")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("key", ["0.weight:scale", "0.weight:input_scale"])
def test_a_scale_that_became_non_finite_in_the_file_is_refused(tmp_path, key, bad):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(8, 6))

    file = tmp_path / "a.safetensors"
    f8.save(f8.quantize_(build(), activations="static", calibrate=lambda m: m(varied(2, 8))), file)
    with safe_open(file, "pt") as stored:
        metadata = stored.metadata()
    tensors = {name: t.clone() for name, t in load_file(file).items()}
    tensors[key].view(-1)[-1] = bad
    save_file(tensors, file, metadata)
    with pytest.raises(ValueError, match=f"a.safetensors: the scale '{key}' holds inf or NaN"):
        f8.load(file, into=build())


@pytest.mark.parametrize("factor", [torch.nan, torch.inf])
def test_a_scale_that_was_non_finite_when_saved_returns(tmp_path, factor):
    t = quantized(varied(6, 8), "rowwise") * factor
    f8.save({"part": t[1:], "a.weight": t}, tmp_path / "native")
    assert_identical(f8.load(tmp_path / "native")["a.weight"], t)
    with pytest.raises(ValueError, match=r"'a\.weight' holds inf or NaN"):
        f8.save({"a.weight": t}, tmp_path / "other", "compressed-tensors")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("activations", [True, "static"])
def test_a_state_dict_that_is_saved_again_keeps_its_inputs(activations, tmp_path):
    calibrate = logits if activations == "static" else None
    model = f8.quantize_(llama(), activations=activations, calibrate=calibrate)
    f8.save(model, tmp_path)
    f8.save(f8.load(tmp_path), tmp_path)
    f8.load(tmp_path, into=(again := llama()))
    assert torch.equal(logits(again), logits(model))
