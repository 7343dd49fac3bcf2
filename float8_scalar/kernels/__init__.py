"""Casts and products on plain tensors, each sent to the best back end for its device.

Nothing here is differentiable or syncs with the host, and all of it traces: with fake, meta and
functional tensors and with symbolic sizes. Callers switch autocast off around products.
"""

from float8_scalar.kernels.planning import plan, worth_float8
from float8_scalar.kernels.reference import scale_from_amax
from float8_scalar.kernels.routing import amax, dequantize, linear, matmul, prepare, quantize
from float8_scalar.kernels.scaled import SCALE_RULES, Encoding, Operand, Path, Scaled
from float8_scalar.kernels.selfcheck import Check, self_check

__all__ = [
    "SCALE_RULES",
    "Check",
    "Encoding",
    "Operand",
    "Path",
    "Scaled",
    "amax",
    "dequantize",
    "linear",
    "matmul",
    "plan",
    "prepare",
    "quantize",
    "scale_from_amax",
    "self_check",
    "worth_float8",
]
