"""A digest of the library's source, so that a compile cache cannot outlive the code it inlined."""

import zlib
from pathlib import Path

import float8_scalar


def _digest() -> str:
    files = {*Path(__file__).parents[1].rglob("*.py")}
    for folder in float8_scalar.__path__:  # in a checkout, these two sit beside the package
        files.update(*(Path(folder, name).rglob("*.py") for name in ("ops", "integrations")))
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sorted(files))):08x}"


FINGERPRINT = _digest()
