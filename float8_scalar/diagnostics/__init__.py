"""Seeing what float8 does to a model."""

from float8_scalar.diagnostics.comparing import compare
from float8_scalar.diagnostics.describing import describe
from float8_scalar.diagnostics.watching import watch

__all__ = ["compare", "describe", "watch"]
