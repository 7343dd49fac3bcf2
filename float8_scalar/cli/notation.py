"""Sizes and blocks, as the command line reads and prints them."""

import argparse
import re

from float8_scalar.blocks import Block

_NAMED: dict[str, Block] = {"tensor": None, "row": (1, None), "column": (None, 1)}
_UNITS = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}


def parse_block(text: str) -> Block:
    if text in _NAMED:
        return _NAMED[text]
    if found := re.fullmatch(r"([1-9]\d{0,8})[x,]([1-9]\d{0,8})", text):
        return int(found[1]), int(found[2])
    raise argparse.ArgumentTypeError(f"{text!r} is not {', '.join(_NAMED)} or a size like 128x128")


def block_name(block: Block) -> str:
    named = (name for name, known in _NAMED.items() if known == block)
    return next(named, None) or "x".join(str(extent or "all") for extent in block or ())


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT]?B)", text.upper())
    if not found or (size := int(float(found[1]) * _UNITS[found[2].replace("K", "k")])) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 500MB or 2GB")
    return size


def size_name(size: int) -> str:
    unit = max((u for u in _UNITS if _UNITS[u] <= max(size, 1)), key=_UNITS.__getitem__)
    return f"{size} B" if unit == "B" else f"{size / _UNITS[unit]:.1f} {unit}"


def parse_count(text: str) -> int:
    if not re.fullmatch(r"\d{1,7}", text) or int(text) < 64:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 64 to 9999999")
    return int(text)
