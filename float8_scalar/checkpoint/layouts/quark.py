"""`quant_method: "quark"`, of AMD."""

from fnmatch import fnmatchcase

from float8_scalar.blocks import Block
from float8_scalar.checkpoint.cache_scales import is_of_cache
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of
from float8_scalar.checkpoint.layout import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import block_size, pair, read_pairs, with_inputs_cut
from float8_scalar.checkpoint.source import Source

_FORMATS = ("fp8_e4m3", "fp8_e5m2")


def _block(source: Source, weight: object) -> Block:
    dtype = weight.get("dtype") if isinstance(weight, dict) else "in several stages"
    if not isinstance(weight, dict) or dtype not in _FORMATS:
        raise source.config_fault(f"unknown layout: Quark's weights are {dtype}, not {_FORMATS}")
    scheme = weight.get("qscheme")
    if scheme == "per_tensor":
        return None
    if scheme == "per_channel":
        return (None, 1) if weight.get("ch_axis") in (1, -1) else (1, None)
    if scheme == "per_group":
        block = block_size(source, "group_size", [1, weight.get("group_size")])
        return block[::-1] if weight.get("ch_axis") == 0 else block
    if scheme == "per_block":
        return block_size(source, "block_size", weight.get("block_size"))
    raise source.config_fault(f"unknown layout: Quark's qscheme is {scheme!r}")


def read(source: Source) -> Entries:
    config = source.quantization
    by_type = config.get("layer_type_quant_config") or {}
    default = by_type.get("Linear") or config.get("global_quant_config") or {}
    by_name = config.get("layer_quant_config") or {}
    for settings in (default, *by_name.values()):
        if settings.get("weight"):
            _block(source, settings["weight"])
        if settings.get("bias"):
            raise source.config_fault("its biases are quantised, which is not supported")

    def make(key: str, scale_key: str) -> Entry:
        layer = layer_of(key)
        named = (each for pattern, each in by_name.items() if fnmatchcase(layer, pattern))
        settings = by_name.get(layer) or next(named, default)
        entry = pair(source, key, scale_key, [_block(source, settings["weight"])])
        if settings.get("output_tensors") and not is_of_cache(key):
            entry = entry._replace(obstacle="has quantized outputs")
        inputs = settings.get("input_tensors")
        if inputs and inputs["dtype"] != "fp8_e4m3":
            return entry._replace(obstacle=f"has {inputs['dtype']} inputs, and those here are e4m3")
        if inputs and inputs.get("is_dynamic") and inputs.get("qscheme") == "per_channel":
            return with_inputs_cut(entry, None)
        return entry._replace(activations=bool(inputs))

    zeros = [key for key in source.tensors if key.endswith("_zero_point")]  # float8 is symmetric
    return read_pairs(source, lambda key: [key + "_scale", key + "_scale_inv"], make, zeros)


LAYOUT = Layout("quark", BY_CONFIG, lambda source: source.method == "quark", read)
