"""What vLLM 0.36 computes from an export, and what transformers 5.27 makes of the same files.

`make test-readers` holds these rules to vLLM's own loader.
"""

import re
from collections.abc import Iterable

import torch

from float8_scalar.blocks import Block
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling

ROW, TILE, MX = (1, None), (128, 128), (1, 32)
# vLLM builds these without a scale, or with none that it applies.
_HEADS = re.compile(
    r"(.*\.)?(lm_head|embed_out|score|classifier|pooler|cls\.predictions)\..*"
    r"|head\.dense\.weight|(.*\.)?multi_modal_projector\.linear\.weight"
)
# vLLM runs each of these sets as one product, in this order, and likewise a layer's experts.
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


def is_expert(name: str) -> bool:
    return _EXPERT.fullmatch(name) is not None


def fused_groups(entries: Entries) -> list[list[str]]:
    groups: dict[object, dict[str, int]] = {}
    for name in entries:
        parent, _, layer = layer_of(name).rpartition(".")
        if expert := _EXPERT.fullmatch(name):
            groups.setdefault(expert[1], {})[name] = 0
        elif name == sibling(name, "weight"):
            for fused in (each for each in _FUSED if layer in each):
                groups.setdefault((parent, fused), {})[name] = fused.index(layer)
    return [sorted(order, key=order.__getitem__) for order in groups.values() if len(order) > 1]


def ignored_layers(entries: Entries, kept: Iterable[str]) -> list[str]:
    """The modules that a reader must not build in float8, by their names in the files and in the
    model. A tied output layer is in no file, but would be built all the same."""
    kept, layers = set(kept), {"lm_head"}
    for name, entry in entries.items():
        is_matrix = len(entry.shape) == 2 and name == sibling(name, "weight")
        if name not in kept and (is_matrix or entry.role.endswith("experts")):
            layers |= {layer_of(name), layer_of(entry.alias or name)}
    return sorted(layers - {""})


def ignored_experts(entries: Entries, kept: Entries) -> list[str]:
    """Patterns for high-precision experts. vLLM asks about them by the names that they would have
    apart, in a module that it may name neither as the files do nor as transformers does."""
    stacks = {
        layer_of(each)
        for name, entry in entries.items()
        for each in (name, entry.alias or name)
        if entry.role.endswith("experts")
    }
    if any(map(is_expert, kept)):
        return [rf"re:{re.escape(name)}\.\d+\." for name in sorted(stacks)]
    return [r"re:.*\.experts\.\d+\."] if stacks or any(map(is_expert, entries)) else []


def served_block(name: str, entry: Entry, layout: str) -> Block:
    """The block that vLLM has a kernel for, on which the scales of `entry` can be repeated without
    a change to the weight or to the rounding of its inputs. Raises if there is none."""

    def refusal(cause: str, remedy: str) -> ValueError:
        return ValueError(f'{name!r}: {cause}; {remedy}, or use the format "native"')

    rows, columns = entry.block or (None, None)
    is_static = entry.input_scale is not None
    if entry.format != torch.float8_e4m3fn:
        raise refusal(f"it is {entry.format}, and {layout} needs e4m3fn", "quantize to that")
    if entry.input_bound is not None:
        raise refusal("its inputs are clipped (activation_scale_ub)", "load with activations=False")
    if entry.input_rule not in (None, "pow2"):
        raise refusal(f'vLLM scales no input by the rule "{entry.input_rule}"', "call f8.quantize_")
    if is_expert(name) and (not entry.activations or is_static):
        raise refusal("vLLM scales the inputs of experts on the fly", "pass activations=True")
    if columns is None and layout != "fp8":
        if entry.block is None and entry.activations and not is_static:
            raise refusal("vLLM scales inputs per token, not per tensor", f"use block={ROW}")
        if entry.input_rule is not None:
            raise refusal("vLLM has no such input scales beside rows", "pass activations=False")
        return None if entry.block is None and is_static else ROW
    if entry.block == MX and layout != "fp8":
        # transformers reads exponents into bfloat16, whatever the model.
        is_mx = entry.pow2 and entry.dtype == torch.bfloat16 and entry.shape[1] % MX[1] == 0
        if not is_mx or not entry.activations or is_static or is_expert(name):
            needs = 'scale="mx", activations=True, and a bfloat16 model without experts'
            raise refusal(f"blocks of {MX} are served only with {needs}", f"use block={ROW}")
        return MX
    if columns is None or (rows or 0) % TILE[0] or columns % TILE[1]:
        other = ', the format "compressed-tensors"' if columns is None else ""
        cause = f"vLLM's kernels for {layout} take no block {entry.block}"
        raise refusal(cause, f"use block={TILE}{other}")
    if layout == "fp8" and not entry.activations:
        remedy = 'pass activations=True, use the format "compressed-tensors"'
        raise refusal("vLLM quantizes the inputs of every fp8 layer", remedy)
    if is_static or (entry.activations and columns != TILE[1]):
        cause = f"beside blocks, vLLM scales every {TILE[1]} inputs on the fly"
        raise refusal(cause, f"use block={TILE} with activations=True")
    if entry.input_rule is not None and layout != "fp8":
        raise refusal("its input scales are powers of two (ue8m0)", 'use the format "fp8"')
    return TILE


