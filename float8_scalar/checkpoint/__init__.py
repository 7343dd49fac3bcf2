"""Checkpoints on safetensors. Each layout is one file in `layouts/`."""

from float8_scalar.checkpoint.loading import load
from float8_scalar.checkpoint.saving import save

__all__ = ["load", "save"]
