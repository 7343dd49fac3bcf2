"""Writing other libraries' layouts: so that vLLM computes what the model did, or not at all."""

import warnings
from collections.abc import Callable

from torch import Tensor

from float8_scalar.checkpoint import cache_scales, vllm_rules
from float8_scalar.checkpoint.entries import Entries, Entry, on_blocks
from float8_scalar.checkpoint.shards import Sink
from float8_scalar.nn.walk.layers import listed
from float8_scalar.tensor import Float8Tensor


def exported(entries: Entries, layout: str) -> tuple[Entries, list[str]]:
    """The weights that stay float8, on the blocks to write, and the layers that do not."""
    if adapter := next((name for name in entries if _is_of_adapter(name)), None):
        raise ValueError(
            f"{adapter!r} belongs to a PEFT adapter, which {layout} cannot hold; merge the adapter "
            "first, or export the base model and save the adapter with save_pretrained"
        )
    cache_scales.for_export(entries)
    reasons = vllm_rules.unfit(entries, layout)
    kept = {name: e for name, e in entries.items() if e.format and name not in reasons}
    if not kept:
        why = "".join(f"{reason}; " for reason in dict.fromkeys(reasons.values()))
        raise ValueError(
            f"{layout} holds the float8 weights of nn.Linear layers, and there is none here; {why}"
            'quantize the model first, or use the format "native", which holds any weight'
        )
    # A dequantized weight has the same values, but no reader would round its layer's inputs.
    rounding = {
        name: reasons.get(name, "its weight is not float8")
        for name, entry in entries.items()
        if entry.activations and entry.role != "embedding" and name not in kept
    }
    for reason, names in by_reason(rounding).items():
        raise ValueError(
            f"{listed(names)}: their inputs are quantized here, and would not be in the export "
            f'({reason}); leave them out with the filter of quantize_, or use the format "native"'
        )
    for reason, names in by_reason(reasons).items():
        message = f"{len(names)} weight(s) are written dequantized, at full size: {listed(names)}"
        warnings.warn(f"{message} ({reason})", stacklevel=6)
    kept = {n: on_blocks(e, vllm_rules.served_block(n, e, layout)) for n, e in kept.items()}
    return kept, vllm_rules.ignored_layers(entries, kept)


def _is_of_adapter(name: str) -> bool:
    parts = name.split(".")
    wrapped = parts[:2] == ["base_model", "model"] or parts[0] == "prompt_encoder"
    return wrapped or not {"base_layer", "modules_to_save", "token_adapter"}.isdisjoint(parts)


def by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    return names


def write_pairs(
    entries: Entries,
    kept: Entries,
    shards: Sink,
    scales_of: Callable[[str, Float8Tensor, Entry], dict[str, Tensor]],
) -> None:
    """`scales_of(name, weight, entry)` gives the scales to store beside a weight's bytes."""
    for name, entry in entries.items():
        if entry.role == "cache_scale":
            continue
        if entry.same_as is not None and entries[entry.same_as].role == "embedding":
            continue  # transformers ties these again, as the config says
        t = kept.get(name, entry).load()
        if not isinstance(t, Float8Tensor):
            shards.add({name: t})
        elif name not in kept:
            shards.add({name: t.dequantize()})
        elif any(t.block_offset):
            raise ValueError(f'{name!r} is a slice that starts inside a block; save it as "native"')
        elif not t.scale.isfinite().all():
            raise ValueError(f'the scale of {name!r} holds inf or NaN; only "native" can keep that')
        else:
            shards.add({name: t.qdata, **scales_of(name, t, kept[name])})
    for name, entry in cache_scales.for_export(entries).items():
        shards.add({name: entry.load()})
