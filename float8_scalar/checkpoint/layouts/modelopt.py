"""NVIDIA ModelOpt, described in config.json or in its own hf_quant_config.json."""

from float8_scalar.blocks import Block
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling
from float8_scalar.checkpoint.file_names import MODELOPT_CONFIG
from float8_scalar.checkpoint.json_files import Json, read_json
from float8_scalar.checkpoint.layout import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import pair, read_pairs
from float8_scalar.checkpoint.source import Source

# Each `quant_algo`: the block, and whether inputs are quantized.
_VARIANTS: dict[str, tuple[Block, bool]] = {
    "FP8": (None, True),
    "FP8_PER_CHANNEL_PER_TOKEN": ((1, None), True),
    "W8A16_FP8": (None, False),
    "FP8_PB_WO": ((128, 128), True),  # vLLM quantizes its inputs, whatever the name says
    "FP8_BLOCK_SCALES": ((128, 128), True),
    "MXFP8": ((1, 32), True),
}
_MIXED = "MIXED_PRECISION"


def matches(source: Source) -> bool:
    if source.quantization.get("quant_method") is not None:
        return str(source.method).startswith("modelopt")
    return "quant_algo" in source.quantization or (source.folder / MODELOPT_CONFIG).is_file()


def _settings(source: Source) -> Json:
    side = source.folder / MODELOPT_CONFIG
    found = source.quantization.get("quantization", source.quantization)
    if side.is_file():
        written = read_json(side)
        found = written.get("quantization", written) | {k: v for k, v in found.items() if v}
    return found


def _variant(source: Source, settings: Json) -> tuple[Block, bool]:
    algorithm = settings.get("quant_algo")
    if (name := str(algorithm).strip().upper()) not in _VARIANTS:
        known = ", ".join([*_VARIANTS, f"and a {_MIXED} of these"])
        cause = f"unknown layout: ModelOpt's quant_algo is {algorithm!r}; known are {known}"
        raise source.fault(None, cause)
    return _VARIANTS[name]


def read(source: Source) -> Entries:
    settings = _settings(source)
    layers = {"": settings} if settings.get("quant_algo") else {}  # else only the cache is float8
    if str(settings.get("quant_algo")).strip().upper() == _MIXED:
        layers = settings["quantized_layers"]
    variants = {name: _variant(source, each) for name, each in layers.items()}

    def make(key: str, scale_key: str) -> Entry:
        layer = layer_of(key)
        while layer and layer not in variants:
            layer = layer_of(layer)
        if layer not in variants:
            raise source.fault(key, f"{key!r} is float8, but ModelOpt's config has no quant_algo")
        block, activations = variants[layer]
        scales = source.tensors[scale_key].shape
        if len(source.tensors[key].shape) == 3 and block is None:
            return pair(source, key, scale_key, [None, (None, None)], activations)
        if len(scales) == 2 and block == (1, None) and _is_transposed(source, key):
            shape = scales[0], 1, scales[1]
            return pair(source, key, scale_key, [(None, 1)], activations, scale_as=shape)
        squeezed = scales[::2] if len(scales) == 4 else None  # blocks are (rows, 1, columns, 1)
        return pair(source, key, scale_key, [block], activations, scale_as=squeezed)

    suffixes = ("_scale", "_weight_scale", "_scale_inv")
    return read_pairs(source, lambda key: [key + each for each in suffixes], make)


def _is_transposed(source: Source, key: str) -> bool:
    """Whether `key` is experts of (experts, in, out). A square stack cannot tell, but a gate and an
    up projection side by side do."""
    up, down = (source.tensors.get(sibling(key, each)) for each in ("gate_up_proj", "down_proj"))
    if len(source.tensors[key].shape) != 3:
        return False
    return up is None or down is None or up.shape[2] == 2 * down.shape[1]


LAYOUT = Layout("modelopt", BY_CONFIG, matches, read)
