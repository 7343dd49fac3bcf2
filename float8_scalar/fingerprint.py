"""A digest of the code that compiled graphs inline, so that their caches do not outlive it."""

import zlib
from pathlib import Path

import float8_scalar


def _digest() -> str:
    package = Path(__file__).parent
    files = [
        path
        for pattern in ("*.py", "kernels/**/*.py", "nn/*.py", "optim/*.py")
        for path in package.glob(pattern)
    ]
    files += [path for folder in float8_scalar.__path__ for path in Path(folder).glob("ops/*.py")]
    return f"{zlib.crc32(b''.join(path.read_bytes() for path in sorted(files))):08x}"


FINGERPRINT = _digest()
