"""The commands that run a model."""

import json

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import float8_scalar as f8
from float8_scalar.cli import main
from tests.nn.test_trained_weights import llama
from tests.ptq.test_gptq import IDS


def source(folder, kind="Llama", **options):
    model = llama(kind, max_position_embeddings=32, **options)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    for each in (model, PreTrainedTokenizerFast(tokenizer_object=words)):
        each.save_pretrained(folder / "source")
    (folder / "text").write_text(" ".join(f"w{i}" for i in IDS.flatten().tolist()), "utf-8-sig")
    return model


def run(*arguments):
    return main([str(each) for each in arguments])


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_gptq_gives_what_quantize_gives(kind, on_disk, tmp_path, monkeypatch, capsys):
    model, paths = source(tmp_path, kind), (tmp_path / "source", tmp_path / "out")
    if on_disk:
        monkeypatch.setattr(
            "psutil.virtual_memory", lambda: type("Memory", (), {"available": 10**5})
        )
        assert run("quantize", *paths, "--rounding=gptq") == 1
        assert "pass --calibration FILE" in capsys.readouterr().err
    assert run("quantize", *paths, "--rounding=gptq", "--calibration", tmp_path / "text") == 0, (
        capsys.readouterr().err
    )
    nearest = f8.quantize_(llama(kind)).state_dict()
    expected = f8.quantize_(
        model, rounding="gptq", calibrate=lambda m: [m(x) for x in IDS.split(4 if on_disk else 1)]
    )
    actual = f8.load(paths[1], into=llama(kind))
    for name, weight in expected.state_dict().items():
        assert torch.equal(actual[name], weight)
        assert name.endswith(("_proj", "_proj.weight")) == (not torch.equal(nearest[name], weight))


def test_compare(tmp_path, capsys):
    reference, paths = source(tmp_path), (tmp_path / "source", tmp_path / "out")
    f8.save(model := f8.quantize_(llama()), paths[1], "compressed-tensors")
    capsys.readouterr()
    assert run("compare", *paths, "--text", tmp_path / "text", "--json") == 0
    result, expected = (
        json.loads(capsys.readouterr().out),
        f8.compare(reference, model, lambda m: m(IDS)),
    )
    assert result["kl"] == pytest.approx(expected.kl, rel=0.01) and len(result["layers"]) == 7
    assert run("compare", *paths, "--tokens=64", "--plot", tmp_path / "worst.svg") == 0
    assert "worst layers" in capsys.readouterr().out and (tmp_path / "worst.svg").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [(b"w1 w2", "64 or more"), ("w1".encode("utf-16"), "not UTF-8"), (None, "No such file")],
)
def test_a_text_that_will_not_do(text, message, tmp_path, capsys):
    source(tmp_path)
    if text is not None:
        (tmp_path / "bad").write_bytes(text)
    paths = tmp_path / "source", tmp_path / "out"
    assert run("quantize", *paths, "--rounding=gptq", "--calibration", tmp_path / "bad") == 1
    assert message in capsys.readouterr().err and not paths[1].exists()
