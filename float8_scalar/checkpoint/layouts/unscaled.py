"""Tensors that were merely cast to float8, as many diffusion models are shared."""

import torch

from float8_scalar.checkpoint.entries import Entries, layer_of
from float8_scalar.checkpoint.layout import BY_NAMES, Layout
from float8_scalar.checkpoint.pairs import check_no_stray_scale, merely_cast
from float8_scalar.checkpoint.source import Source
from float8_scalar.formats import FORMATS

_BESIDE_A_WEIGHT = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_SAMPLES = 3


def matches(source: Source) -> bool:
    """Whatever else lies beside a float8 tensor may be the scale of a layout that is not known."""
    float8 = {key for key, stored in source.tensors.items() if stored.dtype in FORMATS}
    layers = {layer_of(key) for key in float8 if key.rpartition(".")[2] == "weight"}
    for key in source.tensors.keys() - float8:
        if layer_of(key) in layers and key.rpartition(".")[2] not in _BESIDE_A_WEIGHT:
            return False
        extends = any(key[:i] in float8 for i, letter in enumerate(key) if letter in "._:")
        if extends and not key.endswith("bias"):
            return False
    return source.method is None and bool(float8)


def _check_not_scaled(source: Source, matrices: list[str]) -> None:
    """Scaling fills the format's range, and no model's own weights all do."""
    smallest = sorted(matrices, key=lambda key: source.tensors[key].nbytes)[:_SAMPLES]
    if smallest and all(
        t.float().abs().max() >= torch.finfo(t.dtype).max / 2 for t in map(source.read, smallest)
    ):
        raise source.fault(
            smallest[0],
            f"{smallest[0]!r} fills the range of float8, so it was scaled, but its scale is "
            "missing; load the whole checkpoint, by its folder",
        )


def read(source: Source) -> Entries:
    entries = {
        key: merely_cast(source, key) if stored.dtype in FORMATS else source.plain(key)
        for key, stored in source.tensors.items()
    }
    check_no_stray_scale(source, entries)
    _check_not_scaled(source, [key for key, e in entries.items() if e.format and e.numel])
    return entries


LAYOUT = Layout("unscaled", BY_NAMES, matches, read)
