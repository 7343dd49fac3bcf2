"""Serving a model with float8 weights."""

from float8_scalar.inference.quantizing import quantize_
from float8_scalar.inference.reverting import revert

__all__ = ["quantize_", "revert"]
