"""`compare`. The oracles are torch's `kl_div`, and quantizing one layer at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import float8_scalar as f8
from tests.nn.test_trained_weights import llama
from tests.ptq.test_gptq import IDS, on_ids
from tests.support import relative_error


def quantized(model, **options):
    return f8.quantize_(copy.deepcopy(model), **options)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_the_figures_cover_every_call_and_no_padding(context):
    reference = llama(attention_dropout=0.5, initializer_range=0.2)
    model, mask = quantized(reference), torch.arange(32) < torch.arange(10, 26)[:, None]
    with torch.no_grad():
        p, q = (m(IDS, attention_mask=mask).logits[mask] for m in (reference, model))

    def run(m):
        with context():
            for ids, own in zip(IDS.split(5), mask.split(5), strict=True):
                m(ids, attention_mask=own)

    report = f8.compare(reference.train(), model.train(), run)
    kl = F.kl_div(q.log_softmax(1), p.log_softmax(1), reduction="batchmean", log_target=True)
    assert report.kl == pytest.approx(kl.item(), rel=1e-3)
    assert report.top1 == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    assert report.error == pytest.approx(relative_error(q, p), rel=1e-3) and report.top1 < 1
    assert reference.training and all(p.grad is None for p in reference.parameters())


def test_each_layers_share_is_near_what_it_costs_alone():
    reference = llama(initializer_range=0.1)
    report = f8.compare(reference, quantized(reference), on_ids)
    assert (
        len(report.layers) == 7
        and [*report.layers.values()] == sorted(report.layers.values())[::-1]
    )
    for name, share in report.layers.items():
        alone = quantized(reference, filter=lambda _, each, name=name: each == name)
        cost = f8.compare(reference, alone, on_ids, layers=False).kl
        assert share * report.kl == pytest.approx(cost, rel=0.4)
    budget = report.kl / 2
    spared = quantized(reference, filter=report.filter(budget))
    assert budget / 3 < f8.compare(reference, spared, on_ids).kl < 1.1 * budget


def test_a_model_without_logits_in_another_dtype(tmp_path):
    reference = nn.Sequential(nn.Linear(32, 32), nn.ReLU(inplace=True), nn.Linear(32, 32)).double()
    reference.add_module("$\x1b[2J", nn.Linear(32, 8).double())
    model, x = quantized(reference).float(), torch.randn(50, 32).double()
    report = f8.compare(reference, model, lambda m: (m(each) for each in x.split(7)))
    assert report.kl is report.top1 is None and sum(report.layers.values()) == pytest.approx(1)
    assert report.error == pytest.approx(relative_error(model(x.float()), reference(x)), rel=1e-3)
    assert "relative error" in str(report) and "\x1b" not in str(report)
    assert not report.filter(0)(None, "0") and report.filter(report.error)(None, "0")
    report.plot(tmp_path / "worst.png")
    assert (tmp_path / "worst.png").read_bytes().startswith(b"\x89PNG")


def test_attention_has_its_share_and_padding_does_not_disturb():
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    layer.self_attn.out_proj.weight.data *= 10
    reference, x = nn.TransformerEncoder(layer, 1), torch.randn(4, 16, 32)

    def run(model):
        model(x, src_key_padding_mask=(torch.arange(16) > 11).expand(4, 16))

    report = f8.compare(reference, quantized(reference), run)
    assert report.layers["layers.0.self_attn"] > 0.8 and report.error < 0.06
    spared = quantized(reference, filter=report.filter(report.error / 2))
    assert 0 < f8.compare(reference, spared, run).error < report.error / 2


def test_a_regressions_logits_are_no_classes():
    reference = llama(vocab_size=1, bos_token_id=0, eos_token_id=0)
    report = f8.compare(reference, quantized(reference), lambda m: m(IDS * 0))
    assert (
        report.kl is None and report.error > 0 and sum(report.layers.values()) == pytest.approx(1)
    )


def test_refusals():
    reference = llama()
    for model, run, message in [
        (reference, on_ids, "copy.deepcopy"),
        (quantized(reference), lambda m: None, "never called"),
        (quantized(reference), lambda m: m.generate(IDS, max_new_tokens=2), "whole sequences"),
        (llama(vocab_size=65), on_ids, "two forms of one model"),
    ]:
        with pytest.raises(ValueError, match=message):
            f8.compare(reference, model, run)
    assert not reference._forward_hooks
