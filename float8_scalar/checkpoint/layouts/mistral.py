"""Mistral's own files: `qscale_weight` and `qscale_act`, which no config.json describes."""

from float8_scalar.checkpoint.entries import Entries, Entry, sibling
from float8_scalar.checkpoint.layout import BY_HEADER, Layout
from float8_scalar.checkpoint.pairs import pair, read_pairs
from float8_scalar.checkpoint.source import Source


def matches(source: Source) -> bool:
    is_named_so = any(key.endswith(".qscale_weight") for key in source.tensors)
    return is_named_so and source.method in (None, "fp8")


def read(source: Source) -> Entries:
    def make(key: str, scale_key: str) -> Entry:
        return pair(source, key, scale_key, activations=True)

    return read_pairs(source, lambda key: [sibling(key, "qscale_weight")], make)


LAYOUT = Layout("mistral", BY_HEADER, matches, read)
