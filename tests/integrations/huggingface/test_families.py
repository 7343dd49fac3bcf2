"""Each family through training, quantizing, every format, and the command line."""

import copy

import pytest
import torch

import float8_scalar as f8
from float8_scalar.cli import main
from float8_scalar.integrations import diffusers, transformers
from float8_scalar.nn.walk.stacks import routers
from tests.checkpoint.wide_families import WIDE_FAMILIES
from tests.integrations.huggingface.families import (
    FAMILIES,
    float8_share,
    from_pretrained,
    inputs,
    output,
    typical_error,
)
from tests.models import decoded, everything, float8_names
from tests.support import assert_close, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
each_family = pytest.mark.parametrize("family", FAMILIES)
exportable = pytest.mark.parametrize("family", [f for f in FAMILIES if f not in ("gpt2", "flux")])


def blank(model):
    other = copy.deepcopy(model)
    for p in other.parameters():
        p.data.zero_()
    return other


@each_family
def test_convert_and_train(family):
    model = f8.convert(FAMILIES[family](), "rowwise")
    assert 1e-4 < typical_error(output(model), output(FAMILIES[family]())) < 0.2
    target, losses = output(model).roll(1, -1), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(4):
        losses.append((model(**inputs(model))[0] - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


@each_family
def test_quantize_save_load_and_revert(family, tmp_path):
    plain = FAMILIES[family]()
    model = f8.quantize_(copy.deepcopy(plain), filter=everything)
    assert float8_share(model) > 0.9
    assert not any(float8_names(router) for router in routers(model))
    assert typical_error(output(model), output(plain)) < 0.2
    assert_close(output(model), output(decoded(plain, model)))
    f8.save(model, tmp_path)
    f8.load(tmp_path, into=(other := blank(plain)))
    assert_same(output(other), output(model))
    assert repr(other) == repr(model) and (tmp_path / "config.json").exists()
    assert repr(f8.revert(other)) == repr(plain) and not float8_names(other)
    assert_close(output(other), output(model))


@each_family
def test_from_pretrained_quantises_as_quantize_does_and_saves_float8(family, tmp_path):
    plain = FAMILIES[family]()
    plain.save_pretrained(tmp_path / "plain")
    config = (diffusers if family == "flux" else transformers).Float8Config(activations=True)
    model = from_pretrained(plain, tmp_path / "plain", quantization_config=config)
    expected = f8.quantize_(copy.deepcopy(plain), activations=True)
    assert float8_names(model) == float8_names(expected)
    assert_same(output(model), output(expected))
    model.save_pretrained(tmp_path / "float8", max_shard_size="20KB")
    f8.load(tmp_path / "float8", into=(ours := blank(plain)))
    for other in (from_pretrained(plain, tmp_path / "float8"), ours):
        assert float8_names(other) == float8_names(expected)
        assert_same(output(other), output(expected))


@exportable
def test_transformers_reads_what_save_exports(family, tmp_path):
    plain = FAMILIES[family]()
    # vLLM serves no weight-only experts; `make test-readers` covers those with quantized inputs.
    model = f8.quantize_(copy.deepcopy(plain), filter=lambda _, name: not name.endswith("experts"))
    f8.save(model, tmp_path, "compressed-tensors")
    assert_close(output(from_pretrained(plain, tmp_path)), output(model))
    f8.load(tmp_path, into=(ours := blank(plain)))
    assert_close(output(ours), output(model))


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, "native") for family in ("mixtral", "gpt_oss", "granite_moe", "dbrx", "llava")]
    + [(family, "fp8") for family in ("qwen3_moe", "granite_moe", "gemma3", "gpt_neox")]
    + [(family, "compressed-tensors") for family in ("mixtral", "llama4", "llava", "bert")],
)
def test_the_command_line(family, layout, tmp_path):
    plain, out = (WIDE_FAMILIES if layout == "fp8" else FAMILIES)[family](), tmp_path / "out"
    plain.save_pretrained(tmp_path / "in")
    flags = ["--embeddings"] if layout == "native" else []
    assert main(["quantize", str(tmp_path / "in"), str(out), "--format", layout, *flags]) == 0
    f8.load(out, into=(ours := blank(plain)))
    if layout == "native":
        f8.quantize_(plain, filter=lambda module, _: not isinstance(module, torch.nn.Conv2d))
        assert float8_names(ours) == float8_names(plain)
        assert_close(output(ours), output(plain))
    else:
        assert 0 < typical_error(output(ours), output(plain)) < 0.2
        # transformers may skip the rounding of inputs.
        from_files = from_pretrained(plain, out)
        for module in from_files.modules():
            module.quantization_enabled = False
        f8.load(out, into=ours, activations=False)
        assert_close(output(from_files), output(ours))
