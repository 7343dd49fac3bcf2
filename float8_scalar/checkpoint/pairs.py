"""Reading other libraries' layouts: a weight is stored as float8 bytes beside their scale."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import Block, grid_of, scale_shape
from float8_scalar.checkpoint.entries import Entries, Entry, sibling
from float8_scalar.checkpoint.source import EXPONENTS, Source
from float8_scalar.formats import FORMATS, HIGH_PRECISION
from float8_scalar.tensor import Float8Tensor

_INPUT_SCALES = ("input_scale", "activation_scale", "scale_input", "qscale_act")
# Calibration of things that stay in high precision here, such as the key-value cache.
_UNUSED = ("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "output_scale")
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight")


def read_pairs(
    source: Source,
    scale_keys: Callable[[str], Sequence[str]],
    make: Callable[[str, str], Entry],
    markers: Sequence[str] = (),
    unscaled: Entries | None = None,
) -> Entries:
    """Every tensor of `source` but `markers`. `make(key, scale_key)` describes a float8 one, unless
    it is among the `unscaled`."""
    made, used = dict(unscaled or {}), set(markers)
    for key, stored in source.tensors.items():
        if key in made or key in used:
            continue
        scale_key = next((k for k in scale_keys(key) if k in source.tensors), None)
        if stored.dtype not in FORMATS:
            if scale_key is not None and not stored.dtype.is_floating_point:
                cause = f"{key!r} is {stored.dtype}: integer and 4-bit weights are not supported"
                raise source.fault(key, cause)
            continue
        if scale_key is None:
            raise source.fault(
                key, f"{key!r} is float8, but its scale {scale_keys(key)[0]!r} is missing"
            )
        made[key] = make(key, scale_key)
        inputs = [k for k in (sibling(key, a) for a in _INPUT_SCALES) if k in source.tensors]
        used |= {scale_key, *inputs}
        if inputs and made[key].activations and source.tensors[inputs[0]].shape in ((), (1,)):
            made[key] = made[key]._replace(input_scale=partial(source.read_scale, inputs[0]))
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
    scale_as: tuple[int, ...] | None = None,
) -> Entry:
    """The block is the first of `blocks` that fits the scale; without any, the shapes must tell.

    `scale_as` is the shape to read the scale in, for a layout that stores it in another.
    """
    data, scale = source.tensors[key], source.tensors[scale_key]
    scale = scale._replace(shape=scale_as or scale.shape)
    if scale.dtype not in (*HIGH_PRECISION, *EXPONENTS):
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
        values = source.read_scale(scale_key).reshape(scale_shape(data.shape, grid))
        t = Float8Tensor(source.read(key), values, dtype, block)
        t._base_state.pow2 = scale.dtype in EXPONENTS
        return t

    size = data.nbytes + scale.nbytes
    pow2 = scale.dtype in EXPONENTS
    return Entry(data.shape, dtype, load, size, data.dtype, block, activations, pow2=pow2)


def _evident_blocks(data: tuple[int, ...], scale: tuple[int, ...]) -> list[Block]:
    if len(scale) == len(data) and math.prod(scale) > 1:
        return [tuple(None if size == 1 else 1 for size in scale)]
    return [None, (1, None), (None, None)]  # the last for stacked experts


def _fits(data: tuple[int, ...], scale: tuple[int, ...], block: Block) -> bool:
    if block is None:
        return math.prod(scale) == 1
    if len(block) > len(data):
        return False
    expected = scale_shape(data, grid_of(block, len(data)))
    return (*scale, *[1] * (len(data) - len(scale))) == expected  # last sizes of 1 may be left out


def block_size(source: Source, setting: str, value: Any) -> tuple[int, int]:
    """Two extents from the config, where a hand may have written 128.0 or "128"."""
    if isinstance(value, list) and len(value) == 2:
        first, second = (str(extent).strip().removesuffix(".0") for extent in value)
        if all(e.isdecimal() and len(e) < 10 and int(e) > 0 for e in (first, second)):
            return int(first), int(second)
    raise source.config_fault(f"{setting} is {value!r}; accepted are positive integers")
