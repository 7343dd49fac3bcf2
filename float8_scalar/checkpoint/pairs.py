"""What other libraries' layouts share: a weight stored as float8 bytes beside their scale."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import Block, grid_of, scale_shape
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling
from float8_scalar.checkpoint.shards import Shards
from float8_scalar.checkpoint.source import Source
from float8_scalar.formats import FORMATS, HIGH_PRECISION
from float8_scalar.tensor import Float8Tensor

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_INPUT_SCALES = ("input_scale", "activation_scale", "scale_input", "qscale_act")
# Calibration of things that stay in high precision here, such as the key-value cache.
_UNUSED = ("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "output_scale")
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight")


def read_pairs(
    source: Source,
    scale_keys: Callable[[str], Sequence[str]],
    make: Callable[[str, str], Entry],
    markers: Sequence[str] = (),
) -> Entries:
    """Every tensor of `source`. `make(key, scale_key)` describes a float8 one."""
    made: Entries = {}
    used = set(markers)
    for key, stored in source.tensors.items():
        if stored.dtype not in FORMATS or key in markers:
            continue
        scale_key = next((k for k in scale_keys(key) if k in source.tensors), None)
        if scale_key is None:
            raise source.fault(
                key, f"{key!r} is float8, but its scale {scale_keys(key)[0]!r} is missing"
            )
        made[key] = make(key, scale_key)
        inputs = [k for k in (sibling(key, a) for a in _INPUT_SCALES) if k in source.tensors]
        used |= {scale_key, *inputs}
        if inputs and made[key].activations and source.tensors[inputs[0]].shape in ((), (1,)):
            made[key] = made[key]._replace(input_scale=partial(_read_scale, source, inputs[0]))
    kept = [k for k in source.tensors if k not in used and k.rpartition(".")[2] not in _UNUSED]
    entries = {key: made.get(key) or source.plain(key) for key in kept}
    check_no_stray_scale(source, entries)
    return entries


def check_no_stray_scale(source: Source, entries: Entries) -> None:
    for key in entries:
        if key.rpartition(".")[2] in _WEIGHT_SCALES:
            weight = source.tensors.get(sibling(key, "weight"))
            found = "missing" if weight is None else f"{weight.dtype}, not float8"
            raise source.fault(key, f"{key!r} is the scale of a weight that is {found}")


def pair(
    source: Source,
    key: str,
    scale_key: str,
    blocks: Sequence[Block] = (),
    activations: bool = False,
    dtype: torch.dtype | None = None,
) -> Entry:
    """The block is the first of `blocks` that fits the scale; without any, the shapes must tell."""
    data, scale = source.tensors[key], source.tensors[scale_key]
    if scale.dtype not in (*HIGH_PRECISION, *_EXPONENTS):
        raise source.fault(scale_key, f"the scale {scale_key!r} has the dtype {scale.dtype}")
    candidates = blocks or _evident_blocks(data.shape, scale.shape)
    fitting = [b for b in candidates if _fits(data.shape, scale.shape, b)]
    if not fitting:
        needs = "one scale, or one per row or column, unless config.json gives its block size"
        if blocks and len(blocks[0] or ()) <= len(data.shape):
            expected = scale_shape(data.shape, grid_of(blocks[0], len(data.shape)))
            needs = f"{expected} for block {blocks[0]}"
        raise source.fault(
            scale_key,
            f"the scale {scale_key!r} has shape {scale.shape}, but a weight of shape {data.shape} "
            f"needs {needs}",
        )
    block, dtype = fitting[0], dtype or source.dtype
    grid = grid_of(block, len(data.shape))

    def load() -> Tensor:
        values = _read_scale(source, scale_key).reshape(scale_shape(data.shape, grid))
        t = Float8Tensor(source.read(key), values, dtype, block)
        t._root.pow2 = scale.dtype in _EXPONENTS
        return t

    size = data.nbytes + scale.nbytes
    return Entry(data.shape, dtype, load, size, data.dtype, block, activations)


def _evident_blocks(data: tuple[int, ...], scale: tuple[int, ...]) -> list[Block]:
    if len(scale) == len(data) and math.prod(scale) > 1:
        return [tuple(None if size == 1 else 1 for size in scale)]
    return [None, (1, None)]


def _fits(data: tuple[int, ...], scale: tuple[int, ...], block: Block) -> bool:
    if block is None:
        return math.prod(scale) == 1
    if len(block) > len(data):
        return False
    expected = scale_shape(data, grid_of(block, len(data)))
    return scale == expected or (block == (1, None) and scale == expected[:-1])


def _read_scale(source: Source, key: str) -> Tensor:
    scale = source.read(key)
    if scale.dtype in _EXPONENTS:
        scale = scale.view(torch.float8_e8m0fnu).float()
    if not scale.isfinite().all():
        raise source.fault(key, f"the scale {key!r} holds inf or NaN; the checkpoint is damaged")
    return scale


def block_size(source: Source, setting: str, value: Any) -> tuple[int, int]:
    """Two extents from the config, where a hand may have written 128.0 or "128"."""
    if isinstance(value, list) and len(value) == 2:
        first, second = (str(extent).strip().removesuffix(".0") for extent in value)
        if all(e.isdecimal() and len(e) < 10 and int(e) > 0 for e in (first, second)):
            return int(first), int(second)
    raise source.config_fault(f"{setting} is {value!r}; accepted are positive integers")


def exported(entries: Entries, layout: str) -> tuple[Entries, list[str]]:
    """The weights that stay float8, and the layers that do not.

    These layouts hold only the untied weights of `nn.Linear` in float8.
    """
    tied = {entry.same_as for entry in entries.values()}
    float8 = {name: entry for name, entry in entries.items() if entry.encoding is not None}
    kept = {
        n: e for n, e in float8.items() if e.role == "linear" and n not in tied and not e.same_as
    }
    if not kept:
        raise ValueError(
            f"{layout} holds the float8 weights of nn.Linear layers, and there is none here; "
            'quantise the model first, or use the format "native" for embeddings and Conv1D'
        )
    for name, entry in kept.items():
        if entry.encoding != torch.float8_e4m3fn:
            raise ValueError(
                f'{name!r} is {entry.encoding}; {layout} needs e4m3fn, "native" does not'
            )
    if decoded := [name for name in float8 if name not in kept]:
        warnings.warn(
            f"{layout} holds only untied nn.Linear weights in float8, so {len(decoded)} "
            f"other(s) are written decoded: {', '.join(decoded[:4])}",
            stacklevel=5,
        )
    others = [n for n, e in entries.items() if len(e.shape) == 2 and n == sibling(n, "weight")]
    # A tied output layer is in no file, but a reader would still build it in float8.
    ignored = {layer_of(n) for n in (*others, "lm_head.weight") if n not in kept}
    return kept, sorted(ignored)


def write_pairs(
    entries: Entries,
    kept: Entries,
    shards: Shards,
    parts: Callable[[str, Float8Tensor, Entry], dict[str, Tensor]],
) -> None:
    """`parts(name, weight, entry)` gives the scales to store beside a weight's bytes."""
    for name, entry in entries.items():
        if entry.same_as is not None and entries[entry.same_as].role == "embedding":
            continue  # transformers ties these again, as the config says
        t = entry.load()
        if not isinstance(t, Float8Tensor):
            shards.add({name: t})
        elif name not in kept:
            shards.add({name: t.dequantize()})
        elif any(t.block_offset):
            raise ValueError(f'{name!r} is a slice that starts inside a block; save it as "native"')
        else:
            shards.add({name: t.qdata, **parts(name, t, entry)})
