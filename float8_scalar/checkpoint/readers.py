"""What transformers 5.27 and vLLM 0.35 make of an export. All the rules about them are here.

A weight that a reader would misread is written in another form with the same values: dequantized,
or with its scales repeated. What no form can mend is told before anything is written.
"""

import math
import re
from collections.abc import Iterable, Iterator

import torch

from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling

TILE = (128, 128)
# vLLM builds these without a scale, or with none that it applies.
_OUTPUT_LAYERS = ("lm_head", "embed_out", "score")
# vLLM runs each of these sets as one product, and likewise all the experts of a layer.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\.\w+\.weight")


def is_tiled(entry: Entry) -> bool:
    return entry.block is not None and None not in entry.block


def is_mx(entry: Entry) -> bool:
    """Whether to store exponents. transformers reads those into bfloat16, whatever the model."""
    fits = entry.block == (1, 32) and entry.shape[1] % 32 == 0
    return fits and entry.pow2 and entry.dtype == torch.bfloat16


def stays_stacked(name: str, entries: Entries, name_apart: str) -> bool:
    """Both readers take high-precision experts stacked, if they have the usual names."""
    pair = [entries.get(sibling(name, each)) for each in ("gate_up_proj", "down_proj")]
    plain = all(e is not None and e.role == "experts" and not e.format for e in pair)
    return plain and name_apart.endswith("_proj.weight")


