"""Casts, products and the optimizer's step on plain tensors, each on the best kernel for it.

`table.py` lists the kernels, and `selection.py` chooses among them. Nothing here is differentiable
or syncs with the host after a kernel's first use, and all of it traces: with fake, meta and
functional tensors and with symbolic sizes. Callers switch autocast off around products.
"""

from float8_scalar.kernels import table  # noqa: F401
from float8_scalar.kernels.checks.device_checks import Check, check_device
from float8_scalar.kernels.computed import Computed
from float8_scalar.kernels.reference import scale_from_amax
from float8_scalar.kernels.restriction import compile_key, use_kernels
from float8_scalar.kernels.scaled import CastState, Operand, Scaled
from float8_scalar.kernels.works.casts import amax, dequantize, quantize
from float8_scalar.kernels.works.linear import linear
from float8_scalar.kernels.works.operands import new_guesses, prepare, prepare_each
from float8_scalar.kernels.works.paired import paired_matmul
from float8_scalar.kernels.works.product import matmul

__all__ = [
    "CastState",
    "Check",
    "Computed",
    "Operand",
    "Scaled",
    "amax",
    "check_device",
    "compile_key",
    "dequantize",
    "linear",
    "matmul",
    "new_guesses",
    "paired_matmul",
    "prepare",
    "prepare_each",
    "quantize",
    "scale_from_amax",
    "use_kernels",
]
