"""Reading other libraries' layouts: a weight is stored as float8 bytes beside their scale."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from float8_scalar.blocks import Block, grid_of, scale_shape
from float8_scalar.checkpoint.cache_scales import is_cache_scale
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, on_blocks, sibling
from float8_scalar.checkpoint.source import EXPONENTS, Source
from float8_scalar.formats import FORMATS, HIGH_PRECISION
from float8_scalar.tensor import Float8Tensor

_INPUT_SCALES = ("input_scale", "activation_scale", "scale_input", "qscale_act")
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
        names = [f"{key}_{each}" for each in _INPUT_SCALES]  # as stacked experts name them
        names += [sibling(key, each) for each in _INPUT_SCALES]
        inputs = [name for name in names if name in source.tensors]
        used |= {scale_key, *inputs}
        if inputs and made[key].activations:
            made[key] = _calibrated(source, key, made[key], inputs[0])
    entries = {
        key: made.get(key) or _plain(source, key) for key in source.tensors if key not in used
    }
    check_no_stray_scale(source, entries)
    return entries


def _plain(source: Source, key: str) -> Entry:
    return source.plain(key)._replace(role="cache_scale" if is_cache_scale(key) else "other")


def _calibrated(source: Source, key: str, entry: Entry, input_key: str) -> Entry:
    count = math.prod(source.tensors[input_key].shape)
    if len(entry.shape) > 2 and key != sibling(key, "weight"):
        return entry._replace(obstacle="has calibrated inputs, and experts here scale on the fly")
    if count != 1 and not _part_heights(source, key, count):
        return entry._replace(obstacle=f"has {count} input scales, and a layer here has one")
    # The parts of a fused layer share their input, and vLLM gives it the largest of their scales.
    return entry._replace(input_scale=lambda: source.read_scale(input_key).max())


def merely_cast(source: Source, key: str) -> Entry:
    """A float8 tensor with no scale. Vectors, such as biases, become plain."""
    stored = source.tensors[key]

    def load() -> Tensor:
        data = source.read(key)
        return Float8Tensor(data, 1.0, source.dtype) if data.ndim > 1 else data.to(source.dtype)

    format = stored.dtype if len(stored.shape) > 1 else None
    return Entry(stored.shape, source.dtype, load, stored.nbytes, format)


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
    pow2: bool = False,
) -> Entry:
    """The block is the first of `blocks` that fits the scale; without any, the shapes must tell.

    `scale_as` is the shape to read the scale in, for a layout that stores it in another. `pow2`
    says that the scales are powers of two, as exponents always are.
    """
    data, scale = source.tensors[key], source.tensors[scale_key]
    scale = scale._replace(shape=scale_as or scale.shape)
    if scale.dtype not in (*HIGH_PRECISION, *EXPONENTS):
        raise source.fault(scale_key, f"the scale {scale_key!r} has the dtype {scale.dtype}")
    candidates = blocks or _evident_blocks(data.shape, scale.shape)
    fitting = [b for b in candidates if _fits(data.shape, scale.shape, b)]
    heights = None
    if not fitting and len(scale.shape) == 1:
        heights = _part_heights(source, key, scale.shape[0])
        fitting = [(1, None)] if heights else []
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

    pow2 = pow2 or scale.dtype in EXPONENTS

    def load() -> Tensor:
        values = source.read_scale(scale_key)
        if heights:
            values = values.repeat_interleave(torch.tensor(heights, device=values.device))
        values = values.reshape(scale_shape(data.shape, grid))
        t = Float8Tensor(source.read(key), values, dtype, block)
        t._base_state.pow2 = pow2
        return t

    size = data.nbytes + scale.nbytes
    return Entry(data.shape, dtype, load, size, data.dtype, block, activations, pow2=pow2)


def with_inputs_cut(entry: Entry, width: int | None) -> Entry:
    """For a layer whose input has a dynamic scale for every `width` features, or for each token.
    Layers here cut inputs as their weight is cut, so its scales are repeated where that helps."""
    rows, columns = (entry.block or (None, None))[-2:]
    entry = entry._replace(activations=True)
    if len(entry.shape) != 2 or (entry.block is not None and columns == width):
        return entry
    if columns is not None and (width is None or columns % width):
        cut = "per token" if width is None else f"in groups of {width}"
        return entry._replace(obstacle=f"has inputs that are scaled {cut}, unlike its blocks")
    return on_blocks(entry, (rows or 1, width))


def _part_heights(source: Source, key: str, count: int) -> list[int] | None:
    """The rows of each part, if `key` is a fused layer of `count` parts that lie end to end."""
    shape, layer = source.tensors[key].shape, layer_of(key).rpartition(".")[2]
    shares = [1, 1] if layer in ("gate_up_proj", "w13") else []
    if layer in ("qkv_proj", "W_pack"):
        heads = source.setting("num_attention_heads")
        shared = source.setting("num_key_value_heads") or heads
        shares = (
            [heads, shared, shared] if isinstance(heads, int) and isinstance(shared, int) else []
        )
    if len(shape) != 2 or len(shares) != count or min(shares, default=0) < 1:
        return None
    unit, rest = divmod(shape[0], sum(shares))
    return None if rest else [unit * share for share in shares]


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


def block_size(source: Source, setting: str, value: object) -> tuple[int, int]:
    """Two extents from the config, where a hand may have written 128.0 or "128"."""
    if isinstance(value, list) and len(value) == 2:
        first, second = (str(extent).strip().removesuffix(".0") for extent in value)
        if all(e.isdecimal() and len(e) < 10 and int(e) > 0 for e in (first, second)):
            return int(first), int(second)
    raise source.config_fault(f"{setting} is {value!r}; accepted are positive integers")
