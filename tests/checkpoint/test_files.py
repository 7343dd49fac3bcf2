"""Layouts written out by hand, and files that are damaged or edited."""

import json
import random
import struct

import pytest
import torch
from safetensors.torch import save_file

import float8_scalar as f8
from float8_scalar.checkpoint import shards
from tests.support import E4M3, assert_same, varied

BYTES = varied(192, 200).to(E4M3)
GRID = torch.tensor([[1.0, 2.0], [0.5, 8.0]])
BY_BLOCK = GRID.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192, :200]
ROWS, ONE = varied(192, 1).abs(), torch.tensor(0.25)
EXPONENTS = (GRID.log2() + 127).to(torch.uint8)
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def write(folder, scales, quantization=None, metadata=None):
    save_file({"a.weight": BYTES, **scales}, folder / "model.safetensors", metadata)
    if quantization is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


@pytest.mark.parametrize(
    ("scales", "quantization", "factor"),
    [
        ({"a.weight_scale_inv": GRID}, FP8, BY_BLOCK),
        ({"a.weight_scale_inv": GRID.bfloat16()}, {"quant_method": "FP8"}, BY_BLOCK),
        ({"a.weight_scale_inv": EXPONENTS}, FP8, BY_BLOCK),
        ({"a.scale": EXPONENTS.view(torch.float8_e8m0fnu)}, FP8, BY_BLOCK),
        ({"a.weight_scale_inv": ONE}, FP8, ONE),
        ({"a.weight_scale_inv": ONE}, None, ONE),
        ({"a.weight_scale": ONE, "a.input_scale": ONE * 2, "b.k_scale": ONE * 3}, FP8, ONE),
        ({"a.weight_scale": ROWS}, {"quant_method": "fbgemm_fp8"}, ROWS),
        (
            {"a.weight_scale": GRID},
            compressed(strategy="block", block_structure="128x128"),
            BY_BLOCK,
        ),
        ({"a.weight_scale": ROWS.flatten()}, compressed(strategy="channel"), ROWS),
        ({"a.scale_weight": ONE, "net.scaled_fp8": torch.zeros(0, dtype=E4M3)}, None, ONE),
        ({"a.weight_scale": ONE}, None, ONE),
    ],
)
def test_layouts_decode_as_bytes_times_scale(tmp_path, scales, quantization, factor):
    write(tmp_path, scales, quantization)
    for path in (tmp_path, str(tmp_path / "model.safetensors")):
        state = f8.load(path)
        assert list(state) == ["a.weight"] and isinstance(state["a.weight"], f8.Float8Tensor)
        assert_same(state["a.weight"], BYTES.float() * factor)


def test_comfyui_header(tmp_path):
    header = {"_quantization_metadata": json.dumps({"layers": {"a": {"format": "float8_e4m3fn"}}})}
    write(tmp_path, {"a.weight_scale": ONE, "a.input_scale": ONE * 2}, metadata=header)
    model = torch.nn.ModuleDict({"a": torch.nn.Linear(200, 192, bias=False)})
    f8.load(tmp_path, into=model)
    assert_same(model.a.weight, BYTES.float() * ONE)
    assert model.a.activations and model.a.input_scale == 0.5


def test_stacked_experts(tmp_path):
    experts = {"e.up": torch.stack([BYTES, BYTES]), "e.up_scale_inv": torch.stack([GRID, GRID * 3])}
    write(tmp_path, {"a.weight_scale_inv": GRID, **experts}, FP8)
    assert_same(f8.load(tmp_path)["e.up"][1], BYTES.float() * BY_BLOCK * 3)