def fused_groups(entries: Entries) -> list[list[str]]:
    groups: dict[object, list[str]] = {}
    for name in entries:
        parent, _, layer = layer_of(name).rpartition(".")
        if expert := _EXPERT.fullmatch(name):
            groups.setdefault(expert[1], []).append(name)
        elif name == sibling(name, "weight"):
            for fused in (each for each in _FUSED if layer in each):
                groups.setdefault((parent, fused), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def ignored_layers(entries: Entries, kept: Iterable[str]) -> list[str]:
    """The modules that a reader must not build in float8, by their names in the files and in the
    model. A tied output layer is in no file, but would be built all the same."""
    kept, layers = set(kept), {"lm_head"}
    for name, entry in entries.items():
        is_matrix = len(entry.shape) == 2 and name == sibling(name, "weight")
        if name not in kept and (is_matrix or entry.role.endswith("experts")):
            layers |= {layer_of(name), layer_of(entry.alias or name)}
    return sorted(layers - {""})


def _is_output(name: str) -> bool:
    return layer_of(name).rpartition(".")[2] in _OUTPUT_LAYERS


def must_dequantize(entries: Entries, layout: str) -> dict[str, str]:
    """The float8 weights that `layout` cannot hold as such, each with the reason."""
    tied = {entry.same_as for entry in entries.values()}
    float8, reasons = [name for name, entry in entries.items() if entry.format], {}
    for name in float8:
        entry = entries[name]
        if entry.role.endswith("experts"):
            reasons[name] = "transformers applies no scales to experts that its files hold stacked"
        elif not entry.role.endswith("linear") or name in tied or entry.same_as:
            reasons[name] = f"{layout} holds only untied nn.Linear weights in float8"
        elif _is_output(name) or _is_output(entry.alias or name):
            reasons[name] = "vLLM applies no scale to an output layer"
    if layout == "fp8":
        ignored = tuple(ignored_layers(entries, set(float8) - reasons.keys()))
        for name in float8:
            if layer_of(name).endswith(ignored):
                reasons.setdefault(name, "transformers skips a layer that ends as a skipped one")

    def scheme(name: str) -> object:
        entry = entries[name]
        if not entry.format or name in reasons:
            return None
        return is_tiled(entry) or entry.block, entry.activations, entry.input_scale is None

    for names in fused_groups(entries):
        if len(set(map(scheme, names))) > 1:
            reason = "vLLM fuses these with layers that are quantised otherwise; treat them alike"
            reasons |= {n: reason for n in names if entries[n].format and n not in reasons}
    return reasons


def common_tile(entries: Iterable[Entry]) -> tuple[int, int]:
    """The largest blocks on which all of these weights' scales can be repeated."""
    blocks = [entry.block or TILE for entry in entries]
    return math.gcd(*(b[0] or 0 for b in blocks)), math.gcd(*(b[1] or 0 for b in blocks))


def even_tile(tile: tuple[int, int], kept: Entries) -> tuple[int, int]:
    """Without a GPU, transformers divides an fp8 weight evenly among its scales, whatever the
    config says. vLLM cuts inputs by a block's height, so a square block stays square."""

    def even(extent: int, dims: tuple[int, ...]) -> int:
        sizes = [entry.shape[d] for entry in kept.values() for d in dims]
        ragged = any(size > extent and size % extent for size in sizes)
        return math.gcd(extent, *sizes) if ragged else extent

    if tile[0] == tile[1]:
        return even(tile[0], (0, 1)), even(tile[0], (0, 1))
    return even(tile[0], (0,)), even(tile[1], (1,))


def wants_tiles(kept: Entries) -> bool:
    """The two readers name an fp8 scale per tensor differently, and agree on blocks."""
    if any(_EXPERT.fullmatch(name) for name in kept):
        return True  # transformers cannot stack such scales
    fits = bool(fused_groups(kept)) and even_tile(TILE, kept) == TILE
    return fits and not any(entry.activations for entry in kept.values())


def cautions(kept: Entries, layout: str) -> dict[str, list[str]]:
    """What a reader will refuse or compute otherwise, with the layers that it is true of."""
    groups = fused_groups(kept)
    fused, inner = ({n for names in groups for n in names[:end]} for end in (None, -1))
    rules, found = _of_fp8 if layout == "fp8" else _of_compressed_tensors, {}  # type: ignore[var-annotated]
    for name, entry in kept.items():
        shared = _of_both(entry, name in fused, name in inner)
        for caution in (*shared, *rules(entry, bool(_EXPERT.fullmatch(name)))):
            found.setdefault(caution, []).append(layer_of(name))
    return found


def _of_both(entry: Entry, is_fused: bool, is_inner: bool) -> Iterator[str]:
    if entry.block is None and is_fused:
        yield "vLLM rounds fused layers again, to one scale; use block=(1, None)"
    if is_tiled(entry) and not is_mx(entry):
        if entry.block == (1, 32):
            yield 'vLLM takes blocks of (1, 32) only from a bfloat16 model with scale="mx"'
        elif entry.block != TILE:
            yield f"vLLM's kernels take blocks of {TILE}, not {entry.block}; use those, or rows"
        elif is_inner and entry.shape[0] % TILE[0]:
            yield "vLLM cannot fuse layers that end inside a block; use block=(1, None)"
        if entry.input_scale is not None:
            yield "vLLM refuses static input scales beside blocks; use activations=True"


def _of_fp8(entry: Entry, is_expert: bool) -> Iterator[str]:
    if entry.block is None:
        yield (
            "vLLM and transformers name a scale per tensor differently, and these are named for "
            'transformers; for vLLM use the format "compressed-tensors"'
        )
    if not entry.activations:
        yield (
            "on a GPU, vLLM and transformers quantise the inputs of every fp8 layer; use "
            'activations=True to run as they will, or the format "compressed-tensors"'
        )
    if entry.role == "own_linear":
        yield 'on a GPU, transformers scales no subclass of nn.Linear; use "compressed-tensors"'


def _of_compressed_tensors(entry: Entry, is_expert: bool) -> Iterator[str]:
    if is_mx(entry):
        if not entry.activations or entry.input_scale is not None:
            yield "vLLM quantises an MX layer's inputs on the fly; use activations=True"
    elif is_expert and not entry.activations:
        yield "vLLM refuses float8 experts whose inputs are not quantised; use activations=True"
    elif entry.block is None and entry.activations and entry.input_scale is None:
        yield "vLLM scales inputs per token, not per tensor; use block=(1, None)"
    if is_expert and is_tiled(entry):
        yield 'transformers cannot read experts with blocks here; use rows, or the format "fp8"'
    if is_tiled(entry) and entry.activations and entry.shape[1] % (entry.block or TILE)[1]:  # type: ignore[operator]
        yield "transformers scales inputs per token where blocks are ragged; use block=(1, None)"
