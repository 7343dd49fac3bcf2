"""Writing other libraries' layouts, which hold only some weights in float8."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from float8_scalar.checkpoint.entries import Entries, Entry, layer_of, sibling
from float8_scalar.checkpoint.shards import Shards
from float8_scalar.tensor import Float8Tensor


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
        elif not t.scale.isfinite().all():
            raise ValueError(f'the scale of {name!r} holds inf or NaN; only "native" can keep that')
        else:
            shards.add({name: t.qdata, **parts(name, t, entry)})