CLEAN = json.dumps({"dtype": "float16", "by": "é", "quantization_config": FP8}, indent=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_encodings_of_json(tmp_path, encoding):
    write(tmp_path, {"a.weight_scale_inv": GRID})
    (tmp_path / "config.json").write_bytes(CLEAN.replace("\n", "\r\n").encode(encoding))
    assert_same(f8.load(tmp_path)["a.weight"], (BYTES.float() * BY_BLOCK).half())


@pytest.mark.parametrize("line", ['"a": 1 // note', '"a": [1,]', '"a": True', '"a": "é"'])
def test_a_config_that_is_not_json_is_refused_by_its_line(tmp_path, line):
    write(tmp_path, {"a.weight_scale_inv": GRID})
    (tmp_path / "config.json").write_bytes(f'{{\n"b": 0,\n{line}\n}}'.encode("cp1252"))
    with pytest.raises(ValueError, match=r"config\.json: .*line 3"):
        f8.load(tmp_path)


@pytest.mark.parametrize(
    ("scales", "quantization", "cause"),
    [
        ({}, FP8, "model.safetensors: .*'a.weight_scale_inv' is missing"),
        ({"a.weight_scale_inv": torch.ones(3, 2)}, FP8, r"model.safetensors: .*needs \(2, 2\)"),
        ({"a.weight_scale_inv": torch.ones(1, 1)}, FP8, r"needs \(2, 2\)"),
        ({"a.weight_scale_inv": GRID}, None, "unless config.json gives its block size"),
        ({"a.weight_scale_inv": GRID / 0}, FP8, "inf or NaN"),
        ({"a.weight_scale_inv": GRID.int()}, FP8, "dtype torch.int32"),
        ({"a.weight_scale_inv": GRID, "b.weight_scale_inv": ONE}, FP8, "weight that is missing"),
        ({"a.weight_scale_inv": GRID}, FP8 | {"weight_block_size": [0, 1]}, "config.json: weight_"),
        ({"a.weight_step": ONE}, None, "unknown layout"),
        ({"a.factor": ONE}, None, "unknown layout"),
        ({"a.weight_scale": ONE}, {"quant_method": "awq"}, "config.json: unknown layout.*awq"),
        ({"a.weight_scale": ROWS}, compressed(type="int"), "config.json: .*'int'"),
        ({"a.weight_scale": ROWS}, compressed(symmetric=False), "'symmetric': False"),
        ({"a.weight_scale": ONE}, compressed() | {"transform_config": {"a": 1}}, "malformed"),
        ({"a.weight_scale": ONE}, compressed() | {"config_groups": 3}, "malformed"),
    ],
)
def test_faults_name_the_file_and_the_cause(tmp_path, scales, quantization, cause):
    write(tmp_path, scales, quantization)
    with pytest.raises(ValueError, match=cause) as caught:
        f8.load(tmp_path)
    assert str(tmp_path) in str(caught.value)


def declaring(shape, size):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(16)


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "truncated"),
        (declaring([8], 32), "truncated"),
        (declaring([10**14], 4 * 10**14), "do not match what it declares"),
        (declaring([2**62, 2**62], 16), "do not match what it declares"),
        (struct.pack("<Q", 2**60) + b"{}", "do not match what it declares"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_not_what_it_declares(tmp_path, raw, cause):
    (tmp_path / "model.safetensors").write_bytes(raw)
    with pytest.raises(ValueError, match=f"model.safetensors: .*{cause}"):
        f8.load(tmp_path)


def test_random_damage_to_a_header_loads_or_is_named(tmp_path):
    file, t = tmp_path / "a.safetensors", f8.quantize(varied(6, 8), block=(4, 3))
    f8.save({"t": t, "view": t[1:, 2], "tie": t}, file)
    raw, chance, refused = file.read_bytes(), random.Random(0), 0
    for _ in range(400):
        at = chance.randrange(8, 8 + struct.unpack("<Q", raw[:8])[0])
        file.write_bytes(raw[:at] + chance.choice("0139-x[, ").encode() + raw[at + 1 :])
        try:
            f8.load(file)
        except ValueError as error:
            assert str(file) in str(error)
            refused += 1
    assert refused > 300


def test_pickles_are_not_loaded(tmp_path):
    torch.save({"a": torch.ones(2)}, tmp_path / "pytorch_model.bin")
    for path in (tmp_path, tmp_path / "pytorch_model.bin"):
        with pytest.raises(ValueError, match=r"pytorch_model\.bin: pickles"):
            f8.load(path)


def test_a_native_file_needs_no_readable_config(tmp_path):
    f8.save({"a": ONE}, tmp_path / "a.safetensors")
    (tmp_path / "config.json").write_text("{")
    assert_same(f8.load(tmp_path / "a.safetensors")["a"], ONE)


def test_absent_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="nothing: there is no such"):
        f8.load(tmp_path / "nothing")
    with pytest.raises(FileNotFoundError, match="holds no"):
        f8.load(tmp_path)


@pytest.fixture
def index(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    f8.save({"a": torch.ones(2), "b": torch.zeros(2)}, tmp_path / "model")
    return tmp_path / "model" / "float8.safetensors.index.json"


def test_a_missing_shard_or_index(index):
    index.with_name("float8-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"00002-of-00002\.safetensors: this shard"):
        f8.load(index.parent)
    index.unlink()
    with pytest.raises(FileNotFoundError, match=r"index\.json is missing"):
        f8.load(index.parent)


@pytest.mark.parametrize(
    "name", ["../out.safetensors", "..\\out.safetensors", "{}/out.safetensors"]
)
def test_an_index_cannot_point_outside(tmp_path, index, name):
    f8.save({"a": torch.ones(2)}, tmp_path / "out.safetensors")
    index.write_text(json.dumps({"weight_map": {"a": name.format(tmp_path)}}))
    with pytest.raises(ValueError, match=r"index\.json: .* outside the folder"):
        f8.load(index.parent)


def test_linked_shards_load_as_in_the_hugging_face_cache(tmp_path, index):
    shard = index.with_name("float8-00001-of-00002.safetensors")
    shard.symlink_to(shard.rename(tmp_path / "blob"))
    assert_same(f8.load(index.parent)["a"], torch.ones(2))
