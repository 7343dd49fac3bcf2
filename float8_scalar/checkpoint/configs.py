"""JSON files as people save them: with a byte-order mark, comments or trailing commas."""

import json
import re
from pathlib import Path
from typing import Any

_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\n]*|/\*.*?\*/", re.DOTALL)
_SLIP = re.compile(_STRING + r"|,(?=\s*[\]}])|\b(?:True|False|None)\b")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_LARGEST = 2**28  # bytes; the index of a model with a million tensors is smaller


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST:
        raise ValueError(f"{path}: it is too large to be a model's JSON file; download it again")
    try:
        value = _parse(_decode(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: it is not JSON ({error}); correct the file") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path}: it holds a {type(value).__name__}; accepted is a JSON object")
    return value


def write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def _decode(raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        return raw.decode("cp1252")


def _parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        # Line breaks stay, so that an error's line number is that of the file.
        text = _COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n"), text)
        return json.loads(_SLIP.sub(lambda m: m[1] or _PYTHON_WORDS.get(m[0], " "), text))
