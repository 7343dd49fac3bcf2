"""Reading and writing a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

Json = dict[str, Any]  # an object from a file, whose values may be of any kind
_LARGEST = 2**28  # bytes; the index of a model with a million tensors is smaller


def read_json_value(path: Path) -> object:
    if path.stat().st_size > _LARGEST:
        raise ValueError(f"{path}: it is too large to be a model's JSON file; download it again")
    try:
        return json.loads(path.read_bytes())
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: it is not JSON ({error}); correct the file") from None


def read_json(path: Path) -> Json:
    value = read_json_value(path)
    if not isinstance(value, dict):
        raise ValueError(f"{path}: it holds a {type(value).__name__}; accepted is a JSON object")
    return value


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
