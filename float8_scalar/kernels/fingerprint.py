"""A digest of the library's source, so that a compile cache cannot outlive the code it inlined."""

import sys
import zlib
from pathlib import Path


def _digest() -> str:
    files = {*Path(__file__).parents[1].rglob("*.py")}
    for folder in sys.modules["float8_scalar"].__path__:  # a checkout has these beside it
        files.update(*(Path(folder, name).rglob("*.py") for name in ("ops", "integrations")))
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sorted(files))):08x}"


FINGERPRINT = _digest()
