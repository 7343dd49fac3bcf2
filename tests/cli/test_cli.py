import json
import subprocess
import sys
import weakref

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import float8_scalar as f8
from float8_scalar import kernels
from float8_scalar.checkpoint.source import Source
from float8_scalar.cli import main
from tests.models import decoded, float8_names, gpt2, llama, logits, projections
from tests.support import assert_close, assert_same, relative_error, varied


def wide():
    return llama(hidden=128, intermediate=128)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command beside the model folder `source`, and returns its status and output."""
    monkeypatch.chdir(tmp_path)
    llama().save_pretrained("source", max_shard_size="20KB")
    (tmp_path / "source" / "tokenizer.json").write_text("{}")

    def run(command):
        capsys.readouterr()
        try:
            status = main(command.split())
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("make", "arguments", "options"),
    [
        (llama, "", {}),
        (llama, "--activations --shard-size 4kB", {"activations": True}),
        (wide, "--format fp8", {"block": (128, 128), "activations": True}),
        (wide, "--block 128x128 --scale mse", {"block": (128, 128), "scale": "mse"}),
    ],
)
def test_quantize_agrees_with_transformers_and_the_library(run, tmp_path, make, arguments, options):
    make().save_pretrained("source", max_shard_size="20KB")
    status, out, _ = run(f"quantize source dest --json {arguments}")
    plain, expected = (AutoModelForCausalLM.from_pretrained("source") for _ in range(2))
    f8.quantize_(expected, filter=projections, **options)
    f8.load("dest", into=(ours := make()))
    assert status == 0 and (tmp_path / "dest" / "tokenizer.json").exists()
    assert_close(logits(ours), logits(expected))
    # Without a GPU, transformers does not round the inputs of fp8 layers.
    theirs = decoded(plain, expected) if "fp8" in arguments else expected
    assert_close(logits(AutoModelForCausalLM.from_pretrained("dest")), logits(theirs))
    report = json.loads(out)
    assert report["dest_bytes"] == sum(
        p.stat().st_size for p in tmp_path.glob("dest/*.safetensors")
    )
    assert {layer["name"] for layer in report["quantized"]} == float8_names(expected)
    errors = [relative_error(*(m.get_parameter(layer["name"]) for m in (expected, plain)))
              for layer in report["quantized"]]  # fmt: skip
    assert [x["relative_error"] for x in report["quantized"]] == pytest.approx(errors, rel=1e-4)
    assert errors == sorted(errors, reverse=True)


def test_conv1d_and_embeddings_need_the_native_format(run):
    (model := gpt2()).save_pretrained("gpt2")
    assert "Conv1D layers need --format native" in run("quantize gpt2 dest")[2]
    assert run("quantize gpt2 dest --format native --embeddings")[0] == 0
    f8.load("dest", into=(ours := gpt2()))
    assert_same(logits(ours), logits(f8.quantize_(model, filter=lambda *_: True)))


def test_skip_and_overwrite(run):
    assert "worst layers" in run("quantize source dest")[1]
    assert "--overwrite" in run("quantize source dest --skip mlp")[2]
    assert run("quantize source dest --skip mlp --skip *.q_proj --overwrite")[0] == 0
    f8.load("dest", into=(ours := llama()))
    assert {name.split(".")[-2] for name in float8_names(ours)} == {"o_proj"}  # vLLM fuses q, k, v
    assert_close(logits(AutoModelForCausalLM.from_pretrained("dest")), logits(ours))


def test_float8_weights_change_layout_without_rounding(run):
    wide().save_pretrained("wide")
    run("quantize wide first --format fp8")
    assert run("quantize first second")[0] == 0
    first, second = f8.load("first"), f8.load("second")
    assert first.keys() == second.keys()
    for name in first:
        assert_same(second[name], first[name])


def test_one_source_tensor_is_in_memory_at_a_time(run, monkeypatch):
    save_file({f"{i}.weight": varied(16, 16, seed=i) for i in range(6)}, "bare.safetensors")
    read, seen, alive = Source.read, [], []

    def counting(source, key):
        alive.append(sum(ref() is not None for ref in seen))
        seen.append(weakref.ref(t := read(source, key)))
        return t

    monkeypatch.setattr(Source, "read", counting)
    status, _, err = run("quantize bare.safetensors dest --shard-size 1kB")
    assert (status, alive) == (0, [0] * 6) and "by name and shape" in err
    assert len(Source("dest").files) == 2


def test_a_model_name_is_downloaded(run, monkeypatch):
    def download(name, **options):
        if name != "owner/tiny":
            raise LookupError("404\nnot found")
        return "source"

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert run("quantize owner/tiny dest")[0] == 0
    assert run("quantize owner/other new")[2].endswith("downloading it failed: 404\n")


def test_inspect(run):
    run("quantize source dest --block 16x16 --activations --format native")
    report = json.loads(run("inspect dest --json")[1])
    elements = 4 * 32 * 32 + 3 * 32 * 48
    assert report["layout"] == "native"
    assert report["groups"][0] == {
        "dtype": "float8_e4m3fn",
        "block": "16x16",
        "activations": "dynamic",
        "tensors": 7,
        "elements": elements,
        "bytes": elements + 4 * elements // 256,
    }
    f8.save({"a\x1b[2J\nb": torch.ones(2)}, "odd")
    assert "a\\x1b[2J\\nb" in run("inspect odd --tensors")[1]


def test_doctor(run, monkeypatch):
    status, out, _ = run("doctor --json --device cpu")
    report = json.loads(out)
    assert status == 0 and report["ok"] and len(report["devices"][0]["checks"]) > 5
    assert torch.__version__.startswith(report["versions"]["torch"])
    monkeypatch.setattr(kernels, "check_device", lambda _: [kernels.Check("casts", "C", False)])
    status, out, _ = run("doctor")
    assert status == 1 and "FAILED" in out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "required"),
        ("inspect nothing", "nothing: there is no such"),
        ("inspect source/config.json", "not a safetensors file"),
        ("doctor --device tpu", "no device 'tpu'"),
        ("quantize ./nothing dest", "no such file"),
        ("quantize source source --overwrite", "holds the source"),
        ("quantize source dest --block 0x3", "128x128"),
        ("quantize source dest --shard-size big", "500MB"),
        ("quantize source dest --skip typo", "matches no tensor"),
        ("quantize source dest --embeddings", "--format native"),
        ("quantize source dest --format fp8 --block row", "take no block"),
        ("quantize source dest --block 16x16", "take no block"),
        ("quantize source dest --block tensor --activations", "per token"),
        ("quantize source dest --format fp8", "end inside a block"),
        ("quantize source dest.safetensors", "name a folder"),
    ],
)
def test_errors_take_one_line(run, tmp_path, command, cause):
    status, out, err = run(command)
    assert status != 0 and not out and err.count("\n") == 1 and cause in err
    assert [p.name for p in tmp_path.iterdir()] == ["source"]


def test_a_weight_with_nan_stops_the_conversion(run, tmp_path):
    save_file({"a.weight": torch.full((2, 2), torch.nan)}, "nan.safetensors")
    assert "'a.weight' holds inf or NaN" in run("quantize nan.safetensors dest")[2]
    assert not (tmp_path / "dest").exists()


def test_help_as_a_module():
    command = [sys.executable, "-m", "float8_scalar.cli", "quantize", "--help"]
    assert (
        "--overwrite" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.parametrize("option", ["--block 128x128", "--scale mse", "--skip mlp"])
def test_options_that_cannot_change_float8_weights_are_refused(run, tmp_path, option):
    run("quantize source dest")
    status, _, err = run(f"quantize dest again {option}")
    assert status == 1 and "float8 already" in err and not (tmp_path / "again").exists()
    assert run("quantize dest again --block row")[::2] == (0, "")


def test_mistrals_own_format_converts_only_to_native(run, tmp_path):
    (folder := tmp_path / "mistral").mkdir()
    save_file({"layers.0.attention.wo.weight": varied(8, 8)}, folder / "consolidated.safetensors")
    (folder / "params.json").write_text('{"dim": 8}')
    assert "Mistral's own format" in run("quantize mistral dest")[2]
    assert run("quantize mistral dest --format native")[0] == 0
    assert {p.name for p in tmp_path.glob("dest/*")} == {"float8.safetensors", "params.json"}


def test_the_version(run):
    status, out, _ = run("--version")
    assert (status, out.strip()) == (0, f8.__version__)
