"""What a module of `layouts/` defines."""

from collections.abc import Callable
from typing import NamedTuple

from float8_scalar.blocks import Block
from float8_scalar.checkpoint.entries import Entries
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.shards import Sink
from float8_scalar.checkpoint.source import Source

# What a layout is recognised by, most telling first.
BY_HEADER, BY_CONFIG, BY_NAMES = range(3)


class Layout(NamedTuple):
    name: str
    evidence: int
    matches: Callable[[Source], bool]
    read: Callable[[Source], Entries]
    # Stores the entries, and returns the `quantization_config` if the layout has one.
    write: Callable[[Entries, Sink], Json | None] | None = None
    standalone: bool = False  # whether it needs no config.json, and transformers cannot read it
    block: Block = (1, None)  # the command line's default
