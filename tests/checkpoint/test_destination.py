"""A save removes only a float8 checkpoint that it can read, and a load gives one checkpoint."""

import json
import os
import struct
import sys

import pytest
import torch
from safetensors.torch import save_file

import float8_scalar as f8
from float8_scalar.checkpoint import atomic, shards, source
from float8_scalar.cli import main


def state(value, count=3):
    weight = torch.full((8, 8), value)
    return {f"l{i}.weight": f8.quantize(weight, block=(1, None)) for i in range(count)}


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def plain(file):
    save_file({"a.q_proj.weight": torch.ones(16, 16)}, file)


def gptq(folder, name="model.safetensors"):
    config = {"quantization_config": {"quant_method": "gptq"}}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"a.qweight": torch.ones(4, 4, dtype=torch.int32)}, folder / name)


OCCUPANTS = {
    "gptq": gptq,
    "gptq under another name": lambda p: gptq(p, "gptq_model-4bit.safetensors"),
    "damaged": lambda p: (p / "model.safetensors").write_bytes(b"half a download"),
    "shard with no index": lambda p: plain(p / "model-00001-of-00002.safetensors"),
    "behind float8": lambda p: (f8.save(state(1.0), p), plain(p / "model.safetensors")),
    "under our name": lambda p: plain(p / "float8.safetensors"),
    "folder": lambda p: ((d := p / "model.safetensors").mkdir(), plain(d / "model.safetensors")),
}


@pytest.mark.parametrize("occupant", OCCUPANTS)
@pytest.mark.parametrize("layout", ["native", "compressed-tensors"])
def test_other_weights_and_their_config_are_left(tmp_path, occupant, layout):
    OCCUPANTS[occupant](tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="another place"):
        f8.save(state(2.0), tmp_path, layout)
    assert contents(tmp_path) == before


def test_a_named_file_is_replaced_only_if_it_is_empty_or_readable(tmp_path):
    gptq(tmp_path)
    with pytest.raises(FileExistsError, match="cannot be read"):
        f8.save(state(1.0), tmp_path / "model.safetensors")
    (file := tmp_path / "empty.safetensors").touch()
    for value in (1.0, 2.0):
        f8.save(state(value), file)
    assert f8.load(file)["l0.weight"][0, 0] == 2


def test_files_that_appear_during_a_save_and_beside_it_stay(tmp_path, monkeypatch):
    f8.save(state(1.0), path := tmp_path / "m")
    (path / "logs").mkdir()
    (earlier := tmp_path / "m.previous-checkpoint").mkdir()
    (earlier / "notes").write_text("mine")
    monkeypatch.setattr(atomic, "_exchange", lambda *_: not (path / "logs/late").write_text("mine"))
    f8.save(state(2.0), path)
    assert (path / "logs/late").read_text() == (earlier / "notes").read_text() == "mine"
    assert f8.load(path)["l0.weight"][0, 0] == 2


@pytest.mark.parametrize("by_way_of", [False, True])
def test_a_source_of_links_into_the_destination_survives(tmp_path, by_way_of):
    (links := tmp_path / "links").mkdir(), (dest := tmp_path / "dest").mkdir()
    plain(tmp_path / "blob" if by_way_of else dest / "model.safetensors")
    if by_way_of:
        (dest / "model.safetensors").symlink_to("../blob")
    (links / "model.safetensors").symlink_to("../dest/model.safetensors")
    before = contents(tmp_path)
    assert main(["quantize", str(links), str(dest), "--overwrite"]) == 1
    assert contents(tmp_path) == before


def test_overwrite_replaces_a_checkpoint_and_not_the_users_files(tmp_path):
    for name in ("source", "dest"):
        (tmp_path / name).mkdir()
        for file in ("README.md", "train.py"):
            (tmp_path / name / file).write_text(name)
    plain(tmp_path / "source/model.safetensors")
    command = ["quantize", str(tmp_path / "source"), str(tmp_path / "dest"), "--overwrite"]
    assert main(command) == 1 and (tmp_path / "dest/train.py").read_text() == "dest"
    (tmp_path / "dest/train.py").unlink()
    assert main(command) == 0 and (tmp_path / "dest/README.md").read_text() == "dest"


@pytest.mark.parametrize("layout", ["native", "compressed-tensors"])
@pytest.mark.parametrize(("method", "call"), [("_open", 0), ("_open", 2), ("read", 0), ("read", 3)])
def test_a_load_during_a_save_gives_one_checkpoint(tmp_path, monkeypatch, layout, method, call):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    f8.save(state(1.0), path := tmp_path / "m", layout)
    calls, original = [], getattr(source.Source, method)

    def interrupted(self, *args):
        calls.append(args)
        if len(calls) == call + 1:
            f8.save(
                {k: f8.quantize(v + 0, block=(128, 128)) for k, v in state(2.0).items()},
                path,
                layout,
            )
        return original(self, *args)

    monkeypatch.setattr(source.Source, method, interrupted)
    found = {(round(t[0, 0].item()), t.block) for t in f8.load(path).values()}
    assert found == ({(2, (128, 128))} if method == "_open" else {(1, (1, None))})


def test_a_file_that_is_rewritten_in_place_is_refused(tmp_path):
    plain(file := tmp_path / "a.safetensors")
    os.utime(file, (0, 0))
    opened = source.Source(file)
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with pytest.raises(OSError, match=r"a\.safetensors: it changed"):
        opened.read("a.q_proj.weight")


@pytest.mark.parametrize("shape", [[0, 2**63], [0, 2**62, 2**62], [2**40, 0], [0] * 10**5], ids=len)
def test_an_absurd_header_is_refused_by_name(tmp_path, shape):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (file := tmp_path / "bad.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    with pytest.raises(ValueError, match=r"bad\.safetensors"):
        f8.load(file)


@pytest.mark.parametrize("layout", ["native", "compressed-tensors"])
def test_the_work_is_linear_in_the_number_of_tensors(tmp_path, layout):
    def calls(count):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(count)))
        f8.quantize_(model)
        model[0].weight = torch.nn.Parameter(f8.quantize(torch.ones(4, 4)), requires_grad=False)
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            f8.save(model, tmp_path / str(count), layout)
            f8.load(tmp_path / str(count), into=model)
        finally:
            sys.setprofile(None)
        return len(events)

    calls(2)  # imports
    assert calls(200) < 10.5 * calls(20)
