"""The files that go with the weights."""

import json

import pytest

import float8_scalar as f8
from float8_scalar.cli import main
from tests.checkpoint.published import with_files
from tests.integrations.huggingface.families import llama

OWN = {"config.json", "generation_config.json", "model.safetensors"}
SIDE = {
    "modules.json": '[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]',
    "1_Pooling/config.json": "{}",
    "2_Dense/model.safetensors": "dense",
    "3_Dense/pytorch_model.bin": "dense",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
    "sparse_linear.pt": "head",
    "NOTICE": "notice",
}
ADAPTER = {"adapter_config.json": "{}", "adapter_model.safetensors": "adapter"}


@pytest.fixture
def convert(tmp_path, capsys):
    """Converts a model that has `files` to `out`, and returns the report or the error."""

    def convert(files, *flags, name="in", out="out"):
        llama().save_pretrained(tmp_path / name)
        source = with_files(tmp_path / name, files)
        capsys.readouterr()
        status = main(["quantize", str(source), str(tmp_path / out), "--json", *flags])
        report, error = capsys.readouterr()
        return error if status else json.loads(report)

    return convert


def contents(folder):
    found = (p for p in folder.rglob("*") if p.is_file())
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in found}


def others(folder):
    return {name: raw.decode() for name, raw in contents(folder).items() if name not in OWN}


@pytest.mark.parametrize("before", ["nothing", "a folder", "a checkpoint"])
def test_side_folders_are_copied_whole(convert, tmp_path, before):
    mine = {} if before == "nothing" else {"1_Pooling/notes": "mine"}
    if before == "a checkpoint":
        convert(dict.fromkeys(SIDE, "earlier"), name="earlier")
    with_files(tmp_path / "out", mine)
    assert convert(SIDE, "--overwrite")["left_out"] == []
    assert others(tmp_path / "out") == SIDE | mine


def test_other_copies_of_the_weights_are_left_out_and_named(convert, tmp_path):
    names = ["consolidated.safetensors", "original/params.json", "params.json", "pytorch_model.bin"]
    convert({}, out="in/earlier")
    report = convert(dict.fromkeys([*names, ".git/HEAD"], "{}"), out="in/new")
    assert report["left_out"] == sorted(["earlier", *(name.partition("/")[0] for name in names)])
    assert contents(tmp_path / "in/new").keys() == OWN


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "added_tokens.json", "additional_chat_templates/tools.jinja"]
)
def test_a_file_of_the_earlier_model_stops_an_overwrite(convert, tmp_path, name):
    convert({name: "earlier"}, name="earlier")
    before = contents(tmp_path / "out")
    assert f"{name}, which the source lacks" in convert({}, "--overwrite")
    assert contents(tmp_path / "out") == before


def test_an_adapter_is_copied_whole_or_refused(convert, tmp_path):
    assert "adapter, which vLLM would not apply" in convert(ADAPTER)
    assert not (tmp_path / "out").exists()
    convert(ADAPTER, "--format", "native")
    assert contents(tmp_path / "out").keys() >= ADAPTER.keys()
    assert "model.norm.weight" in f8.load(tmp_path / "out")
