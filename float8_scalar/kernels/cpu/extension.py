"""Loads the C extension, if it was built."""

import importlib
import warnings
from typing import Any

import torch

INTERFACE = 1

# The enums of csrc/kernels.h and csrc/module.c. The Triton kernels use the same numbers.
DTYPE_IDS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
FORMAT_IDS = {
    torch.float8_e4m3fn: 0,
    torch.float8_e5m2: 1,
    torch.float8_e4m3fnuz: 2,
    torch.float8_e5m2fnuz: 3,
}
RULE_IDS = {"amax": 0, "pow2": 1, "mx": 2}
RULE_GIVEN = 3
AMAX, QUANTIZE, DEQUANTIZE = range(3)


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