def unfit(entries: Entries, layout: str) -> dict[str, str]:
    """The float8 weights that a reader would not take as such, each with the reason."""
    tied = {entry.same_as for entry in entries.values()}
    float8, reasons, blocks = [name for name, entry in entries.items() if entry.format], {}, {}
    for name in float8:
        entry = entries[name]
        if entry.role.endswith("experts"):
            reasons[name] = "transformers applies no scales to experts that its files hold stacked"
        elif not entry.role.endswith("linear") or name in tied or entry.same_as:
            reasons[name] = f"{layout} holds only untied nn.Linear weights in float8"
        elif _HEADS.fullmatch(name) or _HEADS.fullmatch(entry.alias or name):
            reasons[name] = "vLLM applies no scale to an output layer or a head"
        elif entry.role == "own_linear" and layout == "fp8":
            reasons[name] = "transformers applies no fp8 scale to a subclass of nn.Linear"
        else:
            blocks[name] = served_block(name, entry, layout)
    groups = fused_groups(entries)
    is_llama4 = any(".feed_forward.shared_expert." in name for name in entries)
    inner = {name for names in groups for name in names[:-1]}
    for name in (name for name, block in blocks.items() if block == TILE):
        rows, columns = entries[name].shape
        cuts = [rows] if name in inner else _cuts(name, entries)
        if is_llama4 and layout != "fp8" and _is_one_of(name, ("q_proj", "k_proj")):
            reasons[name] = f"vLLM reorders the scales of Llama 4's heads, so it needs block={ROW}"
        elif any(cut % TILE[0] for cut in cuts):
            reasons[name] = f"vLLM cannot fuse layers that end inside a block, unless block={ROW}"
        elif entries[name].activations and columns % TILE[1]:
            reasons[name] = f"vLLM cannot cut inputs that end inside a block, unless block={ROW}"
    for name in (name for names in groups for name in names if blocks.get(name, ROW) is None):
        reasons[name] = f"vLLM rounds fused layers again, to one scale, unless block={ROW}"
    if layout == "fp8":
        ignored = tuple(ignored_layers(entries, set(float8) - reasons.keys()))
        for name in float8:
            if layer_of(name).endswith(ignored):
                reasons.setdefault(name, "transformers skips a layer that ends as a skipped one")

    def scheme(name: str) -> object:
        entry = entries[name]
        if not entry.format or name in reasons:
            return None
        # vLLM gives all the parts the largest of their input scales.
        return blocks[name], entry.activations, entry.input_scale and entry.input_scale().tolist()

    for names in groups:
        first, *others = map(scheme, names)
        if any(other != first for other in others):
            reason = "vLLM fuses these with layers that are quantized otherwise"
            reasons |= {n: reason for n in names if entries[n].format and n not in reasons}
    return reasons


def _cuts(name: str, entries: Entries) -> list[int]:
    """The rows at which vLLM cuts a layer that is fused in the files already."""
    rows, columns = entries[name].shape
    if _is_one_of(name, ("gate_up_proj",)):
        return [rows // 2]
    if not _is_one_of(name, ("qkv_proj", "query_key_value", "Wqkv", "W_pack")):
        return []
    output = entries.get(sibling(layer_of(name), "o_proj.weight"))
    queries = output.shape[1] if output else columns
    return [queries, (rows + queries) // 2]


def _is_one_of(name: str, layers: tuple[str, ...]) -> bool:
    return layer_of(name).rpartition(".")[2] in layers


def transformers_misreads(entry: Entry) -> bool:
    """Without a GPU, it divides an fp8 weight evenly among its scales, whatever the config says.
    It notices a ragged block only if that division leaves a remainder."""
    counts = [(size, -(-size // TILE[0])) for size in entry.shape]
    is_ragged = any(count > 1 and size % TILE[0] for size, count in counts)
    return is_ragged and not any(size % count for size, count in counts if count)
