"""A checkpoint that is not quantized."""

from float8_scalar.checkpoint.entries import Entries
from float8_scalar.checkpoint.layout import BY_NAMES, Layout
from float8_scalar.checkpoint.pairs import check_no_stray_scale
from float8_scalar.checkpoint.source import Source
from float8_scalar.formats import FORMATS


def matches(source: Source) -> bool:
    return source.method is None and all(t.dtype not in FORMATS for t in source.tensors.values())


def read(source: Source) -> Entries:
    entries = {key: source.plain(key) for key in source.tensors}
    check_no_stray_scale(source, entries)
    return entries


LAYOUT = Layout("plain", BY_NAMES, matches, read)
