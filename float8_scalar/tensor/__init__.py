"""The tensor subclass, its table of op rules, and `quantize`. The rules are in `ops/`."""

from float8_scalar.tensor.quantization import LIBRARY, quantize
from float8_scalar.tensor.subclass import (
    Float8Tensor,
    adopt,
    dequantize_no_grad,
    kernel_weight,
    maybe_dequantize,
    new,
    restore,
    scaled,
    view_of,
)

__all__ = [
    "LIBRARY",
    "Float8Tensor",
    "adopt",
    "dequantize_no_grad",
    "kernel_weight",
    "maybe_dequantize",
    "new",
    "quantize",
    "restore",
    "scaled",
    "view_of",
]
