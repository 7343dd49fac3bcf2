"""GPTQ. The oracle for its codes is the algorithm of the paper, with an explicit inverse."""

import copy
import tempfile

import pytest
import torch
from torch import nn

import float8_scalar as f8
from float8_scalar.ptq.gptq import Moments
from float8_scalar.ptq.recording import Recording
from float8_scalar.ptq.weights import quantize_weight
from tests.nn.test_trained_weights import llama
from tests.support import relative_error

E4M3 = torch.float8_e4m3fn
IDS = torch.randint(64, (16, 32), generator=torch.Generator().manual_seed(0))


def correlated(tokens, width, seed=0):
    mix = torch.randn(width, width, generator=torch.Generator().manual_seed(9))
    x = torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed))
    return x * 0.9 ** torch.arange(width) @ mix


def by_the_paper(weight, scale, moments):
    order = moments.diagonal().argsort(descending=True)
    moments = moments.double()[order][:, order]
    inverse = torch.linalg.inv(moments + 0.1 * moments.diagonal().mean() * torch.eye(len(order)))
    weight, scale = weight.double()[:, order], scale[:, order]
    for i in range(len(order)):
        rounded = (weight[:, i] / scale[:, i]).clamp(-448, 448).to(E4M3).double() * scale[:, i]
        weight -= ((weight[:, i] - rounded) / inverse[i, i])[:, None] * inverse[i]
        inverse = inverse - inverse[:, i, None] * inverse[i] / inverse[i, i]
    return weight[:, order.argsort()]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("block", [None, (1, None), (None, 1), (1, 32), (16, 48)], ids=str)
def test_the_codes_are_the_papers_and_the_scales_are_nearest_roundings(block, transposed):
    weight, x = torch.randn(40, 100), correlated(500, 100)
    moments = Moments(x.t() @ x, x.t() @ x)
    stored = weight.t().contiguous() if transposed else weight
    ours, nearest = (
        quantize_weight(stored, block, E4M3, "amax", transposed, None, given)
        for given in (lambda _: moments, None)
    )
    assert torch.equal(ours.scale, nearest.scale) and ours.qdata.is_contiguous()
    ones = f8.Float8Tensor(torch.ones_like(stored).to(E4M3), ours.scale, block=ours.block)
    ours, nearest, scale = (each.t() if transposed else each for each in (ours, nearest, ones))
    assert (
        (ours - by_the_paper(weight, scale.dequantize(), moments[0])).abs() > 1e-4
    ).float().mean() < 0.05
    assert (x @ (ours - weight).t()).norm() < 0.6 * (x @ (nearest - weight).t()).norm()


@pytest.mark.parametrize("case", ["unlike", "none held out", "zeros"])
def test_it_keeps_nearest_rounding_where_it_would_lose(case):
    weight, x = torch.randn(40, 100), correlated(500, 100)
    fitted = x.t() @ x * (case != "zeros")
    moments = Moments(fitted, torch.eye(100) * (case != "none held out"))
    ours = quantize_weight(weight, (1, None), E4M3, "amax", moments=lambda _: moments)
    assert torch.equal(ours, f8.quantize(weight, block=(1, None)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_recording_sums_any_number_of_tokens_in_bounded_room(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    x = torch.randn(50_000, 8).to(dtype)
    with Recording() as recording:
        for piece in x.split(1777):
            recording.add("layer", piece)
        assert sum(file.stat().st_size for file in tmp_path.rglob("*.*")) < x.nbytes / 2
        fitted, held_out = recording.moments("layer", x.device)
    assert relative_error(fitted + held_out, x.double().t() @ x.double()) < 1e-4
    assert (held_out.trace() / fitted.trace()).item() == pytest.approx(1 / 8, rel=0.05)
    assert not list(tmp_path.iterdir())


def divergence(reference, **options):
    model = f8.quantize_(copy.deepcopy(reference), **options)
    return f8.compare(reference, model, lambda m: m(IDS.flip(1)), layers=False).kl


def on_ids(model):
    model(IDS)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Llama", {}),
        ("GPT2", {}),
        ("Mixtral", {"num_local_experts": 2}),
        ("Mixtral", {"num_local_experts": 2, "experts_implementation": "eager"}),
        ("GptOss", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_a_model_loses_less(kind, options):
    model, only = llama(kind, vocab_size=64, **options), {}
    if options:
        only["filter"] = lambda module, name: name.endswith("experts")
    ours = divergence(model, rounding="gptq", calibrate=on_ids, **only)
    assert 0 < ours < 0.8 * divergence(model, **only)


def test_an_expert_that_calibration_never_reached_is_rounded_to_nearest():
    reference = llama("Mixtral", num_local_experts=16, num_experts_per_tok=1)
    model, nearest = copy.deepcopy(reference), f8.quantize_(copy.deepcopy(reference))
    f8.quantize_(model, rounding="gptq", calibrate=lambda m: m(IDS % 3))
    ours, theirs = (each.model.layers[0].mlp.experts.down_proj for each in (model, nearest))
    assert 0 < (ours != theirs).flatten(1).any(1).sum() < 16


def test_a_language_model_writes_its_own_text_and_leaves_the_seed_alone():
    reference = llama(max_position_embeddings=32)
    state = torch.get_rng_state()
    first, second = (divergence(reference, rounding="gptq") for _ in range(2))
    assert first == second < 0.8 * divergence(reference)
    assert torch.equal(torch.get_rng_state(), state)


def test_float8_config_gives_what_quantize_gives(tmp_path):
    from float8_scalar.integrations.transformers import Float8Config

    (model := llama(tie_word_embeddings=True)).save_pretrained(tmp_path)
    options = {"rounding": "gptq", "calibrate": on_ids, "filter": lambda *_: True, "scale": "mse"}
    loaded = type(model).from_pretrained(tmp_path, quantization_config=Float8Config(**options))
    assert torch.equal(loaded(IDS).logits, f8.quantize_(model, **options)(IDS).logits)


def test_refusals_leave_the_model_as_it_was():
    model = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    with pytest.raises(TypeError, match="pass calibrate"):
        f8.quantize_(model, rounding="gptq")
    with pytest.raises(ValueError, match="accepted are nearest, gptq"):
        f8.quantize_(model, rounding="GPTQ")
    with pytest.raises(ZeroDivisionError):
        f8.quantize_(model, rounding="gptq", calibrate=lambda _: 1 / 0)
    assert all(type(each) is nn.Linear and not each._forward_pre_hooks for each in model)
    with pytest.warns(UserWarning, match="^1: rounded to nearest"):
        f8.quantize_(model, rounding="gptq", calibrate=lambda m: m[0](torch.randn(99, 8)))
