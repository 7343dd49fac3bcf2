"""Optimizers whose state is float8."""

from float8_scalar.optim.adamw import AdamW

__all__ = ["AdamW"]
