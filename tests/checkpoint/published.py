"""Checkpoints as other tools publish them, written without this library."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

import float8_scalar as f8
from tests.support import E4M3, assert_close

TILE, ROW, WHOLE = (128, 128), (1, None), (None, None)
FLOAT8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
Q = "model.layers.0.self_attn.q_proj"


def compressed(weights, inputs=None):
    group = {"targets": ["Linear"], "weights": FLOAT8 | weights}
    group["input_activations"] = inputs and FLOAT8 | inputs
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if inputs else "naive-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


ROWS = compressed({"strategy": "channel"})


def rounded(w, block, pow2=False, dtype=E4M3):
    """The bytes and scales of a matrix, which takes their product as its value."""
    rows, columns = (extent or size for extent, size in zip(block, w.shape, strict=True))
    scale = w.unflatten(1, (-1, columns)).unflatten(0, (-1, rows)).abs().amax((1, 3))
    scale = scale / torch.finfo(dtype).max
    scale = scale.log2().ceil().exp2() if pow2 else scale
    full = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    data = (w / full).to(dtype)
    w.copy_(data.float() * full)
    return data.contiguous(), scale.contiguous()


def pairs(state, block, end="_scale", shape=torch.clone, pow2=False):
    """`state` with its projections in float8. The model that it came from takes their values."""
    tensors = dict(state)
    for name in (name for name in state if name.endswith("_proj.weight")):
        tensors[name], scale = rounded(state[name], block, pow2)
        tensors[name + end] = shape(scale)
    return tensors


def write(file, tensors):
    file.parent.mkdir(parents=True, exist_ok=True)
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, file, {"format": "pt"})
    return file


def with_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text if isinstance(text, str) else json.dumps(text))
    return folder


def published(folder, model, tensors, quantization=None):
    write(folder / "model.safetensors", tensors)
    config = model.config.to_dict() | {"architectures": [type(model).__name__], "dtype": "float32"}
    config |= {"quantization_config": quantization} if quantization else {}
    return with_files(folder, {"config.json": config})


def stored(folder):
    config = json.loads((folder / "config.json").read_text())
    return load_file(folder / "model.safetensors"), config.get("quantization_config")


def loaded(path, into=None, **options):
    """By default into the model that the folder's config describes."""
    if into is None:
        config = transformers.AutoConfig.from_pretrained(path)
        into = transformers.AutoModelForCausalLM.from_config(config).eval()
    for p in into.parameters():
        p.detach().fill_(0.5)
    f8.load(path, into=into, **options)
    return into


def assert_same_weights(actual, expected):
    state = actual.state_dict()
    for name, t in expected.state_dict().items():
        assert_close(state[name], t, rtol=1e-6, atol=0)
