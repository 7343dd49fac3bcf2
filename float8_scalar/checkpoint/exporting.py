"""Writing other libraries' layouts, which hold only some weights in float8."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8_scalar.blocks import Block
from float8_scalar.checkpoint import readers
from float8_scalar.checkpoint.entries import Entries, Entry, regridded
from float8_scalar.checkpoint.shards import Shards
from float8_scalar.nn.walk.layers import listed
from float8_scalar.tensor import Float8Tensor


def exported(entries: Entries, layout: str) -> tuple[Entries, list[str]]:
    """The weights that stay float8, and the layers that do not."""
    reasons = readers.must_dequantize(entries, layout)
    kept = {name: e for name, e in entries.items() if e.format and name not in reasons}
    if not kept:
        why = "".join(f"{reason}; " for reason in dict.fromkeys(reasons.values()))
        raise ValueError(
            f"{layout} holds the float8 weights of nn.Linear layers, and there is none here; {why}"
            'quantise the model first, or use the format "native", which holds any weight'
        )
    for name, entry in kept.items():
        if entry.format != torch.float8_e4m3fn:
            raise ValueError(
                f'{name!r} is {entry.format}; {layout} needs e4m3fn, "native" does not'
            )
    for reason, names in by_reason(reasons).items():
        message = f"{len(names)} weight(s) are written dequantized: {listed(names)} ({reason})"
        warnings.warn(message, stacklevel=6)
    return kept, readers.ignored_layers(entries, kept)


def by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    return names


def on_blocks(entry: Entry, block: Block) -> Entry:
    """`entry` with its scales repeated, which changes no value."""
    if entry.block == block:
        return entry
    load: Callable[[], Any] = entry.load

    def repeated() -> Tensor:
        t = load()
        return t if any(t.block_offset) else regridded(t, block)  # the writer refuses the first

    return entry._replace(block=block, load=repeated)


def warn_of_readers(kept: Entries, layout: str) -> None:
    for caution, layers in readers.cautions(kept, layout).items():
        warnings.warn(f"{listed(layers)}: {caution}", stacklevel=6)


def write_pairs(
    entries: Entries,
    kept: Entries,
    shards: Shards,
    scales_of: Callable[[str, Float8Tensor, Entry], dict[str, Tensor]],
) -> None:
    """`scales_of(name, weight, entry)` gives the scales to store beside a weight's bytes."""
    for name, entry in entries.items():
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
