"""`quant_method: "fp8"`, of Hugging Face, DeepSeek and vLLM. `weight_scale_inv` multiplies."""

from torch import Tensor

from float8_scalar.blocks import Block
from float8_scalar.checkpoint.entries import Entries, Entry, sibling
from float8_scalar.checkpoint.exporting import exported, write_pairs
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.layout import BY_CONFIG, Layout
from float8_scalar.checkpoint.pairs import block_size, pair, read_pairs
from float8_scalar.checkpoint.shards import Sink
from float8_scalar.checkpoint.source import Source
from float8_scalar.checkpoint.vllm_rules import MX, TILE, transformers_misreads
from float8_scalar.tensor import Float8Tensor

_WEIGHT_ONLY = "weight_only"  # not part of the layout; release 0.1.0 wrote it
_POWERS_OF_TWO = "ue8m0"  # the `scale_fmt` of weights' and inputs' scales alike
# A `scale_fmt` that vLLM takes for plain floats, and at which transformers stops and shows it.
_RAGGED = "float, on ragged blocks that transformers misreads: use float8_scalar's from_pretrained"


def matches(source: Source) -> bool:
    if source.method is None:
        return any(key.endswith("weight_scale_inv") for key in source.tensors)
    return source.method in ("fp8", "mxfp8")


def _scale_keys(key: str) -> list[str]:
    renamed = [sibling(key, "scale")] if key.endswith("weight") else []
    return [key + "_scale_inv", key + "_scale", *renamed]


def read(source: Source) -> Entries:
    config = source.quantization
    blocks: list[Block] = []
    if config.get("weight_block_size") is not None:
        blocks = [block_size(source, "weight_block_size", config["weight_block_size"])]
    elif config and "weight_block_size" not in config:
        blocks = [None, MX if source.method == "mxfp8" else TILE, (1, None)]
    activations = bool(config) and not config.get(_WEIGHT_ONLY)
    rule = "pow2" if activations and config.get("scale_fmt") == _POWERS_OF_TWO else None

    def make(key: str, scale_key: str) -> Entry:
        shape, scales, own = source.tensors[key].shape, source.tensors[scale_key].shape, blocks
        if scales in ((), (1,)):
            own = [None]
        elif not blocks and len(shape) == 3 and scales[1:] == (2, 1) and shape[1] % 2 == 0:
            own = [(shape[1] // 2 or 1, None)]  # stacked experts: a gate's scale, then an up's
        entry = pair(source, key, scale_key, own, activations, pow2=rule is not None)
        return entry._replace(input_rule=rule)

    return read_pairs(source, _scale_keys, make)


def _scale_format(kept: Entries) -> Json:
    rules = {entry.input_rule for entry in kept.values()}
    ragged = [name for name, entry in kept.items() if transformers_misreads(entry)]
    if rules == {None}:
        return {"scale_fmt": _RAGGED} if ragged else {}
    if rules != {"pow2"} or not all(entry.pow2 for entry in kept.values()):
        raise ValueError(
            f"fp8 needs all scales to be powers of two ({_POWERS_OF_TWO}) if any input's is; use "
            'the format "native"'
        )
    if ragged:
        raise ValueError(f'transformers would misread the ragged {ragged[0]!r}; use "native"')
    return {"scale_fmt": _POWERS_OF_TWO}


def _scales_of(name: str, t: Float8Tensor, entry: Entry) -> dict[str, Tensor]:
    return {name + "_scale_inv": t.scale.float()}


def write(entries: Entries, shards: Sink) -> Json:
    kept, ignored = exported(entries, "fp8")
    scale_format = _scale_format(kept)
    write_pairs(entries, kept, shards, _scales_of)
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": list(TILE),
        "modules_to_not_convert": ignored,  # for transformers
        "ignored_layers": ignored,  # for vLLM
        **scale_format,
    }


LAYOUT = Layout("fp8", BY_CONFIG, matches, read, write, block=TILE)
