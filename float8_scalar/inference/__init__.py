"""Serving a model with float8 weights."""

from float8_scalar.inference.quantizing import quantize_

__all__ = ["quantize_"]
