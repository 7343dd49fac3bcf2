"""Loads the C extension, if it was built."""

import importlib
import warnings
from typing import Any

INTERFACE = 6
NOT_BUILT = "the C extension is not built; reinstall with a C compiler present"
INSTRUCTION_SETS = ("portable", "avx2", "avx512", "bf16", "amx")  # as in csrc/kernels.h
AMAX, QUANTIZE, DEQUANTIZE = range(3)  # the kinds of cast in csrc/module.c


def _load() -> Any:
    try:
        module = importlib.import_module("float8_scalar.kernels.cpu._native")
    except ImportError:
        return None
    if module.INTERFACE != INTERFACE:
        warnings.warn(
            f"{module.__file__} was built from other sources, so slower kernels stand in; "
            "reinstall float8-scalar to rebuild it",
            stacklevel=1,
        )
        return None
    return module


native = _load()


def has(instructions: str) -> bool:
    """Whether the extension is built, and this processor runs its kernels for these."""
    level = INSTRUCTION_SETS.index
    return native is not None and level(native.INSTRUCTIONS) >= level(instructions)
